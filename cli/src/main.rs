//! The `evenbeat` command.

/// Writes a line of evenbeat's own to standard error. If that is closed, the session goes on.
macro_rules! say {
    ($($words:tt)*) => {{
        let line = format!("evenbeat: {}\n", format_args!($($words)*));
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}

/// The same, from a daemon to the command at the other end of a socket.
macro_rules! tell {
    ($socket:expr, $($words:tt)*) => {{
        let line = format!("evenbeat: {}\n", format_args!($($words)*));
        let mut socket: &std::os::unix::net::UnixStream = $socket;
        let _ = std::io::Write::write_all(&mut socket, line.as_bytes());
    }};
}

mod command;
mod driver_files;
mod guest_library;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;

use self::command::{
    audit, bench, daemon, demo, doctor, keygen, lasting, launch, qualify, relay, run, serve,
    status, store, worker,
};
use self::guest_library::NVIDIA_SMI;

/// Runs an unmodified GPU program on a remote GPU, through an encrypted stream of fixed-size
/// records at a fixed rate.
#[derive(Parser)]
#[command(
    name = "evenbeat",
    version,
    after_help = "\
Environment:
  EVENBEAT_CLOCK_CPUS  The CPUs to keep for sending and receiving [default: by the rate]
  EVENBEAT_CONFIG      The file that names servers [default: ~/.config/evenbeat/config.toml]
  EVENBEAT_LOG         What to log: off, error, warn, info or debug
  EVENBEAT_SANDBOX     Whether a server and its workers confine themselves: on or off [default: on]
  EVENBEAT_STORE       The folder of a server's stores, or off [default: ~/.cache/evenbeat/store]
  NO_COLOR             Use no colour or bold

Start with `evenbeat demo`, and check a machine or a link with `evenbeat doctor`."
)]
enum Command {
    /// Show what an observer sees of a search on the simulator, with and without protection
    Demo,
    /// Run a program in a session
    Run(daemon::Args),
    /// Start a session that outlives its commands, for `run --session`
    Up(lasting::up::Args),
    /// Show the lasting sessions, or one session's GPUs and their processes
    Status(status::Args),
    /// End a lasting session
    Down(lasting::down::Args),
    /// Make a key, and print its public half
    Keygen(keygen::Args),
    /// Offer this machine's GPUs to clients
    Serve(serve::Args),
    /// List or clear the code and uploads that a server keeps between sessions
    #[command(subcommand)]
    Store(store::Args),
    /// Forward connections to a server, holding no key
    Relay(relay::Args),
    /// Attack a program's own sessions, and report what they leak
    Audit(audit::Args),
    /// Measure a session beside the same GPU used directly
    Bench(bench::Args),
    /// Check this machine and the link to a server, and say what a session would send
    Doctor(doctor::Args),
    /// Test this machine's GPU in every way, and write a report to share
    Qualify(qualify::Args),
    /// Print a script that completes evenbeat's commands and flags in a shell
    #[command(after_help = "Example, for ~/.bashrc:\n  source <(evenbeat completions bash)")]
    Completions {
        /// The shell
        shell: Shell,
    },
    #[command(hide = true)]
    Worker(worker::Args),
    #[command(hide = true)]
    Daemon(daemon::Args),
    #[command(hide = true)]
    LastingDaemon(lasting::up::Args),
    #[command(hide = true)]
    Launched(launch::server::Args),
    #[command(hide = true)]
    Conform(qualify::conform::Args),
    #[command(hide = true, subcommand)]
    AuditSubprocess(audit::subprocess::Args),
}

fn main() -> ExitCode {
    command::survive_large_files();
    let name = std::env::args_os().next().map(PathBuf::from);
    let (outcome, failure) = match name.is_some_and(|name| name.ends_with(NVIDIA_SMI)) {
        true => (status::nvidia_smi::main(), status::nvidia_smi::FAILED),
        false => dispatch(Command::parse()),
    };
    outcome.unwrap_or_else(|error| {
        say!("error: {}", evenbeat_ipc::ulimit::blame(format_args!("{error:#}")));
        ExitCode::from(failure)
    })
}

/// Also gives the exit status for an error.
fn dispatch(command: Command) -> (anyhow::Result<ExitCode>, u8) {
    let done = |()| ExitCode::SUCCESS;
    match command {
        Command::Status(args) => (status::main(&args).map(done), 1),
        Command::Up(args) => (lasting::up::main(&args), run::FAILED),
        Command::Down(args) => (lasting::down::main(&args), 1),
        Command::LastingDaemon(args) => (lasting::daemon::main(&args), 1),
        Command::Demo => (demo::main().map(done), 1),
        Command::Run(args) => (run::main(&args), run::FAILED),
        Command::Daemon(args) => (daemon::main(&args), 1),
        Command::Launched(args) => (launch::server::main(args), 1),
        Command::Keygen(args) => (keygen::main(&args).map(done), 1),
        Command::Serve(args) => (serve::main(args).map(done), 1),
        Command::Store(args) => (store::main(args).map(done), 1),
        Command::Relay(args) => (relay::main(args).map(done), 1),
        Command::Audit(args) => (audit::main(&args), audit::FAILED),
        Command::AuditSubprocess(args) => (audit::subprocess::main(args).map(done), 1),
        Command::Bench(args) => (bench::main(&args).map(done), 1),
        Command::Doctor(args) => (doctor::main(&args), 1),
        Command::Qualify(args) => (qualify::main(args), 1),
        Command::Conform(args) => (qualify::conform::main(&args).map(done), 1),
        Command::Completions { shell } => (print_completions(shell).map(done), 1),
        Command::Worker(args) => (worker::main(&args), 1),
    }
}

fn print_completions(shell: Shell) -> anyhow::Result<()> {
    // A script would offer the hidden commands too.
    let all = Command::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command =
        clap::Command::new("evenbeat").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "evenbeat", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
