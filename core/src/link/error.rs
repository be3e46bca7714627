//! Why a link was cut, or lost.

use std::time::Duration;

use crate::failure::Failure;

/// Why an end gave up its connections. The network is at fault, and the link may resume.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CutReason {
    /// A path carried nothing for this long, one way or the other.
    #[error("no packet has got through for {0:?}")]
    Silence(Duration),
    /// Its packets take this long.
    #[error("packets are held up for over {0:?}")]
    Delay(Duration),
    /// The other end, or something between the two, closed a connection.
    #[error("a connection closed before the session's last packet")]
    Closed,
    /// The client asked to resume a link that the server still thought sound.
    #[error("the client has lost its connections")]
    Redialled,
    /// A socket failed in another way, in the system's words.
    #[error("{0}")]
    Socket(String),
}

/// Why a link was lost, although nothing was forged.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    /// It was cut, and the session has no grace period.
    #[error(transparent)]
    Cut(CutReason),
    /// It was cut, and did not resume in time.
    #[error("{reason}, and it did not resume within {grace:?}{}", last_attempt(.obstacle))]
    GraceExpired {
        /// Why it was cut.
        reason: CutReason,
        /// The grace period.
        grace: Duration,
        /// On the client, why its last attempt failed.
        obstacle: Option<String>,
    },
    /// The server gave this reason for not resuming it.
    #[error("the server will not resume it: {0}")]
    ResumeRefused(String),
    /// This address has refused connections for too long.
    #[error("nothing listens at {0} any more: the server, or a relay or tunnel to it, has died")]
    NothingListens(String),
    /// The command that started the server has ended, as these words say, and nothing listens.
    #[error("the server has ended with its command: {0}")]
    CommandEnded(String),
    /// The link to another server of the session broke.
    #[error("the session lost another server")]
    OtherServerLost,
    /// The user would not wait for the session's end.
    #[error("the client cut the session short")]
    CutShort,
    /// The server's operator stopped it.
    #[error("the server was stopped")]
    ServerStopped,
    /// This end's system refused a thread, in these words.
    #[error("cannot start a thread: {0}")]
    NoThread(String),
}

/// Why one end of a path stopped before the path's last packet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PathFault {
    /// The link may resume.
    Cut(CutReason),
    /// It may not.
    Break(Failure),
}

impl From<LinkError> for Failure {
    fn from(error: LinkError) -> Self {
        Self::Link(error.to_string())
    }
}

impl From<Failure> for PathFault {
    fn from(failure: Failure) -> Self {
        Self::Break(failure)
    }
}

fn last_attempt(obstacle: &Option<String>) -> String {
    obstacle.as_ref().map(|error| format!(" (at the last attempt, {error})")).unwrap_or_default()
}
