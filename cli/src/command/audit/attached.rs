//! The GPU as a built-in victim has it on real clocks: through the guest library.

use std::os::unix::net::UnixStream;

use evenbeat_audit::Error;
use evenbeat_audit::victims::Gpu;
use evenbeat_core::device::{DeviceAddr, DeviceInfo, GpuId};
use evenbeat_guest::{Args, Grid, Module, Process, StreamId, StreamKind};
use evenbeat_ipc::Attachment;
use evenbeat_runtime::client::Session;

const GPU: GpuId = GpuId(0);

pub struct Attached {
    process: Process,
    stream: StreamId,
    module: Option<Module>,
}

impl Attached {
    pub fn to(session: &Session) -> Result<Self, Error> {
        let (ours, theirs) = UnixStream::pair()?;
        session.admit(theirs)?;
        let process = Process::attach(Attachment::take(ours)?)?;
        Ok(Self {
            stream: process.streams().create(GPU, StreamKind::NonBlocking)?,
            process,
            module: None,
        })
    }
}

impl Gpu for Attached {
    fn info(&self) -> &DeviceInfo {
        self.process.gpu(GPU)
    }

    fn load(&mut self, image: &'static [u8]) -> Result<(), Error> {
        let modules = self.process.modules();
        Ok(modules.wait_loaded(self.module.insert(modules.load(GPU, image)?))?)
    }

    fn allocate(&mut self, bytes: usize) -> Result<DeviceAddr, Error> {
        Ok(self.process.memory().allocate(GPU, bytes as u64, 0)?)
    }

    fn write(&mut self, to: DeviceAddr, bytes: &[u8]) -> Result<(), Error> {
        Ok(self.process.copies().upload(self.stream, to, bytes)?)
    }

    fn launch(&mut self, kernel: &str, threads: u32, args: &[u64]) -> Result<(), Error> {
        let module = self.module.as_ref().ok_or("no code is loaded")?;
        let kernel = self.process.modules().kernel(module, kernel)?;
        let grid = Grid { blocks: [1; 3], block: [threads, 1, 1], ..Grid::default() };
        Ok(self.process.launches().launch(
            self.stream,
            &kernel,
            grid,
            Args::copy_of(bytemuck::cast_slice(args)),
        )?)
    }

    fn read(&mut self, from: DeviceAddr, bytes: &mut [u8]) -> Result<(), Error> {
        Ok(self.process.copies().download(self.stream, bytes, from)?)
    }
}
