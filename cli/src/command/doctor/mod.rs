//! `evenbeat doctor`: checks this machine and the link to a server, and says what to do.

mod evidence;
mod gpus;
mod link;
mod machine;
mod schedule_file;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use evenbeat_core::rate::Rate;

use super::backend::GpuArgs;
use super::launch::{Caller, Purpose, Settings};
use super::route::{Route, RouteArgs};
use super::servers::Plan;
use super::speed::machines_like_this;

#[derive(clap::Args)]
#[command(after_help = "\
With a server it fills the link for under a second, a few times, unless the server has a session.
Exit status: 0 if nothing stands in the way of a session, else 1.")]
pub struct Args {
    #[command(flatten)]
    route: RouteArgs,
    /// Write the rate that a session would get to a new file, as a schedule
    #[arg(long, value_name = "FILE", requires = "remote")]
    out: Option<PathBuf>,
    /// Write a policy for `run --attest` to a new file. It trusts what the server shows now
    #[arg(long, value_name = "FILE", requires = "remote")]
    write_policy: Option<PathBuf>,
    #[command(flatten, next_help_heading = "For a server that --ssh or --via starts")]
    gpu: GpuArgs,
}

/// Prints each finding as it is made.
#[derive(Default)]
struct Findings {
    has_problem: bool,
}

pub fn main(args: &Args) -> Result<ExitCode> {
    super::forbid_core_files();
    args.route.require_keys();
    let Route { mut request, plan } = args.route.resolve(None)?;
    let settings = Settings::default().with_gpu(&args.gpu);
    ensure!(
        settings.is_empty() || plan.as_ref().is_some_and(Plan::launches),
        "--backend and the flags beside it are for a server that --ssh or --via starts"
    );
    let servers =
        plan.map(|plan| plan.start(Purpose::Doctor, Caller::This, settings)).transpose()?;
    request.params.gpus = servers.as_ref().map_or(request.params.gpus, |servers| servers.gpus);
    let count = servers.as_ref().map_or(1, |it| it.names.len());
    ensure!(args.write_policy.is_none() || count == 1, "--write-policy takes one server");
    let mut findings = Findings::default();
    heading("Protection");
    detail("On an ordinary rented GPU, evenbeat protects against the network, not against root on");
    detail(
        "that machine. That takes a confidential VM with a confidential GPU, and `run --attest`.",
    );
    detail("No such machine has run evenbeat.");
    heading("Drivers and GPUs on this machine");
    let has_gpu = machine::check_gpus(&mut findings)?;
    heading("Timers and cores");
    let here = machines_like_this(count, !has_gpu);
    machine::check_timing(&request.settle(&here), here.servers, &findings);
    let mut claims = None;
    if let Some(servers) = &servers {
        for index in 0..count {
            claims = evidence::check(servers, index, &mut findings);
        }
    }
    if let Some(path) = &args.write_policy {
        evidence::write_policy(path, claims.as_ref())?;
    }
    let rates = match &servers {
        Some(servers) => link::check(&request, servers, here, &mut findings),
        None => {
            heading("A session");
            link::describe(&request, &here, None, &findings);
            None
        }
    };
    if let Some(path) = &args.out {
        let rates =
            rates.context("there is no schedule to write, since a link was not measured")?;
        let gpus = u64::from(request.params.gpus);
        let text = schedule_file::text(rates.map(|rate| Rate(rate.0 / gpus)));
        let written = evenbeat_runtime::create_whole(path, 0o666, text.as_bytes());
        written.with_context(|| format!("cannot write {}", path.display()))?;
        detail(format_args!(
            "A schedule of that rate is in {}, for `evenbeat run --schedule`.",
            path.display()
        ));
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
