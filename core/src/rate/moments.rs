//! The public moments at which `--leak-bits` may change the rate, and what they can leak.

use std::time::Duration;

use crate::length::Length;

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);
/// The evenly spaced moments, which fill the first hour.
const EVEN: u32 = 60;
/// More changes are of little use unless the moments grow with them.
const MOMENTS_PER_CHANGE: u32 = 20;

/// When the rate may change, and how often. It follows from the bits and the length alone.
#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub(super) moments: Vec<Duration>,
    /// Where the next moment would be. From here on the rate is full, if a change is left.
    pub(super) end: Duration,
    pub(super) changes: u32,
    /// The time to the first moment. No two are closer.
    pub(super) period: Duration,
}

impl Plan {
    pub(super) fn new(bits: u8, length: Length) -> Self {
        let horizon = length.longest().unwrap_or(DAY);
        let period = (horizon.min(HOUR) / EVEN).max(Duration::from_secs(1));
        let fits = |moments, changes| histories(moments, changes) <= 1 << bits;
        let enough = |changes| EVEN.max(MOMENTS_PER_CHANGE * changes);
        let changes = (2..).take_while(|&k| fits(enough(k), k)).last().unwrap_or(1);
        let count = (1..).take_while(|&n| fits(n, changes)).last().unwrap_or(0);

        let even = count.min(EVEN);
        let spacing = period * EVEN / even.max(1);
        let mut moments: Vec<_> = (0..even).map(|index| period + spacing * index).collect();
        let mut next = period + spacing * even;
        if count > EVEN {
            let mut last = period * EVEN;
            for left in (1..=count - EVEN + 1).rev() {
                // At most doubling, so that a program never waits for longer than it has run.
                let ratio = horizon.div_duration_f64(last).powf(1.0 / f64::from(left));
                last = last.mul_f64(ratio.min(2.0)).max(last + period);
                moments.push(last);
            }
            next = moments.pop().unwrap_or(next);
        }
        moments.retain(|&moment| moment < horizon);
        let end = next.min(horizon);
        Self { changes: changes.min(moments.len() as u32), moments, end, period }
    }
}

/// The ways to make at most `changes` changes between two rates at some moments.
pub(super) fn histories(moments: u32, changes: u32) -> u128 {
    let mut ways = 1;
    let mut sum = 1;
    for made in 0..changes.min(moments) {
        ways = ways * u128::from(moments - made) / u128::from(made + 1);
        sum += ways;
    }
    sum
}
