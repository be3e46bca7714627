//! The built code matches its source, and the Rust side matches both.

use std::process::Command;

use evenbeat_core::device::{
    Builtin, ChangeList, DeviceAddr, Isolation, Key, Patches, Reduce, Region, Scan, Tag, TagAt,
};
use evenbeat_kernels::{Kernel, PTX, Plan, SOURCE, amd_code};

const FOLDER: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_built_code_matches_the_source() {
    let output = Command::new(format!("{FOLDER}/build.sh")).arg("--check").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_check_fails_for_code_of_another_source() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("builtins.hip");
    std::fs::write(&source, "#include \"prelude.h\"\n__global__ void other() {}\n").unwrap();
    let mut check = Command::new(format!("{FOLDER}/build.sh"));
    check.arg("--check").arg(source).args([&format!("{FOLDER}/code"), "ptx"]);
    let output = check.output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("builtins.ptx does not match"));
}

#[test]
fn the_source_for_hiprtc_is_what_the_build_includes() {
    let read = |name: &str| std::fs::read_to_string(format!("{FOLDER}/src/{name}")).unwrap();
    let main = read("builtins.hip");
    let names = main.lines().filter_map(|line| line.strip_prefix("#include \""));
    assert!(names.map(|name| read(name.trim_end_matches('"'))).collect::<String>() == SOURCE);
}

#[test]
fn code_is_chosen_by_processor_whatever_the_features() {
    assert_eq!(amd_code("gfx90a:sramecc+:xnack-"), amd_code("gfx90a"));
    assert!(amd_code("gfx942").is_some_and(|code| code.starts_with(b"\x7fELF")));
    assert_ne!(amd_code("gfx942"), amd_code("gfx1100"));
    assert_eq!(amd_code("gfx90"), None);
}

#[test]
fn each_plan_has_the_bytes_that_its_kernel_declares() {
    let at = DeviceAddr(4096);
    let nonce = [0; 12];
    let tag = TagAt { word: at, tag: Tag(1) };
    let region = Region::linear(at, 9);
    let cell = at;
    let scratch = at;
    let from = at;
    let to = at;
    let list = ChangeList { addr: at, capacity: 1 };
    let scan = Scan {
        table: at,
        entries: 1,
        tiles: 1,
        conflict: at,
        to: list,
        updates_shadows: true,
        isolation: Isolation::None,
    };
    let builtins = [
        Builtin::NoOp,
        Builtin::Progress { tag, stamp: None },
        Builtin::InstallKey { cell, key: Key([1; 32]) },
        Builtin::Seal { cell, nonce, scratch, after: tag, from, used: 0, len: u32::MAX, to },
        Builtin::Open { cell, nonce, scratch, from, used: 0, len: 0, to, tag, failures: at },
        Builtin::CopyIn { tag, from, to: region, start: 1, len: 2 },
        Builtin::CopyOut { from: region, start: 0, len: 0, to, tag, scratch },
        Builtin::Copy { from: region, to: region },
        Builtin::Fill { to: region, pattern: [0; 4] },
        Builtin::Patch(Patches { from, count: 0, conflict: None, isolation: Isolation::None }),
        Builtin::Scan { scan, scratch },
        Builtin::Snapshot(list),
        Builtin::Reduce(Reduce::nothing(at)),
        Builtin::Announce { word: at, owner: Default::default() },
    ];
    let ptx = PTX.to_str().unwrap();
    for (builtin, kernel) in builtins.iter().zip(Kernel::ALL) {
        let (planned, bytes) = Plan::with(builtin, 8, |plan| (plan.kernel, plan.args().len()));
        assert_eq!(planned, kernel);
        let declared = match bytes {
            0 => format!(".entry {}()", kernel.name()),
            _ => format!("{}_param_0[{bytes}]\n)", kernel.name()),
        };
        assert!(ptx.contains(&declared), "no {declared}");
    }
}
