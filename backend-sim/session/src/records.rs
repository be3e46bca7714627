//! Lets a simulation give and take whole records, where a path moves them a piece at a time.

use std::time::Duration;

use evenbeat_core::params::Flow;
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_core::wire::{Path, Sink, Source};

/// Both ends of a link's channels. A flow's direction says which end is meant, and `gpu` is the GPU's
/// place on its server.
pub trait Records {
    /// Whether a flow's next record would be more than cover. Without padding, that wakes its sender.
    fn has_content(&mut self, gpu: u8, flow: &Flow) -> bool;

    /// Fills the body of a flow's next record.
    fn take(&mut self, gpu: u8, flow: &Flow, record: &mut [u8]) -> Header;

    /// Takes a record that has arrived.
    fn put(&mut self, gpu: u8, flow: &Flow, header: &Header, record: Vec<u8>);

    /// A packet has reached the client.
    fn on_packet_down(&mut self, _now: Duration) {}
}

/// The record in hand on each channel of one end of a path.
pub(crate) struct InHand(Vec<(u8, Flow, Vec<u8>)>);

/// A [`Source`] or a [`Sink`], which acts as if it were locked or full unless it `is_open`.
pub(crate) struct Adapter<'a> {
    pub(crate) in_hand: &'a mut InHand,
    pub(crate) records: &'a mut dyn Records,
    pub(crate) is_open: bool,
}

impl InHand {
    pub(crate) fn new(path: &Path) -> Self {
        // Not zeros, so that unused bytes which are sent or relied on would show.
        let room = |&(gpu, flow): &(u8, Flow)| (gpu, flow, vec![0xa5; flow.record_bytes()]);
        Self(path.channels.iter().map(room).collect())
    }

    pub(crate) fn has_content(&self, records: &mut dyn Records) -> bool {
        self.0.iter().any(|(gpu, flow, _)| records.has_content(*gpu, flow))
    }
}

impl Source for Adapter<'_> {
    fn begin(&mut self, channel: usize) -> Header {
        let (gpu, flow, record) = &mut self.in_hand.0[channel];
        if self.is_open { self.records.take(*gpu, flow, record) } else { Header::default() }
    }

    fn read(&mut self, channel: usize, offset: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.in_hand.0[channel].2[HEAD_BYTES + offset..][..into.len()]);
    }

    fn end(&mut self, _: usize) {}
}

impl Sink for Adapter<'_> {
    fn begin(&mut self, channel: usize, header: &Header) -> bool {
        header.write(&mut self.in_hand.0[channel].2);
        self.is_open
    }

    fn write(&mut self, channel: usize, offset: usize, bytes: &[u8]) {
        self.in_hand.0[channel].2[HEAD_BYTES + offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn end(&mut self, channel: usize, header: &Header) {
        let (gpu, flow, record) = &self.in_hand.0[channel];
        self.records.put(*gpu, flow, header, record.clone());
    }
}
