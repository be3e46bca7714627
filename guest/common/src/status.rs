//! Error codes. Where both vendors have one, it has the same number.

use evenbeat_core::device::BadLaunch;
use evenbeat_core::failure::{Failure, FaultKind, LoadError, LoadFault};
use evenbeat_core::graph::GraphError;
use evenbeat_guest::{CaptureError, OrderError};

use crate::stderr::print_once;

/// `hipError_t` or `CUresult`: zero, or an [`Error`].
pub type Status = u32;
pub type Result<T = ()> = std::result::Result<T, Error>;

/// The errors that the libraries give, under HIP's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    InvalidValue = 1,
    OutOfMemory = 2,
    NotInitialized = 3,
    Deinitialized = 4,
    InvalidConfiguration = 9,
    InvalidPitchValue = 12,
    InvalidSymbol = 13,
    InvalidDevicePointer = 17,
    InvalidMemcpyDirection = 21,
    MissingConfiguration = 52,
    InvalidDeviceFunction = 98,
    NoDevice = 100,
    InvalidDevice = 101,
    InvalidImage = 200,
    InvalidContext = 201,
    NoBinaryForGpu = 209,
    UnsupportedLimit = 215,
    ContextAlreadyInUse = 216,
    PeerAccessUnsupported = 217,
    InvalidPtx = 218,
    NoCompiler = 221,
    UnsupportedPtxVersion = 222,
    InvalidSource = 300,
    FileNotFound = 301,
    SharedObjectSymbolNotFound = 302,
    SharedObjectInitFailed = 303,
    OperatingSystem = 304,
    InvalidHandle = 400,
    IllegalState = 401,
    NotFound = 500,
    NotReady = 600,
    IllegalAddress = 700,
    LaunchOutOfResources = 701,
    PeerAccessNotEnabled = 705,
    ContextIsDestroyed = 709,
    Assert = 710,
    HostMemoryAlreadyRegistered = 712,
    HostMemoryNotRegistered = 713,
    LaunchFailure = 719,
    CooperativeLaunchTooLarge = 720,
    NotSupported = 801,
    StreamCaptureUnsupported = 900,
    StreamCaptureInvalidated = 901,
    StreamCaptureMerge = 902,
    StreamCaptureUnmatched = 903,
    StreamCaptureUnjoined = 904,
    StreamCaptureIsolation = 905,
    StreamCaptureImplicit = 906,
    CapturedEvent = 907,
    StreamCaptureWrongThread = 908,
    GraphExecUpdateFailure = 910,
    InvalidClusterSize = 912,
    Unknown = 999,
}

impl Error {
    /// Whether a search for a kernel that gives this has found that its module did not load.
    pub fn is_of_load(self) -> bool {
        matches!(
            self,
            Self::OutOfMemory
                | Self::InvalidImage
                | Self::InvalidSource
                | Self::NoBinaryForGpu
                | Self::InvalidPtx
                | Self::NoCompiler
                | Self::UnsupportedPtxVersion
                | Self::SharedObjectSymbolNotFound
                | Self::SharedObjectInitFailed
        )
    }
}

impl From<evenbeat_guest::Error> for Error {
    /// Where the code alone would not tell the user what went wrong, the error is printed too.
    fn from(error: evenbeat_guest::Error) -> Self {
        use evenbeat_guest::Error as Guest;
        let with_message = |code| {
            print_once(&error.to_string());
            code
        };
        match &error {
            Guest::NoSession | Guest::Attach(_) => with_message(Self::NoDevice),
            // `evenbeat run` prints other failures itself. These two may mean that it has gone.
            Guest::Failed(Failure::Link(_) | Failure::Protocol(_)) => with_message(Self::Unknown),
            Guest::Failed(
                failure @ (Failure::Lost(_)
                | Failure::Withdrawn(_)
                | Failure::Forked(_)
                | Failure::Access(_)
                | Failure::HostMemory(_)
                | Failure::EventAbandoned
                | Failure::Zeros
                | Failure::Collective(_)
                | Failure::NoQueue
                | Failure::TextOfSeveral
                | Failure::NoRoom),
            ) => with_message(failure.into()),
            Guest::Failed(failure) => failure.into(),
            Guest::Forked => with_message(Self::NotInitialized),
            Guest::Order(OrderError::NoStream) => Self::ContextIsDestroyed,
            Guest::Order(OrderError::NoEvent) | Guest::Untimed | Guest::WrongGpu => {
                Self::InvalidHandle
            }
            Guest::NotShared => with_message(Self::InvalidHandle),
            Guest::Order(_) | Guest::TooManySharedEvents => with_message(Self::OutOfMemory),
            Guest::NotReady => Self::NotReady,
            Guest::OutOfMemory => Self::OutOfMemory,
            Guest::NoBuffer | Guest::BadRegion => Self::InvalidValue,
            Guest::NoRoomForHostMemory(_) => with_message(Self::OutOfMemory),
            Guest::AmbiguousPointer(_) | Guest::HostAddressTaken(_) | Guest::NoAccess(..) => {
                with_message(Self::InvalidValue)
            }
            Guest::Registered => Self::HostMemoryAlreadyRegistered,
            Guest::Launch(BadLaunch::Grid | BadLaunch::Block) => Self::InvalidConfiguration,
            Guest::Launch(BadLaunch::Cluster) => Self::InvalidClusterSize,
            Guest::Launch(BadLaunch::Bounds) => with_message(Self::LaunchFailure),
            Guest::Launch(BadLaunch::Shared | BadLaunch::Arguments { .. }) => Self::InvalidValue,
            Guest::NotResident(_) => Self::CooperativeLaunchTooLarge,
            Guest::Image(
                evenbeat_codeobj::Error::NoCode { .. } | evenbeat_codeobj::Error::NoArchive { .. },
            ) => with_message(Self::NoBinaryForGpu),
            Guest::Image(_) => with_message(Self::InvalidImage),
            Guest::Refused(error) | Guest::NotMade(error) => with_message(error.into()),
            Guest::NoSymbol(_) => Self::NotFound,
            Guest::Graph(GraphError::TooLarge) => with_message(Self::OutOfMemory),
            Guest::Graph(GraphError::Cycle) | Guest::StillLive => with_message(Self::InvalidValue),
            Guest::Graph(_) | Guest::Mismatch(_) => Self::InvalidValue,
            Guest::Capture(error) => match error {
                CaptureError::Unsupported => Self::StreamCaptureUnsupported,
                CaptureError::Invalidated => Self::StreamCaptureInvalidated,
                CaptureError::Merge => Self::StreamCaptureMerge,
                CaptureError::Unmatched => Self::StreamCaptureUnmatched,
                CaptureError::Unjoined => Self::StreamCaptureUnjoined,
                CaptureError::Isolation => Self::StreamCaptureIsolation,
                CaptureError::Implicit => Self::StreamCaptureImplicit,
                CaptureError::Event => Self::CapturedEvent,
                CaptureError::WrongThread => Self::StreamCaptureWrongThread,
                CaptureError::State => Self::IllegalState,
            },
            Guest::Collective(_) => with_message(Self::LaunchFailure),
            Guest::Unsupported(_) => with_message(Self::NotSupported),
        }
    }
}

impl From<&LoadError> for Error {
    fn from(error: &LoadError) -> Self {
        match error {
            LoadError::Empty | LoadError::TooLarge | LoadError::TableTooLarge => Self::InvalidImage,
            LoadError::SessionFull | LoadError::TooMany | LoadError::OutOfNumbers => {
                Self::OutOfMemory
            }
            LoadError::KernelRunning | LoadError::WorkersDied => Self::SharedObjectInitFailed,
            LoadError::Driver(kind, _) => match kind {
                LoadFault::OutOfMemory => Self::OutOfMemory,
                LoadFault::InvalidImage => Self::InvalidImage,
                LoadFault::WrongGpu => Self::NoBinaryForGpu,
                LoadFault::InvalidPtx => Self::InvalidPtx,
                LoadFault::NoCompiler => Self::NoCompiler,
                LoadFault::PtxVersion => Self::UnsupportedPtxVersion,
                LoadFault::UndefinedSymbol => Self::SharedObjectSymbolNotFound,
                LoadFault::NotFound => Self::NotFound,
                LoadFault::InvalidValue => Self::InvalidValue,
                LoadFault::NotSupported => Self::NotSupported,
                LoadFault::InvalidSource => Self::InvalidSource,
                LoadFault::Other => Self::SharedObjectInitFailed,
            },
        }
    }
}

impl From<GraphError> for Error {
    fn from(error: GraphError) -> Self {
        evenbeat_guest::Error::from(error).into()
    }
}

impl From<&Failure> for Error {
    fn from(failure: &Failure) -> Self {
        match failure {
            Failure::Fault(FaultKind::Address, _) | Failure::Forked(_) | Failure::Access(_) => {
                Self::IllegalAddress
            }
            Failure::Fault(FaultKind::Trap | FaultKind::Assertion, _) => Self::Assert,
            Failure::Fault(..)
            | Failure::Launch(_)
            | Failure::WorkerDied(_)
            | Failure::Lost(_)
            | Failure::HostMemory(_)
            | Failure::EventAbandoned
            | Failure::Zeros
            | Failure::Collective(_)
            | Failure::NoQueue
            | Failure::TextOfSeveral
            | Failure::NoRoom => Self::LaunchFailure,
            Failure::MissingKernel(_) => Self::NoBinaryForGpu,
            Failure::Ended | Failure::Withdrawn(_) => Self::Deinitialized,
            Failure::Integrity(_) | Failure::Protocol(_) | Failure::Link(_) => Self::Unknown,
        }
    }
}
