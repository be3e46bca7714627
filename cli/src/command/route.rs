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
use evenbeat_core::store::KeepName;
use evenbeat_runtime::HandshakeError;
use evenbeat_runtime::client::{Remote, SessionRequest};

use super::attestation::load_policy;
use super::config::{Config, Entry, parse_opening};
use super::speed::{self, SpeedArgs};

const DEFAULT_GPUS: u8 = 1;

#[derive(clap::Args)]
pub struct ServerArgs {
    /// A name from the config file, or the HOST:PORT of a server or relay; repeat it for more
    #[arg(long, value_name = "NAME|ADDR")]
    server: Vec<String>,
    /// This client's secret key, from `evenbeat keygen`
    #[arg(long, value_name = "FILE", requires = "server")]
    key: Option<PathBuf>,
    /// The server's public key; one for each --server, in order, or one for all
    #[arg(long, value_name = "PUBLIC", requires = "server")]
    server_key: Vec<PublicKey>,
}

#[derive(clap::Args)]
pub struct RouteArgs {
    #[command(flatten)]
    servers: ServerArgs,
    /// Start nothing unless each server proves that it meets this policy
    #[arg(long, value_name = "POLICY", requires = "server")]
    attest: Option<PathBuf>,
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
    /// The number of GPUs, on each server [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(GPUS)))]
    gpus: Option<u8>,
}

pub struct Route {
    pub request: SessionRequest,
    /// `None` if no server was named.
    pub servers: Option<Servers>,
}

pub struct Servers {
    pub key: SecretKey,
    /// As the user calls them.
    pub names: Vec<String>,
    /// What each must prove, or nothing if none is to be attested.
    pub policies: Vec<Policy>,
    entries: Vec<Entry>,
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
    pub fn servers(&self) -> Result<Option<Servers>> {
        self.with_entries(self.entries()?)
    }

    fn with_entries(&self, entries: Vec<Entry>) -> Result<Option<Servers>> {
        if entries.is_empty() {
            return Ok(None);
        }
        let key = agreed("key", &self.key, &entries, |entry| entry.key.clone())?;
        let key = key.context("there is no key: pass --key, or set `key` in the config file")?;
        let names = self.server.iter().map(|name| printable(name)).collect();
        Ok(Some(Servers { key: SecretKey::load(&key)?, names, policies: Vec::new(), entries }))
    }

    fn entries(&self) -> Result<Vec<Entry>> {
        let keys = &self.server_key;
        ensure!(
            [0, 1, self.server.len()].contains(&keys.len()),
            "give one --server-key for each --server, or one for all"
        );
        let entry = |(index, server): (usize, &String)| match keys.get(index).or(keys.first()) {
            Some(&server_key) if is_address(server) => {
                let address = server.clone();
                let (key, mode, rate, schedule, leak_bits, gpus, grace, opening, keep, attest) =
                    Default::default();
                Ok(Entry {
                    address,
                    server_key,
                    key,
                    mode,
                    rate,
                    schedule,
                    leak_bits,
                    gpus,
                    grace,
                    opening,
                    keep,
                    attest,
                })
            }
            given => {
                let entry = Config::load().and_then(|config| config.server(server));
                let entry =
                    entry.with_context(|| format!("the server named `{}`", printable(server)))?;
                Ok(Entry { server_key: given.copied().unwrap_or(entry.server_key), ..entry })
            }
        };
        self.server.iter().enumerate().map(entry).collect()
    }
}

impl RouteArgs {
    /// As [`ServerArgs::require_keys`].
    pub fn require_keys(&self) {
        self.servers.require_keys();
    }

    /// The number of GPUs, if no server is named.
    pub fn local_gpus(&self) -> Option<u8> {
        self.servers.server.is_empty().then_some(self.gpus.unwrap_or(DEFAULT_GPUS))
    }

    pub fn resolve(&self, grace: Option<Duration>) -> Result<Route> {
        let entries = self.servers.entries()?;
        let setting = agreed("rate", &self.speed.setting(), &entries, Entry::speed)?;
        let request = speed::request(setting)?;
        let params = SessionParams {
            mode: agreed("mode", &self.mode, &entries, |entry| entry.mode)?.unwrap_or_default(),
            leak_bits: agreed("leak-bits", &self.leak_bits, &entries, |entry| entry.leak_bits)?
                .unwrap_or(0),
            gpus: agreed("gpus", &self.gpus, &entries, |entry| entry.gpus)?.unwrap_or(DEFAULT_GPUS),
            grace: agreed("grace", &grace, &entries, |entry| entry.grace)?.unwrap_or(GRACE),
            ..request.params.clone()
        };
        let opening = agreed("opening", &self.opening, &entries, |entry| entry.opening)?;
        let policies = self.policies(&entries)?;
        let servers = self.servers.with_entries(entries)?.map(|it| Servers { policies, ..it });
        let request = SessionRequest { params, opening, is_local: servers.is_none(), ..request };
        Ok(Route { request, servers })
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
}

impl Servers {
    /// Looks up the address of one.
    pub fn find(&self, index: usize) -> Result<Remote> {
        let Entry { address, server_key, .. } = &self.entries[index];
        let found = Remote::find(address, *server_key).with_context(|| printable(address))?;
        Ok(found.with_policy(self.policies.get(index).cloned()))
    }

    /// The port in the address of one.
    pub fn port(&self, index: usize) -> String {
        printable(self.entries[index].address.rsplit(':').next().unwrap_or_default())
    }

    /// Says why one would not talk, and what to do about it.
    pub fn explain(&self, error: HandshakeError) -> String {
        match error {
            HandshakeError::WrongKey => {
                "wrong key: the server's key is not the one in --server-key or the config file"
                    .into()
            }
            HandshakeError::KeyNotAccepted => {
                format!("wrong key: the server does not allow {}", self.key.public())
            }
            HandshakeError::Io(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                format!("{error}; `evenbeat serve` listens only on loopback unless given --listen")
            }
            error => error.to_string(),
        }
    }
}

/// The name under which uploads are kept: the flag's, or else the config file's.
pub fn agreed_keep(flag: &Option<KeepName>, servers: Option<&Servers>) -> Result<Option<KeepName>> {
    let entries = servers.map_or(&[][..], |servers| &servers.entries);
    agreed("keep", flag, entries, |entry| entry.keep.clone())
}

fn is_address(server: &str) -> bool {
    server.contains(':')
}

/// The flag's value, or else the one that the servers' entries give.
fn agreed<T: Clone + PartialEq>(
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
