//! Why a call failed.

use std::io;

use evenbeat_core::collective::Breakage;
use evenbeat_core::device::{BadLaunch, DeviceAddr, Extent};
use evenbeat_core::failure::{Failure, LoadError, LoadFault, Violation};
use evenbeat_core::graph::{GraphError, Mismatch};
use evenbeat_core::limits::{PROCESSES, SHARED_EVENTS};
use evenbeat_core::order::OrderError;

use crate::access::Access;

/// Why a call on a [`Process`](crate::Process) failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The environment names no session.
    #[error("there is no session: start this program with `evenbeat run`")]
    NoSession,
    /// The session could not be joined.
    #[error("cannot attach to the session: {0}")]
    Attach(#[from] AttachError),
    /// The session can do no more work. Every later call fails the same way.
    #[error(transparent)]
    Failed(#[from] Failure),
    /// This is a forked child, and the call was on its parent's attachment.
    #[error("a forked child cannot use its parent's GPU state")]
    Forked,
    /// A stale stream or event, or too many.
    #[error(transparent)]
    Order(#[from] OrderError),
    /// A kernel was launched in a stream of another GPU than its module's.
    #[error("the kernel is on another GPU than the stream")]
    WrongGpu,
    /// The event has no time, since it is untimed or was never recorded, or is on another GPU.
    #[error("the event has no time")]
    Untimed,
    /// The event has yet to happen.
    #[error("the event has yet to happen")]
    NotReady,
    /// There is no room on the GPU, or in the process.
    #[error("out of memory")]
    OutOfMemory,
    /// The address is not in, or not the start of, a buffer of the right kind.
    #[error("no such buffer")]
    NoBuffer,
    /// What was exported can no longer be imported.
    #[error(
        "no process of the session still has what the handle names, or it was lost when the GPU was reset"
    )]
    NotShared,
    /// The session is at [`SHARED_EVENTS`].
    #[error("a session's processes may share {SHARED_EVENTS} events")]
    TooManySharedEvents,
    /// Part of the range is a buffer already.
    #[error("the memory is registered already")]
    Registered,
    /// A kernel was given host memory that the GPU cannot take.
    #[error("the GPU has no room for the host memory at {0:?}, which a kernel is given")]
    NoRoomForHostMemory(DeviceAddr),
    /// A GPU was given the host's address of memory that it has at another, and might not fault
    /// there.
    #[error(
        "the GPU cannot have the registered memory at {0:?} at that address, and is given it other \
         than as a kernel's pointer parameter; give it the pointer from hipHostGetDevicePointer or \
         cudaHostGetDevicePointer"
    )]
    HostAddressTaken(DeviceAddr),
    /// A kernel was given an address between two ranges that the GPU has at other addresses.
    #[error(
        "a kernel is given {0:?}, where one range of registered memory ends and another starts, and \
         the GPU has them apart; give it a pointer from hipHostGetDevicePointer or \
         cudaHostGetDevicePointer"
    )]
    AmbiguousPointer(DeviceAddr),
    /// The rows of a region overlap, it leaves its buffer, or it has not the other's shape.
    #[error("the region does not fit its buffer")]
    BadRegion,
    /// A copy, a fill or a collective would exceed the access that the program has set.
    #[error("a call would use {0:?}, in memory {1}")]
    NoAccess(DeviceAddr, Access),
    /// The launch is beyond the GPU or the kernel.
    #[error(transparent)]
    Launch(#[from] BadLaunch),
    /// A cooperative launch has more blocks than the GPU holds at once.
    #[error("the GPU holds {0} blocks of this cooperative launch at once")]
    NotResident(u64),
    /// The image holds no code for this GPU.
    #[error(transparent)]
    Image(#[from] evenbeat_codeobj::Error),
    /// The code did not load.
    #[error("the GPU refused the module: {0}")]
    Refused(LoadError),
    /// An array, a texture, a limit or a link was refused.
    #[error("the server refused: {0}{advice}", advice = advice(.0))]
    NotMade(LoadError),
    /// The module has no kernel or variable of this name.
    #[error("the module has no `{0}`")]
    NoSymbol(String),
    /// A stale graph or node, a bad edge, or a cycle.
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// A graph cannot update an instance.
    #[error(transparent)]
    Mismatch(Mismatch),
    /// An instance would allocate memory that its last launch left live.
    #[error("memory that the graph allocates has not been freed since its last launch")]
    StillLive,
    /// A rule of capturing was broken.
    #[error(transparent)]
    Capture(#[from] CaptureError),
    /// A communicator has broken, or a call on one is wrong.
    #[error(transparent)]
    Collective(#[from] CollectiveError),
    /// This session cannot do what was asked.
    #[error("{0} is not supported")]
    Unsupported(#[from] Unsupported),
}

/// Why a process could not join its session.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AttachError {
    /// The session's client could not be reached, or turned this process away.
    #[error(transparent)]
    Connect(OsError),
    /// The system would not start one of the library's threads.
    #[error(transparent)]
    Thread(OsError),
    /// The library and the client were not built together.
    #[error("it is of another version of evenbeat")]
    Version,
    /// The program holds too many attachments.
    #[error("a process may hold {PROCESSES} attachments at once")]
    TooMany,
    /// The program has already reserved the addresses of another session's GPUs.
    #[error("cannot reserve the addresses of GPU memory: they belong to another session")]
    AddressesTaken,
    /// Some kernels for aarch64 give a process only 39 or 42 bits of address.
    #[error(
        "GPU memory lies beyond the addresses that this system gives a process; use a Linux kernel \
         with 48-bit virtual addresses"
    )]
    AddressesTooHigh,
    /// The system would not reserve the addresses.
    #[error("cannot reserve the addresses of GPU memory: {0}")]
    Reserve(OsError),
}

/// An [`io::Error`] in a form that can be cloned and compared.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct OsError {
    /// Its kind.
    pub kind: io::ErrorKind,
    text: String,
}

impl From<&io::Error> for OsError {
    fn from(error: &io::Error) -> Self {
        Self { kind: error.kind(), text: error.to_string() }
    }
}

/// Something that a program asked for, and that its session cannot do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsupported {
    /// The GPU has no cooperative launches.
    #[error("cooperative launch on this GPU")]
    CooperativeLaunch,
    /// The process has not reserved the addresses that managed memory needs.
    #[error("managed memory")]
    ManagedMemory,
    /// Both copies of the node would have the same memory.
    #[error("a graph with two copies of a node that allocates")]
    RepeatedAllocation,
    /// The host can keep such a variable coherent with only one copy.
    #[error("a second copy, for another GPU or context, of code with `__managed__` variables")]
    SecondManagedModule,
    /// Shared memory has one address in all processes.
    #[error("importing memory at addresses where this process has host memory")]
    SharedAddressTaken,
    /// The server's process has something of its own there.
    #[error("mapping memory at addresses that the server's driver will not give")]
    ReservedAddressTaken,
}

/// Why a call on a communicator failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CollectiveError {
    /// It can do no more.
    #[error(transparent)]
    Broken(Breakage),
    /// It was destroyed or aborted, or never made.
    #[error("no such communicator")]
    NoCommunicator,
    /// The stream is not on the rank's GPU.
    #[error("the stream is on another GPU than the communicator")]
    WrongGpu,
    /// No rank could make the call.
    #[error("a rank or a count is out of range, or a buffer is not aligned to its type")]
    BadCall,
    /// The rank's GPU cannot reach some memory.
    #[error("the {} bytes at {:?} are not in one buffer that the rank's GPU can reach", .0.len, .0.addr)]
    BadBuffer(Extent),
    /// It would write blocks that it has yet to send.
    #[error("an all-to-all in place is not supported")]
    InPlace,
    /// The process is at its limit.
    #[error("a process may have {} communicators", evenbeat_core::limits::COMMUNICATORS)]
    TooManyCommunicators,
    /// The group is past its limit.
    #[error("a group may have {} calls on each GPU", evenbeat_core::limits::GROUP_CALLS)]
    TooManyCalls,
}

/// A rule of capturing that a call broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CaptureError {
    /// The call cannot be a node. The capture is invalidated.
    #[error("a stream that is being captured cannot do this")]
    Unsupported,
    /// An earlier error invalidated the capture.
    #[error("an earlier error has invalidated the capture")]
    Invalidated,
    /// The stream and the event belong to different captures.
    #[error("this would merge two captures")]
    Merge,
    /// The capture began in another stream.
    #[error("the capture began in another stream")]
    Unmatched,
    /// A forked stream has work that the first does not wait for.
    #[error("a forked stream was not joined")]
    Unjoined,
    /// A captured stream would wait for work from before a capture began.
    #[error("a stream that is being captured cannot wait for work from before a capture")]
    Isolation,
    /// The null stream would have to take turns with a captured stream.
    #[error("the null stream cannot be used while a blocking stream is being captured")]
    Implicit,
    /// The event was last recorded in a capture, so it never happens.
    #[error("the event belongs to a capture")]
    Event,
    /// The capture must end in the thread that began it.
    #[error("the capture began in another thread")]
    WrongThread,
    /// The stream is being captured already, or not at all.
    #[error("the stream is being captured already, or not at all")]
    State,
}

fn advice(error: &LoadError) -> &'static str {
    match error {
        LoadError::Driver(LoadFault::OutOfMemory, _) => {
            "; this takes GPU memory outside the arena, so a smaller --arena may leave enough"
        }
        _ => "",
    }
}

pub(crate) fn gone() -> Failure {
    Failure::Link("the session's client has gone".into())
}

pub(crate) fn wrong_answer() -> Error {
    Failure::from(Violation::WrongAnswer).into()
}
