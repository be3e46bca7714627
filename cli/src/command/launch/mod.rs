//! `--ssh` and `--via`: servers that a command starts for one client, and that end with it.
//!
//! The command is given one more argument, `sh`, and all else goes through its standard streams. It may
//! run on several *nodes* at once, as under `srun`, and each is a server.
//!
//! | part | job |
//! | --- | --- |
//! | `target` | What the user has named, and the command for it. |
//! | `carrier` | That command's process, from its start to its end. `terminal` lets it ask for a password. |
//! | `bootstrap` | Has `bootstrap.sh` find or receive a `binary` on each node, and run it. |
//! | `messages` | What that and the client then say, beside the frames of a [tunnel](evenbeat_runtime::tunnel). |
//! | `server` | `evenbeat launched`, the far end. `settings` are its flags. `choice` and `allotment` tell which GPUs it may take. |
//! | `direct` | Where the server listens, and whether the client can dial that. |

mod allotment;
mod binary;
mod bootstrap;
mod carrier;
mod choice;
mod direct;
mod messages;
pub mod server;
mod settings;
mod target;
mod terminal;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use anyhow::{Context, Result};
use evenbeat::{PublicKey, SecretKey};
use evenbeat_core::failure::printable;
use evenbeat_runtime::client::{Launch, Remote, Session};
use evenbeat_runtime::cores;
use evenbeat_runtime::store::lasting_key;

pub use self::carrier::Caller;
use self::carrier::Carrier;
use self::choice::Choice;
pub use self::choice::forbid_choice;
pub use self::direct::Direct;
pub use self::messages::Purpose;
use self::messages::{OFFER, Offer, Orders, START};
pub use self::settings::Settings;
pub use self::target::{Host, Target, Words};
pub use self::terminal::group_of;

/// Every command that this process has started.
static STARTED: Mutex<Vec<Weak<Carrier>>> = Mutex::new(Vec::new());

/// What one command is to start.
pub struct Wish {
    pub target: Target,
    /// What the user calls it.
    pub name: String,
    pub direct: Direct,
    pub settings: Settings,
    /// Whether only an evenbeat that is installed there will do.
    pub is_attested: bool,
}

/// What all the servers of a client are told.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub key: &'a SecretKey,
    pub purpose: Purpose,
    /// On each, if the user has said.
    pub gpus: Option<u8>,
    pub caller: Caller,
}

/// A server that is ready for its client.
pub struct Node {
    pub name: String,
    /// The number that it offers.
    pub gpus: u8,
    /// The one that it listens on, unless it was not to be dialled.
    pub port: Option<u16>,
    /// The name of the command whose streams lead to it, if it could not be dialled.
    pub through: Option<String>,
    pub remote: Remote,
}

/// The commands that are running. Dropping this ends them, and waits until their servers have gone.
#[derive(Default)]
pub struct Commands(Vec<Arc<Carrier>>);

/// Starts all at once, so that they wait in their queues together. Gives the nodes of each.
pub fn start(wishes: &[Wish], terms: Terms<'_>) -> Result<(Commands, Vec<Vec<Node>>)> {
    let mut commands = Commands::default();
    if wishes.is_empty() {
        return Ok((commands, Vec::new()));
    }
    let store_key = store_key();
    for wish in wishes {
        let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
        let carrier = Carrier::start(wish, terms.caller).with_context(|| wish.name.clone())?;
        started.push(Arc::downgrade(&carrier));
        commands.0.push(carrier);
    }
    let has_failed = AtomicBool::new(false);
    let start_one = |index: usize| {
        let wish = &wishes[index];
        let scope = wish.target.store_scope();
        let twins = wishes[..index].iter().filter(|it| it.target.store_scope() == scope).count();
        let key_of = |node| Some(store_key.as_ref()?.for_name(&format!("{twins} {node} {scope}")));
        let nodes = start_nodes(&commands.0[index], wish, terms, &key_of);
        // The others are given up, and only the first has an error worth telling.
        let is_first = nodes.is_err() && !has_failed.swap(true, Ordering::Relaxed);
        commands.0.iter().filter(|_| is_first).for_each(|carrier| carrier.give_up());
        nodes.with_context(|| wish.name.clone()).map_err(|error| is_first.then_some(error))
    };
    let outcomes = in_parallel(0..wishes.len(), start_one)?;
    let mut nodes = Vec::new();
    for outcome in outcomes {
        match outcome {
            Err(Some(error)) => return Err(error),
            outcome => nodes.extend(outcome.ok()),
        }
    }
    Ok((commands, nodes))
}

impl Commands {
    /// Has them end with a session. Its program may go on for longer, and that must not show.
    pub fn end_with(&self, session: &Session) -> Result<()> {
        for carrier in &self.0 {
            let carrier = Arc::clone(carrier);
            let session = session.clone();
            super::spawn(move || {
                cores::become_carrier();
                let _ = session.wait();
                carrier.end();
            })?;
        }
        Ok(())
    }
}

/// Ends every command, for a process that is about to exit without dropping them.
pub fn end_all() {
    let started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
    let commands = Commands(started.iter().filter_map(Weak::upgrade).collect());
    commands.0.iter().for_each(|carrier| carrier.give_up());
}

impl Drop for Commands {
    fn drop(&mut self) {
        if in_parallel(self.0.iter(), |carrier| carrier.end()).is_err() {
            self.0.iter().for_each(|carrier| carrier.end());
        }
    }
}

fn start_nodes(
    carrier: &Arc<Carrier>,
    wish: &Wish,
    Terms { key, purpose, gpus, .. }: Terms<'_>,
    store_key_of: &(impl Fn(usize) -> Option<SecretKey> + Sync),
) -> Result<Vec<Node>> {
    let machines = bootstrap::run(carrier, wish.is_attested)?;
    let here = direct::machine();
    for (node, machine) in machines.iter().enumerate() {
        let orders = Orders {
            client: key.public().to_string(),
            store_owner: store_key_of(node).map(|key| key.public().to_string()),
            purpose,
            gpus,
            takes_all_gpus: matches!(wish.target, Target::Via(_)),
            choice: Choice::for_target(&wish.target),
            direct: wish.direct,
            is_beside_client: *machine == here,
            settings: wish.settings.clone(),
        };
        carrier.tell(node, START, &serde_json::to_string(&orders)?)?;
    }
    carrier.keep_alive()?;
    let offers = carrier.hear_from_all(machines.len(), OFFER, "open its GPUs")?;
    let count = offers.len();
    let reach = |(node, offer): (usize, String)| {
        let offer: Offer = serde_json::from_str(&offer).context("its server's offer is garbled")?;
        let server_key: PublicKey = offer.key.parse()?;
        let name = match count {
            1 => wish.name.clone(),
            _ => format!("{} on {}", wish.name, printable(&offer.name)),
        };
        let store_key = store_key_of(node).unwrap_or_else(SecretKey::generate);
        let launch = Launch { store_key, ended: carrier.ended() };
        let remote =
            |address: SocketAddr| Remote::launched(&name, address, server_key, launch.clone());
        let dialled = direct::dial(wish, &offer, machines[node] == here, (key, server_key));
        let address = dialled.map_or_else(|| carrier.listen(node), Ok)?;
        let through = dialled.is_none().then(|| wish.target.program());
        Ok(Node { remote: remote(address), name, gpus: offer.gpus, port: offer.port, through })
    };
    in_parallel(offers.into_iter().enumerate(), reach)?.into_iter().collect()
}

fn in_parallel<T: Send, U: Send>(
    items: impl Iterator<Item = T>,
    work: impl Fn(T) -> U + Sync,
) -> Result<Vec<U>> {
    let work = &work;
    std::thread::scope(|scope| {
        let start = |item| std::thread::Builder::new().spawn_scoped(scope, move || work(item));
        let threads = items.map(start).collect::<Result<Vec<_>, _>>();
        let threads = threads.context("cannot start a thread")?;
        Ok(threads.into_iter().map(|thread| thread.join().expect("it does not panic")).collect())
    })
}

/// The key from which those of this user's stores follow. It is made at its first use.
fn store_key() -> Option<SecretKey> {
    let folder = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from);
    let folder = folder.filter(|folder| folder.is_absolute());
    let folder = folder.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?;
    let folder = folder.join("evenbeat");
    let warn = |error: &_| {
        say!("warning: nothing will be stored, for want of a key in {}: {error}", folder.display());
    };
    lasting_key(&folder, "store.key").inspect_err(warn).ok()
}
