//! The public ladder of rates.

use super::Rate;

/// 2^(-i/4), in units of 2^-16. Integers give the same rungs on every machine.
const QUARTER_OCTAVES: [u128; 4] = [65_536, 55_109, 46_341, 38_968];

/// The rates from a ceiling down to [`Rate::LEAST`], four to a halving.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ladder {
    ceiling: Rate,
}

impl Ladder {
    pub(super) fn new(ceiling: Rate) -> Self {
        Self { ceiling }
    }

    pub(super) fn ceiling(self) -> Rate {
        self.ceiling
    }

    /// The highest rung that is no more than some bits a second, or else the lowest of all.
    pub(super) fn at_most(self, rate: f64) -> Rate {
        self.rungs().find(|rung| rung.0 as f64 <= rate).unwrap_or(self.lowest())
    }

    /// The next rung above a rate, or else the ceiling.
    pub(super) fn above(self, rate: Rate) -> Rate {
        self.rungs().take_while(|&rung| rung > rate).last().unwrap_or(self.ceiling)
    }

    fn lowest(self) -> Rate {
        Rate::LEAST.min(self.ceiling)
    }

    fn rungs(self) -> impl Iterator<Item = Rate> {
        let ceiling = u128::from(self.ceiling.0);
        (0..)
            .map(move |step| {
                Rate(((ceiling * QUARTER_OCTAVES[step % 4]) >> (16 + step / 4)) as u64)
            })
            .take_while(|&rung| rung > Rate::LEAST)
            .chain([self.lowest()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rungs_fall_by_at_most_a_quarter_octave_to_the_least_rate() {
        for ceiling in [Rate(64_001), Rate::megabits(100), Rate::MOST, Rate(u64::MAX)] {
            let ladder = Ladder::new(ceiling);
            let rungs: Vec<Rate> = ladder.rungs().collect();
            assert_eq!((rungs[0], rungs[rungs.len() - 1]), (ceiling, Rate::LEAST));
            for pair in rungs.windows(2) {
                assert!(pair[1] < pair[0] && pair[0].0 as f64 / (pair[1].0 as f64) < 1.19);
                assert_eq!(ladder.above(pair[1]), pair[0]);
                assert_eq!(ladder.at_most(pair[0].0 as f64 * 0.999_999), pair[1]);
            }
            assert_eq!((ladder.above(ceiling), ladder.at_most(0.0)), (ceiling, Rate::LEAST));
        }
    }

    #[test]
    fn a_ceiling_under_the_least_rate_is_kept() {
        assert_eq!(Ladder::new(Rate(1000)).rungs().collect::<Vec<_>>(), [Rate(1000)]);
    }
}
