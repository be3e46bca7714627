//! The GPU's address space.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::{ptr, slice};

use evenbeat_core::failure::FaultKind;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::Fault;

/// A sparse address space. An access may cross from one mapping into another that touches it.
#[derive(Debug, Default)]
pub struct Memory {
    /// Sorted by address, and disjoint.
    mappings: Vec<Mapping>,
    /// The mapping that was used last.
    recent: Cell<Window>,
}

// SAFETY: its own pages belong to no thread, and `map_host` demands the same of the host's.
unsafe impl Send for Memory {}

impl Memory {
    /// Maps zeros, which take none of the host's memory until they are touched.
    pub fn map(&mut self, addr: u64, len: u64) -> io::Result<()> {
        let index = self.vacancy(addr, len)?;
        let len = usize::try_from(len).map_err(io::Error::other)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let host = unsafe { mmap_anonymous(ptr::null_mut(), len, access, flags) }?.cast();
        self.mappings.insert(index, Mapping { window: Window { addr, len, host }, owned: true });
        Ok(())
    }

    /// Maps the host's memory at its own address.
    ///
    /// # Safety
    ///
    /// Until it is unmapped, whatever part of it is accessed must be valid for that access from
    /// any thread. Other threads may race with a kernel only on words that both use atomically.
    pub unsafe fn map_host(&mut self, host: *mut u8, len: usize) -> io::Result<()> {
        let addr = host as u64;
        let index = self.vacancy(addr, len as u64)?;
        self.mappings.insert(index, Mapping { window: Window { addr, len, host }, owned: false });
        Ok(())
    }

    /// Removes the mapping that starts at an address, and gives its length.
    pub fn unmap(&mut self, addr: u64) -> Option<u64> {
        let index = self.mappings.binary_search_by_key(&addr, |m| m.window.addr).ok()?;
        self.recent.take();
        Some(self.mappings.remove(index).window.len as u64)
    }

    /// Removes whole pages from within one mapping. Says whether they were there.
    pub(crate) fn cut(&mut self, addr: u64, len: usize) -> bool {
        let Ok(whole) = self.search(addr, len) else { return false };
        let index = self.mappings.partition_point(|mapping| mapping.window.addr < whole.addr);
        // Its parts take its pages over.
        let owned = std::mem::take(&mut self.mappings[index].owned);
        let part = |range: Range<usize>| {
            let host = whole.host.wrapping_add(range.start);
            let window = Window { addr: whole.addr + range.start as u64, len: range.len(), host };
            (!range.is_empty()).then(|| Mapping { window, owned })
        };
        let start = (addr - whole.addr) as usize;
        let parts = [0..start, start..start + len, start + len..whole.len];
        self.mappings.splice(index..=index, parts.into_iter().filter_map(part));
        self.unmap(addr).is_some()
    }

    /// Copies bytes out.
    #[inline]
    pub fn read(&self, addr: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.cursor().read(addr, into)
    }

    /// Copies bytes in.
    #[inline]
    pub fn write(&mut self, addr: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.cursor().write(addr, bytes)
    }

    /// Copies between two ranges, which may overlap.
    pub(crate) fn copy(&mut self, from: u64, to: u64, len: usize) -> Result<(), Fault> {
        let mut cursor = self.cursor();
        let (Ok(source), Ok(target)) = (cursor.locate(from, len), cursor.locate(to, len)) else {
            return self.write(to, &self.bytes(from, len)?);
        };
        // SAFETY: `locate` found that many bytes at each.
        unsafe { ptr::copy(source, target, len) };
        Ok(())
    }

    /// Whether two ranges hold the same bytes.
    pub(crate) fn are_equal(&self, one: u64, other: u64, len: usize) -> Result<bool, Fault> {
        let mut cursor = self.cursor();
        let (Ok(first), Ok(second)) = (cursor.locate(one, len), cursor.locate(other, len)) else {
            return Ok(self.bytes(one, len)? == self.bytes(other, len)?);
        };
        // SAFETY: `locate` found that many bytes at each. This is only asked of a GPU's own
        // memory, which nothing writes meanwhile.
        Ok(unsafe { slice::from_raw_parts(first, len) == slice::from_raw_parts(second, len) })
    }

    fn bytes(&self, addr: u64, len: usize) -> Result<Vec<u8>, Fault> {
        let mut bytes = vec![0; len];
        self.read(addr, &mut bytes).map(|()| bytes)
    }

    /// Where the host has each part of an access that lies in no one mapping.
    #[cold]
    fn parts(&self, addr: u64, len: usize) -> Result<Vec<(*mut u8, Range<usize>)>, Fault> {
        let mut parts = Vec::new();
        let mut done = 0;
        while done < len.max(1) {
            let at = addr.wrapping_add(done as u64);
            let window = self.search(at, 1).map_err(|_| Fault::unmapped(addr, len))?;
            let skipped = (at - window.addr) as usize;
            let end = done + (window.len - skipped);
            parts.push((window.host.wrapping_add(skipped), done..end.min(len)));
            done = end;
        }
        Ok(parts)
    }

    #[inline]
    pub(crate) fn cursor(&self) -> Cursor<'_> {
        Cursor { memory: self, window: self.recent.get() }
    }

    #[inline]
    pub(crate) fn array<const N: usize>(&self, addr: u64) -> Result<[u8; N], Fault> {
        let mut bytes = [0; N];
        self.read(addr, &mut bytes).map(|()| bytes)
    }

    pub(crate) fn word(&self, addr: u64) -> Result<u64, Fault> {
        self.array(addr).map(u64::from_le_bytes)
    }

    pub(crate) fn set_word(&mut self, addr: u64, value: u64) -> Result<(), Fault> {
        self.write(addr, &value.to_le_bytes())
    }

    /// Faults unless these bytes are mapped.
    pub(crate) fn check(&self, addr: u64, len: usize) -> Result<(), Fault> {
        self.cursor().locate(addr, len).map(drop).or_else(|_| self.parts(addr, len).map(drop))
    }

    /// The mapping that holds these bytes.
    #[cold]
    fn search(&self, addr: u64, len: usize) -> Result<Window, Fault> {
        let below = &self.mappings[..self.mappings.partition_point(|m| m.window.addr <= addr)];
        let window = below.last().map(|mapping| mapping.window).filter(|w| w.holds(addr, len));
        window.inspect(|&window| self.recent.set(window)).ok_or_else(|| Fault::unmapped(addr, len))
    }

    /// Where in the list a new mapping belongs.
    fn vacancy(&self, addr: u64, len: u64) -> io::Result<usize> {
        let end = addr.checked_add(len).filter(|_| len > 0).ok_or(io::ErrorKind::InvalidInput)?;
        let index = self.mappings.partition_point(|m| m.window.addr < end);
        match self.mappings[..index].last() {
            Some(Mapping { window, .. }) if window.addr + window.len as u64 > addr => {
                Err(io::ErrorKind::AddrInUse.into())
            }
            _ => Ok(index),
        }
    }
}

/// For a series of accesses: it keeps the latest mapping where a loop can hold it in registers.
pub(crate) struct Cursor<'a> {
    memory: &'a Memory,
    window: Window,
}

impl Cursor<'_> {
    #[inline(always)]
    pub fn read(&mut self, addr: u64, into: &mut [u8]) -> Result<(), Fault> {
        let Ok(from) = self.locate(addr, into.len()) else {
            for (from, part) in self.memory.parts(addr, into.len())? {
                // SAFETY: `parts` found that many bytes there.
                unsafe { ptr::copy(from, into[part.clone()].as_mut_ptr(), part.len()) };
            }
            return Ok(());
        };
        // SAFETY: `locate` found that many bytes there.
        unsafe { ptr::copy(from, into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    #[inline(always)]
    pub fn write(&mut self, addr: u64, bytes: &[u8]) -> Result<(), Fault> {
        let Ok(to) = self.locate(addr, bytes.len()) else {
            for (to, part) in self.memory.parts(addr, bytes.len())? {
                // SAFETY: `parts` found that many bytes there, and the rest is as below.
                unsafe { ptr::copy(bytes[part.clone()].as_ptr(), to, part.len()) };
            }
            return Ok(());
        };
        // SAFETY: `locate` found that many bytes there. No reference to mapped bytes outlives a
        // call, and a `Memory` is not shared between threads.
        unsafe { ptr::copy(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    /// Replaces a number of 4 or 8 bytes, and gives the old one. The host may share the word.
    pub(crate) fn update_atomically(
        &mut self,
        addr: u64,
        wide: bool,
        f: impl Fn(u64) -> u64,
    ) -> Result<u64, Fault> {
        let len = if wide { 8 } else { 4 };
        let host = self.locate(addr, len)?;
        if !host.addr().is_multiple_of(len) {
            return Err(Fault::new(
                FaultKind::Address,
                format_args!("misaligned atomic at {addr:#x}"),
            ));
        }
        Ok(if wide {
            // SAFETY: the word is mapped and aligned, and others that share it use atomics.
            unsafe { AtomicU64::from_ptr(host.cast()) }.update(SeqCst, SeqCst, f)
        } else {
            // SAFETY: as above.
            let word = unsafe { AtomicU32::from_ptr(host.cast()) };
            word.update(SeqCst, SeqCst, |old| f(old.into()) as u32).into()
        })
    }

    #[inline(always)]
    fn locate(&mut self, addr: u64, len: usize) -> Result<*mut u8, Fault> {
        if !self.window.holds(addr, len) {
            self.window = self.memory.search(addr, len)?;
        }
        Ok(self.window.host.wrapping_add(addr.wrapping_sub(self.window.addr) as usize))
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Window {
    addr: u64,
    len: usize,
    host: *mut u8,
}

impl Window {
    #[inline(always)]
    fn holds(self, addr: u64, len: usize) -> bool {
        addr.wrapping_sub(self.addr) < self.len.saturating_sub(len.saturating_sub(1)) as u64
    }
}

#[derive(Debug)]
struct Mapping {
    window: Window,
    owned: bool,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: `map` made these pages, and no pointer to them outlives an access.
            let _ = unsafe { munmap(self.window.host.cast(), self.window.len) };
        }
    }
}
