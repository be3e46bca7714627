//! evenbeat beside AMD's own HIP runtime, and on top of it. The simulator stands in for the GPU.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use evenbeat_core::device::Queue;
use evenbeat_hsa_sim::{Call, Rocm};

use self::harness::{Running, Server, evenbeat, keygen, outcome};

#[allow(dead_code, reason = "the other tests use the rest")]
#[path = "command/harness.rs"]
mod harness;

const EVENBEAT: &str = env!("CARGO_BIN_EXE_evenbeat");
const SAMPLE: &str = "examples/graph/sample.gr";
/// Clearing the default arena would take the simulator seconds.
const ON_HIP: [&str; 4] = ["--backend", "hip", "--arena", "4MiB"];
const SLOW: [&str; 2] = ["--schedule", "tests/rocm/slow.toml"];

static CALLS: LazyLock<PathBuf> =
    LazyLock::new(|| hipcc("tests/hip/calls.hip", &["-std=c++17", "-O1", "-w", "-pthread"]));
static GRAPH: LazyLock<PathBuf> = LazyLock::new(|| hipcc("examples/graph/graph.hip", &[]));
static MISBEHAVE: LazyLock<PathBuf> = LazyLock::new(|| hipcc("tests/rocm/misbehave.hip", &[]));

const SAMPLE_RESULTS: &str = "\
graph: 12 nodes, 22 arcs
bfs: 10 reached from node 1, the farthest is node 7 at 4; matches the CPU
sssp: 10 reached from node 1, the farthest is node 10 at 210; matches the CPU
pagerank: after 20 steps the highest is node 2 at 0.148339; matches the CPU
";

#[test]
fn the_calls_give_the_same_output_on_both_runtimes() {
    assert!(on_both(&CALLS, &[]).lines().count() > 150);
}

#[test]
fn the_graph_gives_the_same_output_on_both_runtimes() {
    assert_eq!(on_both(&GRAPH, &["--grid", "3000"]).matches("; matches the CPU\n").count(), 3);
}

#[test]
fn both_runtimes_refuse_a_partial_block_of_a_kernel_built_for_whole_ones() {
    let program = hipcc("tests/rocm/partial.hip", &[]);
    let printed = on_both(&program, &["examples/graph/built/kernels.gfx90a.hsaco"]);
    assert_eq!(printed, "128: hipSuccess\n100: hipErrorInvalidValue\n50: hipSuccess\n");
}

#[test]
fn an_encrypted_session_runs_on_amds_runtime() {
    for rocm in [Rocm::six("gfx90a"), Rocm::five()] {
        let mut run = rocm.command(EVENBEAT);
        run.args(["run", "--store=off"]).args(ON_HIP).args(SLOW).arg("--").arg(&*GRAPH).arg(SAMPLE);
        assert_eq!(outcome(&mut run).expect(0, "").stdout, SAMPLE_RESULTS);

        // The self-test runs each of our kernels on the pipeline's units, so look at the others.
        let dispatches = rocm.dispatches();
        let first = dispatches.iter().position(|it| it.kernel == "bfs_start").unwrap();
        let program = dispatches[first].units;
        let session = &dispatches[first..];
        for (kernel, units) in [
            ("evenbeat_open", !program),
            ("evenbeat_seal", !program),
            ("evenbeat_no_op", !program),
            ("evenbeat_copy_in", program),
            ("evenbeat_copy_out", program),
            ("sssp_round", program),
        ] {
            let mut all = session.iter().filter(|it| it.kernel == kernel).peekable();
            assert!(all.peek().is_some() && all.all(|it| it.units == units), "{kernel}");
        }
    }
}

/// The flood has all that makes HIP's streams add packets, signals and allocations of their own. A
/// worker that the machine stalls leaves out ticks, so only the back end's test can compare every call.
#[test]
fn an_idle_and_a_flooding_program_make_the_same_kinds_of_calls_on_hsa() {
    let program = hipcc("tests/rocm/flood.hip", &["-O1"]);
    let calls_of = |what, printed| {
        let rocm = Rocm::six("gfx942");
        let code = rocm.compile("tests/rocm/runtime_work.hip");
        let mut run = rocm.command(EVENBEAT);
        run.args(["run", "--store=off"]).args(ON_HIP).args(SLOW).arg(&program).arg(code).arg(what);
        // A kernel's text comes before that line.
        assert_eq!(outcome(&mut run).expect(0, "").stdout.lines().last(), printed);
        let mut calls = rocm.calls();
        // After the last tick's seal, the device only closes.
        calls.truncate(calls.iter().rposition(|call| call.kernel == "evenbeat_seal").unwrap());
        calls
    };
    let [idle, flood] = [calls_of("idle", None), calls_of("flood", Some("1106 passed"))];
    let count = |name| flood.iter().filter(|call| call.kernel == name).count();
    assert_eq!(
        ["long_arguments", "await", "print", "allocate", "meet"].map(count),
        [1100, 1, 1, 1, 2]
    );

    // Opening ends by waiting for each queue, and the program's have no barrier after that.
    let queue = |call: &Call| call.seen.split_once("on queue ")?.1.parse::<usize>().ok();
    let opened = idle.iter().rposition(|call| queue(call) >= Some(Queue::PIPELINES)).unwrap() + 1;
    let seen = |calls: &[Call]| Vec::from_iter(calls.iter().map(|call| call.seen.clone()));
    assert_eq!(seen(&flood[..opened]), seen(&idle[..opened]));
    let [idle, flood] = [idle, flood].map(|calls| BTreeSet::from_iter(seen(&calls[opened..])));
    assert_eq!(flood, idle);
    let is_quiet = |call: &String| ["poll", "unseen", "load"].iter().any(|it| call.contains(it));
    assert!(flood.iter().all(is_quiet), "{flood:#?}");
}

/// These depend on how the runtime loads a module, and the program has a `__managed__` variable.
#[test]
fn variables_and_cooperative_launches_work_on_amds_runtime() {
    let rocm = Rocm::six("gfx90a");
    let run = |mode, cases: &[&str]| {
        let mut run = rocm.command(EVENBEAT);
        run.args(["run", "--store=off", "--mode", mode]).args(ON_HIP).args(SLOW);
        outcome(run.arg(&*CALLS).args(cases))
    };
    run("wire", &["variables", "cooperative_launch"]).expect(0, "");
    run("encrypted", &["variables"]).expect(0, "");
    // This GPU's barrier for grids would show on the bus.
    run("encrypted", &["cooperative_launch"]).expect(1, "cooperative");
}

#[test]
fn a_kernels_text_reaches_only_its_program_and_the_server_outlives_a_fault() {
    let rocm = Rocm::six("gfx90a");
    let alone = |what| outcome(rocm.linked_command(&*MISBEHAVE).arg(what));
    assert_eq!(alone("print").expect(0, "").stdout, "the secret is 41\nhipSuccess, 42\n");
    let asserted = alone("assert");
    assert!(!asserted.status.success() && asserted.stderr.contains("the secret"), "{asserted:#?}");

    let mut server = serve(&rocm);
    let run = |what| outcome(server.run(&server.address, &SLOW).arg(&*MISBEHAVE).arg(what));
    for what in ["stray", "assert"] {
        let ran = run(what);
        assert_eq!(ran.stdout, "hipErrorLaunchFailure, 41\n", "{ran:#?}");
        assert!(ran.stderr.contains("worker died: signal: 6"), "{ran:#?}");
        assert_eq!(ran.stderr.contains("secret"), what == "assert", "{ran:#?}");
    }
    for mode in ["encrypted", "wire"] {
        let mut run = server.run(&server.address, &[&SLOW[..], &["--mode", mode]].concat());
        let ran = outcome(run.arg(&*MISBEHAVE).arg("print"));
        assert_eq!(ran.expect(0, "").stdout, "the secret is 41\nhipSuccess, 42\n");
    }
    server.process.child.kill().unwrap();
    let mut said = fs::read_to_string(server.folder.path().join("out")).unwrap();
    said.extend(server.process.messages.iter());
    assert!(said.contains("session") && !said.contains("secret"), "{said}");
}

#[test]
fn each_process_gets_its_own_text_and_a_call_returns_what_hips_does() {
    let program = hipcc("tests/hip/printing.hip", &["-O1"]);
    let rocm = Rocm::six("gfx90a");
    let wanted = include_str!("hip/beside.txt");
    let alone = outcome(rocm.linked_command(&program).arg("counts")).expect(0, "").stdout;
    assert!(wanted.replace("inner: ", "").starts_with(&alone), "{alone}");
    let command = format!("{} counts paused", program.display());
    let run = |rocm: &Rocm, mode, arguments: &[&str]| {
        let mut run = rocm.command(EVENBEAT);
        run.args(["run", "--store=off", "--mode", mode]).args(ON_HIP).args(SLOW);
        outcome(run.arg(&program).args(arguments))
    };
    for (rocm, mode) in [(&rocm, "encrypted"), (&rocm, "wire"), (&Rocm::five(), "wire")] {
        assert_eq!(run(rocm, mode, &["beside", &command]).expect(0, "").stdout, wanted, "{mode}");
    }
    let failed = run(&rocm, "wire", &["assertion"]);
    assert!(failed.stdout.starts_with("before it\n"), "{failed:#?}");
    assert!(failed.stderr.contains("ticket < 100"), "{failed:#?}");
}

#[test]
fn a_server_inside_a_session_does_not_take_our_library_for_amds() {
    outcome(on_sim(EVENBEAT).args(["run", "--store=off"]).args(ON_HIP).args(["--", "true"]))
        .expect(125, "is evenbeat's own drop-in library");
}

#[test]
fn the_graphs_built_code_matches_its_source() {
    let arguments = ["--check", "examples/graph/kernels.hip", "examples/graph/built"];
    outcome(Command::new("kernels/build.sh").args(arguments)).expect(0, "");
}

#[test]
fn the_graph_reads_untidy_files_and_names_the_line_of_an_error() {
    let rocm = Rocm::five();
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |text: &str| {
        fs::write(&file, text).unwrap();
        outcome(rocm.linked_command(&*GRAPH).arg(file.path()))
    };
    let untidy =
        "\u{feff}c Zürich\r\n\r\np\tsp 4 2\r\n a 1 2 4294967295 \r\nc\r\na\t2 3 4294967295";
    let printed = read(untidy).expect(0, "").stdout;
    assert!(printed.contains("3 reached from node 1, the farthest is node 3 at 8589934590;"));
    assert!(read("p sp 1 0").expect(0, "").stdout.contains("the highest is node 1 at 1;"));
    for (text, complaint) in [
        ("", "there is no `p sp NODES ARCS` line"),
        ("a 1 2 3", "line 1: an arc before"),
        ("c\np sp 0 0", "line 2: the number of nodes must be"),
        ("p sp 2 1\n\na 1 3 1", "line 3: a node must be a whole number from 1 to 2"),
        ("p sp 2 1\na 1 2 -1", "line 2: a length must be"),
        ("p sp 2 1\na 1 2 4294967296", "line 2: a length must be"),
        ("p sp 2 1\na 1 2", "line 2: expected `a FROM TO LENGTH`"),
        ("p sp 2 2\na 1 2 1", "line 1: declares 2 arcs, but 1 follow"),
        ("p sp 2 0\na 1 2 1", "line 2: more arcs than the 0"),
        ("p sp 2 0\np sp 2 0", "line 2: a second `p` line"),
    ] {
        read(text).expect(2, complaint);
    }
}

/// What a program prints under ROCm 6.3, having checked that it prints the same in a session.
fn on_both(program: &Path, arguments: &[&str]) -> String {
    let amds =
        outcome(Rocm::six("gfx90a").linked_command(program).args(arguments)).expect(0, "").stdout;
    let ours = outcome(on_sim(program).args(arguments)).expect(0, "").stdout;
    for (ours, amds) in ours.lines().zip(amds.lines()) {
        assert_eq!(ours, amds);
    }
    assert_eq!(ours.len(), amds.len());
    amds
}

fn on_sim(program: impl AsRef<OsStr>) -> Command {
    let mut command = evenbeat(&["run", "--backend", "sim", "--"]);
    command.arg(program);
    command
}

fn hipcc(source: &str, flags: &[&str]) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("rocm");
    fs::create_dir_all(&folder).unwrap();
    let program = folder.join(Path::new(source).file_stem().unwrap());
    let mut command = Command::new("hipcc");
    command.args(["--offload-arch=gfx90a", source]).args(flags).arg("-o").arg(&program);
    outcome(&mut command).expect(0, "");
    program
}

/// A separate server on a machine, whose standard output goes to the file `out`.
fn serve(rocm: &Rocm) -> Server {
    let folder = tempfile::tempdir().unwrap();
    let [public, client] = ["server", "client"].map(|name| keygen(&folder.path().join(name)));
    let mut command = rocm.command(EVENBEAT);
    command.arg("serve").arg("--store").arg(folder.path().join("store"));
    command.args(["--listen", "127.0.0.1:0", "--allow", &client, "--allow-mode=wire"]).args(ON_HIP);
    command.arg("--key").arg(folder.path().join("server"));
    command.stdout(fs::File::create(folder.path().join("out")).unwrap());
    let mut process = Running::start(&mut command);
    Server { address: process.await_message("listening on"), process, public, folder, client }
}
