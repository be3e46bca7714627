//! Answers kernels' calls on the host in HIP's place, since HIP would print all their text in this process,
//! with nothing to say whose it is.

use std::sync::atomic::Ordering;

use evenbeat_backend_driver::SharedWords;
use evenbeat_core::console::{self, OWNERS, Owner, Words};
use evenbeat_core::device::{DeviceAddr, DeviceError};
use evenbeat_core::failure::FaultKind;
use evenbeat_core::limits::QUEUES;
use evenbeat_hostcalls::{Host, Server};
use memchr::memmem;

use crate::gpu::Gpu;
use crate::hsa::GpuPool;

/// The kinds of hidden argument that we fill in.
pub const HOSTCALL_BUFFER: &str = "hidden_hostcall_buffer";
pub const PRINT_BUFFER: &str = "hidden_printf_buffer";

#[derive(Default)]
pub struct Hostcalls {
    pub console: Option<SharedWords>,
    /// One for each of the program's queues that has had a kernel which may call.
    buffers: [Option<(Server, SharedWords)>; QUEUES],
    /// It comes with the first of those.
    heap: Option<GpuPool>,
}

struct Served<'a> {
    buffer: &'a mut SharedWords,
    console: Option<&'a mut SharedWords>,
    heap: &'a mut GpuPool,
}

/// Rewrites a code object's metadata, so that HIP takes both buffers for explicit arguments and knows of no format.
/// MessagePack has longer ways to write a value, so nothing moves.
pub fn hide_from_hip(file: &mut [u8]) {
    const SIZE_AND_KEY: &[u8] = b"\xdb\0\0\0\x05.size\xce\0\0\0\x08\xdb\0\0\0\x0b.value_kind";
    let mut replace = |old: &[u8], new: &[u8]| {
        for at in memmem::find_iter(file, old).collect::<Vec<_>>() {
            file[at..][..old.len()].copy_from_slice(new);
        }
    };
    for (kind, by_value) in
        [(HOSTCALL_BUFFER, &b"\xda\0\x08by_value"[..]), (PRINT_BUFFER, b"\xa8by_value")]
    {
        let old =
            [b"\xa5.size\x08\xab.value_kind", &[0xa0 | kind.len() as u8][..], kind.as_bytes()];
        replace(&old.concat(), &[SIZE_AND_KEY, by_value].concat());
    }
    replace(b"\xadamdhsa.printf", b"\xadamdhsa.unused");
}

impl Hostcalls {
    pub fn open_console(&mut self, gpu: &mut Gpu) -> Result<DeviceAddr, DeviceError> {
        Ok(self.console.insert(pin(gpu, console::BYTES)?).addr())
    }

    /// What the kernels of one of the program's queues are given.
    pub fn buffer(&mut self, queue: usize, gpu: &mut Gpu) -> Result<DeviceAddr, DeviceError> {
        if let Some((_, buffer)) = &self.buffers[queue] {
            return Ok(buffer.addr());
        }
        // This thread may have opened another GPU since.
        gpu.hip.select(gpu.ordinal as u32)?;
        let heap = match &mut self.heap {
            Some(heap) => heap,
            none => none.insert(GpuPool::new(gpu.hip)?),
        };
        let waves = gpu.info.cus() * gpu.info.cu_waves();
        let mut buffer = pin(gpu, Server::bytes(waves))?;
        let addr = buffer.addr();
        let mut served = Served { buffer: &mut buffer, console: None, heap };
        // A fault aborts the process, so each call waits until its text has left that.
        self.buffers[queue] = Some((Server::new(&mut served, addr.0, waves, true), buffer));
        Ok(addr)
    }

    /// Whether a kernel may be waiting for [`serve`](Self::serve).
    pub fn has_callers(&self) -> bool {
        self.heap.is_some()
    }

    pub fn serve(&mut self) -> Result<(), DeviceError> {
        let Self { console, buffers, heap: Some(heap) } = self else { return Ok(()) };
        for (word, entry) in (OWNERS..).zip(buffers) {
            let Some((server, buffer)) = entry else { continue };
            let mut served = Served { buffer, console: console.as_mut(), heap };
            let outcome = server.serve(&mut served, |console| Owner(console.load(word) as u16));
            outcome
                .map_err(|bad| DeviceError::Fault(FaultKind::Other, format!("a kernel: {bad}")))?;
        }
        Ok(())
    }
}

fn pin(gpu: &mut Gpu, bytes: u64) -> Result<SharedWords, DeviceError> {
    let start = gpu.pin(bytes as usize)?;
    // SAFETY: the memory is new, and the driver that has both drops its GPU last.
    Ok(unsafe { SharedWords::new(start, bytes as usize) })
}

impl Host for Served<'_> {
    fn load(&mut self, index: u64) -> u64 {
        self.buffer.load(index)
    }

    fn store(&mut self, index: u64, word: u64) {
        self.buffer.store(index, word);
    }

    fn take(&mut self, index: u64) -> u64 {
        self.buffer.word(index).swap(0, Ordering::Acquire)
    }

    fn console(&mut self) -> Option<&mut dyn Words> {
        Some(*self.console.as_mut()?)
    }

    fn allocate(&mut self, bytes: u64) -> Option<u64> {
        self.heap.allocate(bytes)
    }

    fn free(&mut self, addr: u64) -> bool {
        self.heap.free(addr)
    }
}
