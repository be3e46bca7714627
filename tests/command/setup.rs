//! A new user's first steps: help, completions, the config file and `doctor`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use evenbeat_core::rate::Rate;

use crate::harness::{Server, Steady, built, evenbeat, light_schedule, outcome};
use crate::network::{Network, Weather};

/// Writes a config file that calls an address `lab`, and returns the folder for `XDG_CONFIG_HOME`.
fn configure(server: &Server, address: &str, more: &str) -> PathBuf {
    let home = server.folder.path();
    fs::create_dir_all(home.join("evenbeat")).unwrap();
    let entry = format!("address = '{address}'\r\nserver-key = '{}'\r\n{more}", server.public);
    let text = format!("\u{feff}key = '../client'\r\n\r\n [servers.lab] \r\n{entry}");
    fs::write(home.join("evenbeat/config.toml"), text).unwrap();
    home.into()
}

fn configured(home: &PathBuf, args: &[&str]) -> Command {
    let mut command = evenbeat(args);
    command.env("XDG_CONFIG_HOME", home).env_remove("EVENBEAT_CONFIG");
    command
}

#[test]
fn a_server_has_a_name_and_flags_outrank_its_entry() {
    let server = Server::start(&[]);
    let home = configure(&server, &server.address, "schedule = 'light.toml'");
    fs::copy(light_schedule(), home.join("evenbeat/light.toml")).unwrap();
    let run = |args: &[&str]| outcome(configured(&home, &["run", "--server"]).args(args));
    let behave = built("examples/behave");
    run(&["lab", "--", behave.to_str().unwrap(), "once"]).expect(0, "32.9 Mb/s up");
    run(&["lab", "--schedule", "wan", "--", "true"]).expect(0, "104 Mb/s up");
    run(&["lab", "--rate", "3M", "--", "true"]).expect(0, "sends 3 Mb/s up");
    run(&["lab", "--server-key", &server.client, "--", "true"]).expect(125, "lab: wrong key");
    run(&["lap", "--", "true"]).expect(125, "has no such server; it has lab");
    configure(&server, &server.address, "rate = '2M/5M'\nleak-bits = 16");
    run(&["lab", "--", "true"]).expect(0, "2 Mb/s up and 5 Mb/s down").expect(0, "of 3 changes");
    run(&["lab", "--schedule", "wan", "--leak-bits", "11", "--", "true"])
        .expect(0, "sends 104 Mb/s up")
        .expect(0, "of 2 changes");
    configure(&server, &server.address, "shedule = 'lan'");
    run(&["lab", "--", "true"]).expect(125, "config.toml: line 6: unknown field `shedule`");
    // A command line that names no server never reads the file.
    outcome(configured(&home, &["run", "--backend", "sim", "--duration", "100ms"]).arg("true"))
        .expect(0, "");
    let mut elsewhere = configured(&home, &["run", "--server", "lab", "true"]);
    outcome(elsewhere.env("EVENBEAT_CONFIG", home.join("absent")))
        .expect(125, "absent: No such file");
}

#[test]
fn doctor_notes_a_slow_link_and_writes_a_schedule_that_runs_on_it() {
    let server = Server::start(&[]);
    let network = Network::to(&server.address);
    network.set(Weather::Narrow(2_500_000));
    let home = configure(&server, &network.address, "");
    let mut doctor = configured(&home, &["doctor", "--server", "lab", "--out", "fits.toml"]);
    let report = outcome(doctor.current_dir(&home)).expect(0, "").stdout;
    for words in [
        "not against root",
        "the kernels pass their self-test",
        "a sleep ends",
        "a round trip takes",
        "note     it reaches lab over TCP, since UDP does not pass",
        "note     the link to lab carries only",
        "GB an hour, and uploads a GB in",
    ] {
        assert!(report.contains(words), "{words}: {report}");
    }
    let written = evenbeat_runtime::load_schedule(&home.join("fits.toml")).unwrap().rates();
    assert!(written.up.max(written.down) < Rate::megabits(80), "{written:?}");
    let mut run = configured(&home, &["run", "--server", "lab", "--schedule", "fits.toml", "--"]);
    outcome(run.current_dir(&home).arg(built("examples/behave")).arg("once")).expect(0, "");
}

#[test]
fn doctor_spares_a_busy_server_and_names_what_stands_in_the_way() {
    let server = Server::start(&["--arena", "96MiB"]);
    let home = configure(&server, &server.address, "");
    let doctor = |args: &[&str], status, words: &str| {
        let report = outcome(configured(&home, &["doctor"]).args(args)).expect(status, "").stdout;
        assert!(report.contains(words), "{words}: {report}");
    };
    doctor(&[], 0, "with --server, doctor tries the link");
    doctor(&["--server", "lab", "--server-key", &server.client], 1, "PROBLEM  wrong key");
    // The least rate is one that no measurement can lower.
    doctor(
        &["--server", "lab", "--rate", "64k"],
        0,
        "0.06 GB an hour, and uploads a GB in 39 hours",
    );
    doctor(&["--server", "lab"], 0, "it reaches lab over UDP");
    let program = Steady::start(&server, &server.address, &[]);
    doctor(&["--server", "lab"], 0, "the server is busy");
    let gpu = "GPU 0: evenbeat simulated gfx90a; target gfx90a";
    doctor(&["--server", "lab"], 0, gpu);
    doctor(&["--server", "lab"], 0, "96.0 MiB for a session; driver: the simulator");
    doctor(&["--server", "lab", "--gpus", "2"], 1, "start it with `--gpus 2`");
    program.finish();
}

#[test]
fn bash_completes_commands_and_flags_but_not_hidden_ones() {
    let complete = |words: &str| {
        let script = r#"source <("$0" completions bash); COMP_WORDS=(evenbeat $1); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
            _evenbeat evenbeat "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
        outcome(Command::new("bash").args(["-c", script]).arg(built("evenbeat")).arg(words)).stdout
    };
    assert_eq!(
        ["doc", "run --gr", "ho", "wo"].map(complete),
        ["doctor\n", "--grace\n", "\n", "\n"]
    );
    for shell in ["zsh", "fish"] {
        assert!(
            outcome(&mut evenbeat(&["completions", shell]))
                .expect(0, "")
                .stdout
                .contains("allow-file")
        );
    }
}

#[test]
fn no_color_is_obeyed_and_the_log_can_be_turned_up() {
    let help = |no_color| {
        let mut command = evenbeat(&["--help"]);
        outcome(command.env("CLICOLOR_FORCE", "1").env("NO_COLOR", no_color)).stdout
    };
    assert!(help("").contains('\x1b') && !help("1").contains('\x1b'));
    let run = |level| {
        let mut command = evenbeat(&["run", "--backend", "sim", "--duration", "100ms", "true"]);
        outcome(command.env("EVENBEAT_LOG", level))
    };
    assert!(!run("").expect(0, "").stderr.contains("has begun"));
    run("info").expect(0, "evenbeat: GPU 0: a session has begun");
    run("lound").expect(125, "EVENBEAT_LOG must be");
}
