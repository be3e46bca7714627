//! The receiving end of a flow.

use std::time::Duration;

use crate::codec;
use crate::failure::{Failure, Violation, ensure};
use crate::keys::{Cipher, FlowSecrets};
use crate::params::{Connection, Flow};
use crate::protection::Opener;
use crate::record::{HEAD_BYTES, Header};

/// Takes the records of a flow in order, and counts those with content.
pub struct Receiver<C> {
    flow: Flow,
    opener: Opener<C>,
    feedback: Feedback,
}

/// A record that has been verified.
#[derive(Clone, Debug)]
pub struct Arrival {
    /// Its header.
    pub header: Header,
    /// When it was due, on the sender's clock, if the mode is padded.
    pub due: Duration,
    /// The failure that it carries.
    pub failure: Option<Failure>,
}

/// What a receiver has learnt that the sender at its own end of the connection needs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Feedback {
    /// The records with content that it has verified, on all of the flow's connections. This depends
    /// on the program, so its size on the wire must not.
    pub received: u64,
    /// On the flow of commands, the client's latest receipt: the records of reports that it has.
    pub receipt: u64,
}

impl<C: Cipher> Receiver<C> {
    /// The server's end of a flow up, or the client's end of a flow down.
    pub fn new(flow: Flow, secrets: &FlowSecrets) -> Self {
        Self { flow, opener: Opener::new(flow, secrets), feedback: Feedback::default() }
    }

    /// Its flow.
    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    /// What it has received so far.
    pub fn feedback(&self) -> Feedback {
        self.feedback
    }

    /// Whether any record has come on this connection.
    pub fn has_received(&self) -> bool {
        self.opener.opened() > 0
    }

    /// The size of the next record, given its first [`HEAD_BYTES`].
    pub fn record_len(&mut self, head: &[u8; HEAD_BYTES]) -> Result<usize, Failure> {
        self.opener.record_len(head)
    }

    /// Opens the next record in place. The server leaves sealed a body that is for the GPU.
    pub fn open(&mut self, record: &mut [u8]) -> Result<Arrival, Failure> {
        let header = self.opener.open(record)?;
        let may_signal = self.flow.connection == Connection::Commands;
        ensure(may_signal || !(header.failure || header.closing), Violation::SignalOnDataLane)?;
        // Decoded from a copy, since the record may lie in memory that another process shares.
        let failure = header.failure.then(|| header.content(record).to_vec());
        let failure = failure.as_deref().map(codec::decode).transpose()?;
        self.feedback.received += u64::from(!header.is_cover());
        if self.flow.carries_commands() {
            self.feedback.receipt = header.offset;
        }
        let due = self.flow.sends().tick(header.tick);
        Ok(Arrival { header, due, failure: failure.map(Failure::printable) })
    }

    /// Moves to a new connection, with its secrets.
    pub fn resume(&mut self, secrets: &FlowSecrets) {
        self.opener.rekey(secrets);
    }
}
