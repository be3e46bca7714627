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

impl Usage {
    /// What has been added since an earlier reading.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        Self {
            command_bytes: self.command_bytes.saturating_sub(earlier.command_bytes),
            launches: self.launches.saturating_sub(earlier.launches),
            up_bytes: self.up_bytes.saturating_sub(earlier.up_bytes),
            down_bytes: self.down_bytes.saturating_sub(earlier.down_bytes),
            waits: self.waits.saturating_sub(earlier.waits),
            reads: self.reads.saturating_sub(earlier.reads),
        }
    }
}
