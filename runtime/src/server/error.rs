//! Why the server turns a client away, or cannot start a worker.

use std::io;

use evenbeat_core::limits::GPUS;
use evenbeat_core::params::{Mode, ParamsError};
use evenbeat_ipc::ulimit::blame;

use super::figures::Figures;
use crate::handshake::{HandshakeError, OPEN_TIME, TlsChannel, VERSION};

/// Why a connection came to nothing, for the server's log.
#[derive(Debug, thiserror::Error)]
pub(super) enum ServeError {
    #[error(transparent)]
    Refused(Refusal),
    #[error(transparent)]
    Handshake(#[from] HandshakeError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What the server tells a client that it turns away. "It" is the server.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    // The client asked for something that this server does not do.
    #[error(
        "the client speaks protocol {0}, and the server {VERSION}; upgrade the {older}",
        older = if *.0 < VERSION { "client" } else { "server" }
    )]
    Version(u32),
    #[error(transparent)]
    Params(ParamsError),
    #[error("it does not accept `{0}` mode unless started with `--allow-mode {0}`")]
    Mode(Mode),
    #[error("a session has at most {GPUS} GPUs")]
    GpuNumbers,
    #[error("the session needs {wanted} GPUs, and it was started with `--gpus {offered}`")]
    TooFewGpus { wanted: u8, offered: u32 },
    #[error("it has no such session, so it may have been restarted")]
    NoSuchSession,
    #[error("{}", blame(.0))]
    Connections(HandshakeError),

    // The server cannot serve it now.
    #[error("it is shutting down, and takes no new session")]
    ShuttingDown,
    #[error("it is busy: each GPU serves one session at a time")]
    Busy,
    #[error("{}; with `--wait`, this client would be at place {} in its queue", Self::Busy, .0 + 1)]
    BusyWithQueue(usize),
    #[error("{}, and it was started with `--queue 0`", Self::Busy)]
    NoQueue,
    #[error("it is busy, and all {0} places in its queue are taken")]
    QueueFull(usize),
    #[error("it is busy, and this key has {0} places in its queue already")]
    ShareOfQueue(usize),
    #[error("it no longer allows this key")]
    KeyRemoved,
    #[error("{}, and one is held for up to {seconds} s more for a link that was cut", Self::Busy)]
    HeldForCutLink { seconds: u64 },
    #[error("it is still clearing a GPU, or storing what the last session added; try again soon")]
    Closing,
    #[error("{0} connections of its clients await an answer")]
    TooManyGreetings(usize),

    // The server's machine failed.
    #[error("{}", blame(format_args!("it cannot start a thread: {}", .0)))]
    NoThread(io::Error),
    #[error("{}", blame(format_args!("it has {}", .0)))]
    NoMemory(io::Error),
    #[error("{}", blame(.0))]
    Worker(WorkerError),
}

/// Why a session's workers did not start. The fault is the server's, or its GPU's.
#[derive(Debug, thiserror::Error)]
pub(super) enum WorkerError {
    #[error("it cannot start a worker: {0}")]
    Spawn(#[from] io::Error),
    #[error("its GPU did not open in {} s", OPEN_TIME.as_secs())]
    OpenTimedOut,
    /// With how the process ended.
    #[error("its worker died as it opened the GPU ({0})")]
    Died(String),
    /// What the worker reported.
    #[error("{0}")]
    CannotOpen(evenbeat_core::device::DeviceError),
    #[error("its keys have been used")]
    KeysUsed,
    #[error("its GPU has another arena or other properties than before")]
    GpuChanged,
}

impl Refusal {
    pub(super) fn count(&self, figures: &mut Figures) {
        *match self {
            Self::ShuttingDown
            | Self::Busy
            | Self::BusyWithQueue(_)
            | Self::NoQueue
            | Self::QueueFull(_)
            | Self::ShareOfQueue(_)
            | Self::HeldForCutLink { .. }
            | Self::Closing
            | Self::TooManyGreetings(_) => &mut figures.refused_busy,
            Self::NoThread(_) | Self::NoMemory(_) | Self::Worker(_) => &mut figures.refused_failed,
            _ => &mut figures.refused_terms,
        } += 1;
    }

    /// Tells the client, and gives the error to log.
    pub(super) fn send(self, channel: &mut TlsChannel) -> ServeError {
        channel.refuse(&self);
        ServeError::Refused(self)
    }
}
