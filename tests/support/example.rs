// Lets the examples in the Rust API's documentation run. They include this file, since a doctest
// cannot count on the `evenbeat` command having been built.

use std::env;
use std::process::{Command, exit};

use evenbeat::{Mode, SecretKey};
use evenbeat_backend_sim::{SimConfig, SimGpu};
use evenbeat_ipc::{Listener, SESSION_VARIABLE};
use evenbeat_runtime::client::Session;
use evenbeat_runtime::server::{Config, GpuSummary, Server};

/// Does as `evenbeat run` would, and returns only in the process that is the program. That has a
/// simulated GPU, and `scale.hsaco` in its folder.
pub fn enter() {
    match env::args().nth(1).as_deref() {
        Some("program") => {}
        Some("worker") => {
            let config = SimConfig::default();
            evenbeat_runtime::worker::run(|setup| Ok(Box::new(SimGpu::open(&config, &setup)?)))
                .unwrap();
            exit(0)
        }
        _ => exit(run_program().into()),
    }
}

/// Gives 0 if it succeeded.
fn run_program() -> u8 {
    let folder = tempfile::tempdir().unwrap();
    let mut build = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/build.sh"));
    build.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/scale.hip"));
    assert!(build.args([".", "gfx90a"]).current_dir(&folder).status().unwrap().success());
    let [built, wanted] = ["scale.gfx90a.hsaco", "scale.hsaco"].map(|it| folder.path().join(it));
    std::fs::rename(built, wanted).unwrap();

    let key = SecretKey::generate();
    let client = SecretKey::generate();
    let public = key.public();
    let clients = vec![client.public()];
    let modes = vec![Mode::Encrypted];
    let gpus = GpuSummary::unopened(1, true);
    let config = Config { key, clients, modes, gpus, worker: Box::new(|_| myself("worker")) };
    let server = Server::bind("127.0.0.1:0", config).unwrap();
    let address = server.address().unwrap();
    std::thread::spawn(move || server.run());

    let session = Session::connect(address, &client, public, evenbeat_core::params::SessionParams::default()).unwrap();
    let name = format!("evenbeat-{:032x}", u128::from_le_bytes(evenbeat_runtime::random()));
    let listener = Listener::bind(&name).unwrap();
    std::thread::spawn(move || session.admit(listener.accept()?));
    let status = myself("program").env(SESSION_VARIABLE, name).current_dir(&folder).status();
    (!status.unwrap().success()).into()
}

fn myself(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg(role);
    command
}
