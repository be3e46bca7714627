//! See [`evenbeat_fuzz::addresses`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    evenbeat_fuzz::addresses::check(input);
});
