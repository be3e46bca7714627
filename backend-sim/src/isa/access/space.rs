//! The three kinds of memory that a thread has.

use evenbeat_core::failure::FaultKind;

use crate::Fault;
use crate::memory::Cursor;

/// The hardware's limit on the private memory of one thread.
pub const PRIVATE_BYTES: usize = 128 << 10;

/// Each call moves a number of bytes that is a constant once it is inlined.
pub trait Space {
    fn load(&mut self, lane: usize, addr: u64, into: &mut [u8]) -> Result<(), Fault>;
    fn store(&mut self, lane: usize, addr: u64, bytes: &[u8]) -> Result<(), Fault>;

    /// Replaces a number of 4 or 8 bytes, and gives the old one.
    #[inline(always)]
    fn update(
        &mut self,
        lane: usize,
        addr: u64,
        len: usize,
        f: impl Fn(u64) -> u64,
    ) -> Result<u64, Fault> {
        let mut bytes = [0; 8];
        self.load(lane, addr, &mut bytes[..len])?;
        let old = u64::from_le_bytes(bytes);
        self.store(lane, addr, &f(old).to_le_bytes()[..len]).map(|()| old)
    }
}

impl Space for Cursor<'_> {
    #[inline(always)]
    fn load(&mut self, _: usize, addr: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.read(addr, into)
    }

    #[inline(always)]
    fn store(&mut self, _: usize, addr: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.write(addr, bytes)
    }

    #[inline(always)]
    fn update(
        &mut self,
        _: usize,
        addr: u64,
        len: usize,
        f: impl Fn(u64) -> u64,
    ) -> Result<u64, Fault> {
        self.update_atomically(addr, len == 8, f)
    }
}

/// A block's shared memory. As on the hardware, what lies beyond it reads as zero and ignores
/// writes. Only the low word of an address counts.
pub struct Shared<'a>(pub &'a mut [u8]);

impl Space for Shared<'_> {
    #[inline(always)]
    fn load(&mut self, _: usize, addr: u64, into: &mut [u8]) -> Result<(), Fault> {
        match range(self.0, addr, into.len()) {
            Some(memory) => into.copy_from_slice(memory),
            None => into.fill(0),
        }
        Ok(())
    }

    #[inline(always)]
    fn store(&mut self, _: usize, addr: u64, bytes: &[u8]) -> Result<(), Fault> {
        if let Some(memory) = range(self.0, addr, bytes.len()) {
            memory.copy_from_slice(bytes);
        }
        Ok(())
    }
}

/// The private memory of each thread, which grows as it is used. Only the low word of an address
/// counts.
pub struct Private<'a>(pub &'a mut [Vec<u8>; 64]);

impl Private<'_> {
    #[inline(always)]
    fn reach(&mut self, lane: usize, addr: u64, len: usize) -> Result<&mut [u8], Fault> {
        let bytes = &mut self.0[lane];
        let start = addr as u32 as usize;
        if start + len > bytes.len() {
            grow(bytes, start + len)?;
        }
        Ok(&mut bytes[start..start + len])
    }
}

impl Space for Private<'_> {
    #[inline(always)]
    fn load(&mut self, lane: usize, addr: u64, into: &mut [u8]) -> Result<(), Fault> {
        self.reach(lane, addr, into.len()).map(|memory| into.copy_from_slice(memory))
    }

    #[inline(always)]
    fn store(&mut self, lane: usize, addr: u64, bytes: &[u8]) -> Result<(), Fault> {
        self.reach(lane, addr, bytes.len()).map(|memory| memory.copy_from_slice(bytes))
    }
}

#[cold]
fn grow(private: &mut Vec<u8>, len: usize) -> Result<(), Fault> {
    if len > PRIVATE_BYTES {
        let why = format_args!("byte {:#x} is beyond a thread's private memory", len - 1);
        return Err(Fault::new(FaultKind::Address, why));
    }
    private.resize(len.next_power_of_two().max(64), 0);
    Ok(())
}

#[inline(always)]
fn range(bytes: &mut [u8], addr: u64, len: usize) -> Option<&mut [u8]> {
    let start = addr as u32 as usize;
    bytes.get_mut(start..start + len)
}
