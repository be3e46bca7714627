//! A child whose output is followed, and which ends with its own children when it is dropped.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process_group};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Process {
    child: Child,
    lines: Receiver<String>,
    /// All of its standard output and error that has been read.
    said: String,
    /// Once it has been waited for, its id may be another's.
    has_ended: bool,
}

impl Process {
    pub fn start(mut command: Command) -> Result<Self> {
        let (reader, writer) = std::io::pipe()?;
        command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        let child =
            command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            BufReader::new(reader)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Ok(Self { child, lines, said: String::new(), has_ended: false })
    }

    /// Waits for some words, and returns what follows them in their line.
    pub fn await_words(&mut self, words: &str) -> Result<String> {
        let deadline = Instant::now() + PATIENCE;
        while let Ok(line) = self.next_line(deadline) {
            if let Some((_, rest)) = line.split_once(words) {
                return Ok(rest.trim().into());
            }
        }
        bail!("it never said {words:?}, only:\n{}", self.said)
    }

    /// Closes its input, and waits for its end.
    pub fn finish(&mut self) -> Result<ExitStatus> {
        self.child.stdin.take();
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.next_line(deadline) {
                Ok(_) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    self.has_ended = true;
                    return Ok(self.child.wait()?);
                }
                Err(RecvTimeoutError::Timeout) => bail!("it never ended, and said:\n{}", self.said),
            }
        }
    }

    /// All that it has said so far.
    pub fn said(&mut self) -> &str {
        while self.next_line(Instant::now()).is_ok() {}
        &self.said
    }

    fn next_line(&mut self, deadline: Instant) -> Result<String, RecvTimeoutError> {
        let line = self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now()))?;
        self.said += &format!("{line}\n");
        Ok(line)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !self.has_ended {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
