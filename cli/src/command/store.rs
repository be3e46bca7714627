//! `evenbeat store`, and the flags that say where a server keeps its stores.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use evenbeat::PublicKey;
use evenbeat_core::schedule::parse_size;
use evenbeat_core::store::KeepName;
use evenbeat_runtime::store::{Listed, Root, Which, remote};

use super::launch::{Caller, Purpose, Settings};
use super::route::ServerArgs;

const DEFAULT_LIMIT: u64 = 64 << 30;
/// In place of a folder, this means that there is none.
const OFF: &str = "off";

/// Where a server keeps its stores.
#[derive(Clone, Default, PartialEq, clap::Args)]
pub struct StoreArgs {
    /// The folder in which code and kept uploads stay between sessions, sealed, or `off`
    /// [default: $EVENBEAT_STORE, else ~/.cache/evenbeat/store]
    #[arg(long, value_name = "DIR")]
    pub store: Option<PathBuf>,
    /// The most that one client's stores may take there [default: 64GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub store_limit: Option<u64>,
}

#[derive(clap::Subcommand)]
pub enum Args {
    /// Show each store's size, and when a session last had it
    List(Place),
    /// Remove stores: all of them, unless a flag chooses some
    Clear {
        #[command(flatten)]
        place: Place,
        /// Only the store of code
        #[arg(long, conflicts_with = "keep")]
        code: bool,
        /// Only the uploads that are kept under this name
        #[arg(long, value_name = "NAME")]
        keep: Option<KeepName>,
    },
}

/// A folder on this machine, or this client's own stores on servers.
#[derive(clap::Args)]
pub struct Place {
    /// The folder, here or where --ssh or --via leads [default: $EVENBEAT_STORE, else ~/.cache/evenbeat/store]
    #[arg(long, value_name = "DIR", conflicts_with = "server")]
    store: Option<PathBuf>,
    /// Only this client's stores in that folder
    #[arg(long, value_name = "PUBLIC", conflicts_with = "remote")]
    client: Option<PublicKey>,
    #[command(flatten, next_help_heading = "For your own stores on a server")]
    servers: ServerArgs,
}

impl StoreArgs {
    /// `None` if there is to be no store, or if there is no home folder for one.
    pub fn root(&self) -> Option<Root> {
        let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let default = || {
            let cache = variable("XDG_CACHE_HOME").filter(|cache| cache.is_absolute());
            Some(
                cache
                    .or_else(|| Some(std::env::home_dir()?.join(".cache")))?
                    .join("evenbeat/store"),
            )
        };
        let path = self.store.clone().or_else(|| variable("EVENBEAT_STORE")).or_else(default)?;
        let limit = self.store_limit.unwrap_or(DEFAULT_LIMIT);
        (path.as_os_str() != OFF && limit > 0).then_some(Root { path, limit, owner: None })
    }
}

pub fn main(args: Args) -> Result<()> {
    let (place, clear) = match args {
        Args::List(place) => (place, None),
        Args::Clear { place, code: true, .. } => (place, Some(Which::Code)),
        Args::Clear { place, keep, .. } => (place, Some(keep.map_or(Which::All, Which::Kept))),
    };
    place.servers.require_keys();
    let mut owners = Vec::new();
    let folder = StoreArgs { store: place.store, store_limit: None };
    if let Some(plan) = place.servers.plan()? {
        let settings = Settings::default().with_store(&folder);
        let servers = plan.start(Purpose::Stores, Caller::This, settings)?;
        for (index, name) in servers.names.iter().enumerate() {
            let stores = remote::ask(&servers.find(index)?, &servers.key, clear.clone());
            let stores = stores.map_err(|error| anyhow::Error::msg(servers.explain(error)));
            owners.push((name.clone(), stores.with_context(|| name.clone())?));
        }
    } else {
        let root = folder.root().context("there is no folder of stores; name one with --store")?;
        let read = |owners: &mut Vec<_>| {
            for client in place.client.map_or_else(|| root.clients(), |client| Ok(vec![client]))? {
                let stores = match &clear {
                    Some(which) => root.clear(client, which)?,
                    None => root.list(client)?,
                };
                owners.push((client.to_string(), stores));
            }
            std::io::Result::Ok(())
        };
        read(&mut owners).with_context(|| root.path.display().to_string())?;
    }
    Ok(std::io::stdout().write_all(table(&owners, clear.is_some()).as_bytes())?)
}

fn table(owners: &[(String, Vec<Listed>)], is_cleared: bool) -> String {
    let size = |bytes| ByteSize(bytes).display().iec().to_string();
    let mut text = String::new();
    let mut total = 0;
    for (owner, stores) in owners.iter().filter(|(_, stores)| stores.iter().any(|it| it.bytes > 0))
    {
        text += &format!("{owner}\n");
        for Listed { kept, bytes, idle } in stores.iter().filter(|store| store.bytes > 0) {
            let name = kept.as_ref().map(|(name, gpu)| format!("--keep {name}, GPU {gpu}"));
            let name = name.unwrap_or("code".into());
            text += &format!("  {name:<32} {:>10}  opened {} ago\n", size(*bytes), age(*idle));
            total = bytes.saturating_add(total);
        }
    }
    text + &format!("{} {}\n", size(total), if is_cleared { "removed" } else { "in all" })
}

fn age(idle: Duration) -> String {
    let units = [(86_400, "d"), (3600, "h"), (60, "min")];
    let unit = units.into_iter().find(|&(seconds, _)| idle.as_secs() >= seconds);
    let (seconds, name) = unit.unwrap_or((1, "s"));
    format!("{} {name}", idle.as_secs() / seconds)
}
