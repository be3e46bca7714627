//! What a lasting session's daemon says for `evenbeat status`.

use std::time::Duration;

use evenbeat_core::length::Length;
use evenbeat_runtime::client::Session;
use serde::{Deserialize, Serialize};

use super::host::Fate;
use super::spoken;
use crate::command::speed::{both_ways, total, transport_name};
use crate::command::supervisor::ledger;

/// The daemon words it all, so that any version can show it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// `starting`, `up` or `padding`.
    pub state: String,
    pub age: String,
    pub left: String,
    pub server: String,
    /// Further facts, each with its label.
    pub facts: Vec<(String, String)>,
    /// The process, age and command line of each `evenbeat run`.
    pub commands: Vec<[String; 3]>,
    /// Where a monitor attaches, once the session has begun.
    pub address: Option<String>,
}

impl Report {
    pub(super) fn add(&mut self, label: &str, words: String) {
        self.facts.push((label.into(), words));
    }

    pub(super) fn describe(&mut self, session: &Session, fate: &Fate) {
        let params = session.params();
        let left = fate.end.map_or(life_left(session), |end| end.saturating_sub(session.elapsed()));
        let is_settled = fate.end.is_some() || matches!(params.length, Length::Fixed(_));
        self.state = if fate.end.is_some() { "padding" } else { "up" }.into();
        self.age = spoken(session.elapsed());
        self.left = if is_settled { spoken(left) } else { format!("at most {}", spoken(left)) };
        if let Some(failure) = &fate.failure {
            self.add("failure", failure.to_string());
        }
        self.add("mode", params.mode.to_string());
        if !params.mode.pads_wire() {
            return;
        }
        let links: Vec<_> = session.links().flatten().collect();
        if let Some(first) = links.first() {
            let rates = both_ways(total(links.iter().map(|link| link.rates)));
            let low = if first.is_low { ", held lower by --leak-bits" } else { "" };
            self.add("link", format!("{rates} over {}{low}", transport_name(first.transport)));
            let sent = links.iter().map(|link| link.sent_bytes).sum::<u64>();
            self.add("sent", format!("{} up", traffic(sent as f64)));
        }
        let ledger = ledger(session, session.elapsed()).to_string();
        for (index, line) in ledger.lines().enumerate() {
            self.add(if index == 0 { "so far" } else { "" }, line.into());
        }
    }
}

/// Until it reaches its longest length.
pub(super) fn life_left(session: &Session) -> Duration {
    session.params().length.longest().unwrap_or_default().saturating_sub(session.elapsed())
}

/// In the units that traffic is billed in.
pub(super) fn traffic(bytes: f64) -> String {
    bytesize::ByteSize(bytes as u64).display().si().to_string()
}
