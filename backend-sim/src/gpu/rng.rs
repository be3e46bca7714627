//! The source of all the simulator's choices.

use std::ops::Range;

use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

pub struct Rng(Xoshiro256PlusPlus);

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    pub fn in_range(&mut self, range: Range<u64>) -> u64 {
        range.start + ((u64::from(self.0.next_u32()) * (range.end - range.start)) >> 32)
    }

    pub fn index(&mut self, len: usize) -> usize {
        self.in_range(0..len as u64) as usize
    }
}
