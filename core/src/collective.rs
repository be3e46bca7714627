//! What a process asks of its client, to take part in collectives.
//!
//! A *communicator* is a set of *ranks*, each on a GPU of its own and in any process of the session.
//! A *group* is the calls that one [operation](crate::program::Op::Collectives) of a stream makes
//! together. The client matches each call with those of the other ranks, and moves the data.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::device::{DeviceAddr, Extent, GpuId, Operation, Reduce, Reduction};
use crate::limits::{GPUS, JOIN_WAIT};

/// The start of a rank's scratch memory holds the ranks' factors.
pub(crate) const FACTORS_BYTES: u64 = GPUS as u64 * Reduce::FACTOR_BYTES;

/// One rank's membership of a communicator. Its process numbers them, and uses no number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MemberId(pub u64);

/// Asks for a place in a new communicator.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Join {
    /// Names the place from now on.
    pub member: MemberId,
    /// How the ranks find each other.
    pub meeting: Meeting,
    /// The rank's GPU.
    pub gpu: GpuId,
    /// Memory there, in which other ranks' inputs wait to be reduced. The process orders the rank's
    /// groups, so that one has it at a time.
    pub scratch: Extent,
}

impl Join {
    /// Enough scratch memory that few reductions are launched, and that pieces can have this size.
    pub fn scratch_bytes(ranks: u8, piece_bytes: u64) -> u64 {
        let others = u64::from(ranks.saturating_sub(1));
        FACTORS_BYTES + (others * piece_bytes).max((others << 21).min(8 << 20))
    }
}

/// How the ranks of a new communicator find each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Meeting {
    /// By a name that one of them has made up.
    Named {
        /// The name.
        name: [u8; 16],
        /// How many come.
        ranks: u8,
        /// Which this is.
        rank: u8,
    },
    /// All the ranks of a communicator come, and those of each colour make a new one.
    Split {
        /// This rank's place in the old one.
        parent: MemberId,
        /// A rank with none joins nothing, and gets no answer.
        colour: Option<u32>,
        /// Orders the new ranks. The old order breaks ties.
        key: i32,
    },
    /// All but some of the ranks of a communicator come, which may be broken.
    Shrink {
        /// This rank's place in the old one.
        parent: MemberId,
        /// A bit for each rank that does not.
        excluded: u64,
    },
}

/// A rank's position in its communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Its number.
    pub rank: u8,
    /// How many there are.
    pub ranks: u8,
}

/// Why a communicator was not made, or can do no more.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Breakage {
    /// The process of a rank that was needed has ended or failed.
    #[error("the process of rank {0} has ended or failed")]
    Ended(u8),
    /// A rank that was needed has given up its place.
    #[error("rank {0} has destroyed or aborted its communicator")]
    Left(u8),
    /// A rank's stream had gone on with results that were wrong.
    #[error("the input of rank {0} may come from another communicator, which has broken")]
    Spoiled(u8),
    /// Some ranks never came.
    #[error("not all ranks have joined after {} minutes", JOIN_WAIT.as_secs() / 60)]
    Absent,
    /// The ranks ask for things that do not go together.
    #[error("{0}")]
    Misuse(String),
}

/// One rank's call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// The rank.
    pub member: MemberId,
    /// What it does.
    pub kind: Kind,
    /// The size of a block, which is not zero. A buffer holds one, or one for each rank.
    pub bytes: u64,
    /// What it reads, if it does.
    pub from: DeviceAddr,
    /// What it writes, if it does.
    pub to: DeviceAddr,
    /// For [`Operation::ScaledSum`].
    pub factor: Factor,
}

/// What a [`Call`] does. A number is the root, or the other rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each does what NCCL's call of that name does")]
pub enum Kind {
    AllReduce(Reduction),
    Reduce(Reduction, u8),
    ReduceScatter(Reduction),
    Broadcast(u8),
    AllGather,
    AllToAll,
    Gather(u8),
    Scatter(u8),
    Send(u8),
    Receive(u8),
}

/// What a rank's input is multiplied by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Factor {
    /// The element with these bits.
    Value(u64),
    /// The element that is here when the call runs.
    At(DeviceAddr),
}

impl Call {
    /// The bytes that it reads and that it writes, or `None` if no rank at this position can make it.
    pub fn lengths(&self, Position { rank, ranks }: Position) -> Option<[u64; 2]> {
        let only = |root: u8, blocks: u8| (root < ranks).then_some(u8::from(root == rank) * blocks);
        let [read, written] = match self.kind {
            Kind::AllReduce(_) => [1, 1],
            Kind::Reduce(_, root) => [1, only(root, 1)?],
            Kind::ReduceScatter(_) => [ranks, 1],
            Kind::Broadcast(root) => [only(root, 1)?, 1],
            Kind::AllGather => [1, ranks],
            Kind::AllToAll => [ranks, ranks],
            Kind::Gather(root) => [1, only(root, ranks)?],
            Kind::Scatter(root) => [only(root, ranks)?, 1],
            Kind::Send(other) => (other < ranks).then_some([1, 0])?,
            Kind::Receive(other) => (other < ranks).then_some([0, 1])?,
        };
        let size = self.kind.reduction().map_or(1, |it| it.element.bytes());
        let length = |addr: DeviceAddr, blocks: u8| {
            let is_aligned = blocks == 0 || (addr.0 | self.bytes).is_multiple_of(size);
            self.bytes.checked_mul(blocks.into()).filter(|_| is_aligned)
        };
        Some([length(self.from, read)?, length(self.to, written)?])
    }

    /// The memory that holds its factor, if it reads any.
    pub fn factor_extent(&self) -> Option<Extent> {
        let Reduction { element, operation } = self.kind.reduction()?;
        let Factor::At(addr) = self.factor else { return None };
        (operation == Operation::ScaledSum).then_some(Extent { addr, len: element.bytes() })
    }
}

impl Kind {
    /// Its reduction, if it has one.
    pub fn reduction(self) -> Option<Reduction> {
        match self {
            Self::AllReduce(it) | Self::Reduce(it, _) | Self::ReduceScatter(it) => Some(it),
            _ => None,
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            Kind::AllReduce(_) => write!(f, "an all-reduce"),
            Kind::Reduce(_, root) => write!(f, "a reduce to rank {root}"),
            Kind::ReduceScatter(_) => write!(f, "a reduce-scatter"),
            Kind::Broadcast(root) => write!(f, "a broadcast from rank {root}"),
            Kind::AllGather => write!(f, "an all-gather"),
            Kind::AllToAll => write!(f, "an all-to-all"),
            Kind::Gather(root) => write!(f, "a gather to rank {root}"),
            Kind::Scatter(root) => write!(f, "a scatter from rank {root}"),
            Kind::Send(other) => write!(f, "a send to rank {other}"),
            Kind::Receive(other) => write!(f, "a receive from rank {other}"),
        }?;
        write!(f, " of {} bytes", self.bytes)?;
        let reduction = self.kind.reduction();
        reduction.map_or(Ok(()), |it| write!(f, " ({:?} of {:?})", it.operation, it.element))
    }
}
