//! `evenbeat up`: starts a lasting session's daemon, and passes on its words until the session has begun.

use std::process::ExitCode;

use anyhow::{Context, Result};

use super::entry::Name;
use crate::command::daemon::SessionArgs;
use crate::command::run::{Daemon, FAILED};

#[derive(clap::Args)]
#[command(after_help = "\
Example:
  evenbeat up work --server lab
  evenbeat run --session work -- python3 train.py
  evenbeat down work

The session sends at its full rate until it ends, whether or not anything runs in it.

Exit status: 125 if there is no session.")]
pub struct Args {
    /// A name for the session: letters, digits, `.`, `_` and `-`
    pub name: Name,
    #[command(flatten)]
    pub session: SessionArgs,
    #[arg(long, hide = true, value_parser = refuse_trace)]
    trace: Option<bool>,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    args.session.route.require_keys();
    let started = Daemon::start("lasting-daemon").context("cannot start the session's process")?;
    Ok(started.map_or(FAILED.into(), |(daemon, _)| {
        daemon.leave();
        ExitCode::SUCCESS
    }))
}

fn refuse_trace(_: &str) -> Result<bool, &'static str> {
    Err("a timeline is of one command, so give --trace to `evenbeat run --session`")
}
