//! Gives the [server](evenbeat_hostcalls) of kernels' calls on their host its memory, and `malloc` its heap.

use evenbeat_core::console::{CREDIT, OWNERS, Owner, RESERVED, Words};
use evenbeat_core::failure::FaultKind;
use evenbeat_hostcalls::{BadCall, Host, Server};

use super::layout::{GAP, HEAP, HOSTCALL, PRIVATE};
use crate::{Fault, Memory};

/// For kernels that print into a buffer instead. It has no room, so they print nothing.
pub const FULL_PRINTF_BUFFER: u64 = HOSTCALL.start;
/// The zeros in which `malloc` keeps its records.
pub const HEAP_STATE: u64 = HOSTCALL.start + (1 << 20);
/// The server's.
pub const BUFFER: u64 = HOSTCALL.start + (2 << 20);

/// The most that `malloc` may hold at once.
pub const HEAP_BYTES: u64 = 1 << 30;

pub struct HostcallServer {
    server: Server,
    heap: Heap,
    has_console: bool,
}

struct Heap {
    next_block: u64,
    used: u64,
}

struct Served<'a> {
    memory: &'a mut Memory,
    heap: &'a mut Heap,
    has_console: bool,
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
    pub fn new(memory: &mut Memory, waves: u32, has_console: bool) -> Self {
        let mut heap = Heap { next_block: HEAP.start, used: 0 };
        let mut served = Served { memory, heap: &mut heap, has_console };
        // No call waits for its text, since a fault does.
        Self { server: Server::new(&mut served, BUFFER, waves, false), heap, has_console }
    }

    pub fn has_console(&self) -> bool {
        self.has_console
    }

    /// Whether the console has text that has yet to be sent on.
    pub fn has_unsent(&self, memory: &mut Memory) -> bool {
        self.has_console && memory.load(CREDIT) / 2 < memory.load(RESERVED)
    }

    /// Call it after each turn of a block, with the block's queue.
    pub fn serve(&mut self, memory: &mut Memory, queue: usize) -> Result<(), Fault> {
        let mut served = Served { memory, heap: &mut self.heap, has_console: self.has_console };
        let owner = |console: &mut dyn Words| Owner(console.load(OWNERS + queue as u64) as u16);
        self.server.serve(&mut served, owner).map_err(|bad| match bad {
            BadCall::Free(addr) => Fault::unmapped(addr, 1).within("free"),
            _ => Fault::new(FaultKind::Other, bad),
        })
    }
}

impl Host for Served<'_> {
    fn load(&mut self, index: u64) -> u64 {
        self.memory.word(BUFFER + 8 * index).unwrap_or(0)
    }

    fn store(&mut self, index: u64, word: u64) {
        let _ = self.memory.set_word(BUFFER + 8 * index, word);
    }

    fn take(&mut self, index: u64) -> u64 {
        let word = self.load(index);
        self.store(index, 0);
        word
    }

    fn console(&mut self) -> Option<&mut dyn Words> {
        self.has_console.then_some(self.memory)
    }

    fn allocate(&mut self, len: u64) -> Option<u64> {
        let addr = self.heap.next_block;
        let len = len.checked_next_multiple_of(64 << 10)?;
        if len > HEAP_BYTES - self.heap.used || addr + len > HEAP.end {
            return None;
        }
        self.memory.map(addr, len).ok()?;
        self.heap.used += len;
        self.heap.next_block = (addr + len + GAP).next_multiple_of(GAP);
        Some(addr)
    }

    fn free(&mut self, addr: u64) -> bool {
        let freed = HEAP.contains(&addr).then(|| self.memory.unmap(addr)).flatten();
        freed.map(|len| self.heap.used -= len).is_some()
    }
}
