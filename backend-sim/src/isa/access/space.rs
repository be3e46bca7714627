//! The three kinds of memory that a thread has.

use evenbeat_core::failure::FaultKind;

use crate::{Fault, Memory};

/// The hardware's limit on the private memory of one thread.
const PRIVATE_BYTES: usize = 128 << 10;

pub trait Space {
    fn load<const N: usize>(&mut self, lane: usize, addr: u64) -> Result<[u8; N], Fault>;
    fn store<const N: usize>(
        &mut self,
        lane: usize,
        addr: u64,
        bytes: [u8; N],
    ) -> Result<(), Fault>;

    /// Replaces a number of 4 or 8 bytes, and gives the old one.
    fn update<const N: usize>(
        &mut self,
        lane: usize,
        addr: u64,
        f: impl Fn(u64) -> u64,
    ) -> Result<u64, Fault> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(&self.load::<N>(lane, addr)?);
        let old = u64::from_le_bytes(bytes);
        let new = f(old).to_le_bytes();
        self.store::<N>(lane, addr, std::array::from_fn(|i| new[i])).map(|()| old)
    }
}

impl Space for Memory {
    #[inline]
    fn load<const N: usize>(&mut self, _: usize, addr: u64) -> Result<[u8; N], Fault> {
        self.array(addr)
    }

    #[inline]
    fn store<const N: usize>(&mut self, _: usize, addr: u64, bytes: [u8; N]) -> Result<(), Fault> {
        self.write(addr, &bytes)
    }

    fn update<const N: usize>(
        &mut self,
        _: usize,
        addr: u64,
        f: impl Fn(u64) -> u64,
    ) -> Result<u64, Fault> {
        self.update_atomically(addr, N == 8, f)
    }
}

/// A block's shared memory. As on the hardware, what lies beyond it reads as zero and ignores
/// writes. Only the low word of an address counts.
pub struct Shared<'a>(pub &'a mut [u8]);

impl Space for Shared<'_> {
    #[inline]
    fn load<const N: usize>(&mut self, _: usize, addr: u64) -> Result<[u8; N], Fault> {
        Ok(place(self.0, addr).map_or([0; N], |place| *place))
    }

    #[inline]
    fn store<const N: usize>(&mut self, _: usize, addr: u64, bytes: [u8; N]) -> Result<(), Fault> {
        if let Some(place) = place(self.0, addr) {
            *place = bytes;
        }
        Ok(())
    }
}

/// The private memory of each thread, which grows as it is used. Only the low word of an address
/// counts.
pub struct Private<'a>(pub &'a mut [Vec<u8>; 64]);

impl Private<'_> {
    #[inline]
    fn reach<const N: usize>(&mut self, lane: usize, addr: u64) -> Result<&mut [u8; N], Fault> {
        let (bytes, end) = (&mut self.0[lane], addr as u32 as usize + N);
        if end > bytes.len() && end <= PRIVATE_BYTES {
            bytes.resize(end.next_power_of_two().max(64), 0);
        }
        place(bytes, addr).ok_or_else(|| {
            let why = format_args!("byte {:#x} is beyond a thread's private memory", addr as u32);
            Fault::new(FaultKind::Address, why)
        })
    }
}

impl Space for Private<'_> {
    #[inline]
    fn load<const N: usize>(&mut self, lane: usize, addr: u64) -> Result<[u8; N], Fault> {
        self.reach(lane, addr).copied()
    }

    #[inline]
    fn store<const N: usize>(
        &mut self,
        lane: usize,
        addr: u64,
        bytes: [u8; N],
    ) -> Result<(), Fault> {
        self.reach(lane, addr).map(|place| *place = bytes)
    }
}

#[inline]
fn place<const N: usize>(bytes: &mut [u8], addr: u64) -> Option<&mut [u8; N]> {
    let start = addr as u32 as usize;
    bytes.get_mut(start..start + N)?.try_into().ok()
}
