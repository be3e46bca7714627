//! What a client and the nodes of its command say, in lines of `evenbeat-launch NODE VERB REST`.
//!
//! ```text
//! bootstrap.sh:  <- hello   find ->  <- found   [copy, and the bytes ->  <- copied]   run ->
//! the server:    <- running   start ->  <- offer     then `alive` ->, and after the input's end, <- closing
//! ```
//!
//! A node may say `failed` and why at any time. Each line is shorter than a tunnel's frames must be, and
//! whatever else the streams hold is passed over. Only the public halves of keys are in them.

use std::net::IpAddr;
use std::time::Duration;

use evenbeat::Mode;
use serde::{Deserialize, Serialize};

use super::choice::Choice;
use super::direct::Direct;
use super::settings::Settings;

/// Of all that follows `running`. It matters where the server is not a copy of the client.
pub const VERSION: &str = "2";

/// With the version, and the [machine](super::direct::machine).
pub const RUNNING: &str = "running";
/// With the [`Orders`].
pub const START: &str = "start";
/// With the [`Offer`].
pub const OFFER: &str = "offer";
pub const ALIVE: &str = "alive";
pub const CLOSING: &str = "closing";
pub const FAILED: &str = "failed";

pub const ALIVE_EVERY: Duration = Duration::from_secs(15);

const MARK: &str = "evenbeat-launch ";

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub client: String,
    /// The key that stores are kept under. With none, there are none.
    pub store_owner: Option<String>,
    pub purpose: Purpose,
    pub gpus: Option<u8>,
    /// Whether it offers all the GPUs that it was given, if no number is named.
    pub takes_all_gpus: bool,
    pub choice: Choice,
    pub direct: Direct,
    /// Whether the client shares its loopback.
    pub is_beside_client: bool,
    pub settings: Settings,
}

/// What a server is for.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    Session(Mode),
    /// To have its GPUs and its link tested.
    Doctor,
    /// To list or clear stores, for which it needs no GPU.
    Stores,
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub key: String,
    /// The node's.
    pub name: String,
    pub gpus: u8,
    pub port: Option<u16>,
    /// Where it may be dialled, as far as it knows.
    pub addresses: Vec<IpAddr>,
    /// A name to try as well.
    pub hostname: Option<String>,
}

pub struct Line {
    pub node: usize,
    pub verb: String,
    pub rest: String,
}

/// It starts with a line feed, since what came before may lack one.
pub fn line(node: usize, verb: &str, rest: &str) -> String {
    format!("\n{MARK}{node} {verb} {rest}\n")
}

pub fn parse(line: &[u8]) -> Option<Line> {
    let line = String::from_utf8_lossy(line);
    let mut words = line.split_once(MARK)?.1.trim_end().splitn(3, ' ');
    let node = words.next()?.parse().ok()?;
    Some(Line { node, verb: words.next()?.into(), rest: words.next().unwrap_or("").into() })
}
