//! The rules that a process, a client or a server can break.

use serde::{Deserialize, Serialize};

/// A broken rule, and where it was met.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{context}{violation}")]
pub struct ProtocolError {
    /// The rule.
    pub violation: Violation,
    /// Names the server or the GPU, in a session that has several. Otherwise it is empty.
    pub(super) context: String,
}

/// A broken rule. No correct peer causes one, so each means a bug or an attack.
///
/// A worker checks again what its client has checked, so it can also report a process's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[expect(missing_docs, reason = "each variant's message describes it")]
pub enum Violation {
    // A process broke the rules of its requests.
    #[error("no such GPU")]
    NoSuchGpu,
    #[error("no such cached graph")]
    NoSuchCachedGraph,
    #[error("a misplaced step of a cached graph")]
    MisplacedStep,
    #[error("a replay of an unfinished cached graph")]
    UnfinishedCachedGraph,
    #[error("too large a part of a cached graph")]
    PartTooLarge,
    #[error("a replay within a cached graph")]
    NestedReplay,
    #[error("a step that preempts, or is isolated within a cached graph")]
    InvalidIsolation,
    #[error("a copy outside the program's memory")]
    CopyOutOfBounds,
    #[error("a copy between different shapes")]
    CopyShapesDiffer,
    #[error("a malformed copy between GPUs")]
    MalformedPeerCopy,
    #[error("a malformed collective")]
    MalformedCollective,
    #[error("a launch that cannot run")]
    InvalidLaunch,
    #[error("misaligned words")]
    MisalignedWords,
    #[error("data that was not asked for")]
    UnaskedUpload,
    #[error("too many ancestors")]
    TooManyAncestors,
    #[error("a free of no allocation")]
    InvalidFree,
    #[error("an unload of no module")]
    InvalidUnload,
    #[error("an unmapping of no mapping")]
    InvalidUnmap,
    #[error("a wait for an operation that is not enqueued")]
    InvalidWait,
    #[error("no such shared event")]
    NoSuchEvent,
    #[error("a return from no host function")]
    InvalidReturn,
    #[error("a kernel in an urgent stream")]
    KernelInUrgentStream,
    #[error("too many streams or operations")]
    TooManyOperations,
    #[error("the process does not read its notices")]
    UnreadNotices,

    // The client broke the rules towards a server.
    #[error("a malformed command")]
    MalformedCommand,
    #[error("commands beyond their credit")]
    CommandsBeyondCredit,
    #[error("data up beyond its credit")]
    UploadBeyondCredit,
    #[error("misplaced data up")]
    MisplacedUpload,
    #[error("credit for records that were not sent")]
    CreditForUnsent,
    #[error("credit for records that have not left the server")]
    CreditForUndelivered,
    #[error("more cached graphs than the server keeps")]
    TooManyCachedGraphs,
    #[error("too many modules")]
    TooManyModules,
    #[error("more code than the server holds at once")]
    TooMuchCode,
    #[error("a load of code that was not sent")]
    MissingCode,
    #[error("a round of loads before the last was answered")]
    RoundsOverlap,
    #[error("a second request for a store's table")]
    ListedTwice,
    #[error("too many moves of pages")]
    TooManyMoves,
    #[error("a move on a GPU that has no pages")]
    MoveWithoutPages,
    #[error("a copy between GPUs with no free slot")]
    NoPeerSlot,

    // A server broke the rules towards the client.
    #[error("data down beyond its credit")]
    DownloadBeyondCredit,
    #[error("misplaced data down")]
    MisplacedDownload,
    #[error("data down that was not asked for")]
    UnaskedDownload,
    #[error("a load that was not asked for")]
    UnaskedLoad,
    #[error("an entry of a store that was not asked for")]
    UnaskedEntry,
    #[error("a move that was not asked for")]
    UnaskedMove,
    #[error("a time that was not asked for")]
    UnaskedTime,
    #[error("the server took records that were not sent")]
    TookUnsent,
    #[error("the server completed commands that were not sent")]
    CompletedUnsent,
    #[error("the server freed slots that were not filled")]
    FreedUnfilled,

    // Either end broke the rules of records and messages.
    #[error("a malformed record header")]
    MalformedHeader,
    #[error("a record that is cut short")]
    ShortRecord,
    #[error("a body under the wrong key or counter")]
    WrongBodyKey,
    #[error("a counter is outside the epochs at hand")]
    CounterOutOfRange,
    #[error("a record of a worker that has been replaced")]
    StaleGeneration,
    #[error("a malformed packet")]
    MalformedPacket,
    #[error("a malformed frame")]
    MalformedFrame,
    #[error("an acknowledgement of what was not sent")]
    AcknowledgedUnsent,
    #[error("bytes beyond the window")]
    BeyondWindow,
    #[error("a malformed message")]
    MalformedMessage,
    #[error("malformed text from a kernel, which may have written outside its memory")]
    MalformedText,
    #[error("a message is longer than its limit")]
    MessageTooLong,

    // The client broke the rules towards a process.
    #[error("the client named an unexpected call")]
    UnexpectedCall,
    #[error("the client named an unexpected buffer pool")]
    UnexpectedBufferPool,
    #[error("the client named an unexpected buffer")]
    UnexpectedBuffer,
    #[error("the client named an unexpected transfer")]
    UnexpectedTransfer,
    #[error("the client named an unexpected piece")]
    UnexpectedPiece,
    #[error("the client named an unexpected fetch")]
    UnexpectedFetch,
    #[error("the client named an unexpected module")]
    UnexpectedModule,
    #[error("the client named an unexpected greeting")]
    UnexpectedGreeting,
    #[error("the client named an unexpected change")]
    UnexpectedChange,
    #[error("the client answered another question")]
    WrongAnswer,

    // The fault is our own.
    #[error("the guest library panicked")]
    GuestPanicked,
}
