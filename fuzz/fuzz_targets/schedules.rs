//! See [`evenbeat_fuzz::schedules`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    evenbeat_fuzz::schedules::check(input);
});
