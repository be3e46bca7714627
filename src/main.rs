//! The `evenbeat` command.

/// Writes a line of evenbeat's own to standard error. If that is closed, the session goes on.
macro_rules! say {
    ($($words:tt)*) => {{
        let line = format!("evenbeat: {}\n", format_args!($($words)*));
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}

mod command;
mod guest_library;
#[path = "../examples/graph/workload/mod.rs"]
mod workload;

use std::process::ExitCode;

use clap::Parser;

use self::command::{audit, bench, demo, hold, keygen, relay, run, serve, worker};

/// Runs an unmodified GPU program on a remote GPU, through an encrypted stream of fixed-size
/// records at a fixed rate.
#[derive(Parser)]
#[command(name = "evenbeat", version)]
enum Command {
    /// Show what an observer sees of a search on the simulator, with and without protection
    Demo,
    /// Run a program in a session
    Run(hold::Args),
    /// Make a key, and print its public half
    Keygen(keygen::Args),
    /// Offer this machine's GPUs to clients
    Serve(serve::Args),
    /// Forward connections to a server, holding no key
    Relay(relay::Args),
    /// Attack a program's own sessions, and report what they leak
    Audit(audit::Args),
    /// Measure a session beside the same GPU used directly
    Bench(bench::Args),
    #[command(hide = true)]
    Worker(worker::Args),
    #[command(hide = true)]
    Hold(hold::Args),
    #[command(hide = true, subcommand)]
    AuditPart(audit::parts::Args),
}

fn main() -> ExitCode {
    let done = |()| ExitCode::SUCCESS;
    let (outcome, failure) = match Command::parse() {
        Command::Demo => (demo::main().map(done), 1),
        Command::Run(args) => (run::main(&args), run::FAILED),
        Command::Hold(args) => (hold::main(&args), 1),
        Command::Keygen(args) => (keygen::main(&args).map(done), 1),
        Command::Serve(args) => (serve::main(args).map(done), 1),
        Command::Relay(args) => (relay::main(args).map(done), 1),
        Command::Audit(args) => (audit::main(&args), audit::FAILED),
        Command::AuditPart(args) => (audit::parts::main(args).map(done), 1),
        Command::Bench(args) => (bench::main(&args).map(done), 1),
        Command::Worker(args) => (worker::main(&args).map(done), 1),
    };
    outcome.unwrap_or_else(|error| {
        say!("error: {error:#}");
        ExitCode::from(failure)
    })
}
