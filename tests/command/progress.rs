//! The line of progress, on a pseudo-terminal.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{ioctl_tiocsctty, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use tempfile::NamedTempFile;

use crate::harness::{NO_STORE, built, light_schedule, outcome, run_locally};

/// At least four seconds of the light schedule.
const LONG: &str = "8388608";

fn upload(schedule: &NamedTempFile, bytes: &str) -> Command {
    let mut command = run_locally(&["--schedule", schedule.path().to_str().unwrap(), "--"]);
    command.arg(built("examples/behave")).args(["upload", bytes]).env("TERM", "xterm");
    command
}

/// Runs a command as a terminal's foreground job, and returns all that the terminal was sent.
fn on_terminal(mut command: Command) -> String {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap();
    unlockpt(&master).unwrap();
    let terminal = ioctl_tiocgptpeer(&master, flags).unwrap();
    command.stdin(Stdio::null()).stdout(terminal.try_clone().unwrap());
    command.stderr(terminal.try_clone().unwrap());
    // SAFETY: it makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(move || Ok(setsid().and_then(|_| ioctl_tiocsctty(&terminal))?)) };
    let mut child = command.spawn().unwrap();
    drop(command);
    let mut sent = Vec::new();
    // It ends in an error, once nobody has the terminal open.
    let _ = File::from(master).read_to_end(&mut sent);
    let sent = String::from_utf8(sent).unwrap();
    assert!(child.wait().unwrap().success(), "{sent:?}");
    sent
}

/// The rows of an endless screen after each erasure, and at the end.
fn screens(sent: &str) -> Vec<Vec<String>> {
    let mut screens = Vec::new();
    let mut rows = vec![String::new()];
    let mut cursor = (0, 0);
    let mut saved = cursor;
    let mut rest = sent.chars();
    while let Some(next) = rest.next() {
        let (row, column) = cursor;
        cursor = match (next, (next == '\x1b').then(|| rest.next().unwrap())) {
            ('\r', _) => (row, 0),
            ('\n', _) | (_, Some('D')) => (row + 1, column),
            (_, Some('M')) => (row - 1, column),
            (_, Some('E')) => (row + 1, 0),
            (_, Some('7')) => {
                saved = cursor;
                cursor
            }
            (_, Some('8')) => saved,
            (_, Some(other)) => {
                assert_eq!((other, rest.next()), ('[', Some('J')));
                screens.push(rows.clone());
                rows.truncate(row + 1);
                rows[row].truncate(column);
                cursor
            }
            (_, None) => {
                rows[row] = format!("{:1$}", rows[row], column + 1);
                rows[row].replace_range(column..=column, &next.to_string());
                (row, column + 1)
            }
        };
        rows.resize(rows.len().max(cursor.0 + 1), String::new());
    }
    screens.push(rows);
    screens
}

#[test]
fn a_long_upload_is_shown_below_the_programs_own_line_and_then_cleared() {
    let schedule = light_schedule();
    let sent = on_terminal(upload(&schedule, LONG));
    let screens = screens(&sent);
    let mut lines = Vec::new();
    for screen in &screens {
        if let [.., own, line] = &screen[..]
            && own == "copying..."
        {
            assert!(
                line.starts_with("evenbeat: uploading: ") && line.contains(" of 8.0 MiB, "),
                "{line}"
            );
            assert!(line.contains("/s, ") && line.ends_with(" left"), "{line}");
            lines.push(line);
        }
    }
    lines.dedup();
    assert!(lines.len() >= 2, "{sent:?}");
    let last = screens.last().unwrap();
    assert!(last.iter().any(|row| row == "copying... done"), "{last:#?}");
    assert!(
        last.iter().all(|row| !row.contains("uploading") && !row.ends_with(" left")),
        "{last:#?}"
    );
}

#[test]
fn nothing_is_shown_in_a_pipe_in_the_background_or_for_a_short_copy() {
    let schedule = light_schedule();
    let piped = outcome(&mut upload(&schedule, LONG)).expect(0, "").stderr;
    let short = on_terminal(upload(&schedule, "4096"));
    let run = upload(&schedule, LONG);
    let mut shell = Command::new("bash");
    shell.args(["-mc", r#""$@" & wait $!"#, "bash"]).arg(run.get_program()).args(run.get_args());
    shell.envs([("TERM", "xterm"), NO_STORE]);
    for said in [piped, short, on_terminal(shell)] {
        assert!(said.contains("copying... done"), "{said:?}");
        assert!(
            !said.contains('\x1b') && !said.contains("uploading") && !said.contains("progress"),
            "{said:?}"
        );
    }
}
