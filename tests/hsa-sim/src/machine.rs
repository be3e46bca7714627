//! The simulator's machine, which sees the memory that HIP has given the GPU.

use std::sync::{LazyLock, Mutex};

use evenbeat_backend_sim::{Arch, Machine};
use evenbeat_codeobj::Target;

use crate::abi::lock;
use crate::agent::PROCESSOR;
use crate::memory::{self, Range};

/// The instruction set. gfx940 and gfx941 have that of gfx942.
pub fn arch() -> Arch {
    let processor = if PROCESSOR.starts_with("gfx94") { "gfx942" } else { &PROCESSOR };
    processor.parse().unwrap_or_else(|error| panic!("{error}"))
}

/// Takes a turn with the machine.
pub fn with<T>(work: impl FnOnce(&mut Machine) -> T) -> T {
    static NEXT: Mutex<()> = Mutex::new(());
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(|| {
        Mutex::new(State { machine: Machine::new(arch()), ranges: Vec::new(), version: 0 })
    });
    // A kernel that never ends would win one lock every time. With two, a waiter is next.
    let next = lock(&NEXT);
    let mut state = lock(&STATE);
    drop(next);
    if let Some((version, ranges)) = memory::ranges_unless(state.version) {
        state.remap(ranges);
        state.version = version;
    }
    work(&mut state.machine)
}

struct State {
    machine: Machine,
    /// What is mapped. Holding them keeps their pages.
    ranges: Vec<Range>,
    version: u64,
}

impl State {
    fn remap(&mut self, mut ranges: Vec<Range>) {
        let memory = &mut self.machine.memory;
        for range in &self.ranges {
            memory.unmap(range.addr as u64);
        }
        ranges.sort_by_key(|range| range.addr);
        let mut rest = ranges.iter().peekable();
        while let Some(&Range { addr, mut len, .. }) = rest.next() {
            // The program may pin the same bytes twice.
            while let Some(other) = rest.next_if(|other| other.addr < addr + len) {
                len = len.max(other.addr + other.len - addr);
            }
            // SAFETY: we hold our own pages while they are mapped, and HIP keeps what it has
            // pinned until the kernels that use it have ended.
            unsafe { memory.map_host(addr as *mut u8, len) }.expect("the ranges are disjoint");
        }
        self.ranges = ranges;
    }
}

/// The GPU's processor and its features.
pub fn target() -> Target {
    Target { processor: PROCESSOR.clone(), ..arch().target() }
}
