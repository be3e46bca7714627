//! `--via`, with commands that run their shell on this machine.

use std::fs::{self, File, FileTimes};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

use super::{SLOW, await_end_of, descendants, files, one_with, steady, user_in};
use crate::harness::{Running, built, children, outcome};

/// A user who has evenbeat on his `PATH`, so that none is copied.
fn installed(folder: &TempDir, args: &[&str]) -> Command {
    let _ = symlink(built("evenbeat"), folder.path().join("evenbeat"));
    let mut command = user_in(folder.path(), args);
    command.env("PATH", format!("{}:/usr/bin:/bin", folder.path().display()));
    command
}

fn write_script(path: &Path, text: &str) {
    // A thread that forks while this process has the file open would keep it from being run.
    let mut write = Command::new("sh");
    write.args(["-c", "printf '#!/bin/sh\\n%s\\n' \"$1\" >\"$0\" && chmod +x \"$0\""]);
    outcome(write.arg(path).arg(text)).expect(0, "");
}

#[test]
fn several_commands_serve_one_session_with_the_gpus_that_they_were_given() {
    let folder = TempDir::new().unwrap();
    let run = |args: &[&str]| {
        let mut run = installed(&folder, &["run", "--backend=sim", "--arena=64MiB", "--rate=1M"]);
        run.args(["--via=sh -c", "--via=env CUDA_VISIBLE_DEVICES=4,5"]).args(args);
        run.env("CUDA_VISIBLE_DEVICES", "1,2,3");
        outcome(run.args(["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]))
    };
    assert_eq!(run(&[]).expect(0, "").stdout, "0,1,2,3\n");
    run(&["--gpus=3"]).expect(125, "env: it needs 3 of the GPUs, and was given 2 by CUDA_VISIBLE");
    assert!(!folder.path().join("user/.cache/evenbeat/bin").exists());
}

#[test]
fn a_choice_of_cards_is_applied_once_or_refused() {
    let folder = TempDir::new().unwrap();
    write_script(&folder.path().join("drops"), r#"unset CUDA_VISIBLE_DEVICES; exec "$@""#);
    write_script(&folder.path().join("sets"), r#"CUDA_VISIBLE_DEVICES=7 exec "$@""#);
    let run = |args: &[&str]| {
        let mut run = installed(&folder, &["run", "--arena=64MiB", "--rate=1M"]);
        run.args(args).env("CUDA_VISIBLE_DEVICES", "63,62");
        outcome(run.args(["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]))
    };
    assert_eq!(run(&["--backend=sim", "--via=drops"]).expect(0, "").stdout, "0,1\n");
    run(&["--via=drops"]).expect(125, "which is `63,62`, or pass --backend sim");
    run(&["--via=sets"]).expect(125, "CUDA_VISIBLE_DEVICES is `63,62` here and `7` there");
    run(&["--backend=sim", "--gpus=2", "--via=env SLURM_STEP_NUM_TASKS=1 sets"])
        .expect(125, "was given 1 by CUDA_VISIBLE_DEVICES");
    run(&["--via=env", "--ssh=box", "--ssh-command=false"])
        .expect(125, "again among the session's GPUs");
}

#[test]
fn a_command_that_starts_no_server_is_named_with_its_own_words() {
    let folder = TempDir::new().unwrap();
    for (via, words) in [
        ("absent", "cannot run `absent`"),
        ("true", "`true` exited with status 0, and started no shell there; it must run its last"),
        (
            "sh -c 'echo Log in as ubuntu; exit 3'",
            "sh: Log in as ubuntu\nevenbeat: error: sh: `sh` exited with status 3",
        ),
        ("env SLURM_STEP_NUM_TASKS=65", "at most 64 servers"),
        ("env SLURM_STEP_NUM_TASKS=1", "Slurm has given this job no GPU"),
    ] {
        let mut run =
            installed(&folder, &["run", "--backend=cuda", "--via", via, "echo", "started"]);
        assert!(
            outcome(run.env_remove("CUDA_VISIBLE_DEVICES")).expect(125, words).stdout.is_empty()
        );
    }
}

#[test]
fn a_command_is_waited_for_until_the_user_gives_up() {
    let folder = TempDir::new().unwrap();
    let queued = "sh -c 'echo job 7 is queued >&2; sleep 100'";
    for command in ["run", "up"] {
        let mut run = Running::start(&mut installed(&folder, &[command, "--via", queued, "true"]));
        run.await_message("evenbeat: sh: job 7 is queued");
        let processes = descendants(run.pid());
        run.signal(Signal::KILL);
        await_end_of(&processes);
    }
}

#[test]
fn a_command_that_outlives_its_server_is_ended_while_the_program_goes_on() {
    let folder = TempDir::new().unwrap();
    let mut run = installed(&folder, &["run", "--backend=sim", "--rate=1M", "--duration=100ms"]);
    run.args(["--via", "sh -c 'sh; echo lingers >&2; sleep 100'", "cat"]).stdin(Stdio::piped());
    let mut run = Running::start(&mut run);
    run.await_message("sh: lingers");
    let daemon = one_with(&children(run.pid()), "evenbeat daemon");
    await_end_of(&descendants(daemon));
    assert_eq!(run.child.try_wait().unwrap(), None);
    run.child.stdin.take();
    assert!(run.child.wait().unwrap().success());
}

#[test]
fn a_job_that_is_cancelled_gives_a_named_error() {
    let folder = TempDir::new().unwrap();
    for (signal, words) in
        [(Signal::TERM, "the server was stopped"), (Signal::KILL, "ended with its command: `env`")]
    {
        let mut run = steady(&mut installed(&folder, &["run", "--backend=sim", "--via=env"]));
        let processes = descendants(run.pid());
        kill_process(one_with(&processes, "launched"), signal).unwrap();
        run.await_message(words);
        assert_eq!(run.child.wait().unwrap().code(), Some(1));
        await_end_of(&processes);
    }
}

#[test]
fn a_wrong_binary_is_replaced_by_two_clients_at_once_and_old_ones_go() {
    let folder = TempDir::new().unwrap();
    let list = || {
        let mut list = user_in(folder.path(), &["store", "list", "--via=env", "--direct=off"]);
        outcome(list.env("PATH", "/usr/bin:/bin")).expect(0, "")
    };
    list().expect(0, "copying");
    let binaries = folder.path().join("user/.cache/evenbeat/bin");
    let [ours] = &files(&binaries)[..] else { panic!("{:?}", files(&binaries)) };
    write_script(&binaries.join(ours), "exit 1");
    for (days, name) in (2..).zip(["evenbeat-a", "evenbeat-b", "evenbeat-c", "draft.killed"]) {
        let then = SystemTime::now() - days * Duration::from_secs(86_400);
        let times = FileTimes::new().set_accessed(then).set_modified(then);
        File::create(binaries.join(name)).unwrap().set_times(times).unwrap();
    }
    std::thread::scope(|scope| _ = [scope.spawn(list), scope.spawn(list)]);
    let mut kept = [ours, "evenbeat-a", "evenbeat-b"];
    kept.sort_unstable();
    assert_eq!(files(&binaries), kept);
    assert!(fs::read(binaries.join(ours)).unwrap() == fs::read(built("evenbeat")).unwrap());
}

#[test]
fn a_server_of_another_architecture_gets_the_binary_that_was_installed_for_it() {
    let folder = TempDir::new().unwrap();
    let path = |name: &str| folder.path().join(name);
    for name in ["bin", "lib/evenbeat/riscv64", "far", "tmp"] {
        fs::create_dir_all(path(name)).unwrap();
    }
    outcome(Command::new("cp").arg(built("evenbeat")).arg(path("bin"))).expect(0, "");
    write_script(&path("far/uname"), "if [ $1 = -s ]; then echo Linux; else echo riscv64; fi");
    // Its home is no folder, so the binary goes to the next place.
    let far = format!(
        "env HOME=/dev/null TMPDIR={0}/tmp PATH={0}/far:/usr/bin:/bin",
        folder.path().display()
    );
    let run = || {
        let mut run = Command::new(path("bin/evenbeat"));
        run.args(["run", "--via", &far, "--backend=sim", "--store=off", SLOW, "true"]);
        outcome(run.env("XDG_STATE_HOME", path("state")).env_remove("XDG_CACHE_HOME"))
    };
    run().expect(125, "it is riscv64 and this evenbeat is for").expect(125, "lib/evenbeat/riscv64");
    let text = format!("exec {} \"$@\"", built("evenbeat").display());
    write_script(&path("lib/evenbeat/riscv64/evenbeat"), &text);
    run().expect(0, "copying evenbeat");
    let [copy] = &files(&path("tmp"))[..] else { panic!("{:?}", files(&path("tmp"))) };
    let copy = path("tmp").join(copy);
    assert!(fs::read_to_string(&copy).unwrap().contains(&text));
    assert_eq!(copy.metadata().unwrap().permissions().mode() & 0o777, 0o700);
}
