//! See [`evenbeat_fuzz::code_objects`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    evenbeat_fuzz::code_objects::check(input);
});
