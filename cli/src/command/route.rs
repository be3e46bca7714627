//! Which servers a command uses, and on what parameters: from its flags, and else from the config file.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::error::ErrorKind;
use evenbeat::{PublicKey, SecretKey};
use evenbeat_core::device::Direction;
use evenbeat_core::failure::printable;
use evenbeat_core::limits::GPUS;
use evenbeat_core::params::{GRACE, SessionParams};
use evenbeat_core::schedule::{PRESETS, Schedule};
use evenbeat_runtime::client::Remote;
use evenbeat_runtime::{HandshakeError, load_schedule};

use super::config::{Config, Entry};

const DEFAULT_GPUS: u8 = 1;

#[derive(clap::Args)]
pub struct RouteArgs {
    /// A name from the config file, or the HOST:PORT of a server or relay; repeat it for more
    #[arg(long, value_name = "NAME|ADDR")]
    server: Vec<String>,
    /// This client's secret key, from `evenbeat keygen`
    #[arg(long, value_name = "FILE", requires = "server")]
    key: Option<PathBuf>,
    /// The server's public key; one for each --server, in order, or one for all
    #[arg(long, value_name = "PUBLIC", requires = "server")]
    server_key: Vec<PublicKey>,
    /// A preset (wan, lan, train, fast, wait, launch, upload, download, bulk, max, paper) or a TOML file [default: wan]
    #[arg(long, value_name = "NAME|FILE")]
    pub schedule: Option<PathBuf>,
    /// The number of GPUs, on each server [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=i64::from(GPUS)))]
    gpus: Option<u8>,
}

pub struct Route {
    pub params: SessionParams,
    /// The preset's name, or the file's.
    pub schedule: String,
    /// `None` if no server was named.
    pub servers: Option<Servers>,
}

pub struct Servers {
    pub key: SecretKey,
    /// As the user calls them.
    pub names: Vec<String>,
    entries: Vec<Entry>,
}

impl RouteArgs {
    /// Exits as for any other wrong command line, if an address comes without its keys.
    pub fn require_keys(&self) {
        let has_keys = self.key.is_some() && !self.server_key.is_empty();
        if !has_keys && self.server.iter().any(|server| is_address(server)) {
            let words = "an address needs --key <FILE> and --server-key <PUBLIC>; \
                         or give the server a name in the config file\n";
            clap::Error::raw(ErrorKind::MissingRequiredArgument, words).exit();
        }
    }

    /// The number of GPUs, if no server is named.
    pub fn local_gpus(&self) -> Option<u8> {
        self.server.is_empty().then_some(self.gpus.unwrap_or(DEFAULT_GPUS))
    }

    pub fn resolve(&self, grace: Option<Duration>) -> Result<Route> {
        let entries = self.entries()?;
        let schedule = agreed("schedule", &self.schedule, &entries, |entry| &entry.schedule)?;
        let schedule = schedule.unwrap_or(PRESETS[0].0.into());
        let params = SessionParams {
            schedule: load_schedule(&schedule)?,
            gpus: agreed("gpus", &self.gpus, &entries, |entry| &entry.gpus)?
                .unwrap_or(DEFAULT_GPUS),
            grace: agreed("grace", &grace, &entries, |entry| &entry.grace)?.unwrap_or(GRACE),
            ..SessionParams::default()
        };
        let servers = (!entries.is_empty()).then(|| {
            let key = agreed("key", &self.key, &entries, |entry| &entry.key)?;
            let key =
                key.context("there is no key: pass --key, or set `key` in the config file")?;
            let names = self.server.iter().map(|name| printable(name)).collect();
            anyhow::Ok(Servers { key: SecretKey::load(&key)?, names, entries })
        });
        Ok(Route {
            params,
            schedule: schedule.display().to_string(),
            servers: servers.transpose()?,
        })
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
                let (key, schedule, gpus, grace) = Default::default();
                Ok(Entry { address, server_key, key, schedule, gpus, grace })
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

impl Servers {
    /// Looks up the address of one.
    pub fn find(&self, index: usize) -> Result<Remote> {
        let Entry { address, server_key, .. } = &self.entries[index];
        Remote::find(address, *server_key).with_context(|| printable(address))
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

/// What a schedule sends for a number of GPUs.
pub fn traffic(schedule: &Schedule, gpus: usize) -> String {
    let [up, down] = [Direction::Up, Direction::Down]
        .map(|direction| schedule.rates().of(direction).0 as f64 / 8.0 * gpus as f64);
    let hourly = (up + down) * 3600e-9;
    format!("{:.1} Mb/s up and {:.1} Mb/s down, {hourly:.1} GB an hour", up * 8e-6, down * 8e-6)
}

fn is_address(server: &str) -> bool {
    server.contains(':')
}

/// The flag's value, or else the one that the servers' entries give.
fn agreed<T: Clone + PartialEq>(
    name: &str,
    flag: &Option<T>,
    entries: &[Entry],
    get: impl Fn(&Entry) -> &Option<T>,
) -> Result<Option<T>> {
    let mut given = entries.iter().filter_map(|entry| get(entry).as_ref());
    let first = given.next();
    ensure!(
        flag.is_some() || given.all(|other| Some(other) == first),
        "the config file gives these servers different values of `{name}`; pass --{name}"
    );
    Ok(flag.as_ref().or(first).cloned())
}
