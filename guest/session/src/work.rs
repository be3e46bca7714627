//! The work of a graph's nodes.
//!
//! Nodes and edges are the core's. The part of a [`Process`](crate::Process) that would do some
//! work at once also has a method that makes a [`Work`] of it.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use evenbeat_core::collective::Call;
use evenbeat_core::device::{Extent, GpuId, Region};
use evenbeat_core::order::EventId;
use evenbeat_core::program::{GpuOp, Point};

use crate::kernel::{Grid, Kernel};

/// Something of the caller's that a node keeps alive.
pub type Note = Arc<dyn Any + Send + Sync>;

/// A host function that takes the bytes of a download.
pub type Receiver = Arc<dyn Fn(&[u8]) + Send + Sync>;

/// Calls of collectives that are made together, by the GPUs of their ranks.
pub type Group = Arc<[(GpuId, Vec<Call>)]>;

/// The work of a node. It has been checked, and can be done any number of times.
#[derive(Clone)]
pub struct Work {
    pub(crate) action: Action,
    /// If a GPU can do it with no help from the process: that GPU, and its operation, if any is
    /// needed.
    pub(crate) alone: Option<(GpuId, Option<GpuOp>)>,
    /// Something of the caller's. This crate only keeps it alive.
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
    /// A group of collectives.
    Collectives(Group),
    /// Makes memory live.
    Allocate(Arc<Allocation>),
    /// Ends that.
    Free(Arc<Allocation>),
    /// Nothing. A graph [keeps](evenbeat_core::graph::Graphs::kept) it for its note.
    Keep,
}

/// The memory of a node that allocates.
pub struct Allocation {
    /// Where it lies.
    pub extent: Extent,
    /// The GPU that it is on.
    pub gpu: GpuId,
    /// Its buffer's number, which tells whether something else has freed that.
    pub(crate) buffer: u64,
    /// Whether the last to be enqueued for it was its allocation, and not its free.
    pub(crate) live: AtomicBool,
    /// The end of the last launch that allocated or freed it. Every instance of its node, and of
    /// that node's copies, has this one address, so the next to allocate waits for that.
    pub(crate) last: Mutex<Option<Point>>,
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
            Action::Collectives(_) => "COLLECTIVES".into(),
            Action::Keep => String::new(),
        }
    }

    pub(crate) fn in_process(action: Action) -> Self {
        Self { action, alone: None, note: None }
    }

    pub(crate) fn on_gpu(action: Action, gpu: GpuId, op: Option<GpuOp>) -> Self {
        Self { action, alone: Some((gpu, op)), note: None }
    }

    pub(crate) fn gpu(&self) -> Option<GpuId> {
        self.alone.as_ref().map(|(gpu, _)| *gpu)
    }

    pub(crate) fn op(&self) -> Option<&GpuOp> {
        self.alone.as_ref()?.1.as_ref()
    }
}
