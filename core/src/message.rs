//! What the client and the worker say to each other on the command lane.

use arrayvec::ArrayVec;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::cached_graph::{CachedGraphId, Part, Shape, part_cost, work_in};
use crate::codec::{LaunchDecoder, LaunchEncoder, Outbox, decode, encoded_len};
use crate::credit::Credit;
use crate::device::{ModuleId, ModuleInfo, PageMove, Region};
use crate::failure::{Failure, LoadError, Violation};
use crate::limits::{ARGUMENT_BYTES, DATA_CONNECTIONS, QUEUES};
use crate::loading::{Preloaded, RoundStart};
use crate::monitor::Readings;
use crate::params::{Connection, PeerChannel, SessionParams};
use crate::program::GpuOp;
use crate::record::QueueId;
use crate::store::{Entry, Kind, Place};

/// A message from the client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Instruction {
    /// Appends a command to a queue. The commands of each queue are numbered from one.
    Enqueue(QueueId, Command),
    /// A part of a code object, and its offset in the server's workspace.
    Code(u64, Bytes),
    /// Loads code from there, under a number that is not in use.
    Load(ModuleId, Place),
    /// The client has room again for all of this many records of a connection.
    Released(Connection, u64),
    /// Makes room for a cached graph.
    Keep(CachedGraphId, Shape),
    /// Drops a cached graph that no held command names.
    Forget(CachedGraphId),
    /// Gives up a module that no unfinished command uses.
    Unload(ModuleId),
    /// Moves a page of the arena that no command uses.
    Move(PageMove),
    /// Fills a slot in one of the workspace's tables. For code, it follows the last part.
    Record(Kind, u32, Entry),
    /// Asks for one of those tables. A worker lists each only once.
    List(Kind),
    /// Adds a load to the next round, and says whether its code is to be padded.
    Preload(ModuleId, Place, bool),
    /// Ends a round of those. The client sends no other until this has been answered.
    Round(RoundStart),
    /// Has the opening phase last until the next round is over.
    HoldOpening,
    /// Asks what a preloaded module holds. Each may be asked for once.
    Describe(ModuleId),
}

impl Instruction {
    /// Appends it to the messages for a worker.
    pub(crate) fn encode(&self, launches: &mut LaunchEncoder, outbox: &mut Outbox) {
        match self {
            Self::Enqueue(queue, Command::Gpu(GpuOp::Launch(launch))) => {
                outbox.push_encoded(launches.encode(*queue, launch))
            }
            _ => outbox.push(self),
        }
    }

    /// Decodes the next of those messages.
    pub(crate) fn decode(message: &[u8], launches: &mut LaunchDecoder) -> Result<Self, Failure> {
        if !LaunchDecoder::takes(message) {
            return decode(message);
        }
        let (queue, launch) = launches.decode(message).ok_or(Violation::MalformedMessage)?;
        Ok(Self::Enqueue(queue, Command::Gpu(GpuOp::Launch(launch))))
    }
}

/// One step of a queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Work that involves only the GPU.
    Gpu(GpuOp),
    /// Fills a region from the queue's stream of data up.
    Upload(Region),
    /// Appends a region to the queue's stream of data down.
    Download(Region),
    /// Reads the GPU's timer.
    Stamp,
    /// Holds the queue until this many commands of another are complete.
    Wait(QueueId, u64),
    /// The same, for a queue of the GPU that is this far back.
    WaitForPeer(PeerChannel, QueueId, u64),
    /// Copies a region into a slot, from which it goes to the GPU that is this far on.
    Send(PeerChannel, u32, Region),
    /// Fills a region from a slot, once the GPU that is this far back has sent it.
    Receive(PeerChannel, u32, Region),
    /// Writes some steps of a cached graph.
    Write(CachedGraphId, Part),
    /// Has the end of all before it show, however long the next command takes.
    Mark,
}

impl Command {
    /// The credit for commands that the server holds, in bytes of their [`cost`](Self::cost).
    pub(crate) fn credit() -> Credit {
        Credit::new(2 * ARGUMENT_BYTES as u64, 4 << 20)
    }

    /// The work for the GPU that it holds.
    pub(crate) fn work(&self) -> impl Iterator<Item = &GpuOp> {
        let (own, part) = match self {
            Self::Gpu(op) => (Some(op), &[][..]),
            Self::Write(_, part) => (None, &part[..]),
            _ => (None, &[][..]),
        };
        own.into_iter().chain(work_in(part))
    }

    /// Whether its regions exist, and a session has the peer channel and the slot that it names.
    pub(crate) fn is_well_formed(&self, params: &SessionParams) -> bool {
        let is_sound = |op: &GpuOp| match op {
            GpuOp::Copy { from, to } => from.same_shape(to) && from.span().and(to.span()).is_some(),
            GpuOp::Fill { to, .. } => to.span().is_some(),
            // Like a launch, these can at worst fault.
            GpuOp::Patch(_) | GpuOp::Scan(_) | GpuOp::Snapshot(_) | GpuOp::Reduce(_) => true,
            GpuOp::Launch(_) | GpuOp::Replay { .. } => true,
        };
        let has_channel = |channel: &PeerChannel| (1..params.gpus).contains(&channel.0);
        match self {
            Self::Gpu(_) | Self::Write(..) => self.work().all(is_sound),
            Self::Upload(region) | Self::Download(region) => region.span().is_some(),
            Self::Stamp | Self::Mark | Self::Wait(..) => true,
            Self::WaitForPeer(channel, ..) => has_channel(channel),
            Self::Send(channel, slot, region) | Self::Receive(channel, slot, region) => {
                has_channel(channel)
                    && u64::from(*slot) < params.peer_channel_credit().total()
                    && region.span().is_some()
                    && region.bytes() <= params.schedule.peers.record.into()
            }
        }
    }

    /// About what holding it costs the server, however few bytes it travelled in.
    pub(crate) fn cost(&self) -> u64 {
        128 + match self {
            Self::Write(_, part) => part_cost(part),
            _ => encoded_len(self) as u64,
        }
    }
}

/// A message from the worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// How far everything has come.
    Progress(Progress),
    /// The timer at a queue's oldest unreported [`Command::Stamp`], which is not yet complete.
    Stamped(QueueId, u64),
    /// Answers the oldest unanswered [`Instruction::Load`].
    Loaded(Result<ModuleInfo, LoadError>),
    /// Answers the oldest unanswered [`Instruction::Move`]: whether the page moved.
    Moved(bool),
    /// Answers the oldest unanswered [`Instruction::Record`] of code.
    Recorded,
    /// Answers an [`Instruction::Round`]: the step at which it began, and what became of each load.
    Preloaded(u32, Vec<Preloaded>),
    /// The next part of the encoded [`ModuleInfo`] for the oldest unanswered
    /// [`Instruction::Describe`], and whether it is the last.
    Described(Bytes, bool),
    /// The opening phase is over, so any load from here on waits for a moment.
    Opened,
    /// The next slots of a table that was asked for, as they lie there, the empty ones too. With none,
    /// that was all.
    Listed(Kind, Bytes),
    /// The next bytes of the [console's](crate::console) stream.
    Printed(Bytes),
    /// The GPU's sensors, once a second.
    Readings(Readings),
}

/// Counts since the session's start. They are also the client's credit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// The commands of each queue that are complete.
    pub completed: [u64; QUEUES],
    /// The slots of each queue whose data up has all been copied in.
    pub freed: [u64; QUEUES],
    /// The records with content that the worker has taken from each connection.
    pub taken: ArrayVec<u64, { DATA_CONNECTIONS as usize + 1 }>,
}

impl Progress {
    /// At the start of a session on checked parameters.
    pub(crate) fn none(params: &SessionParams) -> Self {
        Self { taken: params.connections().map(|_| 0).collect(), ..Self::default() }
    }
}
