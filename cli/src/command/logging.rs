//! Where the runtime's `tracing` events go: to standard error, with no colour.

use std::fmt;

use anyhow::{Context, Result};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, layer};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

const VARIABLE: &str = "EVENBEAT_LOG";

/// For the commands that run for good. Each line has its time.
pub fn start_for_service() -> Result<()> {
    let lines = layer().with_writer(std::io::stderr).with_ansi(false).log_internal_errors(false);
    tracing_subscriber::registry().with(filter("info")?).with(lines.with_target(false)).init();
    Ok(())
}

/// For a client, whose lines look like its other words. A server of its own stays quiet.
pub fn start_for_client() -> Result<()> {
    start_plain("evenbeat_runtime::client=info")
}

/// For a server whose client shows its lines. It leaves out the connections of strangers.
pub fn start_for_launched() -> Result<()> {
    let parts = ["session", "stores", "workers"];
    start_plain(&parts.map(|part| format!("evenbeat_runtime::server::{part}=warn")).join(","))
}

fn start_plain(default: &str) -> Result<()> {
    let lines = layer().with_writer(std::io::stderr).with_ansi(false).log_internal_errors(false);
    let filter = filter(default)?;
    tracing_subscriber::registry().with(filter).with(lines.event_format(Plain)).init();
    Ok(())
}

fn filter(default: &str) -> Result<Targets> {
    let chosen = std::env::var(VARIABLE).ok().filter(|text| !text.is_empty());
    let text = chosen.as_deref().unwrap_or(default).trim();
    // `Targets` would take a misspelt level for a module's name, and log nothing.
    let is_level = |word: &str| word.parse::<tracing::level_filters::LevelFilter>().is_ok();
    let is_sound = text.split(',').all(|part| part.contains('=') || is_level(part));
    let targets = text.parse().ok().filter(|_| is_sound);
    targets.with_context(|| format!("{VARIABLE} must be off, error, warn, info or debug"))
}

struct Plain;

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let is_warning = *event.metadata().level() <= Level::WARN;
        write!(writer, "evenbeat: {}", if is_warning { "warning: " } else { "" })?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
