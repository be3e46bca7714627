//! The host buffers and the rest that a direct worker's device is opened with.

use super::driver_queues::{FENCES, TIMED_FENCES};
use crate::console;
use crate::credit::Credit;
use crate::device::{HostBuffer, Queue, SCRATCH_BYTES, Setup};
use crate::params::SessionParams;
use crate::record::QueueId;

/// Where the queues' scratch memory starts in the private memory.
pub(super) const SCRATCH: u64 = console::BYTES.next_multiple_of(256);

pub(super) struct Layout {
    pub(super) setup: Setup,
    pub(super) up: Slots,
    pub(super) down: Slots,
    /// For each peer channel, the slots that it receives into and those that it sends from.
    pub(super) peers: Vec<[Vec<HostBuffer>; 2]>,
}

/// The free slots of one direction, which the queues share. Each holds one record.
pub(super) struct Slots {
    free: Vec<HostBuffer>,
    credit: Credit,
}

impl Layout {
    pub(super) fn new(params: &SessionParams) -> Self {
        let mut host_buffers = Vec::new();
        let mut buffers = |count: u64, bytes: u32| -> Vec<_> {
            let first = host_buffers.len();
            host_buffers.resize(first + count as usize, bytes as usize);
            (first..host_buffers.len()).map(|index| HostBuffer(index as u32)).collect()
        };
        let schedule = &params.schedule;
        let [up, down] = [schedule.up, schedule.down].map(|lane| {
            let credit = Credit::slots(lane.window);
            Slots { free: buffers(credit.total(), lane.record), credit }
        });
        let per_peer = params.peer_channel_credit().total();
        let for_peer = |_| [(); 2].map(|()| buffers(per_peer, schedule.peers.record));
        let peers = params.peer_channels().map(for_peer).collect();
        let setup = Setup {
            private_bytes: SCRATCH + SCRATCH_BYTES * Queue::COUNT as u64,
            has_console: true,
            reserved_units: Some(0),
            is_direct: true,
            host_buffers,
            fences: FENCES,
            timed_fences: TIMED_FENCES,
            ..Setup::default()
        };
        Self { setup, up, down, peers }
    }
}

impl Slots {
    pub(super) fn take(&mut self, queue: QueueId) -> Option<HostBuffer> {
        self.credit.take(queue, 1).then(|| self.free.pop().expect("there is a slot for all credit"))
    }

    pub(super) fn give_back(&mut self, queue: QueueId, slot: HostBuffer) {
        self.credit.give_back(queue, 1);
        self.free.push(slot);
    }
}
