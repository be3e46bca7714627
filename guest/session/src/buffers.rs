//! The table that says what an address is.

use std::collections::{BTreeMap, BTreeSet};

use evenbeat_core::device::{DeviceAddr, Extent, GpuId};

use crate::access::AccessMap;
use crate::os::address_space::{is_mapped, map_at, page_bytes, pages_around};

/// Memory that the session knows about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// Where the program has it.
    pub extent: Extent,
    /// How it was made.
    pub kind: Kind,
    /// What the caller gave when it was made. This crate only keeps them.
    pub flags: u32,
    /// A number that no other buffer of this process has had.
    pub id: u64,
    /// The GPU that it is on, or that host memory was made for.
    pub gpu: GpuId,
}

/// The kinds of [`Buffer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An allocation on the GPU.
    Device,
    /// A module's variable.
    Global,
    /// Host memory that was allocated for copies.
    Pinned,
    /// The program's own memory, treated as pinned.
    Registered,
    /// Host memory that its own GPU has from the start.
    Managed,
}

impl Kind {
    /// Whether the host can read and write it.
    pub fn is_host(self) -> bool {
        !matches!(self, Self::Device | Self::Global)
    }
}

/// The position of a byte in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferPos {
    /// The buffer.
    pub buffer: Buffer,
    /// The bytes before this one.
    pub offset: u64,
}

impl BufferPos {
    /// Where the program has this byte.
    pub fn addr(&self) -> DeviceAddr {
        self.buffer.extent.addr.offset(self.offset)
    }

    /// The bytes from this one to the buffer's end.
    pub fn room(&self) -> u64 {
        self.buffer.extent.len - self.offset
    }
}

#[derive(Default)]
pub(crate) struct Buffers {
    all: BTreeMap<DeviceAddr, Buffer>,
    /// The variables of modules in use, whose addresses a program may have had from a kernel.
    variables: BTreeMap<DeviceAddr, Buffer>,
    /// The pages that the process has mapped for the host's copies of such variables.
    variable_pages: BTreeSet<DeviceAddr>,
    last_id: u64,
    pub(crate) access: AccessMap,
}

impl Buffers {
    pub(crate) fn insert(&mut self, gpu: GpuId, extent: Extent, kind: Kind, flags: u32) {
        self.last_id += 1;
        self.all.insert(extent.addr, Buffer { extent, kind, flags, id: self.last_id, gpu });
    }

    /// Adds GPU memory at reserved addresses. It becomes one buffer with any beside it, since a copy may
    /// run from one mapping into the next.
    pub(crate) fn join(&mut self, gpu: GpuId, extent: Extent) {
        let end = |it: Extent| it.addr.offset(it.len);
        let before = self.locate(DeviceAddr(extent.addr.0 - 1)).map(|pos| pos.buffer);
        let after = self.all.get(&end(extent)).copied();
        let [before, after] = [before, after].map(|it| {
            let touching = it.filter(|it| it.gpu == gpu && it.kind == Kind::Device);
            touching.and_then(|it| self.all.remove(&it.extent.addr)).map_or(extent, |it| it.extent)
        });
        let whole = Extent { addr: before.addr, len: end(after).0 - before.addr.0 };
        self.insert(gpu, whole, Kind::Device, 0);
    }

    /// Undoes that.
    pub(crate) fn cut(&mut self, extent: Extent) {
        let Some(pos) = self.locate(extent.addr) else { return };
        let Buffer { gpu, extent: whole, .. } = pos.buffer;
        self.all.remove(&whole.addr);
        let before = Extent { len: pos.offset, ..whole };
        let len = pos.room().saturating_sub(extent.len);
        let after = Extent { addr: extent.addr.offset(extent.len), len };
        for rest in [before, after].into_iter().filter(|it| it.len > 0) {
            self.insert(gpu, rest, Kind::Device, 0);
        }
    }

    /// Adds a variable that gives way to any memory that the host has at its address.
    pub(crate) fn note_variable(&mut self, gpu: GpuId, extent: Extent) {
        self.last_id += 1;
        let id = self.last_id;
        let buffer = Buffer { extent, kind: Kind::Global, flags: 0, id, gpu };
        self.variables.insert(extent.addr, buffer);
    }

    /// Takes out a variable of a module that is unloaded. A later one may get its address.
    pub(crate) fn forget_variable(&mut self, addr: DeviceAddr) {
        self.variables.remove(&addr);
        self.remove(addr, &[Kind::Global]);
    }

    /// Puts host memory at a variable's addresses, and says whether the process had no other there.
    pub(crate) fn map_variable(&mut self, variable: Extent) -> bool {
        let Extent { addr: first, len } = pages_around(variable);
        (0..len).step_by(page_bytes() as usize).map(|at| first.offset(at)).all(|addr| {
            self.variable_pages.contains(&addr)
                || map_at(Extent { addr, len: page_bytes() }) == Ok(true)
                    && self.variable_pages.insert(addr)
        })
    }

    /// Takes out the buffer that starts at an address, if it is of one of these kinds.
    pub(crate) fn remove(&mut self, addr: DeviceAddr, kinds: &[Kind]) -> Option<Buffer> {
        let buffer = *self.all.get(&addr).filter(|buffer| kinds.contains(&buffer.kind))?;
        self.all.remove(&addr);
        Some(buffer)
    }

    /// The byte that the program has at an address.
    pub(crate) fn locate(&self, addr: DeviceAddr) -> Option<BufferPos> {
        let within = |all: &BTreeMap<DeviceAddr, Buffer>| {
            let (start, &buffer) = all.range(..=addr).next_back()?;
            let offset = addr.0 - start.0;
            (offset < buffer.extent.len).then_some(BufferPos { buffer, offset })
        };
        let page = || pages_around(Extent { addr, len: 1 });
        let is_not_the_hosts =
            |_: &BufferPos| self.variable_pages.contains(&page().addr) || !is_mapped(page());
        within(&self.all).or_else(|| within(&self.variables).filter(is_not_the_hosts))
    }

    pub(crate) fn overlaps(&self, extent: Extent) -> bool {
        let last = self.all.range(..extent.addr.offset(extent.len)).next_back();
        last.is_some_and(|(start, buffer)| start.offset(buffer.extent.len) > extent.addr)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Buffer> {
        self.all.values()
    }
}
