//! See [`evenbeat_fuzz::evidence`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    evenbeat_fuzz::evidence::check(input);
});
