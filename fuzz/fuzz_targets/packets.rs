//! See [`evenbeat_fuzz::records`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    evenbeat_fuzz::records::check(input);
});
