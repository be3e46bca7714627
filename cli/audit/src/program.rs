//! A user's program, which is started anew for each trial.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::store::{INPUTS, LONGEST_WINDOW};
use evenbeat_backend_sim::Arch;
use evenbeat_core::failure::printable;
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid,
};

use crate::observers::recorder::now;

const PLACEHOLDER: &[u8] = b"{}";
/// How often to look for an interrupt during a run.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A run that lasts ten windows and this much more is taken to hang.
const GRACE: Duration = Duration::from_secs(10);
/// The most of a failed run's standard error that is shown.
const STDERR_TAIL: u64 = 2000;
/// Only this much of a file is summed, or searched for the targets that it carries.
const READ_BYTES: u64 = 256 << 20;

/// Why a program could not be audited.
#[derive(Debug, thiserror::Error)]
pub enum ProgramError {
    /// There are too few inputs, or too many.
    #[error("give --input from {} to {} times", INPUTS.start(), INPUTS.end())]
    InputCount,
    /// No argument has a place for the input.
    #[error("put {{}} in the program's arguments, where each input is to go")]
    NoPlaceholder,
    /// Its file could not be started.
    #[error("cannot run {0:?}")]
    Start(OsString, #[source] io::Error),
    /// A run on this input went wrong.
    #[error("the program, on the input {0:?}")]
    Run(OsString, #[source] RunError),
    /// The audit's own files or processes failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// What went wrong in one run.
#[derive(Debug, thiserror::Error)]
pub enum RunError {
    /// It ended with this status, and this is the end of its standard error.
    #[error("it failed ({0}){1}")]
    Failed(ExitStatus, String),
    /// The user stopped the audit.
    #[error("it was interrupted")]
    Interrupted,
    /// It seemed to hang.
    #[error("it ran for too long, and was killed")]
    TimedOut,
}

/// A command line, and the secret inputs that take turns in it.
pub struct Program<'a> {
    words: &'a [OsString],
    inputs: &'a [OsString],
}

impl<'a> Program<'a> {
    /// Takes a command line in which `{}` stands for the input.
    pub fn new(words: &'a [OsString], inputs: &'a [OsString]) -> Result<Self, ProgramError> {
        if !INPUTS.contains(&inputs.len()) {
            return Err(ProgramError::InputCount);
        }
        if words.iter().all(|word| fill(word, "".as_ref()) == *word) {
            return Err(ProgramError::NoPlaceholder);
        }
        Ok(Self { words, inputs })
    }

    /// The command line, for a report.
    pub fn name(&self) -> String {
        self.words.join(" ".as_ref()).to_string_lossy().into()
    }

    /// The inputs, for a report.
    pub fn input_names(&self) -> Vec<String> {
        self.inputs.iter().map(|input| input.to_string_lossy().into()).collect()
    }

    /// A checksum of the program's file, and of the inputs that are files.
    pub fn checksum(&self) -> u32 {
        let mut sum = crc32fast::Hasher::new();
        for path in self.file().into_iter().chain(self.inputs.iter().map(PathBuf::from)) {
            sum.update(&contents(&path).unwrap_or_default());
        }
        sum.finalize()
    }

    /// A target of the simulator's that it has code for.
    pub fn arch(&self) -> Option<Arch> {
        Arch::running(&evenbeat_codeobj::host_targets(&self.file()?).ok()?)
    }

    /// Runs it, in the environment of `base`, and ends whatever it leaves behind.
    pub fn run(
        &self,
        input: usize,
        base: &Command,
        window: Option<Duration>,
        stop: &AtomicBool,
    ) -> Result<(), ProgramError> {
        let input = &self.inputs[input];
        let file = fill(&self.words[0], input);
        let mut errors = tempfile::tempfile()?;
        let mut command = Command::new(&file);
        command.args(self.words[1..].iter().map(|word| fill(word, input)));
        command.envs(base.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors.try_clone()?);
        let timeout = window.map_or(LONGEST_WINDOW, |window| 10 * window + GRACE);
        let child = command.process_group(0).spawn();
        let mut child = child.map_err(|error| ProgramError::Start(file, error))?;
        let ended = wait_and_kill(Pid::from_child(&child), timeout, stop);
        let status = child.wait()?;
        let error = match ended {
            Ok(()) if status.success() => return Ok(()),
            Ok(()) => RunError::Failed(status, stderr_tail(&mut errors)?),
            Err(error) => error,
        };
        Err(ProgramError::Run(input.clone(), error))
    }

    fn file(&self) -> Option<PathBuf> {
        let name = Path::new(&self.words[0]);
        if name.components().count() > 1 {
            return Some(name.into());
        }
        let folders = std::env::var_os("PATH")?;
        std::env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| path.is_file())
    }
}

/// Waits for a process, and then kills its group. It is left unreaped, so that its number still
/// names that group.
fn wait_and_kill(pid: Pid, timeout: Duration, stop: &AtomicBool) -> Result<(), RunError> {
    let deadline = now() + timeout;
    let (alive, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let _ = (retry_on_intr(|| waitid(WaitId::Pid(pid), options)), alive);
        });
        let wait = || {
            while ended.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if stop.load(Ordering::SeqCst) {
                    return Err(RunError::Interrupted);
                }
                if now() >= deadline {
                    return Err(RunError::TimedOut);
                }
            }
            Ok(())
        };
        let outcome = wait();
        // It may have left its group.
        let _ = (kill_process_group(pid, Signal::KILL), kill_process(pid, Signal::KILL));
        outcome
    })
}

fn fill(word: &OsStr, input: &OsStr) -> OsString {
    let mut rest = word.as_bytes();
    let mut filled = Vec::new();
    while let Some(at) = rest.windows(PLACEHOLDER.len()).position(|bytes| bytes == PLACEHOLDER) {
        filled.extend([&rest[..at], input.as_bytes()].concat());
        rest = &rest[at + PLACEHOLDER.len()..];
    }
    OsString::from_vec([&filled, rest].concat())
}

fn contents(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = path.is_file().then(|| File::open(path))?.ok()?;
    file.take(READ_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
}

fn stderr_tail(errors: &mut File) -> io::Result<String> {
    let start = errors.metadata()?.len().saturating_sub(STDERR_TAIL);
    let mut bytes = Vec::new();
    errors.seek(io::SeekFrom::Start(start))?;
    errors.take(STDERR_TAIL).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.lines().map(|line| format!("\n  | {}", printable(line))).collect())
}
