//! The subcommands, and what they share.

mod backend;
pub mod bench;
pub mod demo;
pub mod keygen;
mod local;
pub mod relay;
pub mod run;
pub mod serve;
mod supervise;
pub mod worker;

/// For the commands that run for good, and report what happens to them.
fn start_logging() {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
}
