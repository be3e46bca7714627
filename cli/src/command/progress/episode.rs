//! Decides from the client's counts whether the program is waiting on a long transfer.
//!
//! An *episode* is a stretch of time in which transfers of one kind keep moving. It is either mostly one
//! transfer, whose total is known, or a *series*, such as a model's tensors. A loop that computes also
//! copies without end, but is no series: it launches many kernels for each copy, or copies both ways.

use std::time::Duration;

use arrayvec::ArrayVec;
use bytesize::ByteSize;
use evenbeat_core::client::{Tally, Transfers};

/// A transfer is long once it has moved for this time, and has as much to go.
const LONG: Duration = Duration::from_secs(1);
/// A series may end at any moment, so it is given longer.
const LONG_SERIES: Duration = Duration::from_secs(2);
/// A series goes on through a pause of less than this.
const PAUSE: Duration = Duration::from_millis(500);
/// The time over which the rate is taken.
const RECENT: Duration = Duration::from_secs(3);
/// The most samples that are kept of that time. They lie in place, since a loop starts episodes without end.
const SAMPLES: usize = 48;
/// Bytes a second. Anything slower is waiting for a kernel, or polling.
const SLOWEST: f64 = 16_384.0;
/// A series may have this many kernels for each copy, to convert or to check what it copies.
const KERNELS_PER_COPY: u64 = 2;

#[derive(Clone, Copy)]
enum Kind {
    Code,
    Up,
    Down,
}

#[derive(Default)]
pub(super) struct Watcher {
    previous: Sample,
    episodes: [Option<Episode>; 3],
}

#[derive(Clone, Copy, Default)]
struct Sample {
    time: Duration,
    transfers: Transfers,
}

struct Episode {
    kind: Kind,
    /// The latest sample before anything moved.
    first: Sample,
    /// The samples of the last [`RECENT`], and one more.
    recent: ArrayVec<(Duration, Tally), SAMPLES>,
    /// The bytes that it has been known to hold, and the most that they grew by at once.
    total: u64,
    largest_step: u64,
    /// When it last moved or was awaited.
    active: Duration,
    is_shown: bool,
}

impl Watcher {
    /// Takes a sample, several times a second. Gives the words to show, if any.
    pub(super) fn watch(&mut self, time: Duration, transfers: Transfers) -> Option<String> {
        let sample = Sample { time, transfers };
        let previous = std::mem::replace(&mut self.previous, sample);
        for (kind, episode) in
            [Kind::Code, Kind::Up, Kind::Down].into_iter().zip(&mut self.episodes)
        {
            if kind.of(&sample).done > kind.of(&previous).done {
                episode.get_or_insert_with(|| Episode::new(kind, previous));
            }
            episode.take_if(|episode| !episode.goes_on(sample));
        }
        let shown = self.episodes.iter().flatten().filter(|episode| episode.is_shown);
        shown.max_by_key(|episode| episode.total).map(Episode::words)
    }
}

impl Kind {
    fn of(self, sample: &Sample) -> Tally {
        match self {
            Self::Code => sample.transfers.code,
            Self::Up => sample.transfers.up,
            Self::Down => sample.transfers.down,
        }
    }
}

impl Episode {
    fn new(kind: Kind, first: Sample) -> Self {
        let recent = [(first.time, kind.of(&first))].into_iter().collect();
        Self { kind, first, recent, total: 0, largest_step: 0, active: first.time, is_shown: false }
    }

    fn goes_on(&mut self, sample: Sample) -> bool {
        let now = sample.time;
        let tally = self.kind.of(&sample);
        if tally.is_awaited || tally.done > self.latest().done {
            self.active = now;
        }
        while self.recent.is_full()
            || self.recent.get(1).is_some_and(|&(time, _)| now - time >= RECENT)
        {
            self.recent.remove(0);
        }
        self.recent.push((now, tally));
        let total = self.done().saturating_add(tally.left);
        self.largest_step = self.largest_step.max(total.saturating_sub(self.total));
        self.total = total;

        let age = now - self.first.time;
        let has_far_to_go = self.seconds_left() > LONG.as_secs_f64();
        let is_long = age >= LONG && has_far_to_go;
        self.is_shown = match self.is_series() {
            true => self.is_shown || is_long || age >= LONG_SERIES && self.is_mostly_awaited(),
            false => tally.left > 0 && (self.is_shown || is_long),
        };
        let is_one_long_copy = !self.is_series() && (has_far_to_go || self.is_shown);
        now - self.active < PAUSE
            && (age < LONG || self.rate() >= SLOWEST)
            && (is_one_long_copy || !self.is_computing(&sample))
    }

    fn words(&self) -> String {
        let what = match self.kind {
            Kind::Code => "sending code",
            Kind::Up => "uploading",
            Kind::Down => "downloading",
        };
        let [done, total, rate] = [self.done(), self.total, self.rate() as u64].map(ByteSize);
        let left = match self.seconds_left().ceil() as u64 {
            seconds @ ..120 => format!("{seconds} s"),
            seconds @ ..7200 => format!("{} min", seconds.div_ceil(60)),
            seconds => format!("{:.1} h", seconds as f64 / 3600.0),
        };
        if !self.is_series() {
            format!("{what}: {done} of {total}, {rate}/s, {left} left")
        } else if self.seconds_left() > LONG.as_secs_f64() {
            format!("{what}: {done} of {total} or more, {rate}/s, {left} or more left")
        } else {
            format!("{what}: {done} so far, {rate}/s")
        }
    }

    fn latest(&self) -> Tally {
        self.recent[self.recent.len() - 1].1
    }

    fn done(&self) -> u64 {
        self.latest().done - self.kind.of(&self.first).done
    }

    fn rate(&self) -> f64 {
        let (since, before) = self.recent[0];
        let (now, latest) = self.recent[self.recent.len() - 1];
        (latest.done - before.done) as f64 / (now - since).as_secs_f64()
    }

    fn seconds_left(&self) -> f64 {
        self.latest().left as f64 / self.rate()
    }

    /// A few small copies beside a large one do not make it one.
    fn is_series(&self) -> bool {
        self.largest_step < self.total - self.total / 10
    }

    fn is_mostly_awaited(&self) -> bool {
        2 * self.recent.iter().filter(|(_, tally)| tally.is_awaited).count() > self.recent.len()
    }

    fn is_computing(&self, sample: &Sample) -> bool {
        let copies = |kind: Kind| kind.of(sample).count - kind.of(&self.first).count;
        let kernels = sample.transfers.kernels - self.first.transfers.kernels;
        let other_way = match self.kind {
            // A module is loaded for the launch that first needs it, among any number of others.
            Kind::Code => return false,
            Kind::Up => Kind::Down,
            Kind::Down => Kind::Up,
        };
        copies(other_way) > 0 || kernels > KERNELS_PER_COPY * copies(self.kind)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Plays a program for some tenths of a second. Gives what is shown after each.
    fn play(tenths: u64, mut step: impl FnMut(u64, &mut Transfers)) -> Vec<Option<String>> {
        let mut watcher = Watcher::default();
        let mut transfers = Transfers::default();
        let mut watch = |tenth| {
            step(tenth, &mut transfers);
            watcher.watch(Duration::from_millis(100 * tenth), transfers)
        };
        (1..=tenths).map(&mut watch).collect()
    }

    /// Asks for a transfer unless it is of nothing, and then moves up to so many bytes.
    fn advance(tally: &mut Tally, asked: u64, most: u64) {
        let moved = most.min(tally.left + asked);
        let left = tally.left + asked - moved;
        let count = tally.count + u64::from(asked > 0);
        *tally = Tally { done: tally.done + moved, left, count, is_awaited: left > 0 };
    }

    /// The tenths after which a line is shown.
    fn shown(lines: &[Option<String>]) -> Vec<usize> {
        (1..=lines.len()).filter(|tenth| lines[tenth - 1].is_some()).collect()
    }

    fn once(tenth: u64, bytes: u64) -> u64 {
        if tenth == 1 { bytes } else { 0 }
    }

    #[test]
    fn a_long_copy_is_shown_from_its_first_second_to_its_end_and_a_short_one_never() {
        let upload = |bytes| play(80, |tenth, all| advance(&mut all.up, once(tenth, bytes), MIB));
        let long = upload(50 * MIB);
        assert_eq!(shown(&long), Vec::from_iter(10..50));
        assert_eq!(
            long[19].as_deref(),
            Some("uploading: 20.0 MiB of 50.0 MiB, 10.0 MiB/s, 3 s left")
        );
        assert_eq!(shown(&upload(19 * MIB)), [0; 0]);
    }

    #[test]
    fn a_copy_is_not_shown_while_it_waits_for_a_kernel_but_is_beside_other_work() {
        let lines = play(200, |tenth, all| {
            advance(
                &mut all.down,
                once(tenth, 9000 * MIB),
                if (51..=100).contains(&tenth) { MIB } else { 0 },
            );
            advance(&mut all.up, 64, 64);
            all.kernels += 100;
        });
        assert_eq!(shown(&lines), Vec::from_iter(60..130));
        assert!(lines[99].as_ref().unwrap().ends_with("of 8.8 GiB, 10.0 MiB/s, 15 min left"));
    }

    #[test]
    fn tensors_or_modules_one_after_another_are_one_transfer() {
        let series = |kernels, pick: fn(&mut Transfers) -> &mut Tally| {
            play(100, |tenth, all| {
                let asked = if tenth <= 60 && tenth % 3 == 1 { 3 * MIB } else { 0 };
                advance(pick(all), asked, MIB);
                all.kernels += if asked > 0 { kernels } else { 0 };
            })
        };
        let tensors = series(1, |all| &mut all.up);
        assert_eq!(shown(&tensors), Vec::from_iter(20..65));
        assert_eq!(tensors[49].as_deref(), Some("uploading: 50.0 MiB so far, 10.0 MiB/s"));
        let modules = series(100, |all| &mut all.code);
        assert_eq!(modules[49].as_deref(), Some("sending code: 50.0 MiB so far, 10.0 MiB/s"));

        let large = play(60, |tenth, all| advance(&mut all.up, once(tenth % 30, 30 * MIB), MIB));
        let words = "uploading: 35.0 MiB of 60.0 MiB or more, 10.0 MiB/s, 3 s or more left";
        assert_eq!(large[34].as_deref(), Some(words));
    }

    #[test]
    fn a_loop_that_computes_polls_or_seldom_copies_shows_nothing() {
        let loops: [fn(u64, &mut Transfers); 4] = [
            |tenth, all| {
                advance(&mut all.up, MIB + once(tenth, MIB), MIB);
                all.kernels += 300;
            },
            |tenth, all| {
                advance(&mut all.up, MIB + once(tenth, MIB), MIB);
                advance(&mut all.down, MIB + once(tenth, MIB), MIB);
            },
            |tenth, all| advance(&mut all.down, 400 + once(tenth, 4), 400),
            |tenth, all| advance(&mut all.up, once(tenth % 4, 2 * MIB), MIB),
        ];
        for step in loops {
            assert_eq!(shown(&play(600, step)), [0; 0]);
        }
    }
}
