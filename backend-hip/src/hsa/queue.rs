//! A hardware queue, whose packets we write. Each packet waits for all before it.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};

use evenbeat_core::device::DeviceError;
use evenbeat_core::limits::QUEUE_DEPTH;
use zeroize::Zeroize;

use super::runtime::Agents;
use super::signal::{Signal, Signals};
use super::sys::{self, Body};
use crate::image::{MOST_KERNARG_BYTES, refused};
use crate::runtime::call;

/// Each packet has a slot: room for a kernel's arguments, and a hold on its signals.
pub const SLOTS: usize = 3 * QUEUE_DEPTH as usize / 2;
const SLOT_BYTES: usize = MOST_KERNARG_BYTES;
/// A packet is over once the GPU has taken the next. It may also fetch ahead, so a slot is used again
/// only when the GPU has taken this many more.
const MARGIN: u64 = 128;
const PACKETS: u32 = SLOTS.next_power_of_two() as u32;

/// The parts of a packet's header.
const KERNEL: u32 = 2;
const BARRIER: u32 = 3;
const IN_ORDER: u32 = 1 << 8;
/// How far it makes memory coherent, before and after.
const GPU_WIDE: u32 = 1 << 9 | 1 << 11;
const SYSTEM_WIDE_BEFORE: u32 = 2 << 9 | 1 << 11;
const SYSTEM_WIDE: u32 = 2 << 9 | 2 << 11;
const THREE_DIMENSIONS: u32 = 3 << 16;

pub struct Queue {
    hsa: Agents,
    shared: *mut sys::Queue,
    arguments: *mut c_void,
    held: Vec<[Option<Rc<Signal>>; 2]>,
    written: u64,
    kernel_fences: u32,
    number: usize,
    /// The signal of the newest packet, if that is a barrier.
    end: Option<Rc<Signal>>,
}

impl Queue {
    /// `mask` has a bit for each CU that it may use. `number` is as in [`Place`].
    pub fn new(
        hsa: Agents,
        pool: sys::Pool,
        arch: &str,
        mask: &[u32],
        number: usize,
    ) -> Result<Self, DeviceError> {
        const ANY_PRODUCERS: u32 = 0;
        const UNKNOWN: u32 = u32::MAX;
        let (shared, arguments) = (null_mut(), null_mut());
        let held = vec![Default::default(); SLOTS];
        // As HIP has them.
        let kernel_fences = if arch.starts_with("gfx120") { SYSTEM_WIDE_BEFORE } else { GPU_WIDE };
        let mut queue =
            Self { hsa, shared, arguments, held, written: 0, kernel_fences, number, end: None };
        let Self { shared, arguments, .. } = &mut queue;
        let gpu = hsa.gpu;
        let bits = mask.len() as u32 * u32::BITS;
        let none = null_mut();
        // SAFETY: the pointers are to locals or to what the call before gave, and the mask is as long
        // as we say.
        unsafe {
            call!(
                hsa,
                hsa_queue_create(
                    gpu,
                    PACKETS,
                    ANY_PRODUCERS,
                    abort,
                    none,
                    UNKNOWN,
                    UNKNOWN,
                    shared
                )
            )?;
            call!(hsa, hsa_amd_queue_cu_set_mask(*shared, bits, mask.as_ptr()))?;
            call!(hsa, hsa_amd_profiling_set_profiler_enabled(*shared, 1))?;
            call!(hsa, hsa_amd_memory_pool_allocate(pool, SLOTS * SLOT_BYTES, 0, arguments))?;
            call!(hsa, hsa_amd_agents_allow_access(1, &gpu, null(), *arguments))?;
            // A first write must not take longer than a later one.
            arguments.cast::<u8>().write_bytes(0, SLOTS * SLOT_BYTES);
            if (**shared).packets < PACKETS {
                return Err(refused("HSA's queues are too short"));
            }
        }
        Ok(queue)
    }

    /// Submits a kernel. `fill` writes its arguments into a slot.
    pub fn launch(&mut self, kernel: sys::Kernel, fill: impl FnOnce(&mut [u8], Place)) {
        let slot = self.next_slot();
        let start = self.arguments.cast::<u8>().wrapping_add(slot * SLOT_BYTES);
        // SAFETY: the queue is live. The slot is within its memory, and its last kernel is over.
        let (bytes, shared_base, private_base) = unsafe {
            let bytes = std::slice::from_raw_parts_mut(start, SLOT_BYTES);
            (bytes, (*self.shared).shared_base, (*self.shared).private_base)
        };
        let arguments = start as u64;
        fill(
            bytes,
            Place { queue: self.shared as u64, number: self.number, shared_base, private_base },
        );
        self.end = None;
        let kernel = sys::Kernel { arguments, ..kernel };
        self.submit(KERNEL | IN_ORDER | self.kernel_fences | THREE_DIMENSIONS, Body { kernel });
    }

    /// Submits a barrier, which may wait for other work too, and gives its signal. The host and the
    /// copy engines see what came before it, and later kernels see what those wrote.
    pub fn barrier(
        &mut self,
        signals: &Rc<Signals>,
        after: Option<Rc<Signal>>,
    ) -> Result<Rc<Signal>, DeviceError> {
        let done = signals.take()?;
        let mut barrier = sys::Barrier { done: done.handle, ..Default::default() };
        barrier.after[0] = after.as_ref().map(|signal| signal.handle).unwrap_or_default();
        let slot = self.next_slot();
        self.held[slot] = [after, Some(done.clone())];
        self.end = Some(done.clone());
        self.submit(BARRIER | IN_ORDER | SYSTEM_WIDE, Body { barrier });
        Ok(done)
    }

    pub fn is_idle(&mut self, signals: &Rc<Signals>) -> Result<bool, DeviceError> {
        Ok(self.end.clone().map_or_else(|| self.barrier(signals, None), Ok)?.is_reached())
    }

    /// It waits only in a queue that is far deeper than [`QUEUE_DEPTH`].
    fn next_slot(&mut self) -> usize {
        // SAFETY: the queue is live.
        let taken = || unsafe { (self.hsa.hsa_queue_load_read_index_scacquire)(self.shared) };
        while self.written + MARGIN >= taken() + SLOTS as u64 {
            std::thread::yield_now();
        }
        let slot = (self.written % SLOTS as u64) as usize;
        self.held[slot] = Default::default();
        slot
    }

    fn submit(&mut self, header: u32, body: Body) {
        self.written += 1;
        // SAFETY: only we write to the queue. Its ring is longer than the slots, so the GPU is done with
        // this packet, and does not read it again until it has a header.
        unsafe {
            let index = (self.hsa.hsa_queue_add_write_index_screlease)(self.shared, 1);
            let place = index % u64::from((*self.shared).packets);
            let packet = (*self.shared).ring.add(place as usize);
            (&raw mut (*packet).body).write(body);
            AtomicU32::from_ptr(&raw mut (*packet).header).store(header, Ordering::Release);
            (self.hsa.hsa_signal_store_screlease)((*self.shared).doorbell, index as i64);
        }
    }
}

/// What a kernel may be told of where it runs.
#[derive(Clone, Copy)]
pub struct Place {
    pub queue: u64,
    /// Which of the program's queues it is. No kernel of any other calls its host.
    pub number: usize,
    pub shared_base: u32,
    pub private_base: u32,
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: each was made unless it is null, and the queue is idle.
        unsafe {
            if !self.shared.is_null() {
                (self.hsa.hsa_queue_destroy)(self.shared);
            }
            if !self.arguments.is_null() {
                // One launch's arguments are a key.
                std::slice::from_raw_parts_mut(
                    self.arguments.cast::<u64>(),
                    SLOTS * SLOT_BYTES / 8,
                )
                .zeroize();
                (self.hsa.hsa_amd_memory_pool_free)(self.arguments);
            }
        }
    }
}

/// A queue that has failed cannot go on. HIP ends the process too, as HSA does for a bad address.
extern "C" fn abort(_: sys::Status, _: *mut sys::Queue, _: *mut c_void) {
    std::process::abort()
}
