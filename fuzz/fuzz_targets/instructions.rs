//! See [`evenbeat_fuzz::instructions`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    evenbeat_fuzz::instructions::check(input);
});
