//! Our own `vprintf` and `__assertfail`, which write to the console.

use std::time::Duration;

use evenbeat_core::console::PATIENCE;
use evenbeat_core::device::{DeviceError, GlobalInfo, JitOptions, LinkInput};

use crate::api::{Api, get};
use crate::link::link;

const PTX: &str = include_str!("../code/console.ptx");
const ADDRESS_IN_PTX: &str = "EVENBEAT_CONSOLE";
const PATIENCE_IN_PTX: &str = "EVENBEAT_PATIENCE_US";
/// The [`PATIENCE`] where a grid can keep the kernels that read the console off the GPU.
const SHORT_PATIENCE: Duration = Duration::from_millis(60);
/// It has the addresses of the functions, in the order of [`HOST_CALLS`](crate::relocations::HOST_CALLS).
const TABLE: &str = "evenbeat_console_functions";
/// The fewest that the compiler gives a kernel that makes a call.
const REGISTERS: u32 = 24;

const JIT_MAX_REGISTERS: u32 = 0;
const JIT_INPUT_PTX: u32 = 1;

/// A cubin of our functions, for a console at an address. It `may_stall` if it is read by kernels that
/// have no reserved units.
pub fn functions(api: &Api, console: u64, may_stall: bool) -> Result<Vec<u8>, DeviceError> {
    let ptx = PTX.replace(ADDRESS_IN_PTX, &format!("{console:#x}"));
    let patience = if may_stall { SHORT_PATIENCE } else { PATIENCE };
    let ptx = ptx.replace(PATIENCE_IN_PTX, &patience.as_micros().to_string());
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

    use super::*;
    use crate::relocations::CALL_STACK_BYTES;

    const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

    #[test]
    fn our_functions_fit_in_the_stack_that_is_left_for_them() {
        let folder = tempfile::tempdir().unwrap();
        let ptx = PTX.replace(ADDRESS_IN_PTX, "0x7f0000000000").replace(PATIENCE_IN_PTX, "2000000");
        std::fs::write(folder.path().join("c.ptx"), ptx).unwrap();
        for arch in ["sm_75", "sm_90", "sm_120"] {
            let mut ptxas = Command::new(format!("{ROOT}/target/cuda/nvidia/cu13/bin/ptxas"));
            ptxas.args([
                "-c",
                "-v",
                "-arch",
                arch,
                "-maxrregcount",
                &REGISTERS.to_string(),
                "c.ptx",
            ]);
            let log =
                String::from_utf8(ptxas.current_dir(&folder).output().unwrap().stderr).unwrap();
            let frame = |line: &str| line.trim().split_once(" bytes stack frame")?.0.parse().ok();
            let most: u32 = log.lines().filter_map(frame).max().expect(&log);
            assert!(most <= CALL_STACK_BYTES, "{arch}: {most}");
        }
    }

    #[test]
    fn the_shipped_ptx_matches_its_source() {
        let mut check = Command::new(format!("{ROOT}/kernels/build.sh"));
        check.args(["--check", "backend-cuda/src/console.cu", "backend-cuda/code", "ptx"]);
        assert!(check.current_dir(ROOT).status().unwrap().success());
    }
}
