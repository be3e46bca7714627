//! Answers kernels that call their host, as the ROCm device library's `printf`, `assert` and
//! `malloc` do. Text goes to the console, if there is one.
//!
//! A wave pops a packet from a free stack, fills it, pushes it on a ready stack, and waits for the
//! host to clear the packet's ready flag.

use std::collections::VecDeque;

use evenbeat_core::console::{self, CREDIT, Kind, PROMPT_WORDS, RESERVED, Words};
use evenbeat_core::failure::FaultKind;

use super::layout::{GAP, HEAP, HOSTCALL, PRIVATE};
use crate::{Fault, Memory};

/// The structure that holds both stacks.
pub const BUFFER: u64 = HOSTCALL.start;
/// For kernels that print into a buffer instead. It has no room, so they print nothing.
pub const FULL_PRINTF_BUFFER: u64 = BUFFER + 0x100;
/// The zeros in which `malloc` keeps its records.
pub const HEAP_STATE: u64 = BUFFER + (1 << 20);

const READY_STACK: u64 = BUFFER + 32;
/// A signal with no mailbox, so that ringing it raises no interrupt.
const DOORBELL: u64 = BUFFER + 0x200;
const HEADERS: u64 = BUFFER + 0x1000;
const PAYLOADS: u64 = BUFFER + (2 << 20);
const HEADER_BYTES: u64 = 24;
const LANE_BYTES: u64 = 64;
/// A stack's entries are an index below this, and above it a tag that counts reuses.
const INDICES: u64 = 1 << 14;

const PRINTF: u32 = 2;
const DEVICE_MEMORY: u32 = 3;
/// The first word of a lane's text has these flags, the count of its other words, and its call's number.
const IS_FIRST: u64 = 1;
const IS_LAST: u64 = 2;
const COUNT_SHIFT: u32 = 5;
const NUMBER_SHIFT: u32 = 8;

/// The most that `malloc` may hold at once.
pub const HEAP_BYTES: u64 = 1 << 30;

pub struct HostcallServer {
    packets: u64,
    next_block: u64,
    heap_used: u64,
    has_console: bool,
    /// The packets that have left the ready stack and are not answered yet.
    taken: VecDeque<u64>,
    /// The first of those is answered once the console has sent this many words on.
    awaited: u64,
}

/// The console is at the start of the private memory.
impl Words for Memory {
    fn load(&mut self, index: u64) -> u64 {
        self.word(PRIVATE.start + 8 * index).unwrap_or(0)
    }

    fn store(&mut self, index: u64, word: u64) {
        let _ = self.set_word(PRIVATE.start + 8 * index, word);
    }
}

impl HostcallServer {
    /// Makes a packet for each wave that the GPU can hold.
    pub fn new(memory: &mut Memory, waves: u32, has_console: bool) -> Result<Self, Fault> {
        // Entry zero ends a stack.
        let packets = u64::from(waves) + 1;
        for index in 1..=packets {
            memory.set_word(HEADERS + index * HEADER_BYTES, index - 1)?;
        }
        let buffer = [HEADERS, PAYLOADS, DOORBELL, packets, 0, INDICES - 1];
        memory.write(BUFFER, buffer.map(u64::to_le_bytes).as_flattened())?;
        memory.set_word(DOORBELL, 1)?;
        Ok(Self {
            packets,
            next_block: HEAP.start,
            heap_used: 0,
            has_console,
            taken: VecDeque::new(),
            awaited: 0,
        })
    }

    pub fn has_console(&self) -> bool {
        self.has_console
    }

    /// Answers the packets that are ready, up to one that must wait for the console.
    pub fn serve(&mut self, memory: &mut Memory) -> Result<(), Fault> {
        let mut entry = memory.word(READY_STACK)?;
        memory.set_word(READY_STACK, 0)?;
        while entry != 0 {
            if self.taken.len() as u64 > self.packets {
                return Err(Fault::new(FaultKind::Other, "its calls to the host form a loop"));
            }
            self.taken.push_back(entry % INDICES);
            entry = memory.word(HEADERS + entry % INDICES * HEADER_BYTES)?;
        }
        while let Some(&index) = self.taken.front() {
            let header = HEADERS + index * HEADER_BYTES;
            let mut lanes = memory.word(header + 8)?;
            let service = memory.word(header + 16)? as u32;
            while lanes != 0 {
                let slots =
                    PAYLOADS + (index * 64 + u64::from(lanes.trailing_zeros())) * LANE_BYTES;
                let answer = match service {
                    PRINTF => self.print(memory, slots)?,
                    _ => Some(self.answer(service, memory, slots)?),
                };
                let Some(answer) = answer else { return Ok(()) };
                memory.set_word(slots, answer)?;
                lanes &= lanes - 1;
                memory.set_word(header + 8, lanes)?;
            }
            if self.awaited > 0 && memory.load(CREDIT) / 2 < self.awaited {
                break;
            }
            memory.set_word(header + 16, service.into())?;
            self.taken.pop_front();
        }
        Ok(())
    }

    /// Gives `None` if the console has no room. It does as `evenbeat_answer_hostcalls` does.
    fn print(&mut self, memory: &mut Memory, slots: u64) -> Result<Option<u64>, Fault> {
        if !self.has_console {
            return Ok(Some(0));
        }
        let mut head = memory.word(slots)?;
        if head & IS_FIRST != 0 {
            let is_error = memory.word(slots + 8)? & 1;
            head = head & 0xfe | (2 * memory.load(RESERVED) + is_error) << NUMBER_SHIFT;
        }
        let mut packet = vec![0; 8 + 8 * (head >> COUNT_SHIFT & 7) as usize];
        memory.read(slots, &mut packet)?;
        packet[..8].copy_from_slice(&head.to_le_bytes());
        let Some(end) = console::append(memory, Kind::HipPrintf, &packet) else { return Ok(None) };
        if head & IS_LAST == 0 {
            return Ok(Some(head));
        }
        if end <= PROMPT_WORDS || memory.load(CREDIT) == 0 || head >> NUMBER_SHIFT & 1 == 1 {
            self.awaited = end;
        }
        Ok(Some(0))
    }

    fn answer(&mut self, service: u32, memory: &mut Memory, slots: u64) -> Result<u64, Fault> {
        match (service, memory.word(slots)?) {
            (DEVICE_MEMORY, 0) => {
                let len = memory.word(slots + 8)?;
                Ok(self.allocate(memory, len).unwrap_or(0))
            }
            (DEVICE_MEMORY, addr) => {
                let freed = HEAP.contains(&addr).then(|| memory.unmap(addr)).flatten();
                self.heap_used -= freed.ok_or_else(|| Fault::unmapped(addr, 1).within("free"))?;
                Ok(0)
            }
            _ => Err(Fault::new(FaultKind::Other, format_args!("no host service {service}"))),
        }
    }

    fn allocate(&mut self, memory: &mut Memory, len: u64) -> Option<u64> {
        let addr = self.next_block;
        let len = len.checked_next_multiple_of(64 << 10)?;
        if len > HEAP_BYTES - self.heap_used || addr + len > HEAP.end {
            return None;
        }
        memory.map(addr, len).ok()?;
        self.heap_used += len;
        self.next_block = (addr + len + GAP).next_multiple_of(GAP);
        Some(addr)
    }
}
