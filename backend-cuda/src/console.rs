//! Our own `vprintf` and `__assertfail`, which write to the console, and a console in host memory.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use evenbeat_core::console::Words;
use evenbeat_core::device::{DeviceError, GlobalInfo, JitOptions, LinkInput};

use crate::api::{Api, get};
use crate::link::link;

const PTX: &str = include_str!("../code/console.ptx");
const ADDRESS_IN_PTX: &str = "EVENBEAT_CONSOLE";
/// It has the addresses of the functions, in the order of [`HOST_CALLS`](crate::relocations::HOST_CALLS).
const TABLE: &str = "evenbeat_console_functions";
/// The fewest that the compiler gives a kernel that makes a call.
const REGISTERS: u32 = 24;

const JIT_MAX_REGISTERS: u32 = 0;
const JIT_INPUT_PTX: u32 = 1;

/// A console in pinned memory, which kernels write as it is read.
pub struct HostConsole(pub NonNull<[AtomicU64]>);

impl HostConsole {
    fn word(&self, index: u64) -> &AtomicU64 {
        // SAFETY: the driver that has this keeps the memory, and only atomics touch it on the host.
        unsafe { &self.0.as_ref()[index as usize] }
    }
}

impl Words for HostConsole {
    fn load(&mut self, index: u64) -> u64 {
        self.word(index).load(Ordering::Acquire)
    }

    fn store(&mut self, index: u64, word: u64) {
        self.word(index).store(word, Ordering::Release);
    }
}

/// A cubin of our functions, for a console at an address.
pub fn functions(api: &Api, console: u64) -> Result<Vec<u8>, DeviceError> {
    let ptx = PTX.replace(ADDRESS_IN_PTX, &format!("{console:#x}"));
    compile(api, ptx.as_bytes(), vec![(JIT_MAX_REGISTERS, REGISTERS)])
}

/// Where they lie, given the variables of their module.
pub fn addresses(api: &Api, globals: &[GlobalInfo]) -> Result<[u64; 2], DeviceError> {
    let table = globals.iter().find(|global| global.name == TABLE);
    let table = table.ok_or_else(|| DeviceError::Refused(format!("there is no {TABLE}")))?;
    // SAFETY: the result has room for the two words.
    unsafe { get!(api, cuMemcpyDtoH_v2(table.extent.addr.0, size_of::<[u64; 2]>())) }
}

/// Compiles PTX into a cubin whose functions keep to the ABI.
pub fn compile(api: &Api, ptx: &[u8], options: JitOptions) -> Result<Vec<u8>, DeviceError> {
    let bytes = ptx.to_vec().into();
    let input = LinkInput { kind: JIT_INPUT_PTX, name: "ptx".into(), bytes, options: Vec::new() };
    link(api, &options, &[input]).map(|(cubin, _)| cubin)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

    #[test]
    fn the_shipped_ptx_matches_its_source() {
        let mut check = Command::new(format!("{ROOT}/kernels/build.sh"));
        check.args(["--check", "backend-cuda/src/console.cu", "backend-cuda/code", "ptx"]);
        assert!(check.current_dir(ROOT).status().unwrap().success());
    }
}
