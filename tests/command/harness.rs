//! Starts the command's processes, and ends them when a test does.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use evenbeat::{Gpu, Module, Options, SecretKey, Session};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};
use tempfile::{NamedTempFile, TempDir};

/// Otherwise a server would write to the user's home, and tests would find each other's code.
pub const NO_STORE: (&str, &str) = ("EVENBEAT_STORE", "off");

const TIMEOUT: Duration = Duration::from_secs(60);

/// A file that cargo built, found from the test's own path so that they can be moved together.
pub fn built(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    assert!(
        path.exists(),
        "{} is missing; `cargo test` with no target named builds it",
        path.display()
    );
    path
}

pub fn evenbeat(args: &[&str]) -> Command {
    let mut command = Command::new(built("evenbeat"));
    command.args(args).stdin(Stdio::null()).envs([NO_STORE]);
    command
}

/// Sets the soft and the hard limit of the process that a command starts.
pub fn limited(
    command: &mut Command,
    what: Resource,
    soft: u64,
    hard: Option<u64>,
) -> &mut Command {
    let limit = Rlimit { current: Some(soft), maximum: hard.or(getrlimit(what).maximum) };
    // SAFETY: it makes one system call, and allocates nothing.
    unsafe { command.pre_exec(move || Ok(setrlimit(what, limit)?)) }
}

pub fn backend() -> String {
    std::env::var("EVENBEAT_TEST_BACKEND").unwrap_or("sim".into())
}

/// The flags for a number of GPUs, which share one card if they are real.
pub fn gpus(count: u8) -> [String; 3] {
    let devices = vec!["0"; count.into()].join(",");
    [format!("--gpus={count}"), format!("--devices={devices}"), "--arena=1GiB".into()]
}

/// A schedule that two cores can keep for several simulated GPUs, in several tests at once.
pub fn light_schedule() -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let lane = "interval = '8ms'\nrecord = '16 KiB'";
    let text = format!("[commands]\n{lane}\nlaunches = 64\n[up]\n{lane}\n[down]\n{lane}");
    std::fs::write(&file, text).unwrap();
    file
}

/// The kernels of the conformance suite.
pub fn probe(gpu: &Gpu) -> Module {
    let code: &[u8] = match gpu.arch() {
        "gfx90a" => include_bytes!("../../backend-common/conformance/code/probe.gfx90a.hsaco"),
        "gfx942" => include_bytes!("../../backend-common/conformance/code/probe.gfx942.hsaco"),
        _ => include_bytes!("../../backend-common/conformance/code/probe.ptx"),
    };
    gpu.load(code).unwrap()
}

/// `evenbeat run` with a server of its own.
pub fn run_locally(args: &[&str]) -> Command {
    let mut command = evenbeat(&["run", "--backend", &backend()]);
    command.args(args);
    command
}

#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

pub fn outcome(command: &mut Command) -> Outcome {
    let Output { status, stdout, stderr } = command.output().unwrap();
    Outcome {
        status,
        stdout: String::from_utf8(stdout).unwrap(),
        stderr: String::from_utf8(stderr).unwrap(),
    }
}

impl Outcome {
    #[track_caller]
    pub fn expect(self, code: i32, words: &str) -> Self {
        assert!(self.status.code() == Some(code) && self.stderr.contains(words), "{self:#?}");
        self
    }
}

/// A process whose messages a test follows. Dropping it kills it.
pub struct Running {
    pub child: Child,
    pub messages: Receiver<String>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let (sender, messages) = mpsc::channel();
        std::thread::spawn(move || {
            lines.map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Self { child, messages }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    /// Waits for a message, and returns what follows the words in its line.
    #[track_caller]
    pub fn await_message(&mut self, words: &str) -> String {
        let mut heard = String::new();
        let deadline = Instant::now() + TIMEOUT;
        while let Ok(line) = self.messages.recv_timeout(deadline - Instant::now()) {
            if let Some((_, rest)) = line.split_once(words) {
                return rest.trim().into();
            }
            heard += &format!("{line}\n");
        }
        panic!("it never said {words:?}, only:\n{heard}");
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The processes that one has started and not yet waited for.
pub fn children(parent: Pid) -> Vec<Pid> {
    let child = |entry: std::fs::DirEntry| {
        let stat = std::fs::read_to_string(entry.path().join("stat")).ok()?;
        let its_parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        (Pid::from_raw(its_parent) == Some(parent)).then_some(pid)
    };
    std::fs::read_dir("/proc").unwrap().flatten().filter_map(child).collect()
}

/// A run of a program that checks round after round of copies and launches, until told to finish.
/// It panics if a byte is wrong, or if a launch is lost or repeated.
pub struct Steady {
    pub run: Running,
    /// Its library's files, which a `run` that is killed leaves behind.
    _files: TempDir,
}

impl Steady {
    /// Returns after its first round.
    pub fn start(server: &Server, address: &str, args: &[&str]) -> Self {
        let mut command = server.run(address, args);
        let schedule = light_schedule();
        let files = TempDir::new().unwrap();
        command.arg("--schedule").arg(schedule.path()).arg(built("examples/behave")).arg("steady");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).env("XDG_RUNTIME_DIR", files.path());
        let mut steady = Self { run: Running::start(&mut command), _files: files };
        steady.await_round();
        steady
    }

    #[track_caller]
    pub fn await_round(&mut self) {
        self.run.await_message("round ");
    }

    /// Lets it do one more whole round, and demands success. Returns the number of its last.
    #[track_caller]
    pub fn finish(mut self) -> usize {
        self.run.child.stdin.take();
        let (rounds, said) = self.await_end();
        assert!(self.run.child.wait().unwrap().success(), "{said}");
        rounds
    }

    /// Returns what follows the words in its error.
    #[track_caller]
    pub fn fails_with(&mut self, words: &str) -> String {
        let (_, said) = self.await_end();
        assert_eq!(self.run.child.wait().unwrap().code(), Some(1), "{said}");
        // The program writes its own error in parts, so that of `run` can begin within a line.
        let errors = said.lines().filter_map(|line| Some(line.split_once("evenbeat: error")?.1));
        let rest = errors.filter_map(|line| line.split_once(words)).next();
        rest.unwrap_or_else(|| panic!("it never said {words:?}, only:\n{said}")).1.trim().into()
    }

    /// Returns the number of its last round, and all else that it said.
    #[track_caller]
    pub fn await_end(&mut self) -> (usize, String) {
        let mut rounds = 1;
        let mut said = String::new();
        let deadline = Instant::now() + TIMEOUT;
        while let Ok(line) = self.run.messages.recv_timeout(deadline - Instant::now()) {
            match line.strip_prefix("round ").and_then(|number| number.parse().ok()) {
                Some(number) => rounds = number,
                None => said += &format!("{line}\n"),
            }
        }
        assert!(Instant::now() < deadline && !said.contains("panicked"), "{said}");
        (rounds, said)
    }
}

/// A separate `evenbeat serve`, with its keys and a client's.
pub struct Server {
    pub process: Running,
    pub address: String,
    pub public: String,
    pub folder: TempDir,
    /// The public key of the client that it allows.
    pub client: String,
}

impl Server {
    pub fn start(args: &[&str]) -> Self {
        Self::start_with(args, |command| command)
    }

    pub fn start_with(args: &[&str], adjust: fn(&mut Command) -> &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        let client = keygen(&folder.path().join("client"));
        Self::allowing(client, folder, args, adjust)
    }

    /// Another, with a key of its own, for the same client.
    pub fn sibling(&self, args: &[&str]) -> Self {
        Self::allowing(self.client.clone(), TempDir::new().unwrap(), args, |command| command)
    }

    /// One with a number of GPUs, and a session of this process's that has them all.
    pub fn with_session(count: u8) -> (Self, Session) {
        let server = Self::start(&gpus(count).each_ref().map(String::as_str));
        let key = SecretKey::load(&server.folder.path().join("client")).unwrap();
        let options = Options::default().gpus(count).schedule(light_schedule()).unwrap();
        let session =
            Session::connect(&server.address, &key, server.public.parse().unwrap(), options);
        (server, session.unwrap())
    }

    /// The folder of its stores.
    pub fn store(&self) -> PathBuf {
        self.folder.path().join("store")
    }

    /// `evenbeat run` against this server, by way of an address.
    pub fn run(&self, address: &str, args: &[&str]) -> Command {
        let mut command = evenbeat(&["run", "--server", address, "--server-key", &self.public]);
        command.arg("--key").arg(self.folder.path().join("client")).args(args);
        command
    }

    /// An `evenbeat relay` to this server, and its address.
    pub fn relay(&self, args: &[&str]) -> (Running, String) {
        let mut relay = Running::start(
            evenbeat(&["relay", "--listen", "127.0.0.1:0", "--to", &self.address]).args(args),
        );
        let address = relay.await_message("listening on");
        (relay, address)
    }

    fn allowing(
        client: String,
        folder: TempDir,
        args: &[&str],
        adjust: fn(&mut Command) -> &mut Command,
    ) -> Self {
        let public = keygen(&folder.path().join("server"));
        let mut command = evenbeat(&[
            "serve",
            "--listen",
            "127.0.0.1:0",
            "--allow",
            &client,
            "--backend",
            &backend(),
        ]);
        command.env("EVENBEAT_STORE", folder.path().join("store"));
        let mut process = Running::start(
            adjust(&mut command).args(args).arg("--key").arg(folder.path().join("server")),
        );
        Self { address: process.await_message("listening on"), process, public, folder, client }
    }
}

pub fn keygen(path: &Path) -> String {
    let made = outcome(evenbeat(&["keygen", "--out"]).arg(path)).expect(0, "");
    made.stdout.strip_suffix('\n').unwrap().into()
}
