//! `evenbeat serve` at one end of the link, and `evenbeat run` at the other.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::link::Link;
use crate::namespace::Namespace;
use crate::process::Process;

/// A server on the simulator, with its keys and a client's.
pub struct Server {
    pub process: Process,
    pub address: String,
    public: String,
    folder: TempDir,
}

impl Server {
    pub fn start(link: &Link, address: Ipv4Addr) -> Result<Self> {
        let folder = TempDir::new()?;
        let keygen = |name| {
            let made =
                evenbeat(&link.server, folder.path())?.args(["keygen", "--out", name]).output()?;
            ensure!(made.status.success(), "{made:?}");
            Ok(String::from_utf8(made.stdout)?.trim().to_owned())
        };
        let client = keygen("client")?;
        let public = keygen("server")?;
        let mut serve = evenbeat(&link.server, folder.path())?;
        serve.args(["serve", "--backend", "sim", "--key", "server", "--allow", &client]);
        serve.args(["--listen", &format!("{address}:0")]);
        let mut process = Process::start(serve)?;
        Ok(Self { address: process.await_words("listening on")?, process, public, folder })
    }

    /// Runs this same executable as the program, with some arguments.
    pub fn run(&self, link: &Link, address: &str, args: &[&str]) -> Result<Process> {
        let mut run = evenbeat(&link.client, self.folder.path())?;
        run.args([
            "run",
            "--server",
            address,
            "--server-key",
            &self.public,
            "--key",
            "client",
            "--",
        ]);
        run.arg(std::env::current_exe()?).args(args);
        Process::start(run)
    }
}

/// It sees no config file, and leaves its files in the folder.
fn evenbeat(namespace: &Namespace, folder: &Path) -> Result<Command> {
    let mut command = namespace.command(built()?);
    command.current_dir(folder);
    command.envs(
        ["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"].map(|name| (name, folder)),
    );
    Ok(command)
}

/// Tests and examples are one folder below the command.
fn built() -> Result<PathBuf> {
    let path = std::env::current_exe()?.ancestors().nth(2).context("no folder")?.join("evenbeat");
    ensure!(path.exists(), "{} is missing; `cargo build` builds it", path.display());
    Ok(path)
}
