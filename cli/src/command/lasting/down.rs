//! `evenbeat down`: lets a lasting session end, and waits until it has.

use std::io::{BufRead, BufReader};
use std::process::ExitCode;

use anyhow::{Result, bail};

use super::control::Request;
use super::entry::Name;
use crate::command::progress::Terminal;
use crate::command::run_messages::VERDICT;

#[derive(clap::Args)]
#[command(after_help = "\
Commands that still run in the session lose the GPU. The padding goes on even if this is interrupted.

Exit status: 1 if there is no such session, or if it failed before its end.")]
pub struct Args {
    /// The name that `evenbeat up` was given
    name: Name,
    /// Cut the padding short, which shows an observer when that was done
    #[arg(long)]
    now: bool,
}

pub fn main(Args { name, now }: &Args) -> Result<ExitCode> {
    let socket = Request::Down { now: *now }.send(name)?;
    let mut terminal = Terminal::new();
    for line in BufReader::new(socket).lines().map_while(Result::ok) {
        match line.strip_prefix(VERDICT) {
            Some("true") => return Ok(ExitCode::SUCCESS),
            Some(_) => return Ok(ExitCode::FAILURE),
            None => terminal.echo(&line),
        }
    }
    bail!("the process of the session `{name}` died")
}
