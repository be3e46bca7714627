//! Several processes in one session, and the exit status, as HIP programs meet them on the simulator.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

#[path = "../support/ran.rs"]
mod ran;

use self::ran::Ran;

const EVENBEAT: &str = env!("CARGO_BIN_EXE_evenbeat");
const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/processes");

static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("processes");
    std::fs::create_dir_all(&folder).unwrap();
    for (name, define) in [("plain", "-DPLAIN"), ("with-variable", "-DWITH_VARIABLE")] {
        let mut command = Command::new("hipcc");
        command.args(["--offload-arch=gfx90a", "-std=c++17", "-O1", "-w", define]);
        command.arg(format!("{SOURCES}/processes.hip")).arg("-o").arg(folder.join(name));
        Ran::of(&mut command).succeeded();
    }
    folder
});

/// Between them, these match every line of `scenes.txt`.
const ENDINGS: &str = "^(works|never_looks|leaves_a|faults|execs)";
const RESTARTS: &str = "^(after|lost|frees|leaves_what|@?rea|[+][ln])";
const POLLS: &str = "^[+]?polls";
const SHARES: &str = "^shares";
const FORKS: &str = "^@forks";

#[test]
fn a_fault_of_the_programs_own_process_turns_an_exit_of_0_into_125() {
    scenes(ENDINGS, &[]);
    scenes("^(never_looks|leaves_at_once)", &["--mode", "baseline"]);
}

#[test]
fn after_a_fault_or_a_kill_a_process_gets_a_working_gpu_or_the_cause_of_its_loss() {
    scenes(RESTARTS, &[]);
}

#[test]
fn workers_restart_in_every_mode_and_on_several_gpus() {
    for flags in
        [["--mode", "baseline"], ["--mode", "batched"], ["--mode", "managed"], ["--gpus", "2"]]
    {
        scenes("^(after_faults|after_a_kill) ", &flags);
    }
}

#[test]
fn a_polling_kernel_and_a_program_that_starts_meanwhile_both_end() {
    scenes(POLLS, &[]);
}

#[test]
fn processes_share_memory_and_events_for_as_long_as_any_has_them() {
    scenes(SHARES, &[]);
}

#[test]
fn a_forked_child_has_the_gpu_but_not_its_parents_memory() {
    scenes(FORKS, &[]);
}

#[test]
fn a_launch_of_a_missing_kernel_counts_for_the_exit_status_unless_it_was_a_childs() {
    let plain = BUILT.join("plain");
    let (status, said) = run(&["--sim-arch", "gfx942"], r#"exec "$0" only_launches"#, &plain);
    assert!(status == 125 && said.contains("error: a kernel did not run"), "{status}: {said}");
    let (status, said) = run(&["--sim-arch", "gfx942"], r#""$0" only_launches; true"#, &plain);
    assert!(status == 0 && !said.contains("error:"), "{status}: {said}");
}

#[test]
fn the_end_of_a_fixed_length_counts_only_if_a_process_has_attached() {
    let plain = BUILT.join("plain");
    for script in [r#"exec "$0" outstays"#, r#""$0" outstays; true"#] {
        let (status, said) = run(&["--duration", "500ms"], script, &plain);
        assert!(status == 125 && !said.contains("no process attached"), "{status}: {said}");
    }
    let (status, said) = run(&["--duration", "100ms"], "sleep 1", &plain);
    assert!(status == 0 && !said.contains("error:"), "{status}: {said}");
    assert!(
        said.contains("no process attached to the session; the program may have used a local GPU")
    );
}

fn scenes(pattern: &str, flags: &[&str]) {
    let mut command = Command::new(format!("{SOURCES}/check.sh"));
    command
        .arg(&*BUILT)
        .args([pattern, EVENBEAT, "run", "--backend", "sim", "--store=off"])
        .args(flags);
    Ran::of(&mut command).succeeded();
}

/// Runs a shell's script that has a program as `$0`. Gives the exit status and all that was said.
fn run(flags: &[&str], script: &str, program: &Path) -> (i32, String) {
    let said = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(EVENBEAT);
    command
        .args(["run", "--backend", "sim", "--store=off"])
        .args(flags)
        .args(["--", "sh", "-c", script]);
    command.arg(program).env("SAID", said.path()).stderr(said.reopen().unwrap());
    (command.status().unwrap().code().unwrap(), std::fs::read_to_string(said).unwrap())
}
