//! See [`evenbeat_fuzz::reports`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    evenbeat_fuzz::reports::check(input);
});
