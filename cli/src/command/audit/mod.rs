//! `evenbeat audit`: attacks a program's own sessions, and says what it learnt.

mod attached;
mod campaign;
mod live;
pub mod subprocess;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use evenbeat::Mode;
use evenbeat_audit::attack::FEWEST_ROUNDS;
use evenbeat_audit::program::Program;
use evenbeat_audit::report::Report;
use evenbeat_audit::store::{LONGEST_WINDOW, Store};
use evenbeat_audit::victims::Victim;
use evenbeat_core::schedule::parse_duration;

use self::campaign::Campaign;
use super::backend::GpuArgs;
use super::speed::SpeedArgs;

/// The exit statuses, as `diff` has them.
const LEAK: u8 = 1;
pub const FAILED: u8 = 2;

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 if no leak was found, 1 for a leak, 2 for an error.")]
pub struct Args {
    /// A secret input, which takes the place of {} in the program's arguments; give two or more
    #[arg(long, value_name = "TEXT", requires = "program", allow_hyphen_values = true)]
    input: Vec<OsString>,
    /// The built-in program to attack, if you give none [default: classifier]
    #[arg(long, value_name = "NAME", conflicts_with = "program", value_parser = victim_parser())]
    victim: Option<Victim>,
    /// The mode to judge: baseline, batched, wire, managed or encrypted
    #[arg(long, default_value_t)]
    mode: Mode,
    /// Do not also run in `baseline`, which shows whether the inputs differ at all
    #[arg(long)]
    no_control: bool,
    /// The runs to make in each mode, of all inputs together
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    trials: u32,
    /// The length of a trial [default: half again as long as the slowest input takes]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    window: Option<Duration>,
    #[command(flatten)]
    speed: SpeedArgs,
    /// Add the trials to this file, and attack all that it holds; with --trials 0, only attack
    #[arg(long, value_name = "FILE")]
    keep: Option<PathBuf>,
    /// Only add trials, and leave the attack for later
    #[arg(long, requires = "keep", conflicts_with_all = ["json", "html"])]
    record_only: bool,
    /// Write the findings as JSON; `-` prints them in place of the verdict
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write a report with plots, as one page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Run a built-in victim on real clocks even on the simulator
    #[arg(long)]
    real_clocks: bool,
    #[command(flatten)]
    gpu: GpuArgs,
    /// The program and its arguments [default: a built-in victim, on the simulator]
    #[arg(trailing_var_arg = true, value_name = "PROGRAM")]
    program: Vec<OsString>,
}

/// What is attacked.
enum Subject<'a> {
    Victim(Victim),
    Program(Program<'a>),
}

pub fn main(args: &Args) -> Result<ExitCode> {
    super::forbid_core_files();
    let subject = args.subject()?;
    let mut store = match &args.keep {
        Some(path) => Store::open(path, args.trials > 0).with_context(|| format!("{path:?}"))?,
        None => Store::default(),
    };
    args.check_outputs()?;
    let mut notes = Vec::new();
    if args.trials > 0 {
        notes.extend(Campaign::new(args, &subject, &mut store)?.run()?);
    }
    if args.record_only {
        return Ok(ExitCode::SUCCESS);
    }
    let setup = store.setup().context("there are no trials to attack")?;
    let mut report =
        Report::new(setup, store.batches(), args.mode).map_err(anyhow::Error::from_boxed)?;
    report.notes.extend(notes);
    let prints_json = args.json.as_deref().is_some_and(is_stdout);
    let printed = if prints_json { report.to_json() } else { report.to_string() };
    let printed = std::io::stdout().write_all(printed.as_bytes());
    let files = [(&args.json, Report::to_json as fn(&_) -> _), (&args.html, Report::to_html)];
    for (path, text) in files {
        if let Some(path) = path.as_deref().filter(|path| !is_stdout(path)) {
            evenbeat_runtime::replace_whole(path, text(&report).as_bytes())
                .with_context(|| format!("cannot write {path:?}"))?;
        }
    }
    printed.context("cannot print the verdict")?;
    Ok(if report.leak { LEAK.into() } else { ExitCode::SUCCESS })
}

impl Args {
    fn subject(&self) -> Result<Subject<'_>> {
        let subject = match self.program.is_empty() {
            true => Subject::Victim(self.victim.unwrap_or(Victim::ALL[0])),
            false => Subject::Program(Program::new(&self.program, &self.input)?),
        };
        let fewest = FEWEST_ROUNDS * subject.inputs().len();
        ensure!(
            self.trials as usize >= fewest || self.keep.is_some(),
            "an attack on these inputs needs --trials {fewest} or more"
        );
        ensure!(self.window <= Some(LONGEST_WINDOW), "--window is at most {LONGEST_WINDOW:?}");
        Ok(subject)
    }

    /// Finds out now, and not after the trials, if a report cannot be written or would destroy
    /// something.
    fn check_outputs(&self) -> Result<()> {
        ensure!(!self.html.as_deref().is_some_and(is_stdout), "--html needs a file");
        let given = self.input.iter().chain(&self.program).map(Path::new);
        let given = given.chain(self.keep.as_deref()).chain(self.speed.schedule());
        let mut taken: Vec<_> = given.filter_map(|path| path.canonicalize().ok()).collect();
        for path in self.json.iter().chain(&self.html).filter(|path| !is_stdout(path)) {
            if path.exists() && !path.is_file() && !path.is_dir() {
                // A pipe or a device has nothing to lose.
                continue;
            }
            let is_new = !path.exists();
            let opened = std::fs::File::options().append(true).create(true).open(path);
            let real = opened.and_then(|_| path.canonicalize());
            let real = real.with_context(|| format!("cannot write {path:?}"))?;
            if is_new {
                std::fs::remove_file(&real)?;
            }
            ensure!(!taken.contains(&real), "a report would overwrite {path:?}");
            taken.push(real);
        }
        Ok(())
    }
}

impl Subject<'_> {
    fn inputs(&self) -> Vec<String> {
        match self {
            Self::Victim(victim) => victim.inputs.map(String::from).into(),
            Self::Program(program) => program.input_names(),
        }
    }
}

fn is_stdout(path: &Path) -> bool {
    path == "-"
}

fn victim_parser() -> impl TypedValueParser<Value = Victim> {
    PossibleValuesParser::new(Victim::ALL.map(|victim| victim.name)).try_map(|name| {
        Victim::ALL.into_iter().find(|victim| victim.name == name).ok_or("there is no such victim")
    })
}
