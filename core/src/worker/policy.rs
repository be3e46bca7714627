//! All that the session's parameters decide for a padded bus. The worker's parts ask a [`Policy`].

use crate::device::Direction;
use crate::message::{Command, Instruction};
use crate::params::{Connection, Flow, Mode, SessionParams};
use crate::program::GpuOp;

/// A tick takes the bytes of one full record of commands, since more would overrun its time slot. They
/// may come in this many records, since small ones arrive in a burst after a loss.
const RECORDS_PER_TICK: usize = 16;
/// A tick reads this many instructions, and some more for each submission of its batch. Reading
/// still more would delay the batch.
const INSTRUCTIONS_PER_TICK: usize = 64;
const INSTRUCTIONS_PER_SUBMISSION: usize = 4;
/// A few bytes on the wire can stand for a launch with many arguments, which take time to copy. So
/// it counts as one more instruction for each of these.
const ARGUMENT_BYTES_PER_INSTRUCTION: usize = 1 << 10;
/// Copying a smaller record takes less time than waking a thread to do it.
const COPY_THREAD_BYTES: usize = 128 << 10;
/// Nor has the worker time to copy more than this for each microsecond of a flow's period.
const COPIED_BYTES_PER_MICRO: u128 = 200;

/// How the worker behaves in one session.
#[derive(Clone, Copy)]
pub(super) struct Policy {
    /// Whether the GPU seals what crosses the bus. If not, plain copies take the cipher's place.
    pub(super) encrypts_bus: bool,
    /// Whether a download may be sealed before it is known to be complete. See `staging`.
    pub(super) speculates: bool,
    pub(super) read_limit: ReadLimit,
    /// The most submissions in one batch.
    pub(super) batch_size: usize,
}

/// How much of the client's commands is read at a time.
#[derive(Clone, Copy)]
pub(super) struct ReadLimit {
    pub(super) instructions: usize,
    pub(super) records: usize,
    pub(super) bytes: usize,
}

impl Policy {
    pub(super) fn new(params: &SessionParams) -> Self {
        let schedule = &params.schedule;
        let batch_size = schedule.launches as usize;
        Self {
            encrypts_bus: params.mode == Mode::Encrypted,
            speculates: schedule.is_in_step(),
            read_limit: ReadLimit {
                instructions: INSTRUCTIONS_PER_TICK + INSTRUCTIONS_PER_SUBMISSION * batch_size,
                records: RECORDS_PER_TICK,
                bytes: schedule.commands.record as usize,
            },
            batch_size,
        }
    }
}

impl ReadLimit {
    /// The client gets no more credit until the worker reports, so reading ends even with no limit.
    pub(super) const NONE: Self =
        Self { instructions: usize::MAX, records: usize::MAX, bytes: usize::MAX };

    /// Takes an instruction off the limit.
    pub(super) fn charge(&mut self, instruction: &Instruction) {
        let arguments = match instruction {
            Instruction::Enqueue(_, Command::Gpu(GpuOp::Launch(launch))) => launch.args.len(),
            _ => 0,
        };
        let count = 1 + arguments / ARGUMENT_BYTES_PER_INSTRUCTION;
        self.instructions = self.instructions.saturating_sub(count);
    }
}

/// Whether a thread of its own copies a flow's records between their ring and pinned memory. Only
/// large records of the client's data have one, and only where the worker has a timetable to keep.
pub fn has_copy_thread(params: &SessionParams, flow: &Flow) -> bool {
    let is_client_data = matches!(flow.connection, Connection::Data(_));
    let is_dense = flow.capacity as u128 > flow.period().as_micros() * COPIED_BYTES_PER_MICRO;
    is_client_data && params.mode.pads_bus() && (flow.capacity >= COPY_THREAD_BYTES || is_dense)
}

/// Whether the worker makes new filler for a flow in each tick, so that it looks like ciphertext.
/// A peer channel needs none, since the other GPU seals cover.
pub(super) fn renews_filler(params: &SessionParams, flow: &Flow) -> bool {
    let is_from_client =
        matches!(flow.connection, Connection::Data(_)) && flow.direction == Direction::Up;
    is_from_client && flow.reaches_gpu() && !has_copy_thread(params, flow)
}
