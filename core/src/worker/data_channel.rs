//! One data connection to the client, or one peer channel: its two pipelines, and its credit.

use super::download::{Downloaded, Downloader};
use super::error::TaskError;
use super::layout::{ChannelBuffers, Layout, OPEN, SEAL, STATUS};
use super::policy::Policy;
use super::ring_io::{RingReader, RingWriter};
use super::rings::{BACKLOG_DOWN, Rings};
use super::staging::{DownloadChunk, Staging};
use super::upload::Uploader;
use crate::device::{Device, DeviceError, Direction};
use crate::keys::{Cipher, GpuSecrets};
use crate::params::{Connection, Flow, PeerChannel, SessionParams};
use crate::record::Header;

pub(super) struct DataChannel<C> {
    pub(super) up: Uploader<C>,
    pub(super) down: Downloader<C, DownloadChunk>,
    writer: RingWriter,
    /// The flow down.
    flow: Flow,
    /// `None` for a connection to the client.
    peer: Option<PeerChannel>,
    /// Whether it seals speculative downloads. Its seals then share a queue with the status
    /// block's.
    speculates: bool,
    /// Records down with content that have been sealed, and those that the client has released.
    sent: u64,
    released: u64,
}

impl<C: Cipher> DataChannel<C> {
    pub(super) fn new(
        params: &SessionParams,
        policy: Policy,
        layout: &Layout,
        buffers: &ChannelBuffers,
        secrets: &GpuSecrets,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
    ) -> Result<Self, DeviceError> {
        let flow = params.flow(buffers.connection, Direction::Up);
        let reader = RingReader::new(flow, buffers.up.for_copy_thread, device, rings);
        let up = Uploader::new(params, flow, reader, layout, &buffers.up, &secrets.up);
        device.builtin(OPEN, &up.install_key())?;

        let flow = params.flow(buffers.connection, Direction::Down);
        let speculates = policy.speculates && buffers.peer.is_none();
        let queue = if speculates { STATUS } else { SEAL };
        let down = Downloader::new(&flow, policy, queue, layout, &buffers.down, &secrets.down);
        down.install_key(device)?;
        Ok(Self {
            up,
            down,
            writer: RingWriter::new(flow, buffers.down.for_copy_thread, device),
            flow,
            peer: buffers.peer,
            speculates,
            sent: 0,
            released: 0,
        })
    }

    pub(super) fn connection(&self) -> Connection {
        self.flow.connection
    }

    /// The records with content that it has taken, unless it is a peer channel.
    pub(super) fn taken_from_client(&self) -> Option<u64> {
        self.peer.is_none().then(|| self.up.taken())
    }

    /// Notes that the client has released `count` records in all. Returns whether that can be true.
    pub(super) fn release(&mut self, count: u64) -> bool {
        let is_possible = self.peer.is_none() && (self.released..=self.sent).contains(&count);
        if is_possible {
            self.released = count;
        }
        is_possible
    }

    /// Starts the next record across the bus, toward a slot.
    pub(super) fn dma_up(
        &mut self,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
        staging: &mut Staging,
        failed: bool,
    ) -> Result<(), TaskError> {
        let admit = |header: &Header| staging.admit(self.peer, header);
        self.up.dma(device, rings, (!failed).then_some(admit))
    }

    /// Seals the next chunk that is ready. With none, it seals a speculative download if
    /// it can, and otherwise cover.
    pub(super) fn seal_down(
        &mut self,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
        staging: &mut Staging,
        latest_status_sealed: u64,
        failed: bool,
    ) -> Result<(), DeviceError> {
        let is_held_up = self.writer.backlog(rings) >= BACKLOG_DOWN && self.peer.is_none();
        let may_send = self.down.has_room() && self.has_credit() && !is_held_up && !failed;
        let mut input = if may_send { staging.next_chunk(self.peer) } else { None };
        self.sent += u64::from(input.is_some());
        if input.is_none() && self.down.is_empty() {
            if may_send && self.speculates {
                input = staging.speculate(latest_status_sealed);
            }
            input.get_or_insert(self.down.cover(DownloadChunk::default()));
        }
        self.down.seal(device, input)
    }

    /// Passes a record that has crossed the bus to the server's process, or to another worker.
    pub(super) fn send_down(
        &mut self,
        device: &mut dyn Device,
        rings: &mut dyn Rings,
        staging: &mut Staging,
        latest_status_read: u64,
        failed: bool,
    ) -> Result<(), TaskError> {
        let downloaded = self.down.collect(device, self.writer.can_send(rings))?;
        let Some(Downloaded { label: mut chunk, counter, sealed, buffer, len }) = downloaded else {
            return Ok(());
        };
        if let Some(status) = chunk.speculated_after {
            let may_use = latest_status_read <= status && self.has_credit() && !failed;
            chunk = staging.confirm(&chunk.header, may_use);
            self.sent += u64::from(!chunk.header.is_cover());
        }
        staging.downloaded(&chunk);
        let header = Header { gpu_counter: counter, sealed, ..chunk.header };
        let empty = self.writer.send(device, rings, &header, buffer, len)?;
        self.down.replace_buffer(empty);
        Ok(())
    }

    /// A peer channel needs no credit: its records have their slots at the other end before they
    /// leave.
    fn has_credit(&self) -> bool {
        self.peer.is_some() || self.sent - self.released < self.flow.window
    }
}
