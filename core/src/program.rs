//! What a program's process and its client say to each other.
//!
//! The process numbers its own streams, transfers and questions, and uses no number twice. It
//! counts the operations of each stream, so a [`Point`] names one without asking. Bulk data is
//! pulled: the client asks for each piece when it has room and stream order allows.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::bulk::Bulk;
use crate::cached_graph::{CachedGraphId, Part, Shape};
use crate::codec::{decode, launch_in};
use crate::collective::{Breakage, Call, Join, MemberId, Position};
use crate::console::{Message, Owner};
use crate::device::{DeviceAddr, DeviceInfo, Extent, GpuId, ModuleId, ModuleInfo, Region};
use crate::failure::{Failure, LoadError, Violation, ensure};
pub use crate::gpu_op::GpuOp;
use crate::monitor::GpuStatus;
use crate::share::{ShareAnswer, ShareId, ShareRequest};

/// Changes whenever these messages do. A library and a client that differ refuse each other.
pub const VERSION: u32 = 14;

/// The addresses that a client hands out for host memory, so that no two processes have the same.
/// They lie below every [arena's](GpuId::arena_room), and nothing else puts anything there unasked.
pub const HOST_ADDRESSES: Extent = Extent { addr: DeviceAddr(0x1b00_0000_0000), len: 1 << 40 };

/// The addresses that a client hands out for a program to put GPU memory behind. They lie above
/// every arena's, and below where Linux puts an executable.
pub const VIRTUAL_ADDRESSES: Extent = Extent { addr: DeviceAddr(0x4500_0000_0000), len: 1 << 44 };

/// This many bytes at the front of a message hold all of it but its bulk data, if it is about a piece
/// of a copy.
pub const HEAD_BYTES: usize = 32;

/// The first bytes of the messages that carry bulk data: their positions in their enums.
const PIECE: u8 = 3;
const CODE: u8 = 8;
const STORE: u8 = 3;

/// A message from a process to its client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Appends an operation to a stream, which its first operation creates.
    Enqueue(StreamId, Op),
    /// Appends an operation to each of two streams on different GPUs. The first reads a region, and
    /// the second writes those bytes to one of the same shape. It has at most
    /// [`Session::peer_copy_bytes`].
    CopyToPeer {
        /// The source.
        from: (StreamId, Region),
        /// The destination.
        to: (StreamId, Region),
    },
    /// Forgets a stream once all its operations have settled.
    DestroyStream(StreamId),
    /// Answers a GPU's oldest unanswered [`Notice::Fetch`], with exactly the bytes asked for.
    Piece(GpuId, Bulk),
    /// Answers a [`Notice::Call`]: the host function has returned.
    Returned(StreamId),
    /// Asks for memory, aligned to 256 bytes. Answered by [`Notice::Allocated`].
    Allocate(Question, GpuId, u64),
    /// Frees an allocation at once. The process has seen its last use settle.
    Free(DeviceAddr),
    /// Answered by [`Notice::FreeBytes`].
    FreeBytes(Question, GpuId),
    /// The next part of a code object, of at most [`PIECE_BYTES`](crate::limits::PIECE_BYTES).
    Code(GpuId, Bytes),
    /// Loads the parts sent since the last load. Answered by [`Notice::Loaded`].
    Load(Question, GpuId),
    /// Asks for room for a cached graph. Answered by [`Notice::Reserved`].
    Reserve(Question, GpuId, Shape),
    /// Answers the oldest unanswered [`Notice::FetchTo`]: the bytes are there.
    Fetched,
    /// A thread is about to wait for the end of a stream. It is only counted, for the user.
    Waiting(GpuId),
    /// Asks for some of [`HOST_ADDRESSES`], in whole pages of every GPU. Answered by
    /// [`Notice::Allocated`], and undone by [`Free`](Self::Free).
    AllocateAddresses(Question, u64),
    /// Puts memory of a GPU's arena behind every page that a range of host memory, or of
    /// reserved addresses, touches. Answered by [`Notice::Mapped`].
    Map(Question, GpuId, Extent),
    /// Undoes one of those, once its last use has settled. Answered in the same way.
    Unmap(Question, GpuId, Extent),
    /// The process has found that it cannot go on. Answered by [`Notice::Failed`].
    Fail(Failure),
    /// A call has failed in a way that counts for the exit status. The process goes on.
    Erred(Failure),
    /// Gives up a module once all the process's operations so far have settled.
    Unload(GpuId, ModuleId),
    /// Names the processes that this one was forked from. It must keep out of their memory.
    Forked(Vec<ProcessId>),
    /// Says that from now on its kernels can reach host memory, and so may poll it.
    SharesHostMemory,
    /// The paths of the executable and the libraries that it has opened since it last named any.
    Files(Vec<Bytes>),
    /// Answered by [`Notice::Shared`].
    Share(Question, ShareRequest),
    /// Asks for some of [`VIRTUAL_ADDRESSES`], by size and alignment. It is answered and undone as
    /// [`AllocateAddresses`](Self::AllocateAddresses) is.
    ReserveAddresses(Question, u64, u64),
    /// Says how many of a GPU's pages are to be set aside for the process's next [`Map`](Self::Map)s
    /// among those. Answered by [`Notice::Mapped`], and nothing changes if there is no room.
    SetAside(Question, GpuId, u64),
    /// Gives the process's ID in its system, under which it is listed among a GPU's users.
    Identify(u32),
    /// Answered by [`Notice::Status`].
    Status(Question, GpuId),
    /// Answered by [`Notice::Member`], once all the ranks have come.
    Join(Join),
    /// Gives up a place in a communicator. Its unfinished calls are dropped, and break that.
    Leave(MemberId),
    /// Says that nodes of a graph which do not depend on a stream's operations from a point up to this
    /// count have been put behind those. The client then [limits](crate::limits::QUEUE_WAIT) each one's time.
    HoldsBranches(Point, u64),
    /// Says that a local GPU might have started dependent kernels before the one at a point had ended, or
    /// before one in its graph. The client then limits its time in the same way.
    HoldsDependants(Point),
}

impl Request {
    /// Followed by `len` bytes, this is the encoding of a [`Piece`](Self::Piece) of those bytes. So
    /// they can be copied straight to their place.
    pub fn piece_head(gpu: GpuId, len: usize) -> impl Serialize {
        (PIECE, gpu, len)
    }

    /// If the first [`HEAD_BYTES`] of a message start a [`Piece`](Self::Piece), its GPU and where it
    /// claims that its bytes lie in the message.
    pub fn piece_in(head: &[u8]) -> Option<(GpuId, Range<usize>)> {
        bulk_in(PIECE, head)
    }

    /// Decodes one. A launch's arguments and a module's code share the message's memory.
    pub fn decode(message: &Bytes) -> Result<Self, Failure> {
        if let Some((gpu, range)) = bulk_in(CODE, message) {
            ensure(range.end <= message.len(), Violation::MalformedMessage)?;
            return Ok(Self::Code(gpu, message.slice(range)));
        }
        match launch_in(message, |args| message.slice_ref(args)) {
            Some((stream, launch)) => Ok(Self::Enqueue(stream, Op::Gpu(GpuOp::Launch(launch)))),
            None => decode(message),
        }
    }
}

/// One step of a stream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    /// Work that involves only the GPU.
    Gpu(GpuOp),
    /// A copy from the process's memory, which the client asks for with [`Notice::Fetch`].
    Upload {
        /// Names the source in those notices.
        transfer: TransferId,
        /// The destination.
        to: Region,
        /// Whether an earlier download may still write the source. If so, it is not read until
        /// all earlier operations of the stream have settled.
        after_downloads: bool,
    },
    /// A copy to the process's memory, which arrives as [`Notice::Store`].
    Download {
        /// Names the destination in those notices.
        transfer: TransferId,
        /// The source.
        from: Region,
    },
    /// Reads the GPU's timer. The value arrives as [`Notice::Stamped`].
    Stamp,
    /// Holds the stream until a point, already enqueued, of another stream of this process, on
    /// any GPU. This settles only after that point has.
    Wait(Point),
    /// Sends [`Notice::Call`] once all earlier operations have settled, and holds the stream
    /// until [`Request::Returned`].
    Call,
    /// Frees an allocation once all earlier operations have settled.
    Free(DeviceAddr),
    /// Writes some steps of a cached graph. The process orders the uses of each cached graph.
    Write(CachedGraphId, Part),
    /// Gives up a cached graph once all earlier operations have settled.
    Forget(CachedGraphId),
    /// Holds the stream until the point where a shared event is when the client reads this.
    WaitForShared(ShareId),
    /// Makes some calls of collectives together, for ranks on the stream's GPU.
    Collectives(Vec<Call>),
}

/// A message from a client to a process. The process handles them in order.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// Always the first: the [`VERSION`], and what the session offers.
    Attached(u32, Session),
    /// Every operation up to this point has finished, and its downloads have all been stored.
    Settled(Point),
    /// Asks for the next bytes of an upload, at most [`PIECE_BYTES`](crate::limits::PIECE_BYTES).
    Fetch(GpuId, TransferId, u32),
    /// The next bytes of a download, at most [`PIECE_BYTES`](crate::limits::PIECE_BYTES).
    Store(TransferId, Bulk),
    /// The GPU's timer at an [`Op::Stamp`]. It comes before that point settles.
    Stamped(Point, u64),
    /// The [`Op::Call`] at this point is due.
    Call(Point),
    /// The address, or `None` if the arena has no room.
    Allocated(Question, Option<DeviceAddr>),
    /// The bytes of the arena that are free.
    FreeBytes(Question, u64),
    /// The module, or why the GPU would not take it.
    Loaded(Question, Result<(ModuleId, ModuleInfo), LoadError>),
    /// The cached graph, or `None` if the server has no room.
    Reserved(Question, Option<CachedGraphId>),
    /// Always the last: nothing more will settle or be answered.
    Failed(Failure),
    /// A [`Fetch`](Self::Fetch) for bytes that are to go in the process's shared buffer pool.
    FetchTo(TransferId, PoolRange),
    /// A [`Store`](Self::Store) of bytes in the session's shared buffer pool. They stay there until
    /// this notice leaves the ring.
    StoreFrom(TransferId, PoolRange),
    /// What became of a [`Request::Map`] or [`Request::Unmap`].
    Mapped(Question, Mapping),
    /// The next bytes of a [`Loaded`](Self::Loaded) that is too long for one message, as it is encoded,
    /// and whether they are the last.
    Part(Bytes, bool),
    /// What its kernels have printed. It comes before they settle.
    Printed(Vec<Message>),
    /// Answers a [`Request::Share`].
    Shared(Question, ShareAnswer),
    /// How a GPU is doing.
    Status(Question, GpuStatus),
    /// Answers a [`Request::Join`], and later says if the communicator breaks.
    Member(MemberId, Result<Position, Breakage>),
}

/// What became of a request for pages at the addresses of host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mapping {
    /// Every page has moved.
    Done,
    /// The GPU's driver has something at those addresses. The mapping must still be undone.
    Failed,
    /// Another process has pages there.
    Taken,
    /// The arena has too few whole pages, or none that can move.
    NoRoom,
}

/// Where a piece lies in memory that a process shares with its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolRange {
    /// The bytes before it.
    pub offset: usize,
    /// Its size.
    pub len: usize,
}

impl Notice {
    /// If the first [`HEAD_BYTES`] of a message start a [`Store`](Self::Store), its transfer and
    /// where it claims that its bytes lie in the message.
    pub fn store_in(head: &[u8]) -> Option<(TransferId, Range<usize>)> {
        bulk_in(STORE, head)
    }
}

/// What a session offers to its processes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Session {
    /// The process that it is offered to.
    pub process: ProcessId,
    /// Its GPUs, whose arenas do not overlap.
    pub gpus: Vec<DeviceInfo>,
    /// The most bytes in one [`Request::CopyToPeer`].
    pub peer_copy_bytes: u64,
    /// Whether the code in the process's [files](Request::Files) is loaded before it is asked for.
    pub preloads: bool,
    /// The schedule's [spin budget](crate::schedule::Schedule::spin_budget).
    pub spin_budget: Duration,
}

/// The moment when a stream's first `count` operations are done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Point {
    /// The stream.
    pub stream: StreamId,
    /// The number of operations.
    pub count: u64,
}

/// An attached process. No number is used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId(pub u64);

impl ProcessId {
    /// What its kernels' text is marked with.
    pub(crate) fn owner(self) -> Owner {
        Owner(self.0 as u16)
    }
}

/// A stream of one process. Bits 48 and up say which GPU it is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamId(pub u64);

impl StreamId {
    /// The bit of its number that makes a stream [urgent](Self::is_urgent).
    pub(crate) const URGENT: u64 = 1 << 47;
    /// The number of a stream that the client makes for a process, to see if the GPU has room.
    pub(crate) const TRIAL: u64 = Self::URGENT - 1;

    /// The stream with a number on a GPU. Number zero is the GPU's null stream.
    pub const fn new(gpu: GpuId, number: u64) -> Self {
        Self((gpu.0 as u64) << 48 | number)
    }

    /// Whether running kernels may be waiting for its work. If so it gets past them all, and may hold
    /// none of the program's.
    pub fn is_urgent(self) -> bool {
        self.0 & Self::URGENT != 0
    }

    /// Whether it moves only if the program has it do so. Trials and urgent work come unasked.
    pub(crate) fn is_programs(self) -> bool {
        !self.is_urgent() && self != Self::new(self.gpu(), Self::TRIAL)
    }

    /// The GPU that it is on.
    pub fn gpu(self) -> GpuId {
        GpuId((self.0 >> 48) as u8)
    }

    /// The null stream of its GPU.
    pub fn null(self) -> Self {
        Self::new(self.gpu(), 0)
    }
}

/// An upload or download of one process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TransferId(pub u64);

/// Pairs a request with its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Question(pub u64);

fn bulk_in<T: DeserializeOwned>(kind: u8, head: &[u8]) -> Option<(T, Range<usize>)> {
    let ((owner, len), rest) = postcard::take_from_bytes(head.strip_prefix(&[kind])?).ok()?;
    let start = head.len() - rest.len();
    Some((owner, start..start.checked_add(len)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::encode;
    use crate::device::Launch;

    #[test]
    fn bulk_data_is_read_and_written_in_place_as_the_codec_would() {
        for len in [0, 127, 128, 70_000] {
            let gpu = GpuId(200);
            let transfer = TransferId(300);
            let bytes = vec![7; len];
            let piece = encode(&Request::Piece(gpu, bytes.clone().into()));
            assert_eq!([encode(&Request::piece_head(gpu, len)), bytes.clone()].concat(), piece);
            let head = |message: &[u8]| message[..HEAD_BYTES.min(message.len())].to_vec();
            let tail = |message: &[u8]| message.len() - len..message.len();
            assert_eq!(Request::piece_in(&head(&piece)), Some((gpu, tail(&piece))));
            let decode = |message: &[u8]| Request::decode(&message.to_vec().into()).ok();
            assert_eq!(decode(&piece[..piece.len() - 1]), None);
            let launch = Launch::plain(ModuleId(1), 2, [3; 3], [4; 3], bytes.clone().into());
            let launch = Launch {
                short_by: [5; 3],
                cluster: [6; 3],
                shared_bytes: 7,
                cooperative: true,
                owner: ProcessId(8).owner(),
                ..launch
            };
            for request in [
                Request::Piece(gpu, bytes.clone().into()),
                Request::Code(gpu, bytes.clone().into()),
                Request::Enqueue(StreamId(1 << 50), Op::Gpu(GpuOp::Launch(launch))),
                Request::Enqueue(StreamId(0), Op::Stamp),
            ] {
                assert_eq!(decode(&encode(&request)), Some(request));
            }
            let store = encode(&Notice::Store(transfer, bytes.clone().into()));
            assert_eq!(Notice::store_in(&head(&store)), Some((transfer, tail(&store))));
        }
    }

    #[test]
    fn code_is_not_copied_out_of_its_message_and_is_refused_if_cut_short() {
        let message = Bytes::from(encode(&Request::Code(GpuId(1), vec![7; 300].into())));
        let Ok(Request::Code(GpuId(1), code)) = Request::decode(&message) else { panic!() };
        assert_eq!(code.as_ptr_range(), message[message.len() - 300..].as_ptr_range());
        assert!(Request::decode(&message.slice(..message.len() - 1)).is_err());
    }
}
