//! Graphs: the work of their nodes, their instances, their memory, and capturing one from streams.
//!
//! Nodes and edges are the core's, through [`Process::graphs`].

mod capture;
mod instance;
mod memory;
mod run;

use std::any::Any;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;
use evenbeat_core::device::{DeviceAddr, GpuId, Region};
use evenbeat_core::graph::Graphs;
use evenbeat_core::order::EventId;
use evenbeat_core::program::GpuOp;

use self::capture::Captures;
pub use self::capture::{CaptureError, CaptureInfo};
pub use self::instance::Instance;
use self::memory::Allocations;
pub use self::memory::{Allocation, GraphMemory};
use crate::{Args, Error, Grid, Kernel, Process, lock};

/// Something of the caller's that a node keeps alive.
pub type Note = Arc<dyn Any + Send + Sync>;

/// A host function that takes the bytes of a download.
pub type Receiver = Arc<dyn Fn(&[u8]) + Send + Sync>;

/// The work of a node. It has been checked, and can be done any number of times.
#[derive(Clone)]
pub struct Work {
    action: Action,
    /// The GPU that can do it with no help from the process, and what that does, if anything.
    alone: Option<(GpuId, Option<GpuOp>)>,
    /// It means nothing here.
    pub note: Option<Note>,
}

/// What some [`Work`] was made from.
#[derive(Clone)]
pub enum Action {
    /// A kernel, with its arguments as the program gave them.
    Launch(Kernel, Grid, Bytes),
    /// A copy to the first region from the second.
    Copy(Region, Region),
    /// A copy to a GPU of bytes that the node keeps.
    Upload(Region, Bytes),
    /// A copy from a GPU to a host function.
    Download(Receiver, Region),
    /// A fill with a pattern.
    Fill(Region, [u8; 4]),
    /// A host function.
    Call(Arc<dyn Fn() + Send + Sync>),
    /// Moves an event here.
    Record(EventId),
    /// Waits for an event, where that is when the graph is launched.
    Wait(EventId),
    /// Makes memory live.
    Allocate(Arc<Allocation>),
    /// Ends that.
    Free(Arc<Allocation>),
    /// Nothing. A graph [keeps](Graphs::kept) it for its note.
    Keep,
}

#[derive(Default)]
pub(crate) struct GraphState {
    graphs: Mutex<Graphs<Work>>,
    /// Taken before `graphs`.
    captures: Mutex<Captures>,
    /// The captures under way. It spares every other call the lock.
    capturing: AtomicUsize,
    allocations: Mutex<Allocations>,
}

impl Work {
    /// A host function.
    pub fn call(function: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self::in_process(Action::Call(function))
    }

    /// Only a note.
    pub fn keep(note: Note) -> Self {
        Self::in_process(Action::Keep).with_note(note)
    }

    /// The same, with a note.
    #[must_use]
    pub fn with_note(self, note: Note) -> Self {
        Self { note: Some(note), ..self }
    }

    /// What it was made from.
    pub fn action(&self) -> &Action {
        &self.action
    }

    /// Its note, if that is of this type.
    pub fn note_as<T: Any>(&self) -> Option<&T> {
        self.note.as_ref()?.downcast_ref()
    }

    /// Whether one can take the other's place in a graph.
    pub fn is_like(&self, other: &Self) -> bool {
        std::mem::discriminant(&self.action) == std::mem::discriminant(&other.action)
    }

    /// One line about it, for a drawing.
    pub fn describe(&self) -> String {
        match &self.action {
            Action::Launch(kernel, grid, _) => {
                format!("KERNEL {} {:?} x {:?}", kernel.info().name, grid.blocks, grid.block)
            }
            Action::Copy(to, from) => {
                format!("MEMCPY {} bytes, {:?} to {:?}", to.bytes(), from.addr, to.addr)
            }
            Action::Upload(to, _) => format!("MEMCPY {} bytes to {:?}", to.bytes(), to.addr),
            Action::Download(_, from) => {
                format!("MEMCPY {} bytes from {:?}", from.bytes(), from.addr)
            }
            Action::Fill(to, _) => format!("MEMSET {} bytes at {:?}", to.bytes(), to.addr),
            Action::Call(_) => "HOST".into(),
            Action::Record(event) => format!("EVENT_RECORD {}", event.0),
            Action::Wait(event) => format!("EVENT_WAIT {}", event.0),
            Action::Allocate(memory) => {
                format!("MEM_ALLOC {} bytes at {:?}", memory.extent.len, memory.extent.addr)
            }
            Action::Free(memory) => format!("MEM_FREE {:?}", memory.extent.addr),
            Action::Keep => String::new(),
        }
    }

    fn in_process(action: Action) -> Self {
        Self { action, alone: None, note: None }
    }

    fn on_gpu(action: Action, gpu: GpuId, op: Option<GpuOp>) -> Self {
        Self { action, alone: Some((gpu, op)), note: None }
    }

    fn gpu(&self) -> Option<GpuId> {
        self.alone.as_ref().map(|(gpu, _)| *gpu)
    }

    fn op(&self) -> Option<&GpuOp> {
        self.alone.as_ref()?.1.as_ref()
    }
}

impl Process {
    /// The process's graphs. Work that a call on them returns should be dropped after this is.
    pub fn graphs(&self) -> MutexGuard<'_, Graphs<Work>> {
        lock(&self.graph_state.graphs)
    }

    /// A launch, on the kernel's GPU. `args` are laid out as for [`launch`](Self::launch).
    pub fn launch_work(&self, kernel: &Kernel, grid: Grid, args: &[u8]) -> Result<Work, Error> {
        let action = Action::Launch(kernel.clone(), grid, Bytes::copy_from_slice(args));
        Ok(Work::on_gpu(
            action,
            kernel.gpu(),
            Some(GpuOp::Launch(self.prepare(kernel, grid, Args::lasting(args))?)),
        ))
    }

    /// A copy within GPU memory, or from one GPU to another.
    pub fn gpu_copy_work(&self, to: Region, from: Region) -> Result<Work, Error> {
        self.home_of(to).and(self.home_of(from))?;
        // SAFETY: neither region is host memory.
        unsafe { self.copy_work(to, from) }
    }

    /// A copy between any two regions. Host memory of every kind is read and written in the
    /// graph's order.
    ///
    /// # Safety
    ///
    /// Host memory that either names is valid whenever the work runs.
    pub unsafe fn copy_work(&self, to: Region, from: Region) -> Result<Work, Error> {
        let action = Action::Copy(to, from);
        if !to.same_shape(&from) {
            return Err(Error::BadRegion);
        }
        if to.bytes() == 0 {
            return Ok(Work::in_process(action));
        }
        Ok(match (self.gpu_of(to)?, self.gpu_of(from)?) {
            (Some(gpu), Some(other)) if gpu == other => {
                Work::on_gpu(action, gpu, Some(GpuOp::Copy { from, to }))
            }
            _ => Work::in_process(action),
        })
    }

    /// A copy of some bytes to GPU memory.
    pub fn upload_work(&self, to: DeviceAddr, bytes: &[u8]) -> Result<Work, Error> {
        let to = Region::linear(to, bytes.len() as u64);
        self.home_of(to)?;
        Ok(Work::in_process(Action::Upload(to, Bytes::copy_from_slice(bytes))))
    }

    /// A copy from GPU memory, which a host function is then given.
    pub fn download_work(&self, to: Receiver, from: Region) -> Result<Work, Error> {
        self.home_of(from).map(|_| Work::in_process(Action::Download(to, from)))
    }

    /// The GPU that a region must be on, unless it is empty.
    fn home_of(&self, region: Region) -> Result<Option<GpuId>, Error> {
        match region.bytes() {
            0 => Ok(None),
            _ => self.gpu_of(region)?.ok_or(Error::NoBuffer).map(Some),
        }
    }

    /// A [`fill`](Self::fill).
    pub fn fill_work(&self, to: Region, pattern: [u8; 4]) -> Result<Work, Error> {
        let action = Action::Fill(to, pattern);
        if to.bytes() == 0 {
            return Ok(Work::in_process(action));
        }
        self.locate(to.addr).ok_or(Error::NoBuffer)?;
        Ok(match self.gpu_of(to)? {
            Some(gpu) => Work::on_gpu(action, gpu, Some(GpuOp::Fill { to, pattern })),
            None => Work::in_process(action),
        })
    }

    /// Recording an event.
    pub fn record_work(&self, event: EventId) -> Result<Work, Error> {
        self.check_event(event).map(|()| Work::in_process(Action::Record(event)))
    }

    /// Waiting for an event.
    pub fn wait_work(&self, event: EventId) -> Result<Work, Error> {
        self.check_event(event).map(|()| Work::in_process(Action::Wait(event)))
    }
}
