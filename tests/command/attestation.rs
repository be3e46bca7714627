//! Whole sessions under the test root, and servers that cheat with their evidence.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use evenbeat::{ErrorKind, Mode, Options, SecretKey, Session};
use evenbeat_attest::simulated::{self, Cpu};
use evenbeat_attest::{Challenge, Evidence, GpuMode, Policy};
use evenbeat_runtime::attestation;
use evenbeat_runtime::client::Remote;
use evenbeat_runtime::server::{self, Config, GpuSummary};
use tempfile::TempDir;

use crate::harness::{Outcome, Running, Server, Steady, built, evenbeat, outcome};
use crate::network::Network;

const TEST_ROOT: &str = "test-root = true";

fn policy(folder: &Path, keys: &str, measurement: [u8; 48]) -> String {
    let path = folder.join("policy.toml");
    let digits = hex::encode(measurement);
    let text = format!("version = 1\n{keys}\n[snp]\nmeasurements = ['{digits}']\n");
    std::fs::write(&path, text).unwrap();
    path.to_str().unwrap().into()
}

/// `None` on a real GPU.
fn confidential(args: &[&str]) -> Option<Server> {
    (crate::harness::backend() == "sim").then(|| Server::start(args))
}

#[track_caller]
fn assert_refused(run: Outcome, words: &str) {
    let run = run.expect(125, words);
    assert!(run.stdout.is_empty() && !run.stderr.contains("protects"), "{run:#?}");
}

/// A server in this process that has the key which its client pins, and gives any evidence it likes.
struct Cheat {
    address: String,
    public: String,
    folder: TempDir,
}

impl Cheat {
    fn start(attest: impl Fn(&Challenge) -> Evidence + Send + Sync + 'static) -> Self {
        let folder = TempDir::new().unwrap();
        let client = crate::harness::keygen(&folder.path().join("client"));
        let key = SecretKey::generate();
        let public = key.public().to_string();
        let config = Config {
            key,
            clients: vec![client.parse().unwrap()],
            modes: vec![Mode::Encrypted],
            gpus: GpuSummary::unopened(1, true),
            worker: Box::new(|_| evenbeat(&["worker", "--backend=sim", "--index=0"])),
        };
        let server = server::Server::bind("127.0.0.1:0", config).unwrap();
        let server = server.with_attester(Box::new(move |challenge, _| Ok(attest(challenge))));
        let address = server.address().unwrap().to_string();
        std::thread::spawn(move || server.run());
        Self { address, public, folder }
    }

    fn run(&self) -> Outcome {
        let folder = self.folder.path();
        let mut run = evenbeat(&["run", "--server", &self.address, "--server-key", &self.public]);
        run.arg("--key").arg(folder.join("client"));
        run.args(["--attest", &policy(folder, TEST_ROOT, simulated::MEASUREMENT)]);
        outcome(run.args(["echo", "started"]))
    }
}

#[test]
fn doctor_writes_a_policy_under_which_a_named_server_attests() {
    for (kind, words) in [("snp", "on AMD SEV-SNP"), ("tdx", "on Intel TDX")] {
        let Some(server) = confidential(&["--sim-confidential", kind, "--gpus=2"]) else { return };
        let file = |name| -> PathBuf { server.folder.path().join(name) };
        let entry = format!("address = '{}'\nserver-key = '{}'", server.address, server.public);
        let config = format!(
            "key = 'client'\n[servers.plain]\n{entry}\n[servers.lab]\n{entry}\nattest = 'seen.toml'"
        );
        std::fs::write(file("config.toml"), config).unwrap();
        let command = |args: &[&str]| {
            let mut command = evenbeat(args);
            outcome(command.env("EVENBEAT_CONFIG", file("config.toml")).current_dir("/"))
        };
        assert_refused(command(&["run", "--server=lab", "echo", "started"]), "seen.toml");
        let out = format!("--write-policy={}", file("seen.toml").display());
        let seen = command(&["doctor", "--server=plain", "--rate=1M", &out]);
        for words in [words, "GPU 1 is in confidential", "test root", "trusts what this server"] {
            assert!(seen.stdout.contains(words), "{seen:#?}");
        }
        let mixed = command(&["run", "--server=lab", "--server=plain", "echo", "started"]);
        assert_refused(mixed, "only some of these servers");
        let run = command(&["run", "--server=lab", "--gpus=2", "--rate=1M", "echo", "started"]);
        let run = run.expect(0, "not the host: the server is attested only under the test root");
        assert_eq!(run.stdout, "started\n");
        assert!(run.stderr.contains("the GPU's copies block, so its tick is"), "{run:#?}");
    }
}

#[test]
fn an_attested_session_works_and_resumes() {
    let Some(server) = confidential(&["--sim-confidential=snp"]) else { return };
    let policy = policy(server.folder.path(), TEST_ROOT, simulated::MEASUREMENT);
    let (relay, address) = server.relay(&[]);
    let mut steady = Steady::start(&server, &address, &["--attest", &policy]);
    drop(relay);
    steady.run.await_message("trying to resume");
    let again = ["relay", "--listen", &address, "--to", &server.address];
    let _relay = Running::start(&mut evenbeat(&again));
    steady.run.await_message("has resumed after");
    steady.await_round();
    steady.finish();
}

#[test]
fn a_programs_own_session_attests_and_resumes_on_several_connections() {
    let Some(server) = confidential(&["--sim-confidential=snp", "--allow-mode=baseline"]) else {
        return;
    };
    let network = Network::to(&server.address);
    let key = SecretKey::load(&server.folder.path().join("client")).unwrap();
    let connect = |measurement| {
        // Two cores could not pad a rate that takes three connections.
        let options = Options::default().mode(Mode::Baseline).rate("9G").unwrap();
        let options = options.attest(policy(server.folder.path(), TEST_ROOT, measurement)).unwrap();
        Session::connect(&network.address, &key, server.public.parse().unwrap(), options)
    };
    let connections = || network.handshakes().len() / 2;
    let session = connect(simulated::MEASUREMENT).unwrap();
    assert_eq!(connections(), 3);
    let stream = session.gpu().stream().unwrap();
    let values: Vec<u32> = (0..1 << 20).collect();
    let buffer = stream.upload(&values).unwrap();
    stream.wait().unwrap();
    network.cut();
    assert!(stream.download(&buffer).unwrap() == values && connections() >= 6);
    session.close().unwrap();
}

#[test]
fn the_rust_api_and_the_store_commands_refuse_another_image() {
    let Some(mut server) = confidential(&["--sim-confidential=snp"]) else { return };
    let mut run = server.run(&server.address, &["--"]);
    outcome(run.arg(built("examples/behave")).arg("once")).expect(0, "");
    server.process.await_message("GPU 0: the session has ended");
    let folder = server.folder.path();
    let entry = format!("address = '{}'\nserver-key = '{}'", server.address, server.public);
    let config = format!("key = 'client'\n[servers.lab]\n{entry}\nattest = 'policy.toml'");
    std::fs::write(folder.join("config.toml"), config).unwrap();
    let store = |what, measurement| {
        policy(folder, TEST_ROOT, measurement);
        let mut command = evenbeat(&["store", what, "--server=lab"]);
        outcome(command.env("EVENBEAT_CONFIG", folder.join("config.toml")))
    };
    store("clear", [0; 48]).expect(1, "the check of the measurement failed");

    let key = SecretKey::load(&folder.join("client")).unwrap();
    let options = Options::default().attest(folder.join("policy.toml")).unwrap();
    let refused =
        Session::connect_all(&[(&server.address, server.public.parse().unwrap())], &key, options);
    assert_eq!(refused.err().unwrap().kind(), ErrorKind::Attestation);
    assert_eq!(
        Options::default().attest(folder.join("none")).unwrap_err().kind(),
        ErrorKind::Invalid
    );

    assert!(store("clear", simulated::MEASUREMENT).expect(0, "").stdout.contains("code"));
    assert_eq!(store("list", simulated::MEASUREMENT).expect(0, "").stdout, "0 B in all\n");
}

#[test]
fn a_worker_refuses_a_gpu_that_is_not_the_one_that_was_attested() {
    // This evidence is good, but has another measurement than the GPU that the worker will find.
    let cheat = Cheat::start(|challenge| {
        let gpu = simulated::gpu(&challenge.gpu_nonce(0), &|report| report[60] ^= 1);
        simulated::vouch(Cpu::Snp, challenge, vec![gpu], &|_| {})
    });
    assert_refused(cheat.run(), "its GPU is not the one that was attested");
}

#[test]
fn an_attested_store_opens_for_no_run_that_is_not() {
    let Some(mut server) = confidential(&["--sim-confidential=snp"]) else { return };
    let policy = policy(server.folder.path(), TEST_ROOT, simulated::MEASUREMENT);
    let attest = ["--attest", &policy];
    let said = [&attest[..], &attest, &[]].map(|args| {
        let mut run = server.run(&server.address, args);
        let ran = outcome(run.arg("--").arg(built("examples/behave")).arg("once")).expect(0, "");
        server.process.await_message("GPU 0: the session");
        ["was cold", "failed to verify"].map(|words| ran.stderr.contains(words))
    });
    assert_eq!(said, [[true, false], [false, false], [true, true]]);
}

#[test]
fn no_evidence_another_image_and_an_unnamed_test_root_start_no_program() {
    let Some(server) = confidential(&["--sim-confidential=snp", "--gpus=2"]) else { return };
    let run = |server: &Server, keys, measurement| {
        let policy = policy(server.folder.path(), keys, measurement);
        outcome(&mut server.run(&server.address, &["--attest", &policy, "echo", "started"]))
    };
    assert_refused(run(&server, TEST_ROOT, [0; 48]), "the check of the measurement failed");
    assert_refused(run(&server, "", simulated::MEASUREMENT), "the check of the root failed");
    let ordinary = Server::start(&[]);
    assert_refused(run(&ordinary, TEST_ROOT, simulated::MEASUREMENT), "offers no evidence");
}

#[test]
fn evidence_is_good_once_and_refused_when_replayed() {
    let first = OnceLock::new();
    let cheat = Cheat::start(move |challenge| {
        first.get_or_init(|| simulated::evidence(Cpu::Snp, challenge, 1)).clone()
    });
    assert_eq!(cheat.run().expect(0, "attested").stdout, "started\n");
    assert_refused(cheat.run(), "the check of the binding failed: the CPU");
}

#[test]
fn evidence_that_is_relayed_from_another_handshake_is_refused() {
    let Some(real) = confidential(&["--sim-confidential=snp"]) else { return };
    let key = SecretKey::load(&real.folder.path().join("client")).unwrap();
    let remote = Remote::find(&real.address, real.public.parse().unwrap()).unwrap();
    let fetch = move || attestation::ask(&remote, &key).unwrap().evidence;
    let whole = fetch.clone();
    assert_refused(Cheat::start(move |_| whole()).run(), "binding failed: the CPU");
    // A true confidential VM, which borrows another's GPU.
    let cheat =
        Cheat::start(move |challenge| simulated::vouch(Cpu::Snp, challenge, fetch().gpus, &|_| {}));
    assert_refused(cheat.run(), "binding failed: GPU 0");
}

#[test]
fn a_gpu_that_is_not_confidential_is_refused() {
    let cheat = Cheat::start(|challenge| {
        let mut gpu = simulated::gpu(&challenge.gpu_nonce(0), &|_| {});
        gpu.mode = GpuMode::Off;
        simulated::vouch(Cpu::Snp, challenge, vec![gpu], &|_| {})
    });
    assert_refused(cheat.run(), "GPU 0: its confidential mode is off");
}

#[test]
fn a_policy_that_claims_the_host_must_pin_the_firmware_and_the_gpu() {
    let fixture = include_str!("../fixtures/policy-1.toml");
    for (start, lack) in [("least-firmware", "`least-firmware`"), ("2 = ", "[gpu.measurements]")] {
        let lines: Vec<_> = fixture.lines().filter(|line| !line.starts_with(start)).collect();
        let refusal = lines.join("\n").parse::<Policy>().unwrap_err().to_string();
        assert!(refusal.contains(lack), "{refusal}");
    }
}
