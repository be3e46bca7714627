//! The stand-ins for RCCL and NCCL, as programs meet them on the simulator.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

#[path = "../support/ran.rs"]
mod ran;

use self::ran::Ran;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/collectives/collectives.hip");
const CASES: usize = 11;

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join("collectives");
    let mut command = Command::new("hipcc");
    command.args(["--offload-arch=gfx90a", "-std=c++17", "-O1", "-w", SOURCE]);
    Ran::of(command.args(["-L", env!("OUT_DIR"), "-lrccl", "-o"]).arg(&program)).succeeded();
    program
});

#[test]
fn every_case_passes_with_padding() {
    assert_eq!(passed(&[], &[]), CASES);
}

#[test]
fn data_moves_without_padding_on_the_bus() {
    assert_eq!(passed(&["--mode", "wire"], &["each_collective", "stream_order_and_graphs"]), 2);
}

#[test]
fn every_call_that_is_answered_is_exported() {
    let exported = |file: &str| {
        let mut nm = Command::new("nm");
        nm.args(["--dynamic", "--defined-only", "--demangle", "--format=just-symbols"]);
        let listing = Ran::of(nm.arg(Path::new(env!("OUT_DIR")).join(file))).succeeded().out;
        listing.lines().filter_map(|it| it.split('(').next()).map(String::from).collect()
    };
    let [nccl, rccl]: [BTreeSet<_>; 2] = ["libnccl.so", "librccl.so"].map(exported);
    let table = include_str!("../../guest/common/src/nccl/mod.rs").split('"');
    let answered: Vec<_> = table.filter(|it| it.starts_with("nccl")).collect();
    assert!(answered.len() > 40 && nccl.is_subset(&rccl) && nccl.contains("pncclAllReduce"));
    assert_eq!(Vec::from_iter(answered.into_iter().filter(|&it| !rccl.contains(it))), [""; 0]);
}

fn passed(flags: &[&str], cases: &[&str]) -> usize {
    let mut command = Command::new(env!("CARGO_BIN_EXE_evenbeat"));
    command.args(["run", "--backend", "sim", "--store=off", "--gpus", "3"]).args(flags);
    let ran = Ran::of(command.arg("--").arg(&*PROGRAM).args(cases)).succeeded();
    ran.out.matches(": ok\n").count()
}
