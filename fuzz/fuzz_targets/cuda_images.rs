//! See [`evenbeat_fuzz::cuda_images`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    evenbeat_fuzz::cuda_images::check(input);
});
