//! See [`evenbeat_fuzz::packets`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    evenbeat_fuzz::packets::check(input);
});
