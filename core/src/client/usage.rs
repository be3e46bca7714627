//! What a program has asked of each lane. It is told to the user, and never sent.

/// The use of one GPU's lanes so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Bytes of commands and code that have been sent.
    pub command_bytes: u64,
    /// Submissions that the enqueued work needs, without those for reports of progress.
    pub launches: u64,
    /// Bytes of data that have been sent.
    pub up_bytes: u64,
    /// Bytes of data that have been received.
    pub down_bytes: u64,
    /// How often a thread has waited for the end of a stream.
    pub waits: u64,
    /// How often a download has ended with no other behind it. A program may poll for those.
    pub reads: u64,
}
