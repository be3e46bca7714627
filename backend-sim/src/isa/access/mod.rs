//! Vector loads, stores and atomics, in every address space.
//!
//! An instruction is an [`Addressing`], which gives each lane an address, and an [`Action`] there.

pub mod atomic;
mod space;
mod staged;
pub mod transfer;

use evenbeat_core::failure::FaultKind;

pub use self::space::PRIVATE_BYTES;
use self::space::{Private, Shared};
pub use self::staged::{ToShared, Transposed};
use self::transfer::{Action, Addresses};
use super::lanes::{Lanes, active, compress};
use super::operand::Operand;
use super::trace::AddressSpace;
use super::wave::{Context, Wave};
use crate::Fault;
use crate::arch::{PRIVATE_APERTURE, SHARED_APERTURE};

pub struct Access {
    pub addressing: Addressing,
    pub action: Action,
}

pub enum Addressing {
    /// A 64-bit address in any space.
    Flat {
        addr: u16,
        offset: i64,
    },
    /// A 64-bit address, or a scalar base and a 32-bit offset.
    Global {
        addr: u16,
        base: Option<u8>,
        offset: i64,
    },
    Private {
        addr: Option<u16>,
        base: Option<u8>,
        offset: i64,
    },
    /// Some instructions do a second action at a second offset.
    Shared {
        addr: u16,
        offset: u32,
        second: Option<(u32, Action)>,
    },
    Buffer(BufferAddressing),
}

pub struct BufferAddressing {
    /// The first of the four registers of a [`Buffer`].
    pub buffer: u8,
    pub index: Option<u16>,
    pub addr: Option<u16>,
    pub base: Operand,
    pub offset: u32,
    /// Whether the descriptor chooses how its bounds are checked, as on RDNA.
    pub chooses_check: bool,
}

/// A buffer resource descriptor.
pub struct Buffer {
    pub base: u64,
    pub stride: u32,
    pub records: u32,
    /// Whether it interleaves the threads of a wave, as only private memory does.
    pub by_thread: bool,
}

impl Buffer {
    /// What a kernel is given for its private memory. Its base counts bytes of the whole wave.
    pub const PRIVATE: [u32; 4] = [0, 1 << 31, u32::MAX, 1 << 23];

    pub fn read(wave: &Wave, register: u8) -> Self {
        let head = wave.pair(register);
        Self {
            base: head & ((1 << 48) - 1),
            stride: (head >> 48) as u32 & 0x3fff,
            records: wave.scalar(register + 2),
            by_thread: wave.scalar(register + 3) & Self::PRIVATE[3] != 0,
        }
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.records) * u64::from(self.stride.max(1))
    }
}

impl Access {
    pub fn execute(&self, wave: &mut Wave, context: &mut Context) -> Result<(), Fault> {
        let exec = wave.exec();
        let action = &self.action;
        let mut memory = WaveMemory { wave, context };
        match self.addressing {
            Addressing::Flat { addr, offset } => {
                let addrs = wide(memory.wave, addr, offset);
                let within = |aperture: u64| {
                    let lanes = active(exec).filter(|&lane| addrs[lane] >> 32 == aperture >> 32);
                    lanes.fold(0, |mask, lane| mask | 1 << lane)
                };
                let [in_shared, in_private] = [SHARED_APERTURE, PRIVATE_APERTURE].map(within);
                memory.shared(action, &addrs, in_shared)?;
                memory.private(action, &addrs, in_private)?;
                memory.global(action, &addrs, exec & !in_shared & !in_private)
            }
            Addressing::Global { addr, base: None, offset } => {
                memory.global(action, &wide(memory.wave, addr, offset), exec)
            }
            Addressing::Global { addr, base: Some(base), offset } => {
                let addrs = narrow(
                    memory.wave.vector(addr),
                    memory.wave.pair(base).wrapping_add_signed(offset),
                );
                memory.global(action, &addrs, exec)
            }
            Addressing::Private { addr, base, offset } => {
                let base = u64::from(base.map_or(0, |base| memory.wave.scalar(base)));
                let addrs =
                    narrow(lanes_or_zero(memory.wave, addr), base.wrapping_add_signed(offset));
                memory.private(action, &addrs, exec)
            }
            Addressing::Shared { addr, offset, second: None } => {
                memory.shared(action, &narrow(memory.wave.vector(addr), offset.into()), exec)
            }
            Addressing::Shared { addr, offset, second: Some((second_offset, ref second)) } => {
                // The first action may overwrite the address.
                let addrs = *memory.wave.vector(addr);
                memory.shared(action, &narrow(&addrs, offset.into()), exec)?;
                memory.shared(second, &narrow(&addrs, second_offset.into()), exec)
            }
            Addressing::Buffer(ref addressing) => addressing.execute(action, memory),
        }
    }
}

impl BufferAddressing {
    fn execute(&self, action: &Action, mut memory: WaveMemory) -> Result<(), Fault> {
        let exec = memory.wave.exec();
        let buffer = Buffer::read(memory.wave, self.buffer);
        let base = u64::from(memory.wave.uniform(self.base) as u32);
        let is_raw = memory.wave.scalar(self.buffer + 3) >> 28 & 3 == 3 && self.index.is_none();
        if self.chooses_check && (buffer.by_thread || !is_raw && buffer.records > 0) {
            let why = "on RDNA the simulator has only raw buffers, with no index";
            return Err(Fault::new(FaultKind::Instruction, why));
        }
        if buffer.by_thread {
            let start = (buffer.base + base) / 64 + u64::from(self.offset);
            return memory.private(
                action,
                &narrow(lanes_or_zero(memory.wave, self.addr), start),
                exec,
            );
        }
        let indices = *lanes_or_zero(memory.wave, self.index);
        let addrs = *lanes_or_zero(memory.wave, self.addr);
        // With no index, the buffer's size counts bytes whatever its stride.
        let size = if self.index.is_some() { buffer.bytes() } else { buffer.records.into() };
        let offsets = |skip: u32| -> Addresses {
            std::array::from_fn(|lane| {
                let within_record = addrs[lane].wrapping_add(self.offset + skip);
                u64::from(indices[lane]) * u64::from(buffer.stride)
                    + u64::from(within_record)
                    + base
            })
        };
        let below = |offsets: &Addresses, end: u64| {
            compress(&offsets.map(|offset| if offset < end { u32::MAX } else { 0 })) & exec
        };
        let mut perform = |action: &Action, offsets: &Addresses, inside: u64| {
            memory.global(action, &offsets.map(|offset| buffer.base + offset), inside)?;
            // Outside the buffer a word reads as zero and is not written, as beyond shared memory.
            memory.shared(action, &[u64::MAX; 64], exec & !inside)
        };
        let whole = offsets(0);
        let bytes = u64::from(action.bytes());
        let inside = below(&whole, (size + 1).saturating_sub(bytes));
        if inside == exec {
            return perform(action, &whole, inside);
        }
        // Each word is checked on its own.
        for (skip, bytes, action) in action.by_word() {
            let offsets = offsets(skip);
            perform(&action, &offsets, below(&offsets, (size + 1).saturating_sub(bytes)))?;
        }
        Ok(())
    }
}

/// All the memory that a wave can reach.
struct WaveMemory<'a, 'b> {
    wave: &'a mut Wave,
    context: &'a mut Context<'b>,
}

impl WaveMemory<'_, '_> {
    fn global(&mut self, action: &Action, addrs: &Addresses, lanes: u64) -> Result<(), Fault> {
        self.context.usage.memory_accesses += lanes.count_ones();
        self.context.note(AddressSpace::Global, action.bytes(), addrs, lanes);
        action.perform(
            self.context.memory.cursor(),
            self.wave.vectors_and_private().0,
            addrs,
            lanes,
        )
    }

    fn shared(&mut self, action: &Action, addrs: &Addresses, lanes: u64) -> Result<(), Fault> {
        self.context.usage.shared_accesses += lanes.count_ones();
        self.context.note(AddressSpace::Shared, action.bytes(), addrs, lanes);
        action.perform(Shared(self.context.shared), self.wave.vectors_and_private().0, addrs, lanes)
    }

    fn private(&mut self, action: &Action, addrs: &Addresses, lanes: u64) -> Result<(), Fault> {
        self.context.usage.memory_accesses += lanes.count_ones();
        self.context.note(AddressSpace::Private, action.bytes(), addrs, lanes);
        let (vectors, private) = self.wave.vectors_and_private();
        action.perform(Private(private), vectors, addrs, lanes)
    }
}

fn lanes_or_zero(wave: &Wave, register: Option<u16>) -> &Lanes {
    register.map_or(&[0; 64], |register| wave.vector(register))
}

#[inline]
fn narrow(offsets: &Lanes, base: u64) -> Addresses {
    std::array::from_fn(|lane| base.wrapping_add(offsets[lane].into()))
}

#[inline]
fn wide(wave: &Wave, register: u16, offset: i64) -> Addresses {
    let lower = wave.vector(register);
    let upper = wave.vector(register + 1);
    std::array::from_fn(|i| {
        (u64::from(upper[i]) << 32 | u64::from(lower[i])).wrapping_add_signed(offset)
    })
}
