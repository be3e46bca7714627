//! Large uploads under `--keep`: each piece is looked up by its content, and sent only if it is new.
//!
//! Such an upload becomes many commands, which are known only as its pieces come from the process. It is
//! *open* until the last has been sent. Meanwhile it counts as in flight, with the command [`OPEN`],
//! and nothing is sent that must follow it.

use std::collections::VecDeque;

use bytes::Bytes;

use super::kept::{Found, Kept};
use super::processes::{ProcessId, Processes};
use super::queues::Queues;
use super::uploads::{Upload, Uploads};
use crate::arena::Arena;
use crate::bulk::Bulk;
use crate::device::{DeviceAddr, Region};
use crate::limits::PIECE_BYTES;
use crate::message::Command;
use crate::program::{GpuOp, StreamId, TransferId};
use crate::record::QueueId;
use crate::store::Digest;

/// Stands for the last command of an open upload. No queue ever completes it.
pub(super) const OPEN: u64 = u64::MAX;

/// A smaller upload is mostly an input, and takes little of the wire.
const SMALLEST_BYTES: u64 = 32 << 10;
/// The pieces of one upload that are fetched or asked for.
const PIECES_AHEAD: usize = 16;
/// Any more are sent as without `--keep`.
const OPEN_UPLOADS: usize = 32;

pub(super) struct Keep {
    pub(super) kept: Kept,
    open: Vec<OpenUpload>,
}

/// The parts of a GPU's state that its kept uploads use.
pub(super) struct Means<'a> {
    pub(super) arena: &'a mut Arena<ProcessId>,
    pub(super) queues: &'a mut Queues,
    pub(super) uploads: &'a mut Uploads,
    pub(super) processes: &'a mut Processes,
}

/// An upload that is no longer open, and the last command that it sent, or zero.
pub(super) struct Closed {
    pub(super) stream: (ProcessId, StreamId),
    pub(super) command: u64,
}

struct OpenUpload {
    stream: (ProcessId, StreamId),
    transfer: TransferId,
    queue: QueueId,
    /// Where the next piece goes.
    to: DeviceAddr,
    unasked_bytes: u64,
    /// The pieces that have been asked for and have yet to come, and those that have come.
    awaited: usize,
    pieces: VecDeque<(Digest, Bulk)>,
    /// The copy out of the area that must follow a new piece's upload, until the queue has credit.
    owed: Option<GpuOp>,
    command: u64,
}

impl Keep {
    pub(super) fn new(kept: Kept) -> Self {
        Self { kept, open: Vec::new() }
    }

    /// Takes an upload whose turn has come in a queue, if it is of the kind that is kept.
    pub(super) fn open(
        &mut self,
        stream: (ProcessId, StreamId),
        queue: QueueId,
        (transfer, to): (TransferId, Region),
    ) -> bool {
        let bytes = to.bytes();
        let is_unbroken = to.span().is_some_and(|span| span.len == bytes);
        let is_wanted = bytes >= SMALLEST_BYTES && is_unbroken && !stream.1.is_urgent();
        let opens = is_wanted && self.open.len() < OPEN_UPLOADS && self.kept.borrowed_bytes() > 0;
        self.open.extend(opens.then(|| OpenUpload {
            stream,
            transfer,
            queue,
            to: to.addr,
            unasked_bytes: bytes,
            awaited: 0,
            pieces: VecDeque::new(),
            owed: None,
            command: 0,
        }));
        opens
    }

    /// Whether an upload has more commands to send to a queue.
    pub(super) fn is_open_in(&self, queue: QueueId) -> bool {
        self.open.iter().any(|upload| upload.queue == queue)
    }

    /// Takes the next piece of an upload.
    pub(super) fn supply(&mut self, process: ProcessId, transfer: TransferId, bytes: Bulk) {
        let is_it = |it: &&mut OpenUpload| {
            (it.stream.0, it.transfer) == (process, transfer) && it.awaited > 0
        };
        if let Some(upload) = self.open.iter_mut().find(is_it) {
            upload.awaited -= 1;
            upload.pieces.push_back((self.kept.digest(&bytes), bytes));
        }
    }

    /// Ends a process's uploads where they are.
    pub(super) fn abandon(&mut self, process: ProcessId) {
        for upload in self.open.iter_mut().filter(|upload| upload.stream.0 == process) {
            upload.unasked_bytes = 0;
            upload.awaited = 0;
            upload.pieces.clear();
            upload.owed = None;
        }
    }

    /// Gives each open upload one turn, while there is room. Says whether any moved.
    pub(super) fn dispatch(&mut self, means: &mut Means<'_>) -> bool {
        let mut moved = false;
        for upload in &mut self.open {
            moved |= means.queues.has_room() && upload.send(&mut self.kept, means);
            upload.fetch(means);
        }
        if self.open.iter().all(|upload| upload.owed.is_none()) {
            let was_shrinking = self.kept.is_shrinking();
            self.kept.settle(means.arena, means.queues);
            moved |= was_shrinking && !self.kept.is_shrinking();
        }
        // Room can run out before the last has had its turn.
        let turns = usize::from(moved).min(self.open.len());
        self.open.rotate_left(turns);
        moved
    }

    /// Takes an upload that has sent its last command.
    pub(super) fn close(&mut self) -> Option<Closed> {
        let is_sent = |it: &OpenUpload| {
            it.unasked_bytes == 0 && it.awaited == 0 && it.pieces.is_empty() && it.owed.is_none()
        };
        let index = self.open.iter().position(is_sent)?;
        let OpenUpload { stream, command, .. } = self.open.remove(index);
        Some(Closed { stream, command })
    }
}

impl OpenUpload {
    fn fetch(&mut self, means: &mut Means<'_>) {
        while self.unasked_bytes > 0 && self.awaited + self.pieces.len() < PIECES_AHEAD {
            let len = self.unasked_bytes.min(PIECE_BYTES as u64);
            means.uploads.ask_for_keep(
                (self.stream.0, self.transfer),
                len as usize,
                means.processes,
            );
            self.unasked_bytes -= len;
            self.awaited += 1;
        }
    }

    /// Sends the next command, if it is known and may go. Says whether it did.
    fn send(&mut self, kept: &mut Kept, means: &mut Means<'_>) -> bool {
        let Means { arena, queues, uploads, .. } = means;
        let queue = self.queue;
        if let Some(copy) = &self.owed {
            let Some(command) = queues.send(queue, Command::Gpu(copy.clone())) else {
                return false;
            };
            kept.note_use((queue, command));
            self.owed = None;
            self.command = command;
            return true;
        }
        let Some((digest, bytes)) = self.pieces.front().filter(|_| kept.is_ready()) else {
            return false;
        };
        let len = bytes.len() as u64;
        let to = Region::linear(self.to, len);
        let found = kept.find((*digest, bytes.len()), (queue, queues), arena);
        if let Found::At(addr) = found {
            self.owed = Some(GpuOp::Copy { from: Region::linear(addr, len), to });
        } else {
            // A new piece goes to the area first. At its destination the program could change it.
            let room = if let Found::RoomAt(addr) = found { Some(addr) } else { None };
            let first = room.map_or(to, |addr| Region::linear(addr, len));
            let sent = uploads.has_room(queue).then(|| queues.send(queue, Command::Upload(first)));
            let Some(command) = sent.flatten() else { return false };
            if room.is_some() {
                kept.add((*digest, bytes), (queue, command), queues);
                self.owed = Some(GpuOp::Copy { from: first, to });
            }
            uploads.expect(queue, Upload::Relayed(Bytes::copy_from_slice(bytes)));
            uploads.fetch(means.processes);
            self.command = command;
        }
        uploads.meter.withdraw(self.stream.0, len);
        self.to = self.to.offset(len);
        self.pieces.pop_front();
        true
    }
}
