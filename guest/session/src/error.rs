//! Why a call failed.

use evenbeat_core::device::{BadLaunch, DeviceAddr};
use evenbeat_core::failure::Failure;
use evenbeat_core::graph::{GraphError, Mismatch};
use evenbeat_core::order::OrderError;

use crate::CaptureError;

/// Why a call on a [`Process`](crate::Process) failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The environment names no session.
    #[error("there is no session: start this program with `evenbeat run`")]
    NoSession,
    /// The session could not be joined.
    #[error("cannot attach to the session: {0}")]
    Attach(String),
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
    /// Part of the range is a buffer already.
    #[error("the memory is registered already")]
    Registered,
    /// A kernel was given host memory that the GPU cannot take.
    #[error("the GPU has no room for the host memory at {0:?}, which a kernel is given")]
    NoRoomForHostMemory(DeviceAddr),
    /// A GPU was given the host's address of memory that it has at another, and might not fault there.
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
    /// The launch is beyond the GPU or the kernel.
    #[error(transparent)]
    Launch(#[from] BadLaunch),
    /// A cooperative launch has more blocks than the GPU holds at once.
    #[error("the GPU holds {0} blocks of this cooperative launch at once")]
    NotResident(u64),
    /// The image holds no code for this GPU.
    #[error(transparent)]
    Image(#[from] evenbeat_codeobj::Error),
    /// The GPU's driver would not load the code.
    #[error("the GPU refused the module: {0}")]
    Refused(String),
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
    /// This session cannot do what the text names.
    #[error("{0} is not supported")]
    Unsupported(&'static str),
}
