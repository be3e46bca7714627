//! The table that says what an address is.

use std::collections::{BTreeMap, BTreeSet};

use evenbeat_core::device::{DeviceAddr, Extent, GpuId};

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
    /// The GPU that it is on, or that host memory was made for.
    pub gpu: GpuId,
    /// The allocation in that GPU's arena that goes when this does.
    pub(crate) allocation: Option<DeviceAddr>,
}

/// A host buffer's copy on a GPU, at another address.
#[derive(Clone, Copy)]
pub(crate) struct Shadow {
    pub(crate) addr: DeviceAddr,
    /// A variable of a module has none.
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
    /// Memory with one address on the host and on its own GPU.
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
    /// The host buffers that some GPU's kernels have elsewhere or not at all, so that
    /// searching a launch's arguments costs nothing when there are none.
    movable: BTreeSet<DeviceAddr>,
    /// By where the program has their buffers.
    shadows: BTreeMap<(DeviceAddr, GpuId), Shadow>,
    /// From where each of those lies to where the program has its buffer.
    shadowed: BTreeMap<DeviceAddr, DeviceAddr>,
    /// The variables of modules in use, whose addresses a program may have had from a kernel.
    variables: BTreeMap<DeviceAddr, Buffer>,
    last_id: u64,
    /// Whether the session has more GPUs than one.
    several: bool,
}

impl Buffers {
    pub(crate) fn new(gpus: usize) -> Self {
        Self { several: gpus > 1, ..Self::default() }
    }

    pub(crate) fn insert(
        &mut self,
        gpu: GpuId,
        extent: Extent,
        kind: Kind,
        flags: u32,
        allocation: Option<DeviceAddr>,
    ) {
        if kind.is_host() && (kind != Kind::Managed || self.several) {
            self.movable.insert(extent.addr);
        }
        self.last_id += 1;
        self.all
            .insert(extent.addr, Buffer { extent, kind, flags, id: self.last_id, gpu, allocation });
    }

    /// Adds a variable that gives way to any memory that the host has at its address.
    pub(crate) fn note_variable(&mut self, gpu: GpuId, extent: Extent) {
        self.last_id += 1;
        let id = self.last_id;
        let buffer = Buffer { extent, kind: Kind::Global, flags: 0, id, gpu, allocation: None };
        self.variables.insert(extent.addr, buffer);
    }

    /// Takes out a variable of a module that is unloaded. A later one may get its address.
    pub(crate) fn forget_variable(&mut self, addr: DeviceAddr) {
        self.variables.remove(&addr);
        self.remove(addr, &[Kind::Global]);
    }

    /// Gives the host buffer at an address its place on a GPU.
    pub(crate) fn shadow(&mut self, host: DeviceAddr, gpu: GpuId, shadow: Shadow) {
        self.shadows.insert((host, gpu), shadow);
        self.shadowed.insert(shadow.addr, host);
    }

    /// Where a GPU's kernels have a byte, if they can reach it.
    pub(crate) fn on_gpu(&self, place: &Place, gpu: GpuId) -> Option<DeviceAddr> {
        let Buffer { extent, kind, gpu: home, .. } = place.buffer;
        if home == gpu && !matches!(kind, Kind::Pinned | Kind::Registered) {
            return Some(place.addr());
        }
        Some(self.shadows.get(&(extent.addr, gpu))?.addr.offset(place.offset))
    }

    /// Takes out the buffer that starts at an address, if it is of one of these kinds.
    pub(crate) fn remove(&mut self, addr: DeviceAddr, kinds: &[Kind]) -> Option<Buffer> {
        let buffer = *self.all.get(&addr).filter(|buffer| kinds.contains(&buffer.kind))?;
        self.all.remove(&addr);
        self.movable.remove(&addr);
        Some(buffer)
    }

    /// Takes out the shadows of the host buffer at an address.
    pub(crate) fn remove_shadows(&mut self, host: DeviceAddr) -> Vec<(GpuId, Shadow)> {
        let all = self.shadows.extract_if((host, GpuId(0))..=(host, GpuId(u8::MAX)), |_, _| true);
        all.map(|((_, gpu), shadow)| (gpu, shadow))
            .inspect(|(_, shadow)| _ = self.shadowed.remove(&shadow.addr))
            .collect()
    }

    /// The byte at an address of either side.
    pub(crate) fn locate(&self, addr: DeviceAddr) -> Option<Place> {
        let within = |start: DeviceAddr, buffer: &Buffer| {
            let offset = addr.0 - start.0;
            (offset < buffer.extent.len).then_some(Place { buffer: *buffer, offset })
        };
        let direct = self.all.range(..=addr).next_back();
        let shadowed = || {
            let (&start, host) = self.shadowed.range(..=addr).next_back()?;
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

    /// The place of a pointer to host memory that a kernel may have elsewhere. It may be a buffer's
    /// end, or where another GPU has the buffer.
    pub(crate) fn locate_movable(&self, addr: DeviceAddr) -> Option<Place> {
        let within = |start: DeviceAddr, host: &DeviceAddr| {
            let (buffer, offset) = (*self.all.get(host)?, addr.0 - start.0);
            (offset <= buffer.extent.len).then_some(Place { buffer, offset })
        };
        let direct =
            self.movable.range(..=addr).next_back().and_then(|start| within(*start, start));
        let shadowed = || {
            let (&start, host) =
                self.shadowed.range(..=addr).next_back().filter(|_| self.several)?;
            within(start, host)
        };
        // The end of memory in an arena can be the start of another allocation there.
        let is_its_own = |place: &Place| {
            place.room() > 0 || self.all.get(&addr).is_none_or(|next| next.kind.is_host())
        };
        direct.or_else(shadowed).filter(is_its_own)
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
