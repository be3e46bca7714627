//! Tells an overloaded path from one that is only lossy, jittery, stalled or newly longer.
//!
//! Overload is a queue that grows, or loss that comes with a queue. Delay that has stopped rising
//! and costs no packets is taken for the route's own.

use arrayvec::ArrayVec;

use super::epoch::Epoch;

/// A queue that is worth acting on even with no loss. It is more than jitter can feign.
pub(super) const LONG_QUEUE: f64 = 0.03;
/// The least that counts as a queue at all.
const SHORT_QUEUE: f64 = 0.002;
/// Loss that counts even with no queue, as under a policer.
const HEAVY_LOSS: f64 = 0.1;
/// The epochs in a row that must show trouble. They outlast a stall of 300 ms.
const STREAK: usize = 5;
/// As many when they have stalls in them.
const STALLED_STREAK: usize = 20;
/// The epochs over which a slow rise of the delay is looked for.
const SPAN: u32 = 10;
/// More than clocks drift apart, in seconds a second.
const DRIFT: f64 = 300e-6;

/// What the last epochs say of the path.
#[derive(Clone, Debug)]
pub(super) struct Path {
    /// The newest is last. Each has its queue.
    recent: ArrayVec<(Epoch, f64), STREAK>,
    /// The delays with no queue.
    base_delay: f64,
    base_round_trip: f64,
    first_round_trip: Option<f64>,
    /// How much an epoch's least delay varies by chance.
    noise: f64,
    /// The share of packets that is lost with no queue.
    usual_loss: f64,
    epochs: u32,
    /// The epochs in a row that have shown trouble, and those of them that had no stall.
    troubled: usize,
    troubled_without_stall: usize,
    span: Span,
}

/// The least delays of the last `SPAN` epochs or fewer.
#[derive(Clone, Copy, Debug)]
struct Span {
    epochs: u32,
    delay: f64,
    round_trip: f64,
    earlier_delay: f64,
    /// The spans in a row that had more delay than the one before.
    rises: u32,
}

impl Path {
    pub(super) fn new() -> Self {
        Self {
            recent: ArrayVec::new(),
            base_delay: f64::INFINITY,
            base_round_trip: f64::INFINITY,
            first_round_trip: None,
            noise: 0.001,
            usual_loss: 0.0,
            epochs: 0,
            troubled: 0,
            troubled_without_stall: 0,
            span: Span::after(f64::INFINITY, 0),
        }
    }

    /// `steady` is whether the rate is being left alone, so that what lasts can be taken as usual.
    pub(super) fn add(&mut self, epoch: Epoch, steady: bool) {
        self.epochs = self.epochs.saturating_add(1);
        // Where jitter keeps packets in order, each waits for the slowest before it. So the first
        // few are quicker than any will be again. A delay that has risen with no jitter is a queue.
        if self.epochs == 2 {
            let jitter = epoch.jitter.unwrap_or(self.noise);
            self.base_delay += 30.0 * (jitter - 0.0004).max(0.0);
            self.noise = self.noise.min(jitter);
        }
        self.base_delay = (self.base_delay + DRIFT * epoch.arriving).min(epoch.delay);
        self.base_round_trip = self.base_round_trip.min(epoch.round_trip);
        self.first_round_trip.get_or_insert(epoch.round_trip);
        // One way alone is misled by the peer's clock, and the round trip by a queue on the way back.
        let queue = (epoch.delay - self.base_delay).min(epoch.round_trip - self.base_round_trip);

        if let [.., (older, _), (old, _)] = self.recent[..] {
            // The second difference ignores steady growth, and the limit ignores a single step.
            let bend = (epoch.delay - 2.0 * old.delay + older.delay).abs() / 2.0;
            self.noise += (bend.min(3.0 * self.noise + 0.0002) - self.noise) / 12.0;
        }
        if self.recent.is_full() {
            self.recent.remove(0);
        }
        self.recent.push((epoch, queue));

        let loss = epoch.lost / epoch.packets;
        let queued = queue > self.short_queue();
        if steady && !queued && !epoch.stalled {
            let weight = f64::from(self.epochs.min(30));
            self.usual_loss += (loss.min(HEAVY_LOSS) - self.usual_loss) / weight;
        }
        let queue_drops = queued && loss > self.usual_loss;
        if queue > LONG_QUEUE || queue_drops || loss > HEAVY_LOSS {
            self.troubled += 1;
            self.troubled_without_stall += usize::from(!epoch.stalled);
        } else {
            self.forget_trouble();
        }
        self.follow_route(epoch, steady);
    }

    /// Starts afresh after a change of rate.
    pub(super) fn forget_trouble(&mut self) {
        self.troubled = 0;
        self.troubled_without_stall = 0;
    }

    /// Takes the present delay for the route's own.
    pub(super) fn accept_delay(&mut self) {
        if let Some((epoch, _)) = self.recent.last() {
            self.base_delay = epoch.delay;
            self.base_round_trip = epoch.round_trip;
        }
    }

    /// How long the last epoch's packets waited in queues, at least.
    pub(super) fn queue(&self) -> f64 {
        self.recent.last().map_or(0.0, |&(_, queue)| queue)
    }

    /// With no queue.
    pub(super) fn round_trip(&self) -> f64 {
        self.base_round_trip
    }

    /// Whether there is no queue now, and none was taken for the route at the start.
    pub(super) fn is_calm(&self) -> bool {
        let at_start = self.first_round_trip.map_or(0.0, |first| first - self.base_round_trip);
        self.queue().max(at_start) <= self.short_queue()
    }

    /// The least queue that can be told from noise.
    pub(super) fn short_queue(&self) -> f64 {
        SHORT_QUEUE + 3.0 * self.noise
    }

    /// The rate at which the last few epochs arrived, or would have but for the usual loss.
    pub(super) fn delivered(&self, epochs: usize) -> f64 {
        let time = self.sum(epochs, |epoch| epoch.arriving).max(1e-3);
        self.sum(epochs, Epoch::delivered_bits) / time / (1.0 - self.usual_loss)
    }

    /// Whether the path has been given more than it carries, while we meant to send at `rate`.
    pub(super) fn is_overloaded(&self, rate: f64) -> bool {
        if !self.is_troubled() {
            return false;
        }
        let queue = self.queue();
        let growing = |pair: &[(Epoch, f64)]| pair[1].1 - pair[0].1 > 0.0005 + self.noise / 2.0;
        let creeping = self.span.rises >= 8;
        // Over TCP a full buffer holds the sender up. With no queue, it is merely late.
        let held_up =
            self.sum(STREAK, |it| it.bits) < 0.85 * rate * self.sum(STREAK, |it| it.sending);
        self.loses_heavily()
            || (queue > self.short_queue() && self.loses_more(STREAK))
            || (queue > LONG_QUEUE && (self.recent.windows(2).all(growing) || creeping || held_up))
    }

    /// Whether it carries far less than `rate`, which is more than a rival's queue can explain.
    pub(super) fn is_swamped(&self, rate: f64) -> bool {
        let lasting = self.troubled >= 2 * STREAK;
        self.is_troubled()
            && lasting
            && (self.loses_heavily() || self.delivered(STREAK) < 0.75 * rate)
    }

    /// Whether the last few epochs lost more than is usual, beyond chance.
    pub(super) fn loses_more(&self, epochs: usize) -> bool {
        self.loses_over(1.3 * self.usual_loss + 0.0005, epochs)
    }

    fn loses_heavily(&self) -> bool {
        self.loses_over(HEAVY_LOSS, STREAK)
    }

    fn loses_over(&self, share: f64, epochs: usize) -> bool {
        let expected = share * self.sum(epochs, |epoch| epoch.packets);
        self.sum(epochs, |epoch| epoch.lost) > expected + 3.0 * expected.sqrt()
    }

    fn is_troubled(&self) -> bool {
        self.troubled_without_stall >= STREAK || self.troubled >= STALLED_STREAK
    }

    fn sum(&self, epochs: usize, part: impl Fn(&Epoch) -> f64) -> f64 {
        self.recent.iter().rev().take(epochs).map(|(epoch, _)| part(epoch)).sum()
    }

    /// Raises the base delays to a delay that has stopped rising.
    fn follow_route(&mut self, epoch: Epoch, steady: bool) {
        self.span.epochs += 1;
        self.span.delay = self.span.delay.min(epoch.delay);
        self.span.round_trip = self.span.round_trip.min(epoch.round_trip);
        if !steady {
            self.span = Span::after(f64::NEG_INFINITY, 0);
        } else if self.span.epochs == SPAN {
            let span = self.span;
            let rising = span.delay > span.earlier_delay + DRIFT;
            // A short queue that stays may be a rival's, and loss will show that unless loss is usual.
            let matters = self.queue() > LONG_QUEUE / 2.0 || self.usual_loss > 0.001;
            if matters && !rising && !self.loses_more(STREAK) {
                self.base_delay = span.delay;
                self.base_round_trip = span.round_trip;
            }
            self.span = Span::after(span.delay, if rising { span.rises + 1 } else { 0 });
        }
    }
}

impl Span {
    fn after(earlier_delay: f64, rises: u32) -> Self {
        Self { epochs: 0, delay: f64::INFINITY, round_trip: f64::INFINITY, earlier_delay, rises }
    }
}
