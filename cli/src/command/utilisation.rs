//! Tells the user how full each lane was, which one held the program back, and what to change.

use std::time::Duration;

use evenbeat_core::client::Usage;
use evenbeat_core::schedule::{Lane, Schedule};

/// A cause that took less of the run than this is not worth a change.
const NOTABLE: f64 = 0.1;
/// The ticks of commands that a wait takes if the network adds nothing.
const NEAR_TICKS: f64 = 3.0;

/// Two lines about a run of this length. Of several GPUs, each figure is the busiest one's.
pub fn report(schedule: &Schedule, length: Duration, gpus: &[Usage]) -> [String; 2] {
    let length = length.as_secs_f64().max(1e-3);
    // The part of the run that some count takes, at so many seconds each.
    let share = |count: fn(&Usage) -> u64, each: f64| {
        (gpus.iter().map(count).max().unwrap_or(0) as f64 * each / length).min(1.0)
    };
    let tick = |lane: Lane| lane.interval.as_secs_f64();
    let byte = |lane: Lane| tick(lane) / f64::from(lane.record);
    let Schedule { commands, up, down, launches, .. } = *schedule;
    // One submission of a batch goes to the report of progress.
    let launch = tick(commands) / f64::from(launches - 1);
    let waiting = gpus.iter().map(|gpu| waiting(schedule, gpu)).fold(0.0, f64::max);
    let is_far = gpus.iter().any(|gpu| ticks_of_a_wait(gpu) > 2.0 * NEAR_TICKS);
    let causes = [
        (
            share(|gpu| gpu.command_bytes, byte(commands)),
            "commands and code",
            "in the schedule, raise `commands.record`",
        ),
        (
            share(|gpu| gpu.launches, launch),
            "launches",
            "in the schedule, raise `commands.launches`",
        ),
        (
            share(|gpu| gpu.up_bytes, byte(up)),
            "data up",
            "in the schedule, raise `up.record` or shorten `up.interval`",
        ),
        (
            share(|gpu| gpu.down_bytes, byte(down)),
            "data down",
            "in the schedule, raise `down.record` or shorten `down.interval`",
        ),
        (
            (waiting / length).min(1.0),
            "waits for results",
            match is_far {
                true => "wait less often, or use a server with a shorter round trip",
                false => {
                    "in the schedule, shorten `commands.interval` and `down.interval`, or wait less often"
                }
            },
        ),
        (
            share(|gpu| gpu.commands_shut, tick(commands)),
            "a full window of commands",
            "in the schedule, raise `commands.window`",
        ),
        (
            share(|gpu| gpu.up_shut, tick(up)),
            "a full window of data up",
            "in the schedule, raise `up.window`, unless the GPU was busy with earlier work",
        ),
    ];
    let percent = |share: f64| format!("{:.0}%", share * 100.0);
    let lanes = causes[..4].iter().map(|&(share, name, _)| format!("{name} {}", percent(share)));
    let lanes = lanes.collect::<Vec<_>>().join(", ");
    let worst = causes.iter().filter(|cause| cause.0 >= NOTABLE).max_by(|a, b| a.0.total_cmp(&b.0));
    [
        format!("over {length:.1} s the lanes were this full: {lanes}"),
        worst.map_or("no lane held the program back much".into(), |&(share, name, remedy)| {
            format!("most time went on {name}, about {}: {remedy}", percent(share))
        }),
    ]
}

/// The seconds that the schedule and the network added to the waits for a GPU.
fn waiting(schedule: &Schedule, gpu: &Usage) -> f64 {
    let read = if schedule.is_in_step() { Duration::ZERO } else { schedule.down.interval };
    let wait = ticks_of_a_wait(gpu) * schedule.commands.interval.as_secs_f64();
    gpu.waits.max(gpu.reads) as f64 * wait + gpu.reads as f64 * read.as_secs_f64()
}

/// A wait takes about two ticks more than a record is out for: one before it, and one for its work.
fn ticks_of_a_wait(gpu: &Usage) -> f64 {
    (gpu.timed_ticks as f64 / gpu.timed_records.max(1) as f64 + 2.0).max(NEAR_TICKS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_names_what_took_most_of_the_run() {
        let schedule = Schedule::default();
        let idle = Usage::default();
        let said = |gpus: &[Usage]| report(&schedule, Duration::from_secs(6), gpus);
        // In 6 s, `wan` has 1,000 records of data each way and 1,500 of commands.
        let [lanes, advice] = said(&[idle, Usage { up_bytes: 500 << 16, launches: 9300, ..idle }]);
        assert!(lanes.ends_with("code 0%, launches 20%, data up 50%, data down 0%"), "{lanes}");
        assert!(
            advice.contains("data up, about 50%") && advice.contains("`up.record`"),
            "{advice}"
        );
        for (usage, words) in [
            (
                Usage { command_bytes: 1500 << 13, ..idle },
                "100%: in the schedule, raise `commands.record`",
            ),
            (
                Usage { launches: u64::MAX, ..idle },
                "100%: in the schedule, raise `commands.launches`",
            ),
            (Usage { down_bytes: 250 << 16, ..idle }, "25%: in the schedule, raise `down.record`"),
            (Usage { waits: 100, ..idle }, "20%: in the schedule, shorten `commands.interval`"),
            (Usage { reads: 100, ..idle }, "30%: in the schedule, shorten `commands.interval`"),
            (Usage { waits: 100, reads: 100, ..idle }, "30%: in the schedule, shorten"),
            (
                Usage { waits: 100, timed_records: 50, timed_ticks: 500, ..idle },
                "80%: wait less often, or use a server",
            ),
            (Usage { commands_shut: 300, ..idle }, "20%: in the schedule, raise `commands.window`"),
            (Usage { up_shut: 400, ..idle }, "40%: in the schedule, raise `up.window`"),
            (Usage { up_bytes: 90 << 16, ..idle }, "no lane held"),
        ] {
            let [_, advice] = said(&[usage]);
            assert!(advice.contains(words), "{advice}");
        }
    }
}
