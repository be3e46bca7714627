//! The rate's controller against a model of a network, and the governor against models of programs.

mod alone;
mod cubic;
mod governor;
mod model;
mod sharing;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// From 0 up to 1.
    fn unit(&mut self) -> f64 {
        (self.next() >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// From -1 up to 1.
    fn signed(&mut self) -> f64 {
        2.0 * self.unit() - 1.0
    }
}

/// `EVENBEAT_TEST_SEED`, or 1. It is printed, for a test that fails.
fn seed() -> u64 {
    let seed = std::env::var("EVENBEAT_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("EVENBEAT_TEST_SEED={seed}");
    seed
}
