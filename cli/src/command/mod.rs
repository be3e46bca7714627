//! The subcommands, and what they share.

mod attestation;
pub mod audit;
mod backend;
pub mod bench;
mod config;
pub mod daemon;
pub mod demo;
pub mod doctor;
pub mod keygen;
pub mod lasting;
pub mod launch;
mod link_news;
mod local;
mod logging;
mod metrics;
mod program;
mod progress;
pub mod qualify;
pub mod relay;
mod route;
pub mod run;
mod run_messages;
mod sandbox;
pub mod serve;
mod servers;
mod speed;
pub mod status;
pub mod store;
mod supervisor;
mod trace;
mod utilisation;
mod verdict;
pub mod worker;

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread::{Builder, JoinHandle};

use anyhow::{Context, Result};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

/// One of this binary's own subcommands, as a process of its own.
fn myself(subcommand: &str) -> Command {
    // This path still works after the installed file has been replaced.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("evenbeat").arg(subcommand);
    command
}

/// Starts a thread. A limit on processes or memory is an error, and not a panic.
fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    Builder::new().spawn(work).context("cannot start a thread")
}

/// Makes a write past `ulimit -f` fail, where it would end this process without a word. A program
/// would inherit an ignored signal, so this one gets a handler, unless it is ignored already.
pub fn survive_large_files() {
    extern "C" fn nothing(_: libc::c_int) {}
    // SAFETY: the handler does nothing, and no other thread has started.
    unsafe {
        let handler = nothing as extern "C" fn(_) as libc::sighandler_t;
        if libc::signal(libc::SIGXFSZ, handler) == libc::SIG_IGN {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        }
    }
}

/// For a process that holds keys or a program's secrets.
fn forbid_core_files() {
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
}
