//! Finds the addresses of host memory in what a GPU is given, so that it has that memory in time.
//!
//! Any aligned word may be a pointer. A false sighting costs only GPU memory. After a missed one the
//! kernel faults, since nothing is mapped there, and [`explain_fault`] names the buffer.

use std::collections::BTreeSet;
use std::sync::Mutex;

use evenbeat_core::device::{DeviceAddr, Extent, GpuId, Region};
use evenbeat_core::failure::{Failure, FaultKind};

use super::Blocks;
use crate::address_space::pointer;
use crate::buffers::{Buffer, Buffers, Kind};
use crate::coherence::Contents;
use crate::{Error, Kernel, Process, lock};

/// Words are searched this many at a time, and most such groups have nothing near a block.
const GROUP: usize = 512;
/// The most buffers that a message names.
const NAMED: usize = 3;

/// Collects the blocks that a GPU is about to be given pointers to, and does not have.
pub(crate) struct Search<'a> {
    blocks: &'a Mutex<Blocks>,
    gpu: GpuId,
    span: Option<Extent>,
    pub(crate) found: BTreeSet<DeviceAddr>,
}

impl<'a> Search<'a> {
    pub(crate) fn new(blocks: &'a Mutex<Blocks>, gpu: GpuId) -> Self {
        Self { blocks, gpu, span: lock(blocks).span_elsewhere(gpu), found: BTreeSet::new() }
    }

    pub(crate) fn add(&mut self, words: &[[u8; 8]]) {
        let Some(span) = self.span else { return };
        // Comparing halves lets the compiler use vectors on any processor.
        let first = (span.addr.0 >> 32) as u32;
        let more = ((span.addr.0 + span.len) >> 32) as u32 - first;
        let is_near =
            |word: &[u8; 8]| ((u64::from_ne_bytes(*word) >> 32) as u32).wrapping_sub(first) <= more;
        for group in words.chunks(GROUP) {
            if group.iter().fold(false, |any, word| any | is_near(word)) {
                let blocks = lock(self.blocks);
                let pointers = group.iter().map(|word| DeviceAddr(u64::from_ne_bytes(*word)));
                let inside = pointers.filter(|&addr| span.contains(Extent { addr, len: 1 }));
                let meant = inside.flat_map(|addr| blocks.meant_by(addr));
                self.found.extend(meant.filter(|&block| blocks.is_elsewhere(block, self.gpu)));
            }
        }
    }
}

impl Process {
    /// Gives a GPU the host memory that an upload may point to.
    ///
    /// # Safety
    ///
    /// `from` is readable, and has the shape of `to`.
    pub(crate) unsafe fn share_uploaded(
        &self,
        gpu: GpuId,
        to: Region,
        from: Region,
    ) -> Result<(), Error> {
        self.link.socket.get()?;
        let mut search = Search::new(&self.host.blocks, gpu);
        if search.span.is_none() {
            return Ok(());
        }
        for (to, from) in to.runs(0, to.bytes()).zip(from.runs(0, from.bytes())) {
            let skipped = (to.addr.0.wrapping_neg() % 8).min(from.len);
            let first = pointer(from.addr.offset(skipped)).cast();
            // SAFETY: the caller's promise. If the program writes meanwhile, either value will do.
            search.add(unsafe {
                std::slice::from_raw_parts(first, (from.len - skipped) as usize / 8)
            });
        }
        self.share_sighted(gpu, &search.found)?;
        let blocks = lock(&self.host.blocks);
        let contested = search.found.into_iter().find(|&block| blocks.is_contested(block, gpu));
        contested.map_or(Ok(()), |block| Err(Error::HostAddressTaken(block)))
    }

    /// Gives a kernel's GPU the host memory that its arguments may point to.
    ///
    /// Where the GPU cannot have that at the host's address, a parameter that is declared to be a
    /// pointer is changed to the address that it has. No other byte is, so any other use of the
    /// host's address faults, or is refused here if it might not.
    pub(crate) fn share_arguments(&self, kernel: &Kernel, args: &mut [u8]) -> Result<(), Error> {
        self.link.socket.get()?;
        let gpu = kernel.gpu();
        let mut search = Search::new(&self.host.blocks, gpu);
        search.add(args.as_chunks().0);
        if search.found.is_empty() {
            return Ok(());
        }
        self.share_sighted(gpu, &search.found)?;
        let blocks = lock(&self.host.blocks);
        for (offset, word) in (0..).step_by(8).zip(args.as_chunks_mut().0) {
            let addr = DeviceAddr(u64::from_ne_bytes(*word));
            let moved = |block| Some(blocks.on_gpu(block, gpu)?.offset(addr.0 - block.0));
            let readings: Vec<_> = blocks.meant_by(addr).map(moved).collect();
            if readings.iter().all(|&it| it == Some(addr)) {
                continue;
            }
            if !kernel.declares_pointer(offset) {
                let contested =
                    blocks.meant_by(addr).find(|&block| blocks.is_contested(block, gpu));
                contested.map_or(Ok(()), |block| Err(Error::HostAddressTaken(block)))?;
                continue;
            }
            match readings[..] {
                [Some(on_gpu)] => *word = on_gpu.0.to_ne_bytes(),
                [Some(_), Some(_)] => return Err(Error::AmbiguousPointer(addr)),
                _ => return Err(Error::NoRoomForHostMemory(addr)),
            }
        }
        Ok(())
    }

    /// The sighting may be false, so it is no error if the GPU has no room.
    fn share_sighted(&self, gpu: GpuId, blocks: &BTreeSet<DeviceAddr>) -> Result<(), Error> {
        let coherence = &self.coherence[gpu.index()];
        blocks.iter().try_for_each(|&block| match coherence.share(block, Contents::Any) {
            Err(Error::OutOfMemory) => Ok(()),
            outcome => outcome,
        })
    }
}

/// Names the host memory that a fault may have been in. Not every driver gives the address.
pub(crate) fn explain_fault(
    failure: &Failure,
    buffers: &Buffers,
    blocks: &Blocks,
    gpus: usize,
) -> Option<String> {
    let (Failure::Fault(FaultKind::Address, text) | Failure::WorkerDied(text)) = failure else {
        return None;
    };
    let digits = text
        .split("0x")
        .skip(1)
        .flat_map(|rest| rest.split(|c: char| !c.is_ascii_hexdigit()).next());
    let addresses: Vec<_> = digits.flat_map(|digits| u64::from_str_radix(digits, 16)).collect();
    let is_lacking = |buffer: &&Buffer| {
        let addr = buffer.extent.addr;
        buffer.kind.is_host() && GpuId::all(gpus).any(|gpu| blocks.on_gpu(addr, gpu) != Some(addr))
    };
    let is_hit = |buffer: &&Buffer| {
        let holds = |&addr| buffer.extent.contains(Extent { addr: DeviceAddr(addr), len: 1 });
        addresses.is_empty() || addresses.iter().any(holds)
    };
    let suspects: Vec<_> = buffers.iter().filter(is_lacking).filter(is_hit).collect();
    let name = |buffer: &&Buffer| {
        let kind = match buffer.kind {
            Kind::Registered => "registered",
            Kind::Managed => "managed",
            _ => "pinned",
        };
        format!("the {kind} buffer of {} bytes at {:?}", buffer.extent.len, buffer.extent.addr)
    };
    let mut names: Vec<_> = suspects.iter().take(NAMED).map(name).collect();
    names.extend(
        (suspects.len() > NAMED).then(|| format!("one of {} more", suspects.len() - NAMED)),
    );
    let used = if addresses.is_empty() { "may have used" } else { "used" };
    (!names.is_empty()).then(|| {
        format!(
            "the kernel {used} {}, which the GPU did not have at that address. Give the kernel the \
             pointer from hipHostGetDevicePointer or cudaHostGetDevicePointer",
            names.join(", or ")
        )
    })
}
