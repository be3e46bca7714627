//! Tells the user how full the wire was, what held the program back, and what to change.

use std::time::Duration;

use evenbeat_core::client::Usage;
use evenbeat_core::device::Direction;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::schedule::Lane;
use evenbeat_runtime::client::Speed;

use super::link_news::Carried;
use super::speed::{CONTENT, is_below};

/// A cause that took less of the run than this is not worth a change.
const NOTABLE: f64 = 0.25;
/// Nor is one that took less time than this.
const NOTABLE_TIME: Duration = Duration::from_millis(500);
/// A rate that `--leak-bits` held low for this much of the run was the limit.
const HELD_LOW: f64 = 0.1;
/// The ticks of commands that a wait takes beside the round trip.
const WAIT_TICKS: u32 = 3;
/// About what a launch takes a worker that has no batches.
const DRIVER_LAUNCH: Duration = Duration::from_micros(5);
/// A link that averaged less of its ceiling than this was itself the limit.
const CARRIES_CEILING: f64 = 0.9;

/// A program that has ended.
pub struct Run<'a> {
    pub params: &'a SessionParams,
    pub speed: Speed,
    /// The ceiling that was asked for, for each server.
    pub asked: Rates,
    pub length: Duration,
    /// One for each server, or none if the program ended before they were heard from.
    pub links: &'a [Carried],
    pub gpus: &'a [Usage],
}

/// Each figure is that of the busiest link or GPU.
pub struct Report {
    pub figures: String,
    /// What to change, if anything held the program back.
    pub advice: Option<String>,
}

/// Something that the program may have waited for.
struct Cause {
    name: &'static str,
    /// The part of the run that it took.
    share: f64,
    remedy: String,
}

impl Run<'_> {
    pub fn report(&self) -> Option<Report> {
        let up = self.busiest(|link, gpus| self.wire(Direction::Up, link, gpus))?;
        let down = self.busiest(|link, gpus| self.wire(Direction::Down, link, gpus))?;
        let waits = self.busiest(|link, gpus| self.waits(link, gpus))?;
        let launches = self.launches();
        let [up_full, down_full, launching, waiting] =
            [&up, &down, &launches, &waits].map(Cause::percent);
        let figures = format!(
            "over {:.1} s the wire was {up_full} full up and {down_full} down; launches took \
             {launching} of the time, and waits {waiting}",
            self.length.as_secs_f64()
        );
        let causes = [launches, waits].into_iter().chain(self.lanes()).chain([up, down]);
        let least = NOTABLE.max(self.share(NOTABLE_TIME.as_secs_f64()));
        let advice = largest(causes).filter(|cause| cause.share >= least).map(|cause| {
            let Cause { name, remedy, .. } = &cause;
            format!("much time went on {name}, about {}: {remedy}", cause.percent())
        });
        Some(Report { figures, advice })
    }

    fn busiest(&self, cause: impl Fn(&Carried, &[Usage]) -> Cause) -> Option<Cause> {
        let servers = self.links.iter().zip(self.gpus.chunks(self.params.gpus.into()));
        largest(servers.map(|(link, gpus)| cause(link, gpus)))
    }

    fn wire(&self, way: Direction, link: &Carried, gpus: &[Usage]) -> Cause {
        let (name, count): (_, fn(&Usage) -> u64) = match way {
            Direction::Up => ("sending up", |gpu| gpu.command_bytes + gpu.up_bytes),
            Direction::Down => ("sending down", |gpu| gpu.down_bytes),
        };
        let rate = link.rates.of(way);
        let ceiling = self.params.ceiling().of(way);
        let is_lowered = self.speed != Speed::Default && is_below(ceiling, self.asked.of(way));
        let remedy = if link.low_share >= HELD_LOW {
            "`--leak-bits` held the rate low for part of the run".into()
        } else if (rate.0 as f64) < ceiling.0 as f64 * CARRIES_CEILING {
            format!("the link was the limit, at {rate}")
        } else if is_lowered || self.speed == Speed::Max {
            format!("the machines were the limit, at {ceiling}")
        } else if self.speed == Speed::Scheduled {
            "use a faster schedule, or `--rate` in its place".into()
        } else {
            format!("raise `--rate` above {}", Rate(ceiling.0 * self.links.len() as u64))
        };
        let time = rate.time_for(gpus.iter().map(count).sum());
        Cause { name, share: self.share(time.as_secs_f64() / CONTENT), remedy }
    }

    fn waits(&self, link: &Carried, gpus: &[Usage]) -> Cause {
        let schedule = &self.params.schedule;
        let ticks = schedule.commands.interval * WAIT_TICKS;
        let wait = (link.round_trip + ticks).as_secs_f64();
        let read = if schedule.is_in_step() { 0.0 } else { schedule.down.interval.as_secs_f64() };
        let seconds =
            |gpu: &Usage| gpu.waits.max(gpu.reads) as f64 * wait + gpu.reads as f64 * read;
        let remedy = if link.round_trip > ticks {
            "wait less often, or use a server with a shorter round trip"
        } else if self.speed == Speed::Scheduled {
            "in the schedule, shorten `commands.interval` and `down.interval`, or wait less often"
        } else {
            "wait less often"
        };
        let share = self.share(gpus.iter().map(seconds).fold(0.0, f64::max));
        Cause { name: "waits for results", share, remedy: remedy.into() }
    }

    fn launches(&self) -> Cause {
        let schedule = &self.params.schedule;
        if matches!(self.params.mode, Mode::Baseline | Mode::Wire) {
            let share = self.share(self.most(|gpu| gpu.launches) * DRIVER_LAUNCH.as_secs_f64());
            return Cause { name: "launches", share, remedy: "launch fewer kernels".into() };
        }
        // One submission of a batch goes to the report of progress.
        let each = schedule.commands.interval.as_secs_f64() / f64::from(schedule.launches - 1);
        let remedy = match self.speed {
            Speed::Scheduled => "in the schedule, raise `commands.launches`".into(),
            _ => format!("any rate allows {:.0} a second, so launch fewer kernels", 1.0 / each),
        };
        Cause { name: "launches", share: self.share(self.most(|gpu| gpu.launches) * each), remedy }
    }

    /// The bus's lanes. Of those that are derived from a rate, only that of commands can be slower than
    /// the wire.
    fn lanes(&self) -> Vec<Cause> {
        let schedule = &self.params.schedule;
        let cause = |name, lane: Lane, count, remedy: &str| {
            let seconds = self.most(count) * lane.interval.as_secs_f64() / f64::from(lane.record);
            Cause { name, share: self.share(seconds), remedy: remedy.into() }
        };
        let commands =
            |remedy| cause("commands and code", schedule.commands, |gpu| gpu.command_bytes, remedy);
        if self.speed != Speed::Scheduled {
            let most = Rate::of(schedule.commands.record.into(), schedule.commands.interval);
            return vec![commands(&format!("they travel at {most} at most, so load less code"))];
        }
        let [up, down] = ["up", "down"].map(|key| {
            format!("in the schedule, raise `{key}.record` or shorten `{key}.interval`")
        });
        vec![
            commands("in the schedule, raise `commands.record`"),
            cause("data up", schedule.up, |gpu| gpu.up_bytes, &up),
            cause("data down", schedule.down, |gpu| gpu.down_bytes, &down),
        ]
    }

    fn most(&self, count: fn(&Usage) -> u64) -> f64 {
        self.gpus.iter().map(count).max().unwrap_or(0) as f64
    }

    fn share(&self, seconds: f64) -> f64 {
        seconds / self.length.as_secs_f64().max(1e-3)
    }
}

impl Cause {
    fn percent(&self) -> String {
        format!("{:.0}%", self.share.min(1.0) * 100.0)
    }
}

fn largest(causes: impl Iterator<Item = Cause>) -> Option<Cause> {
    causes.max_by(|a, b| a.share.total_cmp(&b.share))
}

#[cfg(test)]
mod tests {
    use evenbeat_core::schedule::{Schedule, Tempo};

    use super::*;

    const FULL: Rates = Rates::both(Rate::megabits(100));
    const NEAR: Carried = Carried { rates: FULL, low_share: 0.0, round_trip: Duration::ZERO };
    /// The content that 100 Mb/s carries in a tenth of a run of 6 s.
    const TENTH: u64 = 6_750_000;

    fn derived(rates: Rates, gpus: u8) -> SessionParams {
        let schedule = Schedule::derive(rates, Tempo::Slow);
        SessionParams { schedule, rates: Some(rates), gpus, ..SessionParams::default() }
    }

    fn said(params: &SessionParams, speed: Speed, links: &[Carried], gpus: &[Usage]) -> String {
        let asked = if let Speed::Rates(asked) = speed { asked } else { params.ceiling() };
        let length = Duration::from_secs(6);
        let report = Run { params, speed, asked, length, links, gpus }.report();
        report.map_or_else(String::new, |it| it.figures + "\n" + &it.advice.unwrap_or_default())
    }

    #[test]
    fn a_run_that_could_save_only_a_moment_gets_no_advice() {
        let params = &derived(FULL, 1);
        for (tenths, has_advice) in [(4, false), (6, true)] {
            let length = Duration::from_millis(100 * tenths);
            let gpus = &[Usage { up_bytes: TENTH / 6 * tenths, ..Usage::default() }];
            let run =
                Run { params, speed: Speed::Default, asked: FULL, length, links: &[NEAR], gpus };
            assert_eq!(run.report().unwrap().advice.is_some(), has_advice);
        }
    }

    #[test]
    fn the_gpus_of_a_server_share_its_wire_and_the_rate_is_for_all_servers() {
        let idle = Usage::default();
        let code = Usage { command_bytes: 2 * TENTH, launches: 33_000, ..idle };
        let data = Usage { up_bytes: 3 * TENTH, down_bytes: TENTH, waits: 250, ..idle };
        assert_eq!(
            said(&derived(FULL, 2), Speed::Default, &[NEAR; 2], &[data, idle, code, data]),
            "over 6.0 s the wire was 50% full up and 10% down; launches took 20% of the time, and \
             waits 5%\nmuch time went on sending up, about 50%: raise `--rate` above 200 Mb/s"
        );
        assert_eq!(said(&derived(FULL, 1), Speed::Default, &[], &[idle]), "");
    }

    #[test]
    fn without_a_schedule_it_names_the_true_limit_and_no_key() {
        let idle = Usage::default();
        let down = Usage { down_bytes: 3 * TENTH, ..idle };
        let waits = Usage { waits: 1500, reads: 1500, ..idle };
        let slow = Carried { rates: Rates::both(Rate::megabits(50)), ..NEAR };
        let far = Carried { round_trip: Duration::from_micros(3600), ..NEAR };
        let fast = Rates::both(Rate::megabits(5000));
        for (speed, link, usage, end) in [
            (Speed::Rates(FULL), NEAR, down, "down, about 30%: raise `--rate` above 100 Mb/s"),
            (Speed::Default, slow, down, "60%: the link was the limit, at 50 Mb/s"),
            (Speed::Default, Carried { low_share: 0.5, ..slow }, down, "low for part of the run"),
            (Speed::Max, NEAR, down, "the machines were the limit, at 100 Mb/s"),
            (Speed::Rates(fast), NEAR, down, "the machines were the limit, at 100 Mb/s"),
            (Speed::Default, NEAR, waits, "30%: wait less often"),
            (
                Speed::Default,
                far,
                waits,
                "100%: wait less often, or use a server with a shorter round trip",
            ),
            (
                Speed::Default,
                NEAR,
                Usage { launches: u64::MAX, ..idle },
                "100%: any rate allows 27500 a second, so launch fewer kernels",
            ),
            (Speed::Default, NEAR, Usage { up_bytes: 2 * TENTH, ..idle }, "and waits 0%\n"),
        ] {
            let said = said(&derived(FULL, 1), speed, &[link], &[usage]);
            assert!(said.ends_with(end) && !said.contains("schedule"), "{said}");
        }
        let code = Usage { command_bytes: 7500 << 14, ..idle };
        let said =
            said(&derived(fast, 1), Speed::Default, &[Carried { rates: fast, ..NEAR }], &[code]);
        assert!(said.contains("code, about 50%: they travel at 328 Mb/s at most"), "{said}");
    }

    #[test]
    fn with_no_batches_launches_take_the_drivers_time() {
        let params = SessionParams { mode: Mode::Wire, ..derived(FULL, 1) };
        let usage = Usage { launches: 600_000, ..Usage::default() };
        let said = said(&params, Speed::Default, &[NEAR], &[usage]);
        assert!(said.ends_with("launches, about 50%: launch fewer kernels"), "{said}");
    }

    #[test]
    fn a_schedule_is_told_its_key_unless_the_link_was_the_limit() {
        let schedule = Schedule::preset("wan").unwrap();
        let params = SessionParams { schedule, ..SessionParams::default() };
        let link = Carried { rates: params.ceiling(), ..NEAR };
        let slow = Carried { rates: Rates::both(Rate::megabits(50)), ..NEAR };
        let idle = Usage::default();
        // In 6 s, `wan` has 1,000 records of data each way and 1,500 of commands.
        for (link, usage, words) in [
            (
                link,
                Usage { up_bytes: 500 << 16, ..idle },
                "50%: in the schedule, raise `up.record`",
            ),
            (slow, Usage { up_bytes: 500 << 16, ..idle }, "the link was the limit"),
            (
                link,
                Usage { down_bytes: 300 << 16, ..idle },
                "30%: in the schedule, raise `down.record`",
            ),
            (
                link,
                Usage { command_bytes: 1500 << 13, ..idle },
                "100%: in the schedule, raise `commands.record`",
            ),
            (
                link,
                Usage { launches: 13_950, ..idle },
                "30%: in the schedule, raise `commands.launches`",
            ),
            (
                link,
                Usage { reads: 100, ..idle },
                "30%: in the schedule, shorten `commands.interval`",
            ),
        ] {
            let said = said(&params, Speed::Scheduled, &[link], &[usage]);
            assert!(said.contains(words), "{said}");
        }
    }
}
