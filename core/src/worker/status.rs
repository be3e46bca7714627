//! Reads the status block: the words of GPU memory that say how far each queue has come, what each
//! slot holds, and when events happened.
//!
//! The worker cannot ask the driver about the program's work, since the bus would show the answers.
//! Instead the GPU seals a copy of the block each tick, and the worker opens it.

use super::download::{Downloaded, Downloader, SealInput};
use super::error::TaskError;
use super::layout::{FlowBuffers, Layout, STATUS, Word};
use super::policy::Policy;
use crate::device::{Device, DeviceError, Direction, Key};
use crate::failure::Failure;
use crate::keys::{Chain, Cipher};
use crate::params::{Connection, SessionParams};

pub(super) struct StatusReader<C> {
    /// Each copy carries its number through the pipeline. They are numbered from one.
    pipeline: Downloader<C, u64>,
    latest_sealed: u64,
    latest_read: u64,
    chain: Chain<C>,
    /// The latest copy, opened.
    copy: Vec<u8>,
    layout: Layout,
}

impl<C: Cipher> StatusReader<C> {
    pub(super) fn new(
        params: &SessionParams,
        policy: Policy,
        layout: &Layout,
        buffers: &FlowBuffers,
        secret: &Key,
        device: &mut dyn Device,
    ) -> Result<Self, DeviceError> {
        let flow = params.flow(Connection::Commands, Direction::Down);
        let pipeline = Downloader::new(&flow, policy, STATUS, layout, buffers, secret);
        pipeline.install_key(device)?;
        Ok(Self {
            pipeline,
            latest_sealed: 0,
            latest_read: 0,
            chain: Chain::new(secret, &flow),
            copy: Vec::new(),
            layout: layout.clone(),
        })
    }

    pub(super) fn latest_sealed(&self) -> u64 {
        self.latest_sealed
    }

    pub(super) fn latest_read(&self) -> u64 {
        self.latest_read
    }

    /// Seals a new copy, unless one is still on its way.
    pub(super) fn seal(&mut self, device: &mut dyn Device) -> Result<(), DeviceError> {
        let wanted = self.pipeline.is_empty();
        self.latest_sealed += u64::from(wanted);
        let input = SealInput {
            from: self.layout.status(),
            used: self.layout.status_bytes as u32,
            after: self.layout.no_tag(),
            label: self.latest_sealed,
        };
        self.pipeline.seal(device, wanted.then_some(input))
    }

    pub(super) fn dma(&mut self, device: &mut dyn Device) -> Result<(), DeviceError> {
        self.pipeline.dma(device)
    }

    /// The copy that has crossed the bus, if one has. After a failure it is thrown away.
    pub(super) fn collect(
        &mut self,
        device: &mut dyn Device,
        failed: bool,
    ) -> Result<Option<&[u8]>, TaskError> {
        let downloaded = self.pipeline.collect(device, true)?.filter(|_| !failed);
        let Some(Downloaded { label, counter, buffer, len, .. }) = downloaded else {
            return Ok(None);
        };
        self.latest_read = label;
        device.host_buffer(buffer)[..len].clone_into(&mut self.copy);
        let intact = counter.is_none_or(|counter| self.chain.open(counter, &[], &mut self.copy));
        if !intact || self.layout.read(&self.copy, Word::Failures) > 0 {
            let what = "data was altered between the server and its GPU";
            return Err(Failure::Integrity(what.into()).into());
        }
        Ok(Some(&self.copy))
    }
}
