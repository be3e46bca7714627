//! A user's program, which is started anew for each trial.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use evenbeat_audit::store::{INPUTS, LONGEST_WINDOW};
use evenbeat_backend_sim::Arch;
use evenbeat_core::failure::printable;
use rustix::io::retry_on_intr;
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group, waitid,
};

use super::recorder::now;

const PLACE: &[u8] = b"{}";
/// How often to look for an interrupt during a run.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A run that lasts ten windows and this much more is taken to hang.
const GRACE: Duration = Duration::from_secs(10);
/// The most of a failed run's standard error that is shown.
const LAST_WORDS: u64 = 2000;
/// Only this much of a file is summed, or searched for the targets that it carries.
const READ_BYTES: u64 = 256 << 20;

pub struct Program<'a> {
    words: &'a [OsString],
    inputs: &'a [OsString],
}

impl<'a> Program<'a> {
    pub fn new(words: &'a [OsString], inputs: &'a [OsString]) -> Result<Self> {
        let (least, most) = INPUTS.into_inner();
        ensure!(INPUTS.contains(&inputs.len()), "give --input from {least} to {most} times");
        let program = Self { words, inputs };
        let has_place = words.iter().any(|word| fill(word, "".as_ref()) != *word);
        ensure!(has_place, "put {{}} in the program's arguments, where each input is to go");
        Ok(program)
    }

    pub fn name(&self) -> String {
        self.words.join(" ".as_ref()).to_string_lossy().into()
    }

    pub fn input_names(&self) -> Vec<String> {
        self.inputs.iter().map(|input| input.to_string_lossy().into()).collect()
    }

    /// Of the program's file, and of the inputs that are files.
    pub fn checksum(&self) -> u32 {
        let mut sum = crc32fast::Hasher::new();
        for path in self.file().into_iter().chain(self.inputs.iter().map(PathBuf::from)) {
            sum.update(&contents(&path).unwrap_or_default());
        }
        sum.finalize()
    }

    /// A target of the simulator's that it has code for.
    pub fn arch(&self) -> Option<Arch> {
        Arch::running(&evenbeat_codeobj::host_targets(&contents(&self.file()?)?).ok()?)
    }

    /// Runs it, in the environment of `base`, and ends whatever it leaves behind.
    pub fn run(
        &self,
        input: usize,
        base: &Command,
        window: Option<Duration>,
        stop: &AtomicBool,
    ) -> Result<()> {
        let input = &self.inputs[input];
        let file = fill(&self.words[0], input);
        let mut errors = tempfile::tempfile()?;
        let mut command = Command::new(&file);
        command.args(self.words[1..].iter().map(|word| fill(word, input)));
        command.envs(base.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(errors.try_clone()?);
        let patience = window.map_or(LONGEST_WINDOW, |window| 10 * window + GRACE);
        let child = command.process_group(0).spawn();
        let mut child = child.with_context(|| format!("cannot run {file:?}"))?;
        let ended = see_out(Pid::from_child(&child), patience, stop);
        let status = child.wait()?;
        let outcome = ended.and_then(|()| match status.success() {
            true => Ok(()),
            false => Err(anyhow!("it failed ({status}){}", last_words(&mut errors)?)),
        });
        outcome.with_context(|| format!("the program, on the input {input:?}"))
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
fn see_out(pid: Pid, patience: Duration, stop: &AtomicBool) -> Result<()> {
    let deadline = now() + patience;
    let (alive, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            let _ = (retry_on_intr(|| waitid(WaitId::Pid(pid), options)), alive);
        });
        let wait = || {
            while ended.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                ensure!(!stop.load(Ordering::SeqCst), "it was interrupted");
                ensure!(now() < deadline, "it ran for too long, and was killed");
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
    while let Some(at) = rest.windows(PLACE.len()).position(|bytes| bytes == PLACE) {
        filled.extend([&rest[..at], input.as_bytes()].concat());
        rest = &rest[at + PLACE.len()..];
    }
    OsString::from_vec([&filled, rest].concat())
}

fn contents(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = path.is_file().then(|| File::open(path))?.ok()?;
    file.take(READ_BYTES).read_to_end(&mut bytes).ok().map(|_| bytes)
}

fn last_words(errors: &mut File) -> io::Result<String> {
    let start = errors.metadata()?.len().saturating_sub(LAST_WORDS);
    let mut bytes = Vec::new();
    errors.seek(io::SeekFrom::Start(start))?;
    errors.take(LAST_WORDS).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(text.lines().map(|line| format!("\n  | {}", printable(line))).collect())
}
