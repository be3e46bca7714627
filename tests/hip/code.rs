//! Code in the shapes that ROCm's libraries and wheels bring it.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use super::{LOADER, Ran, build, in_session, in_session_with, real_library, scratch};

const TARGET: &str = "hipv4-amdgcn-amd-amdhsa--gfx90a";

#[test]
fn every_kernel_of_a_linked_library_is_found_however_long_its_table() {
    let name = |n| format!("k{n}_{}", "x".repeat(1 << 20));
    let mut sources: Vec<_> = (0..5).map(|n| kernel(&name(n), 0)).collect();
    sources.push(kernel("put", 6));
    let library = link("library", &sources);
    let ran = run_put(in_session_with(&["--mode", "baseline"], &*LOADER), &library);
    assert!(ran.out.starts_with("6 13 1 "), "{ran:#?}");
}

#[test]
fn only_rocm_7_reads_the_size_of_a_buffer_of_arguments() {
    let module = link("sized", &[kernel("put", 5)]);
    let script = r#"for major in 6 7; do "$0" put libamdhip64.so.$major "$1"; done"#;
    let ran = Ran::of(in_session("sh").args(["-c", script]).args([&*LOADER, &module])).succeeded();
    let results: Vec<_> =
        ran.out.lines().filter_map(|line| Some(line.rsplit_once(' ')?.0)).collect();
    assert_eq!(results, ["12 12 0", "5 12 1"]);
}

#[test]
fn a_modules_kernel_is_launched_in_each_of_rocm_7s_ways() {
    let module = link("configured", &[kernel("put", 10)]);
    let ran = Ran::of(in_session(&*LOADER).args(["configured", "libamdhip64.so.7"]).arg(module));
    let wanted = "1 kernel, set 0, stored 11 12 13, cooperative 720, clusters 801, found 111\n";
    assert_eq!(ran.succeeded().out, wanted);
}

#[test]
fn a_library_that_is_tuned_by_the_count_of_units_is_named_if_some_are_reserved() {
    let module = link("tuned", &[kernel("Cijk_Ailk_Bljk", 0), kernel("other", 0)]);
    let script = "import ctypes, sys
hip, module = ctypes.CDLL('libamdhip64.so.7'), ctypes.c_void_p()
assert hip.hipModuleLoad(ctypes.byref(module), sys.argv[1].encode()) == 0
for _ in range(2):
    assert hip.hipModuleGetFunction(ctypes.byref(ctypes.c_void_p()), module, sys.argv[2].encode()) == 0";
    let notices = |mode, name| {
        let mut python = in_session_with(&["--mode", mode], "python3");
        let ran = Ran::of(python.args(["-c", script]).arg(&module).arg(name)).succeeded();
        ran.err.matches("chooses kernels by the count").count()
    };
    assert_eq!(notices("encrypted", "Cijk_Ailk_Bljk"), 1);
    assert_eq!([notices("encrypted", "other"), notices("baseline", "Cijk_Ailk_Bljk")], [0, 0]);
}

/// aiter does so with its kernels in assembly, through a wrapper that is gone before they are used.
#[test]
fn a_bare_code_object_can_be_registered_as_the_program_runs() {
    let module = link("registered", &[kernel("_ZN5aiter4fmoeE", 0)]);
    let script = "from ctypes import *; import sys
hip, code, function = CDLL('libamdhip64.so.7'), create_string_buffer(open(sys.argv[1], 'rb').read()), c_void_p()
hip.__hipRegisterFatBinary.restype = c_uint64
wrapper = (c_uint64 * 3)(0x1_4849_5046, addressof(code), 0)
binary = c_uint64(hip.__hipRegisterFatBinary(wrapper))
wrapper[1] = 0
hip.__hipRegisterFunction(binary, code, None, b'_ZN5aiter4fmoeE')
assert hip.hipGetFuncBySymbol(byref(function), code) == 0 and function";
    let ran = Ran::of(in_session("python3").args(["-c", script]).arg(&module)).succeeded();
    assert!(ran.err.contains("aiter chooses kernels by the count"), "{ran:#?}");
}

#[test]
fn a_bundle_of_over_a_gibibyte_takes_only_the_memory_of_the_chosen_entry() {
    const BLOCK: usize = 128 << 10;
    const OTHER: usize = (1 << 30) + BLOCK;
    let code = fs::read(link("chosen", &[kernel("put", 1)])).unwrap();
    let entry = |at: usize, len: usize, id: &str| {
        [[at, len, id.len()].map(usize::to_le_bytes).as_flattened(), id.as_bytes()].concat()
    };
    let other = entry(4096, OTHER, &TARGET.replace("90a", "942"));
    let count = 2_u64.to_le_bytes();
    let chosen = entry(4096 + OTHER, code.len(), TARGET);
    let mut index = [b"__CLANG_OFFLOAD_BUNDLE__", &count[..], &other, &chosen].concat();
    index.resize(4096, 0);

    let plain = scratch().join("sparse-bundle");
    let file = File::create(&plain).unwrap();
    file.write_all_at(&index, 0).unwrap();
    file.write_all_at(&code, (4096 + OTHER) as u64).unwrap();

    // A Zstandard frame with clang's window of 128 MiB: a raw block, runs of zeros, and a last raw one.
    let block = |kind: usize, len: usize, bytes: &[u8]| {
        [&(len << 3 | kind).to_le_bytes()[..3], bytes].concat()
    };
    let runs = block(2, BLOCK, &[0]).repeat(OTHER / BLOCK);
    let start = vec![0x28, 0xb5, 0x2f, 0xfd, 0, 17 << 3];
    let frame = [start, block(0, 4096, &index), runs, block(1, code.len(), &code)].concat();
    let sizes = [32 + frame.len(), 4096 + OTHER + code.len(), 0].map(usize::to_le_bytes);
    let compressed = scratch().join("compressed-bundle");
    fs::write(&compressed, [b"CCOB\x03\0\x01\0", sizes.as_flattened(), &frame].concat()).unwrap();

    for bundle in [plain, compressed] {
        let ran = run_put(in_session(&*LOADER), &bundle);
        fs::remove_file(bundle).unwrap();
        let peak = ran.out.trim().strip_prefix("1 8 1 ").and_then(|mib| mib.parse::<u32>().ok());
        assert!(peak.is_some_and(|mib| mib < 256), "{ran:#?}");
    }
}

#[test]
fn code_in_an_archive_runs_and_is_loaded_whatever_the_input() {
    let root = tempfile::tempdir_in(scratch()).unwrap();
    let [program, link_to_it, archive, elsewhere] =
        ["bin/app", "app", ".kpack/app_gfx90a.kpack", "other.kpack"].map(|it| root.path().join(it));
    ["bin", ".kpack"].iter().for_each(|it| fs::create_dir(root.path().join(it)).unwrap());
    let compiler = format!("cc -Wl,--no-as-needed {}", real_library().display());
    fs::copy(build(&compiler, "archived.c", "archived"), &program).unwrap();
    symlink(&program, &link_to_it).unwrap();

    let run = |mut command: Command, wrapper| Ran::of(command.arg(wrapper));
    let ran = run(in_session(&link_to_it), "0");
    assert!(ran.out == "status 209, value 0\n" && ran.err.contains("app_gfx90a.kpack"), "{ran:#?}");

    write_archive(&archive, [10, 11]);
    for (wrapper, value) in [("0", 10), ("1", 11)] {
        let ran = run(in_session(&link_to_it), wrapper).succeeded();
        assert_eq!(ran.out, format!("status 0, value {value}\n"));
        assert!(!ran.err.contains("the server's bus also saw"), "{ran:#?}");
    }

    // The client does not see a variable that is set within the session, and counts the load.
    write_archive(&elsewhere, [20, 21]);
    let mut command = in_session("env");
    command.arg(format!("ROCM_KPACK_PATH_PREFIX={}", elsewhere.display())).arg(&program);
    let ran = run(command, "1").succeeded();
    assert!(ran.out == "status 0, value 21\n" && ran.err.contains("1 late load"), "{ran:#?}");
}

#[test]
fn a_name_with_no_version_gets_that_of_the_file_which_it_replaces() {
    let root = tempfile::tempdir_in(scratch()).unwrap();
    let library = |folder: &str| {
        fs::create_dir(root.path().join(folder)).unwrap();
        root.path().join(folder).join("libamdhip64.so")
    };
    let [five, seven, link, empty] = ["five", "seven", "link", "empty"].map(library);
    for (path, major) in [(&five, 5), (&seven, 7)] {
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-xc", "/dev/null", "-o"]).arg(path);
        Ran::of(compiler.arg(format!("-Wl,-soname,libamdhip64.so.{major}"))).succeeded();
    }
    symlink(&five, &link).unwrap();
    fs::write(&empty, "").unwrap();
    let script = r#"for name; do "$0" describe "$name"; done
                    LD_LIBRARY_PATH=.:seven:five "$0" describe libamdhip64.so"#;
    let mut command = in_session("sh");
    command.current_dir(&root).args(["-c", script]).arg(&*LOADER).args([five, seven, link, empty]);
    let ran = Ran::of(&mut command).succeeded();
    let majors: String = ran.out.lines().filter_map(|line| line.get(5..6)).collect();
    assert_eq!(majors, "57667", "{ran:#?}");
}

/// Runs `loader put` under ROCm 7.
fn run_put(mut loader: Command, module: &Path) -> Ran {
    Ran::of(loader.args(["put", "libamdhip64.so.7"]).arg(module)).succeeded()
}

fn kernel(name: &str, value: u32) -> String {
    format!("kernel void {name}(global int* out, int addend) {{ *out = {value} + addend; }}")
}

/// Compiles each source by itself, and links them into one code object.
fn link(name: &str, sources: &[String]) -> PathBuf {
    let folder = tempfile::tempdir_in(scratch()).unwrap();
    let output = scratch().join(format!("{name}.co"));
    let mut compiler = Command::new("clang-19");
    compiler.args(["-target", "amdgcn-amd-amdhsa", "-mcpu=gfx90a", "-nogpulib", "-O1", "-Wl,-s"]);
    for (index, source) in sources.iter().enumerate() {
        let path = folder.path().join(format!("{index}.cl"));
        fs::write(&path, source).unwrap();
        compiler.arg(path);
    }
    Ran::of(compiler.arg("-o").arg(&output)).succeeded();
    output
}

/// The code of `archived.c`, whose kernels store these values.
fn write_archive(path: &Path, values: [u32; 2]) {
    let source = |value| format!("kernel void put(global int* out) {{ *out = {value}; }}");
    let [first, second] = values.map(|it| fs::read(link("archived", &[source(it)])).unwrap());
    let table = json!({
        "compression_scheme": "none",
        "blobs": [
            {"offset": 16, "size": first.len()},
            {"offset": 16 + first.len(), "size": second.len()},
        ],
        "toc": {"bin/app#0": {"gfx90a": {"ordinal": 0}}, "bin/app#1": {"gfx90a": {"ordinal": 1}}},
    });
    let table_at = (16 + first.len() + second.len()).to_le_bytes();
    let table = rmp_serde::to_vec(&table).unwrap();
    fs::write(path, [b"KPAK\x01\0\0\0", &table_at[..], &first, &second, &table].concat()).unwrap();
}
