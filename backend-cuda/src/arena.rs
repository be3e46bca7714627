//! The arena, made of pages that can each be mapped at another address.

use std::sync::{Arc, Mutex, PoisonError};

use evenbeat_backend_driver::Pager;
use evenbeat_core::device::{DeviceAddr, DeviceError, PageMove};
use evenbeat_core::failure::FaultKind;

use crate::api::{Access, AllocationProperties, Api, Handle, Location, call, get};

/// The least range for which the driver honours the address asked for.
const PAGE_BYTES: u64 = 32 << 20;
/// The most gaps that one reservation fills. An H200's driver had 12 after it opened.
const MOST_GAPS: usize = 256;
const RESERVATION_STEP: u64 = 1 << 30;

const LOCATION_TYPE_DEVICE: u32 = 1;
const ALLOCATION_TYPE_PINNED: u32 = 1;
const ACCESS_READ_WRITE: u32 = 3;

/// Clones share the memory, and the last releases it.
#[derive(Clone)]
pub struct Arena(Arc<Mutex<Memory>>);

struct Memory {
    api: Api,
    context: Handle,
    location: Location,
    start: u64,
    reserved: u64,
    /// The last is the spare, which lies beyond the arena.
    pages: Vec<Page>,
    /// Addresses that are reserved only so that the driver cannot offer them.
    gap_fillers: Vec<u64>,
}

struct Page {
    handle: u64,
    len: u64,
    /// Its address in the arena, and its address now.
    home: u64,
    at: u64,
}

impl Arena {
    /// The context is current, and outlives this.
    pub fn new(
        api: &Api,
        context: Handle,
        gpu: i32,
        wanted: DeviceAddr,
        bytes: u64,
    ) -> Result<Self, DeviceError> {
        let location = Location { kind: LOCATION_TYPE_DEVICE, id: gpu };
        let kind = ALLOCATION_TYPE_PINNED;
        let properties = AllocationProperties { kind, handle_types: 0, location, unused: [0; 2] };
        let spare = bytes.next_multiple_of(PAGE_BYTES) + PAGE_BYTES;
        let reserved = (spare + PAGE_BYTES).next_multiple_of(RESERVATION_STEP);
        // SAFETY: the structures outlive the calls, and only addresses just reserved are mapped.
        unsafe {
            let granule = get!(api, cuMemGetAllocationGranularity(&properties, 0))?;
            let len = bytes.next_multiple_of(granule);
            let start = get!(api, cuMemAddressReserve(reserved, PAGE_BYTES, wanted.0, 0))?;
            let mut memory = Memory {
                api: api.clone(),
                context,
                location,
                start,
                reserved,
                pages: Vec::new(),
                gap_fillers: Vec::new(),
            };
            let parts = (0..len).step_by(PAGE_BYTES as usize).map(|at| (at, len - at));
            for (offset, left) in parts.chain([(spare, PAGE_BYTES)]) {
                let len = left.min(PAGE_BYTES);
                let handle = get!(api, cuMemCreate(len, &properties, 0))?;
                memory.pages.push(Page { handle, len, home: start + offset, at: start + offset });
                call!(api, cuMemMap(start + offset, len, 0, handle, 0))?;
            }
            memory.allow(start, len)?;
            memory.allow(start + spare, PAGE_BYTES)?;
            Ok(Self(Arc::new(Mutex::new(memory))))
        }
    }

    pub fn addr(&self) -> DeviceAddr {
        DeviceAddr(self.0.lock().unwrap_or_else(PoisonError::into_inner).start)
    }
}

impl Pager for Arena {
    fn page_bytes(&self) -> u64 {
        PAGE_BYTES
    }

    fn move_page(&mut self, step: Option<PageMove>) -> Result<bool, DeviceError> {
        let mut memory = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let moved = step.map_or(Ok(false), |step| memory.move_named(step));
        // A move that cannot be made takes the same calls as any other.
        let covered = moved.and_then(|moved| Ok(moved || memory.move_spare()? && step.is_none()));
        covered.map_err(|error| match error {
            DeviceError::Fault(..) => error,
            // The page may now be mapped nowhere, so the device cannot go on.
            _ => DeviceError::Fault(FaultKind::Other, error.to_string()),
        })
    }
}

impl Memory {
    fn move_named(&mut self, PageMove { from, to }: PageMove) -> Result<bool, DeviceError> {
        let is_it = |page: &Page| page.at == from.0 && page.len == PAGE_BYTES;
        let index = self.pages[..self.pages.len() - 1].iter().position(is_it);
        index.map_or(Ok(false), |index| self.move_page(index, to.0))
    }

    /// It goes out and back, as the others do.
    fn move_spare(&mut self) -> Result<bool, DeviceError> {
        let spare = self.pages.len() - 1;
        let page = &self.pages[spare];
        self.move_page(spare, if page.is_home() { self.start + self.reserved } else { page.home })
    }

    fn move_page(&mut self, index: usize, to: u64) -> Result<bool, DeviceError> {
        let Page { handle, home, at, .. } = self.pages[index];
        let is_mapped = PageMove::is_in_reach(DeviceAddr(at));
        let maps = PageMove::is_in_reach(DeviceAddr(to));
        // SAFETY: the page is unmapped only where it is mapped, and is mapped only at its address
        // in the arena or at one that has just been reserved.
        unsafe {
            call!(self.api, cuCtxSetCurrent(self.context))?;
            if (at == home) == (to == home) || to != home && maps && !self.reserve(to) {
                return Ok(false);
            }
            let api = &self.api;
            if is_mapped {
                call!(api, cuMemUnmap(at, PAGE_BYTES))?;
            }
            self.pages[index].at = to;
            if maps {
                call!(api, cuMemMap(to, PAGE_BYTES, 0, handle, 0))?;
                self.allow(to, PAGE_BYTES)?;
            }
            if at != home && is_mapped {
                call!(api, cuMemAddressFree(at, PAGE_BYTES))?;
            }
        }
        Ok(true)
    }

    /// Reserves a page's addresses at `addr`, and says whether it could.
    ///
    /// The driver takes the address only as a hint. It gives another if this process has anything
    /// there, and also for as long as the ranges that it keeps for itself have a gap of this size.
    /// So each wrong answer is kept reserved, which fills one gap, until the right one comes.
    fn reserve(&mut self, addr: u64) -> bool {
        let known = self.gap_fillers.len();
        for _ in 0..MOST_GAPS {
            // SAFETY: the call takes only numbers.
            match unsafe { get!(self.api, cuMemAddressReserve(PAGE_BYTES, 0, addr, 0)) } {
                Ok(given) if given == addr => return true,
                Ok(elsewhere) => self.gap_fillers.push(elsewhere),
                Err(_) => break,
            }
        }
        self.free_gap_fillers(known);
        false
    }

    fn free_gap_fillers(&mut self, first: usize) {
        for addr in self.gap_fillers.drain(first..) {
            // SAFETY: it was reserved with this size, and nothing is mapped there.
            unsafe { (self.api.cuMemAddressFree)(addr, PAGE_BYTES) };
        }
    }

    fn allow(&self, addr: u64, len: u64) -> Result<(), DeviceError> {
        let access = Access { location: self.location, flags: ACCESS_READ_WRITE };
        // SAFETY: the structure outlives the call.
        unsafe { call!(self.api, cuMemSetAccess(addr, len, &access, 1)) }
    }
}

impl Page {
    fn is_home(&self) -> bool {
        self.at == self.home
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.free_gap_fillers(0);
        // SAFETY: each thing is ours, is released once, and goes before what it was made from.
        unsafe {
            for page in &self.pages {
                let is_mapped = PageMove::is_in_reach(DeviceAddr(page.at));
                if is_mapped {
                    (self.api.cuMemUnmap)(page.at, page.len);
                }
                (self.api.cuMemRelease)(page.handle);
                if is_mapped && !page.is_home() {
                    (self.api.cuMemAddressFree)(page.at, page.len);
                }
            }
            (self.api.cuMemAddressFree)(self.start, self.reserved);
        }
    }
}
