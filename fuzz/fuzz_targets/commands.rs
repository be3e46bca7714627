//! See [`evenbeat_fuzz::commands`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    evenbeat_fuzz::commands::check(input);
});
