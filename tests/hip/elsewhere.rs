//! Programs that look for the GPU by other ways than HIP's calls.

use std::fs;
use std::path::Path;
use std::process::Command;

use super::{LOADER, Ran, build, exports, in_session, in_session_with, scratch, symbols};

#[test]
fn rocminfo_lists_the_sessions_gpus() {
    let script = "rocminfo; ROCR_VISIBLE_DEVICES=1 rocminfo";
    let ran = Ran::of(on_two_gpus("sh").args(["-c", script])).succeeded();
    let values = |label: &str| {
        let lines = ran.out.lines().filter_map(|line| line.trim().strip_prefix(label));
        Vec::from_iter(lines.map(str::trim).filter(|value| !value.starts_with("CPU")))
    };
    let uuids = ["GPU-6576656e62656100", "GPU-6576656e62656101", "GPU-6576656e62656101"];
    assert_eq!(values("Uuid:"), uuids, "{ran:#?}");
    assert_eq!(values("Name:"), ["gfx942", "amdgcn-amd-amdhsa--gfx942:sramecc+:xnack-"].repeat(3));
    assert_eq!(values("Marketing Name:"), ["evenbeat simulated gfx942"; 3]);
    assert_eq!(values("Size:"), ["1048576(0x100000) KB", "64(0x40) KB"].repeat(3));
    assert_eq!(values("Compute Unit:")[1..3], ["14", "14"]);
}

#[test]
fn hips_uuid_is_the_one_that_rocminfo_prints() {
    let script = "import ctypes
hip = ctypes.CDLL('libamdhip64.so.7')
uuid, properties = ctypes.create_string_buffer(16), ctypes.create_string_buffer(1472)
hip.hipDeviceGetUuid(uuid, 1), hip.hipGetDevicePropertiesR0600(properties, 1)
print(uuid.raw.decode(), properties[256:272].decode())";
    let ran = Ran::of(on_two_gpus("python3").args(["-c", script])).succeeded();
    assert_eq!(ran.out, "6576656e62656101 6576656e62656101\n");
}

#[test]
fn rocm_smi_shows_the_sessions_gpus() {
    let mut command = on_two_gpus("rocm-smi");
    let ran =
        Ran::of(command.args(["--showproductname", "--showbus", "--showmeminfo=vram", "--json"]));
    let cards: serde_json::Value = serde_json::from_str(&ran.succeeded().out).unwrap();
    assert_eq!(cards.as_object().unwrap().len(), 2, "{cards}");
    let fields =
        ["Card series", "PCI Bus", "VRAM Total Memory (B)"].map(|name| &cards["card1"][name]);
    assert_eq!(fields, ["evenbeat simulated gfx942", "0000:01:00.0", "1073741824"], "{cards}");
}

#[test]
fn amdsmi_answers_in_the_layout_of_the_file_that_it_stands_for() {
    let program = build("cc -ldl", "managed.c", "managed");
    let folder = tempfile::tempdir_in(scratch()).unwrap();
    let old = folder.path().join("libamd_smi.so");
    fs::write(folder.path().join("libamd_smi.so.24.6"), "").unwrap();
    std::os::unix::fs::symlink("libamd_smi.so.24.6", &old).unwrap();
    for (library, offsets, bytes) in
        [(Path::new("libamd_smi.so"), ["532", "256", "40"], 808), (&old, ["340", "32", "20"], 392)]
    {
        let ran = Ran::of(on_two_gpus(&program).arg(library).args(offsets)).succeeded();
        let line = |gpu, used| {
            let names = format!("evenbeat simulated gfx942, 6576656E6265610{gpu}");
            format!("{names}, {bytes} bytes, bus {gpu}, {used} of 1024 MiB, limit 300 W\n")
        };
        assert_eq!(ran.out, line(0, 64) + &line(1, 0));
    }
}

#[test]
fn the_drivers_files_show_the_sessions_gpus() {
    // JAX counts the nodes that have SIMDs.
    let count = "import os; nodes = '/sys/class/kfd/kfd/topology/nodes/'
texts = [open(nodes + node + '/properties').read() for node in os.listdir(nodes)]
print(len(texts), sum('simd_count 56' in text for text in texts), os.path.exists('/dev/kfd'))";
    let script = r#"python3 -c "$0"; rocm_agent_enumerator; ls /sys/class/kfd/kfd/topology/nodes
                    cd /sys/devices/virtual/kfd/kfd/topology && grep size nodes/2/mem_banks/0/properties
                    test -e /sys/module/amdgpus || echo no other"#;
    let ran = Ran::of(on_two_gpus("sh").args(["-c", script, count])).succeeded();
    let wanted = "3 2 True gfx000 gfx942 gfx942 0 1 2 size_in_bytes 1073741824 no other";
    assert_eq!(Vec::from_iter(ran.out.split_whitespace()).join(" "), wanted, "{ran:#?}");
}

/// Conda's Python is built with no PLT.
#[test]
fn a_program_finds_those_files_however_it_is_linked() {
    for (name, flags) in [("lazy", "-z lazy"), ("now", "-z now"), ("no-plt", "-fno-plt")] {
        let program = build(&format!("cc {flags}"), "first_line.c", &format!("first-line-{name}"));
        let ran = Ran::of(on_two_gpus(&program).arg("/sys/class/kfd/kfd/topology/nodes/2/name"));
        assert_eq!(ran.succeeded().out, "gfx942\n", "{flags}");
    }
}

#[test]
fn a_program_finds_them_through_an_old_libpthread() {
    let flags = "cc -shared -fPIC -Wl,--default-symver,-soname,libpthread.so.9";
    let library = build(flags, "old_pthread.c", "libpthread.so.9");
    let program = build("cc", "first_line.c", "first-line-threads");
    let mut command = on_two_gpus("env");
    command.arg(format!("LD_PRELOAD={}", library.display())).arg(program);
    let ran = Ran::of(command.arg("/sys/class/kfd/kfd/topology/nodes/2/name"));
    assert_eq!(ran.succeeded().out, "gfx942\n");
}

#[test]
fn a_binding_finds_hips_library_on_disk() {
    let script = "import ctypes, os, sys
class Info(ctypes.Structure): _fields_ = [('path', ctypes.c_char_p), ('rest', ctypes.c_void_p * 3)]
info = Info()
ctypes.CDLL(None).dladdr(ctypes.CDLL(sys.argv[1]).hipInit, ctypes.byref(info))
print(os.path.isfile('/opt/rocm/lib/libamdhip64.so'), os.path.isfile(info.path), info.path.decode())";
    // It is longer than our own.
    let long = format!("/{}libamdhip64.so.7", "nowhere/".repeat(40));
    let each = r#"for name; do python3 -c "$0" "$name"; done"#;
    let ran = Ran::of(in_session("sh").args(["-c", each, script, &long, "libamdhip64.so.9"]));
    let out = ran.succeeded().out;
    let [by_path, by_name] = out.lines().collect::<Vec<_>>()[..] else { panic!("{out}") };
    assert_eq!(by_path, format!("True True {long}"));
    assert!(by_name.starts_with("True True /"), "{out}");
}

#[test]
fn with_no_session_no_library_finds_a_gpu() {
    let script = r#""$0" call libhsa-runtime64.so.1 hsa_init hsa_queue_create
                    "$0" call librocm_smi64.so.7 rsmi_init; "$0" call libamd_smi.so amdsmi_init"#;
    let mut command = in_session("env");
    command.args(["-u", "EVENBEAT_SESSION", "sh", "-c", script]).arg(&*LOADER);
    let ran = Ran::of(&mut command).succeeded();
    assert_eq!(ran.out, "hsa_init 4104\nhsa_queue_create 4096\nrsmi_init 8\namdsmi_init 34\n");
    assert_eq!(ran.err.matches("hsa_queue_create is not supported").count(), 1, "{ran:#?}");
}

#[test]
fn every_function_of_the_real_hsa_is_exported_under_its_version() {
    let found = Ran::of(Command::new("cc").arg("-print-file-name=libhsa-runtime64.so.1")).out;
    let mut real = symbols(Path::new(found.trim()));
    real.retain(|name| name.starts_with("hsa_"));
    let [(file, listed), ..] = exports::others();
    let ours = symbols(&Path::new(env!("OUT_DIR")).join(file));
    assert!(real.len() > 200 && ours.len() == listed.len());
    assert_eq!(real.difference(&ours).collect::<Vec<_>>(), [""; 0]);
}

fn on_two_gpus(program: impl AsRef<Path>) -> Command {
    in_session_with(&["--gpus", "2", "--sim-arch", "gfx942", "--arena", "1GiB"], program)
}
