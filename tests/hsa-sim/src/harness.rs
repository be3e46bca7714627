//! Starts programs on AMD's HIP runtime, with this library beneath it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs, thread};

use tempfile::TempDir;

use crate::agent::PROCESSOR_VARIABLE;
use crate::calls::CALLS_VARIABLE;
use crate::processor::TRACE_VARIABLE;

/// A machine with ROCm and one simulated GPU.
pub struct Rocm {
    /// `None` for the system's own.
    root: Option<&'static Path>,
    processor: &'static str,
    scratch: TempDir,
}

/// A kernel that the GPU started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dispatched {
    /// The hardware queue that it came through.
    pub queue: u64,
    /// A bit for each compute unit that the queue may use.
    pub units: u32,
    /// Its symbol.
    pub kernel: String,
}

/// Something that a process asked of the GPU or its driver.
#[derive(Clone, Debug)]
pub struct Call {
    /// All that an observer of the bus may see of it.
    pub seen: String,
    /// The symbol of the kernel that it submits, or nothing.
    pub kernel: String,
}

impl Rocm {
    /// The compute units of the GPU.
    pub const UNITS: u32 = crate::agent::UNITS;

    /// Debian's ROCm 5.2 and a gfx90a.
    pub fn five() -> Self {
        Self { root: None, processor: "gfx90a", scratch: TempDir::new().expect("a folder") }
    }

    /// ROCm 6.3 and a gfx90a, or one of gfx940 to gfx942. The first use installs it in Cargo's
    /// target folder.
    pub fn six(processor: &'static str) -> Self {
        static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
            let root = built_folder().ancestors().nth(2).expect("a target folder").join("rocm");
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/install-rocm.sh");
            let done = Command::new(script).arg(&root).output().expect("the script starts");
            assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
            root
        });
        Self { root: Some(&ROOT), processor, ..Self::five() }
    }

    /// The folder of its device libraries.
    pub fn bitcode(&self) -> PathBuf {
        self.root
            .map_or("/usr/lib/x86_64-linux-gnu".into(), |it| it.join("lib"))
            .join("amdgcn/bitcode")
    }

    /// A command for a program that loads HIP itself, or whose children do.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        // HIP looks beside itself before it looks on the library path.
        command.env("LD_PRELOAD", library());
        command.env("ROCM_PATH", self.root.unwrap_or(Path::new("/usr")));
        command.env(PROCESSOR_VARIABLE, self.processor).env(TRACE_VARIABLE, self.trace());
        command.env(CALLS_VARIABLE, self.scratch.path().join("calls"));
        command.env("EVENBEAT_SANDBOX_PATHS", self.scratch.path());
        command
    }

    /// A command for a program that was linked to Debian's HIP, whichever this machine has.
    pub fn linked_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(program);
        if let Some(root) = self.root {
            let [cpp, hip] =
                ["libstdc++.so.6", "libamdhip64.so.6"].map(|n| root.join("lib").join(n));
            let alias = self.scratch.path().join("libamdhip64.so.5");
            if !alias.exists() {
                std::os::unix::fs::symlink(&hip, alias).expect("a link");
            }
            let preload = env::join_paths([library(), cpp, hip]).expect("paths with no colon");
            command.env("LD_PRELOAD", preload).env("LD_LIBRARY_PATH", self.scratch.path());
        }
        command
    }

    /// A command that runs the current test again on this machine, or `None` in that second run.
    pub fn rerun(&self) -> Option<Command> {
        env::var_os(PROCESSOR_VARIABLE).is_none().then(|| {
            let mut command = self.command(env::current_exe().expect("a test's path"));
            let test = thread::current();
            command.args([test.name().expect("a test's name"), "--exact", "--nocapture"]);
            command
        })
    }

    /// Runs the body of the current test on this machine, in a process of its own with these
    /// variables. Returns true in the first process and false in that one.
    pub fn isolate(&self, variables: &[(&str, &str)], body: impl FnOnce()) -> bool {
        let Some(mut command) = self.rerun() else {
            body();
            return false;
        };
        let done = command.envs(variables.iter().copied()).output().expect("the test starts");
        let [out, err] = [&done.stdout, &done.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(done.status.success() && out.contains("1 passed"), "{}\n{out}{err}", done.status);
        true
    }

    /// The kernels that have started so far, in order.
    pub fn dispatches(&self) -> Vec<Dispatched> {
        let parse = |line: &str| {
            let mut words = line.splitn(3, ' ');
            let queue = words.next()?.parse().ok()?;
            let units = words.next()?.parse().ok()?;
            Some(Dispatched { queue, units, kernel: words.next()?.into() })
        };
        let trace = fs::read_to_string(self.trace()).expect("the trace");
        trace.lines().map(|line| parse(line).expect("a whole line")).collect()
    }

    /// The calls so far, in order. Polls in a row count as one.
    pub fn calls(&self) -> Vec<Call> {
        let text = fs::read_to_string(self.scratch.path().join("calls")).unwrap_or_default();
        let parse = |line: &str| {
            let (seen, kernel) = line.split_once('\t').unwrap_or((line, ""));
            Call { seen: seen.into(), kernel: kernel.into() }
        };
        let lines = text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        let mut calls: Vec<_> = lines.map(parse).collect();
        calls.dedup_by(|call, last| call.seen == "poll" && last.seen == "poll");
        calls
    }

    /// Builds kernels that need no header for this GPU, with ROCm 6.3's device library.
    pub fn compile(&self, source: &str) -> PathBuf {
        let code = self.scratch.path().join("code");
        let library = self.root.expect("ROCm 6.3").join("lib/amdgcn/bitcode");
        let mut command = Command::new("clang++-19");
        command.args(["-xhip", "-O2", "-nogpuinc", "--cuda-device-only", "--no-gpu-bundle-output"]);
        command.arg(format!("--offload-arch={}", self.processor));
        command.arg(format!("--rocm-device-lib-path={}", library.display()));
        let done = command.args([source, "-o"]).arg(&code).output().expect("clang starts");
        assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
        code
    }

    fn trace(&self) -> PathBuf {
        self.scratch.path().join("trace")
    }
}

fn library() -> PathBuf {
    built_folder().join("libevenbeat_hsa_sim.so")
}

/// Where Cargo puts both a test and the libraries that it depends on.
fn built_folder() -> PathBuf {
    env::current_exe().expect("a test's path").parent().expect("a folder").into()
}
