//! What `evenbeat status` shows of lasting sessions.

use anyhow::{Result, ensure};
use evenbeat_ipc::SESSION_VARIABLE;

use super::{columns, look, summary};
use crate::command::lasting::control::report;
use crate::command::lasting::{Name, Report, names};

pub fn list() -> Result<String> {
    let names = names()?;
    ensure!(
        !names.is_empty(),
        "there is no session; run this under `evenbeat run`, or start one with `evenbeat up NAME`"
    );
    let row = |name: Name| {
        let unreachable = || Report { state: "out of reach".into(), ..Report::default() };
        let Report { state, age, left, server, commands, .. } =
            report(&name).unwrap_or_else(|_| unreachable());
        [name.to_string(), state, age, left, commands.len().to_string(), server]
    };
    Ok(columns(
        ["Session", "State", "Age", "Left", "Commands", "Server"],
        names.into_iter().map(row),
    ))
}

pub fn describe(name: &Name) -> Result<String> {
    let Report { state, age, left, server, facts, commands, address } = report(name)?;
    let first = [("state", state), ("age", age), ("left", left), ("server", server)];
    let first = first.into_iter().map(|(label, words)| (label.to_owned(), words));
    let rows = first.chain(facts).filter(|(_, words)| !words.is_empty()).map(<[String; 2]>::from);
    let mut text = columns(["session", &name.to_string()], rows);
    if !commands.is_empty() {
        text = text + "\n" + &columns(["PID", "Age", "Command"], commands);
    }
    if let Some(address) = address {
        // SAFETY: this command has no other thread.
        unsafe { std::env::set_var(SESSION_VARIABLE, address) };
        text = text + "\n" + &look().map_or_else(|why| format!("{why}\n"), |all| summary(&all));
    }
    Ok(text)
}
