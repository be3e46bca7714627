//! The subcommands, and what they share.

pub mod audit;
mod backend;
pub mod bench;
mod config;
pub mod demo;
pub mod doctor;
mod fullness;
pub mod hold;
pub mod keygen;
mod local;
mod logging;
pub mod relay;
mod route;
pub mod run;
pub mod serve;
pub mod worker;

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

/// One of this binary's own subcommands, as a process of its own.
fn myself(subcommand: &str) -> Command {
    // This path still works after the installed file has been replaced.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("evenbeat").arg(subcommand);
    command
}

/// For a process that holds keys or a program's secrets.
fn forbid_core_files() {
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
}
