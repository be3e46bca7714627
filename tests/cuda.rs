//! The drop-in CUDA library beneath NVIDIA's own runtime, with a stand-in for the GPU. The programs
//! are in `tests/cuda/`, and `test.sh` installs the toolkit.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

#[path = "support/ran.rs"]
mod ran;

use self::ran::Ran;

const EVENBEAT: &str = env!("CARGO_BIN_EXE_evenbeat");
const LIBRARY: &str = concat!(env!("OUT_DIR"), "/libcuda.so.1");

static HOST: LazyLock<PathBuf> = LazyLock::new(|| build("host.cu", &["-arch=sm_90"]));
static REFUSALS: LazyLock<PathBuf> = LazyLock::new(|| build("by_name.c", &["-cudart=none"]));
static CHOICE: LazyLock<Choice> = LazyLock::new(Choice::build);

/// The files of `choice.cu`.
struct Choice {
    program: PathBuf,
    /// A cubin that the program's file has too, compressed.
    packed: PathBuf,
    /// One that it does not.
    fresh: PathBuf,
}

impl Choice {
    fn build() -> Self {
        let part = |name: &str, flags: &[&str]| {
            build("choice.cu", &[&["-arch=sm_90", &format!("-DPART={name}")], flags].concat())
        };
        for (name, file) in [("linked", "libchoice.so"), ("opened", "libchoice_part.so")] {
            fs::rename(part(name, &["-shared", "-Xcompiler=-fPIC"]), scratch().join(file)).unwrap();
        }
        let [packed, fresh] = ["packed", "fresh"].map(|name| part(name, &["-cubin"]));
        let mut frame = Vec::with_capacity(1 << 20);
        zstd_safe::compress(&mut frame, &fs::read(&packed).unwrap(), 1).unwrap();
        fs::write(scratch().join("packed.zst"), frame).unwrap();
        let flags =
            ["-arch=sm_90", r#"-DPACKED="packed.zst""#, "-lchoice", "-Xlinker=-rpath=$ORIGIN"];
        Self { program: build("choice.cu", &flags), packed, fresh }
    }
}

#[test]
fn a_default_nvcc_build_starts_allocates_copies_and_orders_its_streams() {
    let listed = Ran::of(&mut in_session(1, &*HOST).0).succeeded().out;
    assert!(listed.lines().count() >= 9, "{listed}");
    // Several processes share the session, at once.
    let script = r#"for name; do "$0" "$name" & ids="$ids $!"; done; for id in $ids; do wait $id || exit; done"#;
    let (mut command, launches) = in_session(1, "sh");
    let ran = Ran::of(command.args(["-c", script]).arg(&*HOST).args(listed.lines())).succeeded();
    assert!(!ran.err.contains("not supported") && !ran.err.contains("untested"), "{ran:#?}");
    assert!(ran.err.contains("[(1, 128), (12, 1)]"), "{ran:#?}");

    let launches = fs::read_to_string(launches).unwrap();
    let launched: Vec<_> = launches.lines().filter(|line| !is_load(line)).collect();
    assert_eq!(
        launched,
        ["take [32, 1, 1] [64, 1, 1] [16, 1, 1] 60000 01000203000000000405060708090a0b"]
    );
}

#[test]
fn a_process_that_exits_waits_for_a_long_upload() {
    Ran::of(&mut in_session(1, build("late_upload.c", &["-cudart=none"])).0).succeeded();
}

#[test]
fn only_the_gpus_own_code_is_sent_and_it_is_loaded_once_whether_it_is_used_or_not() {
    let several =
        ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"];
    let program = build("host.cu", &[&several[..], &["-cudart=shared"]].concat());
    let loads = |cases: &[&str]| {
        let (mut command, log) = in_session(1, &program);
        Ran::of(command.args(cases).env("LD_LIBRARY_PATH", toolkit().join("lib"))).succeeded();
        read_log(&log).0
    };
    let sent = loads(&["copies", "launches"]);
    assert_eq!(loads(&["allocation"]), sent);
    let bytes: u64 =
        sent.iter().map(|it| it.split(' ').nth(1).unwrap().parse::<u64>().unwrap()).sum();
    let cubin = fs::metadata(build("host.cu", &["-arch=sm_90", "-cubin"])).unwrap().len();
    assert!((cubin / 20..cubin + 4096).contains(&bytes), "{sent:?} against {cubin}");
}

#[test]
fn inputs_that_choose_other_kernels_and_libraries_give_the_same_loads_unless_the_bus_is_unpadded() {
    let Choice { program, packed, .. } = &*CHOICE;
    let inputs = [["own", "linked"], ["opened", packed.to_str().unwrap()]];
    // The session reads the program's file before it starts, and behind `env` only once it calls.
    for start in [&["--"][..], &["--", "env"], &["--mode", "baseline", "--"]] {
        let [(first, used), (second, others)] = inputs.map(|input| {
            let (mut command, log) = stand_in(1);
            let ran = Ran::of(command.args(start).arg(program).args(input)).succeeded();
            assert!(!ran.err.contains("late"), "{ran:#?}");
            assert!(start.len() == 2 || !ran.err.contains("bus also saw"), "{ran:#?}");
            read_log(&log)
        });
        assert_eq!(
            [used, others],
            [["own_kernel", "linked_kernel"], ["opened_kernel", "packed_kernel"]]
        );
        assert_eq!(first == second, !start.contains(&"baseline"), "{first:?} {second:?}");
    }
}

#[test]
fn code_that_no_file_has_is_padded_and_counted_and_loads_once_for_all_processes() {
    let Choice { program, fresh, .. } = &*CHOICE;
    let (mut command, log) = in_session(1, "sh");
    let script = r#""$0" own "$1" && "$0" "$1" linked"#;
    let ran = Ran::of(command.args(["-c", script]).arg(program).arg(fresh)).succeeded();
    assert!(ran.err.contains(" 1 late load: at most") && !ran.err.contains("later"), "{ran:#?}");
    let (loads, launches) = read_log(&log);
    assert_eq!((&*loads[loads.len() - 1], launches.len()), ("load 65536 bytes", 4));
}

#[test]
fn arrays_and_textures_are_padded_and_counted_as_late_loads_and_their_copies_are_launches() {
    let program = build("objects.cu", &["-arch=sm_90"]);
    let (mut command, log) = in_session(1, &program);
    let ran = Ran::of(command.arg("host_textures_are_described_and_made_again")).succeeded();
    assert!(ran.err.contains(" 2 late loads: at most"), "{ran:#?}");
    let (loads, launches) = read_log(&log);
    assert_eq!(loads[loads.len() - 2..], ["load 65536 bytes"; 2]);
    assert_eq!(launches, ["evenbeat_to_array"]);

    let listed = Ran::of(&mut in_session(1, &program).0).succeeded().out;
    let (mut command, _log) = in_session(1, &program);
    Ran::of(command.args(listed.lines().filter(|name| name.starts_with("host")))).succeeded();
}

#[test]
fn a_load_for_which_the_gpu_has_no_memory_says_so() {
    let Choice { program, fresh, .. } = &*CHOICE;
    let (mut command, _log) = in_session(1, program);
    let ran = Ran::of(command.arg("own").arg(fresh).env("STAND_IN_IS_FULL", "1"));
    assert_eq!(ran.out, "out of memory\n2\n", "{ran:#?}");
    assert!(ran.err.contains("no room for all of the program's code"), "{ran:#?}");
    assert!(ran.err.contains("the GPU had no room for its module"), "{ran:#?}");
}

#[test]
fn every_call_of_the_headers_is_exported_and_a_refused_one_names_itself_once() {
    let header = fs::read_to_string(toolkit().join("include/cuda.h")).unwrap();
    let declared = header
        .split("CUDAAPI")
        .skip(1)
        .filter_map(|rest| rest.trim_start().split(['(', ' ']).next());
    let declared: BTreeSet<_> = declared.filter(|name| name.starts_with("cu")).collect();
    let listing =
        Ran::of(Command::new("nm").args(["--dynamic", "--defined-only", LIBRARY])).succeeded().out;
    let exported: BTreeSet<_> = listing.lines().filter_map(|line| line.split(' ').nth(2)).collect();
    assert!(declared.len() > 450);
    assert_eq!(declared.difference(&exported).collect::<Vec<_>>(), [&""; 0]);

    let names: Vec<_> =
        words(include_str!("../guest/cuda/src/refused.rs"), "\nrefused! {").collect();
    let ran = Ran::of(in_session(1, &*REFUSALS).0.arg("call").args(&names)).succeeded();
    for name in names {
        assert!(ran.out.contains(&format!("{name} 801 801\n")), "{name}");
        assert_eq!(ran.err.matches(&format!(": {name} is not supported\n")).count(), 1, "{name}");
    }
}

#[test]
fn cuda_visible_devices_chooses_among_the_sessions_gpus_and_nvml_sees_all() {
    let script = r#"for list in 1,0 1 "" 2; do CUDA_VISIBLE_DEVICES=$list "$0" list; done"#;
    let ran = Ran::of(in_session(2, "sh").0.args(["-c", script]).arg(&*REFUSALS)).succeeded();
    let wanted = ["0 0000:01:00.0 0000:00:00.0", "0 0000:01:00.0", "100", "100"];
    assert_eq!(ran.out, wanted.map(|line| format!("NVML 2, CUDA {line}\n")).concat());
}

#[test]
fn nvml_and_our_nvidia_smi_show_the_sessions_memory_processes_and_readings() {
    let program = build("monitor.c", &["-cudart=none"]);
    // A machine with NVIDIA's own would find that first.
    let script = "PATH=${PATH##*:}; nvidia-smi -L -i 1
        nvidia-smi --query-gpu=index,name,memory.used,compute_cap,power.limit,gpu_serial --format=csv
        nvidia-smi --query-gpu=driver_version,memory.free --format=csv,noheader,nounits --id=1
        nvidia-smi --query-compute-apps=gpu_bus_id,used_memory --format=csv
        nvidia-smi --query-gpu=colour 2>&1; echo $?; nvidia-smi";
    let ran = Ran::of(in_session(2, &program).0.arg(script)).succeeded();
    let wanted = format!(
        "0000:01:00.0 {}
GPU 1: NVIDIA H100 80GB HBM3 (UUID: GPU-6576656e-6265-6174-2d67-70752d303031)
index, name, memory.used [MiB], compute_cap, power.limit [W], gpu_serial
0, NVIDIA H100 80GB HBM3, 0 MiB, 9.0, 300.00 W, [N/A]
1, NVIDIA H100 80GB HBM3, 512 MiB, 9.0, 300.00 W, [N/A]
580.65.06, 7680
gpu_bus_id, used_gpu_memory [MiB]
00000000:01:00.0, 512 MiB
evenbeat: error: Field \"colour\" is not a valid field to query.
2
Driver Version: 580.65.06   CUDA Version: 13.0
",
        program.display()
    );
    assert!(ran.out.starts_with(&wanted) && ran.out.contains(" 512MiB / 8192MiB "), "{ran:#?}");
    assert!(!ran.err.contains("not supported"), "{ran:#?}");
}

#[test]
fn a_managed_variable_is_on_the_host_however_it_is_found() {
    let [program, cubin] =
        [&["-arch=sm_90"][..], &["-arch=sm_90", "-cubin"]].map(|flags| build("managed.cu", flags));
    assert_eq!(Ran::of(in_session(1, &program).0.arg(cubin)).succeeded().out, "7 8\n");
    let ran = Ran::of(&mut in_session(1, &program).0).succeeded();
    assert_eq!(ran.out, "0 5 0 -1 0 5\n");
    assert!(ran.err.contains("`__managed__` variables is not supported"), "{ran:#?}");
}

#[test]
fn an_amd_gpu_is_no_cuda_device() {
    let mut command = Command::new(EVENBEAT);
    let ran = Ran::of(
        command.args(["run", "--backend", "sim", "--store=off", "--"]).arg(&*REFUSALS).arg("list"),
    );
    assert_eq!(ran.out, "NVML 0, CUDA 100\n");
    assert_eq!(ran.err.matches("CUDA needs an NVIDIA GPU").count(), 1, "{ran:#?}");
}

#[test]
fn collectives_work_beneath_nvidias_runtime() {
    let nccl = ["-L", env!("OUT_DIR"), "-lnccl"];
    build_hip_with("benches/all_reduce.hip", &nccl);
    let (mut command, _launches) =
        in_session(3, build_hip_with("tests/collectives/collectives.hip", &nccl));
    let ran = Ran::of(command.args(["each_collective", "all_ranks_in_one_thread"])).succeeded();
    assert_eq!(ran.out.matches(": ok\n").count(), 2, "{ran:#?}");
}

#[test]
fn the_programs_for_a_real_gpu_build() {
    build("kernels.cu", &["-arch=sm_90"]);
    build_hip("tests/hip/calls.hip");
    build_hip("examples/graph/graph.hip");
}

#[test]
fn a_launch_of_a_kernel_that_was_built_for_another_gpu_counts_for_the_exit_status() {
    let program = build_hip_with("tests/processes/processes.hip", &["-arch=sm_100"]);
    let (mut command, _launches) = in_session(1, program);
    let output = command.arg("only_launches").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(125), "{said}");
    assert!(said.contains("a kernel did not run: the program has no code for this GPU"), "{said}");
}

#[test]
fn rounds_of_launches_copies_and_waits_allocate_nothing_in_the_program() {
    let (mut command, _launches) = in_session(1, build_hip("tests/hip/steady.hip"));
    Ran::of(&mut command).succeeded();
}

/// The names that follow a mark in some source.
fn words<'a>(source: &'a str, mark: &str) -> impl Iterator<Item = &'a str> {
    source.split_once(mark).unwrap().1.split_whitespace().filter(|word| word.starts_with("cu"))
}

fn in_session(gpus: u8, program: impl AsRef<Path>) -> (Command, tempfile::TempPath) {
    let (mut command, log) = stand_in(gpus);
    command.arg("--").arg(program.as_ref());
    (command, log)
}

/// It takes the arguments of `run`. Also gives the file that it writes its loads and launches to.
fn stand_in(gpus: u8) -> (Command, tempfile::TempPath) {
    let log = tempfile::NamedTempFile::new_in(scratch()).unwrap().into_temp_path();
    let mut command = Command::new(Path::new(EVENBEAT).with_file_name("examples/stand_in"));
    command.arg(&log).args([&gpus.to_string(), EVENBEAT]);
    (command, log)
}

/// The lines of its loads, and the kernel of each launch.
fn read_log(log: &Path) -> (Vec<String>, Vec<String>) {
    let log = fs::read_to_string(log).unwrap();
    let (loads, launches): (Vec<_>, _) = log.lines().map(String::from).partition(|it| is_load(it));
    (loads, launches.iter().map(|it| it.split(' ').next().unwrap().into()).collect())
}

fn is_load(line: &str) -> bool {
    line.starts_with("load ") || line == "unload"
}

fn build(source: &str, flags: &[&str]) -> PathBuf {
    let output = scratch()
        .join(format!("{source}{}", flags.concat()).replace(|it: char| !it.is_alphanumeric(), "-"));
    let mut command = Command::new(toolkit().join("bin/nvcc"));
    command
        .current_dir(scratch())
        .arg(root().join("tests/cuda").join(source))
        .args(["-w", "-lcuda"])
        .args(flags)
        .arg("-o")
        .arg(&output);
    Ran::of(with_toolkit(&mut command)).succeeded();
    output
}

fn build_hip(source: &str) -> PathBuf {
    build_hip_with(source, &[])
}

fn build_hip_with(source: &str, flags: &[&str]) -> PathBuf {
    let output = scratch().join(source.replace('/', "-"));
    let mut command = Command::new(root().join("tests/cuda/build-hip.sh"));
    Ran::of(with_toolkit(command.arg(root().join(source)).arg(&output).args(flags))).succeeded();
    output
}

fn with_toolkit(command: &mut Command) -> &mut Command {
    static STUBS: LazyLock<PathBuf> = LazyLock::new(|| {
        for (name, file) in [
            ("libcuda.so", LIBRARY.into()),
            ("libcudart.so", toolkit().join("lib/libcudart.so.13")),
        ] {
            fs::copy::<PathBuf, _>(file, scratch().join(name)).unwrap();
        }
        scratch()
    });
    let path = format!("{}:{}", toolkit().join("bin").display(), std::env::var("PATH").unwrap());
    command.arg("-L").arg(&*STUBS).arg("-L").arg(toolkit().join("lib")).env("PATH", path)
}

fn toolkit() -> PathBuf {
    let toolkit = root().join("target/cuda/nvidia/cu13");
    assert!(toolkit.exists(), "these tests need the CUDA toolkit that `test.sh` installs");
    toolkit
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn scratch() -> PathBuf {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda");
    fs::create_dir_all(&scratch).unwrap();
    scratch
}
