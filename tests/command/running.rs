//! What `evenbeat run` passes on, and what it says of bad input.

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::harness::{Running, Server, built, evenbeat, outcome, run_locally};

#[test]
fn streams_arguments_and_the_exit_status_are_the_programs() {
    let script = r#"cat; echo "$1"; echo complaint >&2; exit 7"#;
    let mut command = run_locally(&["--", "sh", "-c", script, "sh", "--mode $(x)"]);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"input\n").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(7), &b"input\n--mode $(x)\n"[..]));
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        stderr.lines().filter(|line| !line.starts_with("evenbeat: ")).collect::<Vec<_>>(),
        ["complaint"]
    );
    assert!(stderr.contains("100 Mb/s up and 100 Mb/s down over UDP, 90.0 GB an hour"), "{stderr}");
}

/// Records of this size pass through the worker's copy threads, which each worker starts and ends.
#[test]
fn large_records_arrive_whole_before_and_after_restarts() {
    let schedule = tempfile::NamedTempFile::new().unwrap();
    let data = "interval = '8ms'\nrecord = '128 KiB'";
    let commands = "interval = '8ms'\nrecord = '16 KiB'\nlaunches = 64";
    let text = format!("[commands]\n{commands}\n[up]\n{data}\n[down]\n{data}");
    std::fs::write(&schedule, text).unwrap();
    let mut command = run_locally(&["--schedule", schedule.path().to_str().unwrap(), "--"]);
    outcome(command.arg(built("examples/behave")).arg("restarts")).expect(0, "");
}

#[test]
fn a_signal_goes_to_the_program_and_only_a_second_interrupt_cuts_the_padding() {
    let mut run = Running::start(&mut run_locally(&[
        "--duration",
        "1h",
        "--",
        "sh",
        "-c",
        "echo ready >&2; exec sleep 60",
    ]));
    run.await_message("ready");
    run.signal(Signal::TERM);
    run.await_message("padding goes on for");
    run.signal(Signal::TERM);
    run.await_message("press Ctrl-C twice");
    run.signal(Signal::INT);
    run.await_message("press Ctrl-C once more");
    run.signal(Signal::INT);
    run.await_message("warning: cutting the padding short");
    assert_eq!(run.child.wait().unwrap().signal(), Some(Signal::TERM.as_raw()));
}

#[test]
fn a_signal_in_the_programs_first_moment_leaves_the_padding_alone() {
    let run = outcome(&mut run_locally(&["--", "sh", "-c", "kill -TERM $PPID; exec sleep 60"]));
    assert_eq!(run.status.signal(), Some(Signal::TERM.as_raw()), "{run:#?}");
    assert!(run.stderr.contains("padding goes on for"), "{run:#?}");
}

#[test]
fn the_program_ignores_the_signals_that_run_was_told_to() {
    let run = run_locally(&["--", "sh", "-c", "kill -HUP $$; echo alive; kill -USR1 $$"]);
    let mut command = Command::new("nohup");
    command.arg(run.get_program()).args(run.get_args());
    command.envs(run.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let run = outcome(&mut command);
    let ending = (&run.stdout[..], run.status.signal());
    assert_eq!(ending, ("alive\n", Some(Signal::USR1.as_raw())), "{run:#?}");
}

#[test]
fn a_program_that_dies_by_a_signal_leaves_no_files() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = run_locally(&["--", "sh", "-c", r#"ls "$XDG_RUNTIME_DIR"; kill -TERM $$"#]);
    let run = outcome(command.env("XDG_RUNTIME_DIR", folder.path()));
    assert!(
        run.stdout.starts_with("evenbeat-") && run.status.signal() == Some(Signal::TERM.as_raw()),
        "{run:#?}"
    );
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn several_processes_share_a_session_in_every_mode() {
    for mode in ["baseline", "batched", "managed", "encrypted"] {
        let script = r#""$0" once & first=$!; "$0" once && wait $first && "$0" once"#;
        outcome(
            run_locally(&["--mode", mode, "--", "sh", "-c", script]).arg(built("examples/behave")),
        )
        .expect(0, "");
    }
}

#[test]
fn a_schedule_file_with_several_connections_carries_a_session() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let lane = "interval = \"2 ms\"\r\nrecord = \"8 KiB\"\r\n";
    let text = format!(
        "\u{feff}connections = 3\r\n[commands]\r\n{lane}launches = 16\r\n[up]\r\n{lane}[down]\r\n{lane}"
    );
    let run = |text: &str| {
        std::fs::write(&file, text).unwrap();
        outcome(
            run_locally(&["--schedule"])
                .arg(file.path())
                .arg("--")
                .arg(built("examples/behave"))
                .arg("once"),
        )
    };
    run(&text).expect(0, "66 Mb/s up");
    run(&text.replace("launches", "lunches")).expect(125, "line 5: unknown field `lunches`");
}

#[test]
fn waits_without_a_download_are_blamed_on_a_long_round_trip_and_only_if_the_program_waits() {
    let server = Server::start(&[]);
    let (_relay, address) = server.relay(&["--delay", "25ms"]);
    let behave =
        |how| outcome(server.run(&address, &["--"]).arg(built("examples/behave")).arg(how));
    behave("waits").expect(0, "on waits for results").expect(0, "a shorter round trip");
    let run = behave("ambles").expect(0, "padding goes on");
    assert!(!run.stderr.contains("time went on"), "{run:#?}");
}

#[test]
fn bad_input_is_named() {
    outcome(&mut run_locally(&["--", "no-such-program"])).expect(127, "cannot run no-such-program");
    outcome(&mut run_locally(&["--", "/"])).expect(126, "cannot run /");
    outcome(&mut run_locally(&["--schedule", "wna", "--", "true"]))
        .expect(125, "neither a file nor a preset (wan, lan");
    outcome(&mut run_locally(&["--duration", "1ms", "--", "true"])).expect(125, "from 100ms");
    outcome(&mut run_locally(&["--duration", "soon", "--", "true"])).expect(2, "not a time");
    outcome(&mut run_locally(&["--mode", "safe", "--", "true"])).expect(2, "the modes are");
    outcome(&mut evenbeat(&["run", "--server", "127.0.0.1:1", "--", "true"]))
        .expect(2, "--server-key");
    outcome(&mut Command::new(built("examples/graph")))
        .expect(1, "start this program with `evenbeat run`");
}

#[test]
fn a_missing_gpu_is_a_clear_error() {
    // These variables hide any GPU that the machine has.
    for (backend, vendor) in [("cuda", "NVIDIA"), ("hip", "AMD")] {
        let mut command = evenbeat(&["run", "--backend", backend, "--", "echo", "started"]);
        let run =
            outcome(command.env("CUDA_VISIBLE_DEVICES", "-1").env("ROCR_VISIBLE_DEVICES", "-1"))
                .expect(125, vendor);
        assert_eq!(run.stdout, "");
    }
}

#[test]
fn visible_devices_choose_an_own_servers_cards_or_else_the_sessions_gpus() {
    let script = ["--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES ${HIP_VISIBLE_DEVICES-unset}"];
    let seen = |command: &mut Command| {
        command.env("CUDA_VISIBLE_DEVICES", "3,2").env_remove("HIP_VISIBLE_DEVICES");
        outcome(command.args(script)).expect(0, "").stdout
    };
    assert_eq!(seen(&mut evenbeat(&["run", "--backend", "sim"])), "0 unset\n");
    assert_eq!(seen(&mut evenbeat(&["run", "--backend", "sim", "--gpus", "2"])), "0,1 unset\n");
    let server = Server::start(&[]);
    assert_eq!(seen(&mut server.run(&server.address, &[])), "3,2 unset\n");
}

#[test]
fn a_presets_name_is_never_a_file_and_a_path_always_is() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("launch"), "[commands]\nmistake").unwrap();
    let run = |name| {
        let arguments = ["--mode", "baseline", "--schedule", name, "--", "true"];
        outcome(run_locally(&arguments).current_dir(&folder))
    };
    run("launch").expect(0, "");
    run("./launch").expect(125, "./launch: line 2");
}
