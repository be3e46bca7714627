//! Shares a bounded resource among queues so that none can starve another.

use crate::limits::QUEUES;
use crate::record::QueueId;

/// Each queue is sure of some, and all compete for the rest.
#[derive(Clone, Debug)]
pub(crate) struct Credit {
    held: [u64; QUEUES],
    assured: u64,
    shared: u64,
}

impl Credit {
    pub(crate) fn new(assured: u64, shared: u64) -> Self {
        Self { held: [0; QUEUES], assured, shared }
    }

    /// For the slots of a data lane with this window.
    pub(crate) fn slots(window: u32) -> Self {
        Self::new(1, window.into())
    }

    /// The most that can be held at once.
    pub(crate) fn total(&self) -> u64 {
        self.assured * QUEUES as u64 + self.shared
    }

    pub(crate) fn held(&self, queue: QueueId) -> u64 {
        self.held[queue.index()]
    }

    pub(crate) fn allows(&self, queue: QueueId, amount: u64) -> bool {
        let wanted =
            QueueId::all().map(|other| self.held(other) + if other == queue { amount } else { 0 });
        wanted.map(|wanted| wanted.saturating_sub(self.assured)).sum::<u64>() <= self.shared
    }

    /// Takes all of `amount` or nothing.
    #[must_use]
    pub(crate) fn take(&mut self, queue: QueueId, amount: u64) -> bool {
        let allowed = self.allows(queue, amount);
        self.held[queue.index()] += if allowed { amount } else { 0 };
        allowed
    }

    pub(crate) fn give_back(&mut self, queue: QueueId, amount: u64) {
        self.held[queue.index()] -= amount;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_queue_leaves_the_others_their_share() {
        let mut credit = Credit::new(2, 5);
        let greedy = QueueId::default();
        assert!(credit.take(greedy, 7) && !credit.take(greedy, 1));
        for queue in QueueId::all().skip(1) {
            assert!(credit.take(queue, 2) && !credit.take(queue, 1));
        }
        assert_eq!(QueueId::all().map(|queue| credit.held(queue)).sum::<u64>(), credit.total());
        credit.give_back(greedy, 1);
        assert!(credit.take(QueueId::try_from(3).unwrap(), 1) && !credit.take(greedy, 1));
    }
}
