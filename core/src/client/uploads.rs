//! Data up: fetched from processes a little ahead, and packed into records as slots come free.
//!
//! The uploads of a queue form one stream of bytes, and a record carries a stretch of one stream.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use super::processes::{ProcessId, Processes};
use super::transfers::Meter;
use crate::bulk::Bulk;
use crate::credit::Credit;
use crate::device::{DeviceAddr, GpuId};
use crate::failure::{Failure, Violation, ensure};
use crate::limits::{PIECE_BYTES, QUEUES};
use crate::params::SessionParams;
use crate::program::{Notice, TransferId};
use crate::record::{COPY_ALIGNMENT, HEAD_BYTES, Header, QueueId};
use crate::restart::Generation;

/// Each queue holds this much beyond two records, fetched or asked for.
const FETCH_AHEAD_BYTES: usize = 4 << 20;

/// Stands in for the data of a process that has gone, whose commands were already sent.
static ZEROS: [u8; PIECE_BYTES] = [0; PIECE_BYTES];

/// The content of one record, not yet copied into it. A sender keeps one for all its records.
#[derive(Default)]
pub struct RecordContent {
    header: Header,
    messages: Vec<u8>,
    pieces: Vec<Bulk>,
}

impl RecordContent {
    /// Whether the record will be cover.
    pub fn is_empty(&self) -> bool {
        self.header.is_cover()
    }

    /// Moves it into a record's body, and returns the header for it.
    pub fn write(&mut self, record: &mut [u8]) -> Header {
        let mut room = &mut record[HEAD_BYTES..][..self.header.used as usize];
        room[..self.messages.len()].copy_from_slice(&self.messages);
        self.messages.clear();
        for piece in self.pieces.drain(..) {
            let (place, rest) = room.split_at_mut(padded(piece.len()).min(room.len()));
            place[..piece.len()].copy_from_slice(&piece);
            place[piece.len()..].fill(0);
            room = rest;
        }
        std::mem::take(&mut self.header)
    }

    pub(super) fn set_generation(&mut self, generation: Generation) {
        self.header.generation = generation;
    }

    pub(super) fn bytes(&self) -> u64 {
        self.header.used.into()
    }

    /// Its bytes of data, without their padding.
    pub(super) fn data_bytes(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.len() as u64).sum()
    }

    pub(super) fn set_messages(&mut self, bytes: &[u8]) {
        self.header.used = bytes.len() as u32;
        bytes.clone_into(&mut self.messages);
    }
}

pub(super) struct Uploads {
    gpu: GpuId,
    queues: [UploadQueue; QUEUES],
    /// For each process, the pieces that it has been asked for, and their sizes.
    asked: BTreeMap<ProcessId, VecDeque<(Asked, usize)>>,
    slots: Credit,
    capacity: usize,
    turn: QueueId,
    pub(super) meter: Meter,
}

/// Where a piece goes when it comes.
enum Asked {
    /// To the place with this number in a queue, for an upload that starts at this address.
    Queued(QueueId, u64, DeviceAddr),
    /// To be looked up among the [kept](super::keep) ones.
    Kept(TransferId),
}

/// What is left of an upload.
pub(super) enum Upload {
    /// It starts at this address, and a process has these many bytes.
    Transfer(ProcessId, TransferId, DeviceAddr, u64),
    /// They are in hand: from a GPU of another server or a rank's buffer, or a piece that was not kept.
    Relayed(Bytes),
}

#[derive(Default)]
struct UploadQueue {
    unasked: VecDeque<Upload>,
    /// `None` until its process has answered.
    pieces: VecDeque<Option<Bulk>>,
    /// The number of the first of those.
    first_piece: u64,
    /// Their sizes, padded.
    held_bytes: usize,
    /// Bytes of the stream that have gone into records.
    offset: u64,
}

impl Uploads {
    pub(super) fn new(params: &SessionParams, gpu: GpuId) -> Self {
        let lane = params.schedule.up;
        let (queues, asked, turn, meter) = Default::default();
        Self {
            gpu,
            queues,
            asked,
            slots: Credit::slots(lane.window),
            capacity: lane.record as usize,
            turn,
            meter,
        }
    }

    pub(super) fn expect(&mut self, queue: QueueId, upload: Upload) {
        match &upload {
            &Upload::Transfer(process, _, _, bytes) => self.meter.begin(Some(process), bytes),
            Upload::Relayed(bytes) => self.meter.begin(None, bytes.len() as u64),
        }
        self.queues[queue.index()].unasked.push_back(upload);
    }

    /// Asks for as much as there is room for.
    pub(super) fn fetch(&mut self, processes: &mut Processes) {
        for (id, queue) in QueueId::all().zip(&mut self.queues) {
            while queue.held_bytes < 2 * self.capacity + FETCH_AHEAD_BYTES {
                let (process, transfer, to, left) = match queue.unasked.front_mut() {
                    None => break,
                    Some(Upload::Transfer(process, transfer, to, left)) => {
                        (process, transfer, to, left)
                    }
                    Some(Upload::Relayed(bytes)) => {
                        queue.held_bytes += padded(bytes.len());
                        queue.pieces.push_back(Some(std::mem::take(bytes).into()));
                        queue.unasked.pop_front();
                        continue;
                    }
                };
                let len = (*left).min(PIECE_BYTES as u64) as usize;
                let live = processes.is_live(*process);
                if live {
                    processes.tell(*process, Notice::Fetch(self.gpu, *transfer, len as u32));
                    let number = queue.first_piece + queue.pieces.len() as u64;
                    self.asked
                        .entry(*process)
                        .or_default()
                        .push_back((Asked::Queued(id, number, *to), len));
                }
                queue.pieces.push_back((!live).then(|| ZEROS[..len].into()));
                queue.held_bytes += padded(len);
                *left -= len as u64;
                queue.unasked.pop_front_if(|upload| matches!(upload, Upload::Transfer(.., 0)));
            }
        }
    }

    /// Asks for a piece that [`supply`](Self::supply) will hand back. A process answers in order, so
    /// these take their turn among the others.
    pub(super) fn ask_for_keep(
        &mut self,
        (process, transfer): (ProcessId, TransferId),
        len: usize,
        processes: &mut Processes,
    ) {
        processes.tell(process, Notice::Fetch(self.gpu, transfer, len as u32));
        self.asked.entry(process).or_default().push_back((Asked::Kept(transfer), len));
    }

    /// The bytes that have left for a queue.
    pub(super) fn sent(&self, queue: QueueId) -> u64 {
        self.queues[queue.index()].offset
    }

    /// Whether a queue has taken in all that it was told to expect.
    pub(super) fn has_room(&self, queue: QueueId) -> bool {
        self.queues[queue.index()].unasked.is_empty()
    }

    pub(super) fn supply(
        &mut self,
        process: ProcessId,
        bytes: Bulk,
    ) -> Result<Option<(TransferId, Bulk)>, Failure> {
        let asked = self
            .asked
            .get_mut(&process)
            .and_then(|asked| asked.pop_front_if(|(_, len)| *len == bytes.len()));
        match asked.ok_or(Violation::UnaskedUpload)?.0 {
            Asked::Queued(queue, number, _) => self.queues[queue.index()].place(number, bytes),
            Asked::Kept(transfer) => return Ok(Some((transfer, bytes))),
        }
        Ok(None)
    }

    /// Has zeros stand for what a process has yet to supply. Gives the address of each such upload.
    pub(super) fn abandon(&mut self, process: ProcessId) -> Vec<DeviceAddr> {
        self.meter.abandon(process);
        let unasked = self.queues.iter().flat_map(|queue| &queue.unasked);
        let own = unasked.filter_map(|upload| match *upload {
            Upload::Transfer(owner, _, to, _) if owner == process => Some(to),
            _ => None,
        });
        let mut zeroed: Vec<_> = own.collect();
        for (asked, len) in self.asked.remove(&process).unwrap_or_default() {
            if let Asked::Queued(queue, number, to) = asked {
                self.queues[queue.index()].place(number, ZEROS[..len].into());
                zeroed.push(to);
            }
        }
        zeroed
    }

    /// The next queue that has data ready and can have a slot.
    pub(super) fn next_queue(&self) -> Option<QueueId> {
        self.turn.round().find(|&id| self.queues[id.index()].is_ready() && self.slots.allows(id, 1))
    }

    /// Takes as much of that queue's data as is ready and fits.
    pub(super) fn take_record(&mut self, processes: &mut Processes, content: &mut RecordContent) {
        let Some(id) = self.next_queue().filter(|&id| self.slots.take(id, 1)) else { return };
        let queue = &mut self.queues[id.index()];
        let mut used = 0;
        while used < self.capacity {
            let Some(Some(piece)) = queue.pieces.front_mut() else { break };
            let part = piece.split_to(piece.len().min(self.capacity - used));
            if piece.is_empty() {
                queue.pieces.pop_front();
                queue.first_piece += 1;
            }
            used += padded(part.len());
            content.pieces.push(part);
        }
        content.header =
            Header { used: used as u32, queue: id, offset: queue.offset, ..Header::default() };
        queue.offset += used as u64;
        queue.held_bytes -= used;
        self.turn = id;
        self.fetch(processes);
    }

    /// Takes back the slots that were freed between two reports.
    pub(super) fn free(
        &mut self,
        before: &[u64; QUEUES],
        now: &[u64; QUEUES],
    ) -> Result<(), Failure> {
        for queue in QueueId::all() {
            let newly = now[queue.index()].wrapping_sub(before[queue.index()]);
            ensure(newly <= self.slots.held(queue), Violation::FreedUnfilled)?;
            self.slots.give_back(queue, newly);
        }
        Ok(())
    }
}

impl UploadQueue {
    fn is_ready(&self) -> bool {
        matches!(self.pieces.front(), Some(Some(_)))
    }

    fn place(&mut self, number: u64, bytes: Bulk) {
        self.pieces[(number - self.first_piece) as usize] = Some(bytes);
    }
}

fn padded(len: usize) -> usize {
    len.next_multiple_of(COPY_ALIGNMENT as usize)
}
