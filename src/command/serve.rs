//! `evenbeat serve`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use evenbeat::{Mode, PublicKey, SecretKey};
use evenbeat_runtime::server::{Config, Server};

use super::backend::GpuArgs;

#[derive(clap::Args)]
pub struct Args {
    /// The address and port to listen on
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7441")]
    listen: String,
    /// The server's secret key, from `evenbeat keygen`
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// A client's public key; repeat it for more
    #[arg(long, value_name = "PUBLIC", required = true)]
    allow: Vec<PublicKey>,
    /// Also accept sessions in a mode that hides less than `encrypted`; repeat it for more
    #[arg(long, value_name = "MODE", value_delimiter = ',')]
    allow_mode: Vec<Mode>,
    /// The number of GPUs to offer. Each serves one session at a time
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=64))]
    gpus: u32,
    #[command(flatten)]
    gpu: GpuArgs,
}

pub fn main(args: Args) -> Result<()> {
    super::forbid_core_files();
    let Args { listen, key, allow: clients, allow_mode: mut modes, gpus, gpu } = args;
    let (key, gpu) = (SecretKey::load(&key)?, gpu.choose());
    gpu.check(gpus)?;
    for index in 0..gpus {
        let checked = gpu.worker(index).arg("--check").output().context("cannot start a worker")?;
        ensure!(checked.status.success(), "GPU {index}: {}", super::worker::complaint(&checked));
    }
    for mode in modes.iter().filter(|&&mode| mode != Mode::Encrypted) {
        say!("warning: accepting `{mode}` mode, in which {}", super::hold::exposure(*mode));
    }
    modes.push(Mode::Encrypted);
    let config =
        Config { key, clients, modes, gpus, worker: Box::new(move |index| gpu.worker(index)) };
    let server =
        Server::bind(&listen, config).with_context(|| format!("cannot listen on {listen}"))?;
    say!("listening on {}", server.address()?);
    super::start_logging();
    server.run()
}
