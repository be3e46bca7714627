//! The client's config file, which gives servers names.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use evenbeat::{Mode, PublicKey};
use evenbeat_core::failure::printable;
use evenbeat_core::limits::GPUS;
use evenbeat_core::params::LONGEST_GRACE;
use evenbeat_core::rate::MOST_LEAK_BITS;
use evenbeat_core::schedule::{LONGEST_OPENING, parse_duration, parse_size};
use evenbeat_core::store::KeepName;
use evenbeat_runtime::client::Speed;
use evenbeat_runtime::{preset_named, read_trusted_text};
use serde::Deserialize;
use serde::de::{self, Deserializer};
use toml::Spanned;

use super::backend::{Backend, GpuArgs};
use super::launch::{Direct, Host, Settings, Target, Words};
use super::speed::SpeedSetting;
use super::store::StoreArgs;

const VERSION: u32 = 1;

pub struct Config {
    path: PathBuf,
    servers: BTreeMap<String, Entry>,
}

/// One server, or one command that starts some. Its paths are whole, but for those on the server.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Entry {
    /// What the user has called it, if anything.
    #[serde(skip)]
    pub name: Option<String>,
    /// It has either this and the server's key, or `ssh`, or `via`.
    #[serde(default, deserialize_with = "address")]
    pub address: Option<String>,
    #[serde(default, deserialize_with = "parsed")]
    pub server_key: Option<PublicKey>,
    #[serde(default, deserialize_with = "parsed")]
    pub ssh: Option<Host>,
    #[serde(default, deserialize_with = "parsed")]
    pub via: Option<Words>,
    #[serde(default, deserialize_with = "parsed")]
    pub ssh_command: Option<Words>,
    #[serde(default, deserialize_with = "direct")]
    pub direct: Option<Direct>,
    #[serde(default, deserialize_with = "backend")]
    pub backend: Option<Backend>,
    #[serde(default)]
    pub devices: Vec<u32>,
    #[serde(default, deserialize_with = "size")]
    pub arena: Option<u64>,
    pub reserved_units: Option<u32>,
    #[serde(default, deserialize_with = "path")]
    pub store: Option<PathBuf>,
    #[serde(default, deserialize_with = "size")]
    pub store_limit: Option<u64>,
    #[serde(default, deserialize_with = "path")]
    pub certificates: Option<PathBuf>,
    #[serde(default, deserialize_with = "path")]
    pub key: Option<PathBuf>,
    #[serde(default, deserialize_with = "parsed")]
    pub mode: Option<Mode>,
    #[serde(default, deserialize_with = "rate")]
    pub rate: Option<Speed>,
    #[serde(default, deserialize_with = "path")]
    pub schedule: Option<PathBuf>,
    #[serde(default, deserialize_with = "leak_bits")]
    pub leak_bits: Option<u8>,
    #[serde(default, deserialize_with = "gpus")]
    pub gpus: Option<u8>,
    #[serde(default, deserialize_with = "grace")]
    pub grace: Option<Duration>,
    #[serde(default, deserialize_with = "opening")]
    pub opening: Option<Duration>,
    #[serde(default, deserialize_with = "time")]
    pub wait: Option<Duration>,
    #[serde(default, deserialize_with = "time")]
    pub max_duration: Option<Duration>,
    #[serde(default, deserialize_with = "parsed")]
    pub keep: Option<KeepName>,
    #[serde(default, deserialize_with = "path")]
    pub attest: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Versioned {
    version: Option<Spanned<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: Option<u32>,
    #[serde(default, deserialize_with = "path")]
    key: Option<PathBuf>,
    #[serde(default)]
    servers: BTreeMap<Spanned<String>, Entry>,
}

impl Entry {
    pub fn speed(&self) -> Option<SpeedSetting> {
        SpeedSetting::either(self.rate, self.schedule.as_deref())
    }

    /// `None` for a server that is running already.
    pub fn target(&self) -> Option<Target> {
        let host = self.ssh.clone().map(|host| Target::Ssh(host, self.ssh_command.clone()));
        host.or(self.via.clone().map(Target::Via))
    }

    /// What it says of a server that is to be started.
    pub fn settings(&self) -> Settings {
        let Self { backend, devices, arena, reserved_units, store, store_limit, .. } = self.clone();
        Settings::default()
            .with_gpu(&GpuArgs { backend, devices, arena, reserved_units, ..GpuArgs::default() })
            .with_store(&StoreArgs { store, store_limit })
            .with("certificates", self.certificates.as_deref().map(Path::display))
    }

    /// Refuses keys that do not go together.
    fn check(&self) -> Result<()> {
        let ways = [self.address.is_some(), self.ssh.is_some(), self.via.is_some()];
        ensure!(ways.contains(&true), "missing field `address`, `ssh` or `via`");
        ensure!(
            ways.iter().filter(|&&it| it).count() == 1,
            "this server has more than one of `address`, `ssh` and `via`; keep one"
        );
        if self.address.is_some() {
            ensure!(self.server_key.is_some(), "missing field `server-key`");
            ensure!(
                self.settings().is_empty() && self.direct.is_none(),
                "a server with an `address` sets its own ports, GPUs, store and certificates"
            );
        } else {
            let has_keys = self.server_key.is_some() || self.key.is_some();
            ensure!(!has_keys, "with `ssh` or `via` the keys are new each time; name none");
        }
        ensure!(self.ssh.is_some() || self.ssh_command.is_none(), "`ssh-command` needs `ssh`");
        ensure!(
            self.rate.is_none() || self.schedule.is_none(),
            "this server has both `rate` and `schedule`; keep one"
        );
        Ok(())
    }
}

impl Config {
    /// The user's.
    pub fn load() -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let folder = variable("XDG_CONFIG_HOME").map(PathBuf::from);
        let folder = folder.or_else(|| Some(std::env::home_dir()?.join(".config")));
        let path = variable("EVENBEAT_CONFIG").map(PathBuf::from);
        let path = path.or_else(|| Some(folder?.join("evenbeat/config.toml")));
        let path = path.context("there is no home folder; set EVENBEAT_CONFIG")?;
        let read = || Self::parse(&read_trusted_text(&path)?, &path);
        read().with_context(|| path.display().to_string())
    }

    pub fn server(&self, name: &str) -> Result<Entry> {
        self.servers.get(name).cloned().with_context(|| {
            let known: Vec<_> = self.servers.keys().map(|name| printable(name)).collect();
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            format!("{} has no such server; it has {known}", self.path.display())
        })
    }

    fn parse(text: &str, path: &Path) -> Result<Self> {
        let line = |offset| 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        let syntax = |error: toml::de::Error| {
            let line = line(error.span().map_or(0, |span| span.start));
            anyhow!("line {line}: {}", printable(error.message().trim_end()))
        };
        // Other messages quote the file.
        if let Some(offset) = text.find("evenbeat-secret-") {
            bail!("line {}: a secret key belongs in a file of its own", line(offset));
        }
        // The version comes first, since a later format would otherwise fail on its new keys.
        let Versioned { version } = toml::from_str(text).map_err(syntax)?;
        if let Some(version) = version.filter(|version| *version.get_ref() != VERSION) {
            let line = line(version.span().start);
            let version = version.get_ref();
            bail!(
                "line {line}: this is format version {version}, and this evenbeat reads {VERSION}"
            );
        }
        let File { key, servers, .. } = toml::from_str(text).map_err(syntax)?;
        let whole = |given: PathBuf| match (given.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path.with_file_name(&given),
        };
        let is_preset = |name: &Path| preset_named(name).is_some();
        let complete = |(name, mut entry): (Spanned<String>, Entry)| {
            if name.get_ref().contains(':') {
                bail!(
                    "line {}: a name with `:` would be taken for an address",
                    line(name.span().start)
                );
            }
            entry.check().map_err(|why| anyhow!("line {}: {why}", line(name.span().start)))?;
            entry.key = entry.key.or(key.clone()).map(whole);
            entry.attest = entry.attest.map(whole);
            entry.schedule =
                entry.schedule.map(|name| if is_preset(&name) { name } else { whole(name) });
            Ok((name.into_inner(), entry))
        };
        Ok(Self {
            path: path.into(),
            servers: servers.into_iter().map(complete).collect::<Result<_>>()?,
        })
    }
}

/// Parses a string, without the spaces around it.
fn text<'de, D: Deserializer<'de>, T, E: std::fmt::Display>(
    deserializer: D,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, D::Error> {
    parse(String::deserialize(deserializer)?.trim()).map_err(de::Error::custom)
}

fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    text(deserializer, |text| {
        let port = text.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
        port.map(|_| Some(text.into())).context("expected a host and a port, as in \"host:7441\"")
    })
}

fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: std::fmt::Display>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    text(deserializer, str::parse).map(Some)
}

fn direct<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Direct>, D::Error> {
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        toml::Value::Integer(port) => port.to_string(),
        _ => String::new(),
    };
    text.trim().parse().map(Some).map_err(de::Error::custom)
}

fn backend<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Backend>, D::Error> {
    let parse = |text: &str| clap::ValueEnum::from_str(text, false).map(Some);
    text(deserializer, |text| parse(text).map_err(|_| "the back ends are sim, hip and cuda"))
}

fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    text(deserializer, parse_size).map(Some)
}

fn path<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PathBuf>, D::Error> {
    text(deserializer, |text| match text {
        "" => bail!("expected a file's name, not an empty string"),
        name => Ok(Some(name.into())),
    })
}

fn rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Speed>, D::Error> {
    // A number is read as text, so that it is told which unit it lacks.
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        toml::Value::Integer(number) => number.to_string(),
        toml::Value::Float(number) => number.to_string(),
        _ => return Err(de::Error::custom("`rate` must be a string, such as \"100M\"")),
    };
    text.parse().map(Some).map_err(de::Error::custom)
}

fn leak_bits<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u8>, D::Error> {
    number(deserializer, "leak-bits", 0..=MOST_LEAK_BITS)
}

fn opening<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    text(deserializer, |text| parse_opening(text).map(Some))
}

pub fn parse_opening(text: &str) -> Result<Duration> {
    match parse_duration(text)? {
        opening if opening <= LONGEST_OPENING => Ok(opening),
        _ => bail!("`opening` must be at most 10 minutes"),
    }
}

fn grace<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    text(deserializer, |text| match parse_duration(text)? {
        grace if grace <= LONGEST_GRACE => Ok(Some(grace)),
        _ => bail!("`grace` must be at most 10 minutes"),
    })
}

fn time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    text(deserializer, |text| anyhow::Ok(Some(parse_duration(text)?)))
}

fn gpus<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u8>, D::Error> {
    number(deserializer, "gpus", 1..=GPUS)
}

fn number<'de, D: Deserializer<'de>>(
    deserializer: D,
    key: &str,
    range: RangeInclusive<u8>,
) -> Result<Option<u8>, D::Error> {
    let number = u8::try_from(i64::deserialize(deserializer)?).ok();
    number.filter(|number| range.contains(number)).map(Some).ok_or_else(|| {
        de::Error::custom(format!("`{key}` must be from {} to {}", range.start(), range.end()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../../../tests/fixtures/config-1.toml");

    fn parse(text: &str) -> Result<Config> {
        Config::parse(text, Path::new("/etc/evenbeat/config.toml"))
    }

    #[test]
    fn a_presets_name_is_the_preset_and_anything_else_is_a_file_beside_the_config() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("fast");
        std::fs::write(&file, evenbeat_core::schedule::PRESETS[0].1).unwrap();
        let chosen = |name: &str| {
            let text = VERSION_1.replace("\"lan\"", &format!("{name:?}"));
            let config = Config::parse(&text, &folder.path().join("config.toml")).unwrap();
            config.server("lab").unwrap().schedule.unwrap()
        };
        assert_eq!(chosen("fast"), Path::new("fast"));
        assert_eq!(chosen("./fast"), file);
    }

    #[test]
    fn version_1_reads_however_it_was_saved() {
        let public =
            "evenbeat-public-1:d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a";
        let lab = Entry {
            address: Some("gpu.example:7441".into()),
            server_key: public.parse().ok(),
            key: Some("/etc/evenbeat/client.key".into()),
            schedule: Some("lan".into()),
            ..Entry::default()
        };
        let cloud = Entry {
            address: Some("[::1]:7442".into()),
            key: Some(std::env::home_dir().unwrap().join("cloud.key")),
            schedule: Some("/etc/evenbeat/slow.toml".into()),
            gpus: Some(2),
            grace: Some(Duration::from_secs(150)),
            ..lab.clone()
        };
        for text in [VERSION_1.into(), VERSION_1.replace('\n', " \r\n\r\n\t")] {
            let config = parse(&text).unwrap();
            assert_eq!(
                ["lab", "cloud"].map(|name| config.server(name).unwrap()),
                [lab.clone(), cloud.clone()]
            );
            assert!(config.server("lap").unwrap_err().to_string().ends_with("it has cloud, lab"));
        }
    }

    #[test]
    fn a_server_may_have_a_mode_a_rate_and_bits_to_leak() {
        for (rate, speed) in [("max", Speed::Max), (" 20 Mb/s/1G ", "20M/1G".parse().unwrap())] {
            let keys = format!("rate = '{rate}'\nleak-bits = 64\nmode = 'wire'\nkeep = 'gpt'");
            let config = parse(&VERSION_1.replace("schedule = \"lan\"", &keys)).unwrap();
            let lab = config.server("lab").unwrap();
            assert_eq!((lab.speed(), lab.leak_bits), (Some(SpeedSetting::Rate(speed)), Some(64)));
            assert_eq!((lab.mode, lab.keep), (Some(Mode::Wire), "gpt".parse().ok()));
        }
    }

    #[test]
    fn a_server_may_be_one_that_a_command_starts() {
        let keys = "backend = 'cuda'\ndevices = [1, 2]\nstore = '~/s'\nstore-limit = '1 GiB'";
        let text = format!(
            "{VERSION_1}[servers.box]\nssh = 'me@box'\nssh-command = 'ssh -p 2'\ndirect = 9\n{keys}\n\
             [servers.job]\nvia = 'srun -G 2'\ndirect = 'off'"
        );
        let [host, job] = ["box", "job"].map(|name| parse(&text).unwrap().server(name).unwrap());
        let ssh = Target::Ssh("me@box".parse().unwrap(), "ssh -p 2".parse().ok());
        assert_eq!((host.target(), host.direct), (Some(ssh), Some(Direct::Ports(9, 9))));
        assert_eq!(
            (job.target(), job.direct),
            ("srun -G 2".parse().ok().map(Target::Via), Some(Direct::Off))
        );
        let flag = Settings::default().with("backend", Some("hip"));
        let parsed = flag.over(host.settings()).parse().unwrap();
        assert_eq!((parsed.gpu.backend, parsed.gpu.devices), (Some(Backend::Hip), vec![1, 2]));
        assert_eq!(parsed.store.store, Some(std::env::home_dir().unwrap().join("s")));
        assert_eq!(parsed.store.store_limit, Some(1 << 30));
    }

    #[test]
    fn errors_name_their_line() {
        for (from, to, words) in [
            ("version = 1", "new = 1\nversion = 2", "line 2: this is format version 2"),
            ("schedule = \"lan\"", "shedule = \"lan\"", "line 7: unknown field `shedule`"),
            ("gpu.example:7441", "gpu.example", "line 5: expected a host and a port"),
            ("address = \"gpu.example:7441\"", "", "line 4: missing field `address`"),
            ("d75a", "", "line 6: expected `evenbeat-public-1:`"),
            ("client.key", "evenbeat-secret-1:9d61", "line 2: a secret key belongs"),
            ("client.key", "", "line 2: expected a file's name"),
            ("gpus = 2", "gpus = 65", "line 14: `gpus` must be from 1 to 64"),
            ("schedule = \"lan\"", "rate = 100", "line 7: \"100\" has no unit"),
            ("schedule = \"lan\"", "rate = '5 MB/s'", "line 7: \"5 MB/s\" counts bytes"),
            ("schedule = \"lan\"", "rate = ['1G']", "line 7: `rate` must be a string"),
            ("gpus = 2", "rate = '1G'", "line 9: this server has both `rate` and `schedule`"),
            ("gpus = 2", "leak-bits = 65", "line 14: `leak-bits` must be from 0 to 64"),
            ("gpus = 2", "mode = 'fast'", "line 14: the modes are"),
            ("gpus = 2", "keep = 'a/b'", "line 14: a name to keep uploads under"),
            ("2m 30s", "1h", "line 15: `grace` must be at most"),
            ("gpus = 2", "via = 'srun'", "line 9: this server has more than one of"),
            ("gpus = 2", "backend = 'sim'", "line 9: a server with an `address` sets its own"),
            ("gpus = 2", "ssh = '-oA=b'", "line 14: a host or user cannot start with `-`"),
            ("gpus = 2", "direct = '9-8'", "line 14: expected a port, a range"),
            ("address = \"gpu.example:7441\"", "ssh = 'a'", "line 4: with `ssh` or `via` the keys"),
            ("servers.cloud", "servers.'a:b'", "line 9: a name with `:`"),
        ] {
            let error = parse(&VERSION_1.replacen(from, to, 1)).err().unwrap().to_string();
            assert!(error.starts_with(words), "{error}");
        }
    }
}
