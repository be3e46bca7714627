//! Which servers a command uses, and on what parameters: from its flags, and else from the config file.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::error::ErrorKind;
use evenbeat::{Mode, PublicKey, SecretKey};
use evenbeat_attest::Policy;
use evenbeat_core::failure::printable;
use evenbeat_core::limits::GPUS;
use evenbeat_core::params::{GRACE, SessionParams};
use evenbeat_core::rate::MOST_LEAK_BITS;
use evenbeat_runtime::client::SessionRequest;

use super::attestation::{EvidenceArgs, load_policy};
use super::config::{Config, Entry, parse_opening};
use super::launch::{Direct, Host, Settings, Words};
use super::servers::Plan;
use super::speed::{self, SpeedArgs};

const DEFAULT_GPUS: u8 = 1;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("remote").multiple(true))]
pub struct ServerArgs {
    /// Start a server for this command on a host that `ssh` reaches; repeat it for more
    #[arg(long, value_name = "HOST", group = "remote", value_hint = clap::ValueHint::Hostname)]
    ssh: Vec<Host>,
    /// The same through a command that carries standard streams, as 'srun --gres=gpu:2' or 'kubectl exec -i POD --'
    #[arg(long, value_name = "COMMAND", group = "remote")]
    via: Vec<Words>,
    /// The command and options for --ssh, as 'ssh -p 2222 -i KEY' [default: ssh]
    #[arg(long, value_name = "COMMAND", requires = "remote")]
    ssh_command: Option<Words>,
    /// The ports on which such a server may be dialled, or `off` to go only through its command [default: 7441-7460]
    #[arg(long, value_name = "PORTS", requires = "remote")]
    direct: Option<Direct>,
    /// A name from the config file, or the HOST:PORT of a server or relay; repeat it for more
    #[arg(long, value_name = "NAME|ADDR", group = "remote")]
    server: Vec<String>,
    /// This client's secret key, from `evenbeat keygen`
    #[arg(long, value_name = "FILE", requires = "server")]
    key: Option<PathBuf>,
    /// The server's public key; one for each --server, in order, or one for all
    #[arg(long, value_name = "PUBLIC", requires = "server")]
    server_key: Vec<PublicKey>,
    /// Do nothing unless each server proves that it meets this policy
    #[arg(long, value_name = "POLICY", requires = "remote")]
    attest: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct RouteArgs {
    #[command(flatten)]
    servers: ServerArgs,
    #[command(flatten)]
    evidence: EvidenceArgs,
    /// How much to hide: baseline, batched, wire, managed or encrypted [default: encrypted]
    #[arg(long)]
    mode: Option<Mode>,
    #[command(flatten)]
    speed: SpeedArgs,
    /// Let the rate fall to 1 Mb/s while the program needs little, which leaks at most N bits [default: 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=i64::from(MOST_LEAK_BITS)))]
    leak_bits: Option<u8>,
    /// The least time before any kernel runs, up to 10m; the bus does not show when libraries were opened within it [default: 200ms]
    #[arg(long, value_name = "TIME", value_parser = parse_opening)]
    opening: Option<Duration>,
    /// The number of GPUs, on each server [default: 1; with --via, all that it was given]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(GPUS)))]
    gpus: Option<u8>,
}

pub struct Route {
    pub request: SessionRequest,
    /// `None` if no server was named.
    pub plan: Option<Plan>,
}

impl ServerArgs {
    /// Exits as for any other wrong command line, if an address comes without its keys.
    pub fn require_keys(&self) {
        let has_keys = self.key.is_some() && !self.server_key.is_empty();
        if !has_keys && self.server.iter().any(|server| is_address(server)) {
            let words = "an address needs --key <FILE> and --server-key <PUBLIC>; \
                         or give the server a name in the config file\n";
            clap::Error::raw(ErrorKind::MissingRequiredArgument, words).exit();
        }
    }

    /// `None` if no server is named.
    pub fn plan(&self) -> Result<Option<Plan>> {
        self.with_entries(self.entries()?)
    }

    fn with_entries(&self, entries: Vec<Entry>) -> Result<Option<Plan>> {
        if entries.is_empty() {
            return Ok(None);
        }
        let policies = self.policies(&entries)?;
        let standing = Vec::from_iter(entries.iter().filter(|it| it.address.is_some()).cloned());
        let key = if standing.is_empty() {
            SecretKey::generate()
        } else {
            let key = agreed("key", &self.key, &standing, |entry| entry.key.clone())?;
            let why = "there is no key: pass --key, or set `key` in the config file";
            SecretKey::load(&key.context(why)?)?
        };
        let (gpus, settings) = Default::default();
        Ok(Some(Plan { key, entries, policies, gpus, settings }))
    }

    fn policies(&self, entries: &[Entry]) -> Result<Vec<Policy>> {
        let paths = entries.iter().filter_map(|it| self.attest.as_ref().or(it.attest.as_ref()));
        let policies = paths.map(|path| load_policy(path)).collect::<Result<Vec<_>>>()?;
        // Data moves between a session's GPUs.
        ensure!(
            [0, entries.len()].contains(&policies.len()),
            "only some of these servers have `attest`; give it to all, or pass --attest"
        );
        Ok(policies)
    }

    /// Those of `--server` come first, then those of `--ssh`, and then those of `--via`.
    fn entries(&self) -> Result<Vec<Entry>> {
        let keys = &self.server_key;
        ensure!(
            [0, 1, self.server.len()].contains(&keys.len()),
            "give one --server-key for each --server, or one for all"
        );
        let named = |(index, server): (usize, &String)| {
            let name = Some(printable(server));
            let server_key = keys.get(index).or(keys.first()).copied();
            if server_key.is_some() && is_address(server) {
                return Ok(Entry {
                    name,
                    address: Some(server.clone()),
                    server_key,
                    ..Entry::default()
                });
            }
            let entry = Config::load().and_then(|config| config.server(server));
            let entry =
                entry.with_context(|| format!("the server named `{}`", printable(server)))?;
            Ok(Entry { name, server_key: server_key.or(entry.server_key), ..entry })
        };
        let hosts = self.ssh.iter().map(|it| Entry { ssh: Some(it.clone()), ..Entry::default() });
        let commands =
            self.via.iter().map(|it| Entry { via: Some(it.clone()), ..Entry::default() });
        let with_flags = |entry: Entry| Entry {
            ssh_command: self.ssh_command.clone().or(entry.ssh_command),
            direct: self.direct.or(entry.direct),
            ..entry
        };
        let all = self.server.iter().enumerate().map(named).chain(hosts.chain(commands).map(Ok));
        all.map(|entry| entry.map(with_flags)).collect()
    }
}

impl RouteArgs {
    /// As [`ServerArgs::require_keys`].
    pub fn require_keys(&self) {
        self.servers.require_keys();
    }

    /// Whether the servers apply this environment's choice of GPUs.
    pub fn servers_choose(&self) -> bool {
        self.servers.entries().is_ok_and(|entries| entries.iter().all(|it| it.via.is_some()))
    }

    pub fn resolve(&self, grace: Option<Duration>) -> Result<Route> {
        let entries = self.servers.entries()?;
        let setting = agreed("rate", &self.speed.setting(), &entries, Entry::speed)?;
        let request = speed::request(setting)?;
        let gpus = agreed("gpus", &self.gpus, &entries, |entry| entry.gpus)?;
        let params = SessionParams {
            mode: agreed("mode", &self.mode, &entries, |entry| entry.mode)?.unwrap_or_default(),
            leak_bits: agreed("leak-bits", &self.leak_bits, &entries, |entry| entry.leak_bits)?
                .unwrap_or(0),
            gpus: gpus.unwrap_or(DEFAULT_GPUS),
            grace: agreed("grace", &grace, &entries, |entry| entry.grace)?.unwrap_or(GRACE),
            ..request.params.clone()
        };
        let opening = agreed("opening", &self.opening, &entries, |entry| entry.opening)?;
        let settings = Settings::default().with_evidence(&self.evidence);
        ensure!(
            settings.is_empty() || entries.iter().any(|entry| entry.target().is_some()),
            "--certificates and --sim-confidential are for a server that --ssh or --via starts"
        );
        let plan = self.servers.with_entries(entries)?;
        let plan = plan.map(|plan| Plan { gpus, settings, ..plan });
        let request = SessionRequest { params, opening, is_local: plan.is_none(), ..request };
        Ok(Route { request, plan })
    }
}

fn is_address(server: &str) -> bool {
    server.contains(':')
}

/// The flag's value, or else the one that the servers' entries give.
pub fn agreed<T: Clone + PartialEq>(
    name: &str,
    flag: &Option<T>,
    entries: &[Entry],
    get: impl Fn(&Entry) -> Option<T>,
) -> Result<Option<T>> {
    let mut given = entries.iter().filter_map(get);
    let first = given.next();
    ensure!(
        flag.is_some() || given.all(|other| Some(other) == first),
        "the config file gives these servers different values of {}; pass --{name}",
        if name == "rate" { "`rate` or `schedule`".into() } else { format!("`{name}`") }
    );
    Ok(flag.clone().or(first))
}
