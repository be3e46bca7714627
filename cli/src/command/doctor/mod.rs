//! `evenbeat doctor`: checks this machine and the link to a server, and says what to do.

mod gpus;
mod link;
mod machine;
mod proposal;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

use super::route::RouteArgs;

#[derive(clap::Args)]
#[command(after_help = "\
With --server it floods the link for three seconds, unless the server has a session.
Exit status: 0 if nothing stands in the way of a session, else 1.")]
pub struct Args {
    #[command(flatten)]
    route: RouteArgs,
    /// Write the schedule that it proposes to a new file
    #[arg(long, value_name = "FILE", requires = "server")]
    out: Option<PathBuf>,
}

/// Prints each finding as it is made.
#[derive(Default)]
struct Findings {
    has_problem: bool,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    super::forbid_core_files();
    args.route.require_keys();
    let route = args.route.resolve(None)?;
    let mut findings = Findings::default();
    heading("Protection");
    detail("On an ordinary rented GPU, evenbeat protects against the network, not against root on");
    detail(
        "that machine. That takes a confidential VM with a confidential GPU, which is untested,",
    );
    detail("and there is no attestation yet.");
    heading("Drivers and GPUs on this machine");
    machine::check_gpus(&mut findings)?;
    heading("Timers and cores");
    machine::check_timing(&route, &mut findings);
    let proposed = link::check(&route, &mut findings);
    if let Some(path) = &args.out {
        let text = proposed.context("there is no schedule to write")?;
        let written = evenbeat_runtime::create_whole(path, 0o666, text.as_bytes());
        written.with_context(|| format!("cannot write {}", path.display()))?;
        detail(format_args!("It is in {}, for `evenbeat run --schedule`.", path.display()));
    }
    Ok(u8::from(findings.has_problem).into())
}

impl Findings {
    fn ok(&self, what: impl Display) {
        print(format_args!("  ok       {what}"));
    }

    /// Something that does not stop a session.
    fn note(&self, what: impl Display, remedy: impl Display) {
        print(format_args!("  note     {what}\n           -> {remedy}"));
    }

    fn problem(&mut self, what: impl Display, remedy: impl Display) {
        self.has_problem = true;
        print(format_args!("  PROBLEM  {what}\n           -> {remedy}"));
    }
}

fn heading(title: impl Display) {
    print(title);
}

fn detail(words: impl Display) {
    print(format_args!("  {words}"));
}

/// The checks go on if nobody reads them, for the sake of the exit status.
fn print(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}
