//! See [`evenbeat_fuzz::stores`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    evenbeat_fuzz::stores::check(input);
});
