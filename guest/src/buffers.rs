//! The table that says what an address is.

use std::collections::BTreeMap;

use evenbeat_core::device::{DeviceAddr, Extent};

use crate::address_space::is_mapped;

/// Memory that the session knows about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    /// Where the program has it.
    pub extent: Extent,
    /// How it was made.
    pub kind: Kind,
    /// What the caller gave when it was made. They mean nothing here.
    pub flags: u32,
    /// A number that no other buffer of this process has had.
    pub id: u64,
    /// Where kernels have it. Host memory has no such place until a kernel can reach it.
    pub on_gpu: Option<DeviceAddr>,
    /// The allocation in the arena that goes when this does.
    pub(crate) allocation: Option<DeviceAddr>,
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
    /// Memory with one address on both sides.
    Managed,
}

impl Kind {
    /// Whether the host can read and write it.
    pub fn is_host(self) -> bool {
        !matches!(self, Self::Device | Self::Global)
    }
}

/// A byte of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The buffer.
    pub buffer: Buffer,
    /// The bytes before this one.
    pub offset: u64,
}

impl Place {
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
    /// The extents of host buffers that kernels have elsewhere or not at all, so that searching
    /// a launch's arguments costs nothing when there are none.
    movable: BTreeMap<DeviceAddr, u64>,
    /// From where kernels have such a buffer to where the program has it.
    shadows: BTreeMap<DeviceAddr, DeviceAddr>,
    /// The variables of modules in use, whose addresses a program may have had from a kernel.
    variables: BTreeMap<DeviceAddr, Buffer>,
    last_id: u64,
}

impl Buffers {
    pub(crate) fn insert(
        &mut self,
        extent: Extent,
        kind: Kind,
        flags: u32,
        allocation: Option<DeviceAddr>,
    ) {
        let movable = matches!(kind, Kind::Pinned | Kind::Registered);
        if movable {
            self.movable.insert(extent.addr, extent.len);
        }
        self.last_id += 1;
        let on_gpu = (!movable).then_some(extent.addr);
        let buffer = Buffer { extent, kind, flags, id: self.last_id, on_gpu, allocation };
        self.all.insert(extent.addr, buffer);
    }

    /// Adds a variable that gives way to any memory that the host has at its address.
    pub(crate) fn note_variable(&mut self, extent: Extent) {
        self.last_id += 1;
        let (id, on_gpu) = (self.last_id, Some(extent.addr));
        let buffer = Buffer { extent, kind: Kind::Global, flags: 0, id, on_gpu, allocation: None };
        self.variables.insert(extent.addr, buffer);
    }

    /// Gives the host buffer at an address its place on the GPU.
    pub(crate) fn shadow(&mut self, host: DeviceAddr, on_gpu: DeviceAddr, allocation: DeviceAddr) {
        if let Some(buffer) = self.all.get_mut(&host) {
            (buffer.on_gpu, buffer.allocation) = (Some(on_gpu), Some(allocation));
            self.shadows.insert(on_gpu, host);
        }
    }

    /// Takes out the buffer that starts at an address, if it is of one of these kinds.
    pub(crate) fn remove(&mut self, addr: DeviceAddr, kinds: &[Kind]) -> Option<Buffer> {
        let buffer = *self.all.get(&addr).filter(|buffer| kinds.contains(&buffer.kind))?;
        self.all.remove(&addr);
        self.movable.remove(&addr);
        if let Some(on_gpu) = buffer.on_gpu {
            self.shadows.remove(&on_gpu);
        }
        Some(buffer)
    }

    /// The byte at an address of either side.
    pub(crate) fn locate(&self, addr: DeviceAddr) -> Option<Place> {
        let within = |start: DeviceAddr, buffer: &Buffer| {
            let offset = addr.0 - start.0;
            (offset < buffer.extent.len).then_some(Place { buffer: *buffer, offset })
        };
        let direct = self.all.range(..=addr).next_back();
        let shadowed = || {
            let (&start, host) = self.shadows.range(..=addr).next_back()?;
            within(start, self.all.get(host)?)
        };
        let variable = || {
            let (&start, buffer) = self.variables.range(..=addr).next_back()?;
            within(start, buffer).filter(|_| !is_mapped(Extent { addr, len: 1 }))
        };
        direct
            .and_then(|(&start, buffer)| within(start, buffer))
            .or_else(shadowed)
            .or_else(variable)
    }

    /// The place of a host pointer that a kernel could not use as it is. It may be a buffer's end.
    pub(crate) fn locate_movable(&self, addr: DeviceAddr) -> Option<Place> {
        let (start, &len) = self.movable.range(..=addr).next_back()?;
        let offset = addr.0 - start.0;
        (offset <= len).then(|| Place { buffer: self.all[start], offset })
    }

    pub(crate) fn has_movable(&self) -> bool {
        !self.movable.is_empty()
    }

    pub(crate) fn overlaps(&self, extent: Extent) -> bool {
        let last = self.all.range(..extent.addr.offset(extent.len)).next_back();
        last.is_some_and(|(start, buffer)| start.offset(buffer.extent.len) > extent.addr)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Buffer> {
        self.all.values()
    }
}
