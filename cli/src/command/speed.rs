//! The flags that say how fast a session runs, and the words for what it then sends.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use evenbeat_core::device::Direction;
use evenbeat_core::params::SessionParams;
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::wire::Transport;
use evenbeat_runtime::client::{Machines, SessionRequest, Speed};
use evenbeat_runtime::cores::usable_cpus;
use evenbeat_runtime::load_schedule;

pub const DIRECTIONS: [(Direction, &str); 2] = [(Direction::Up, "up"), (Direction::Down, "down")];
/// The part of a rate that is left for content by the network's headers and ours.
pub const CONTENT: f64 = 0.9;
/// Under a higher ceiling, a handshake may take TCP because that is faster.
const ALWAYS_DATAGRAMS: Rate = Rate::megabits(1000);

#[derive(clap::Args)]
pub struct SpeedArgs {
    /// The most to send, in bits a second: 1G each way, 20M/1G up and down, or max [default: 100M; to run or bench on this machine's GPU, up to 10G]
    #[arg(long, value_name = "RATE")]
    rate: Option<Speed>,
    /// In place of --rate, a TOML file or a preset (wan, lan, train, fast, wait, launch, upload, download, bulk, max, paper)
    #[arg(long, value_name = "NAME|FILE", conflicts_with = "rate")]
    schedule: Option<PathBuf>,
}

/// One way or the other to set the speed.
#[derive(Clone, Debug, PartialEq)]
pub enum SpeedSetting {
    Rate(Speed),
    Schedule(PathBuf),
}

impl SpeedArgs {
    pub fn setting(&self) -> Option<SpeedSetting> {
        SpeedSetting::either(self.rate, self.schedule())
    }

    pub fn schedule(&self) -> Option<&Path> {
        self.schedule.as_deref()
    }
}

impl SpeedSetting {
    pub fn either(rate: Option<Speed>, schedule: Option<&Path>) -> Option<Self> {
        rate.map(Self::Rate).or(schedule.map(|name| Self::Schedule(name.into())))
    }
}

/// A request of a server on another machine, with all but its speed left as it is by default.
pub fn request(setting: Option<SpeedSetting>) -> Result<SessionRequest> {
    Ok(match setting {
        None => SessionRequest::default(),
        Some(SpeedSetting::Rate(speed)) => SessionRequest { speed, ..SessionRequest::default() },
        Some(SpeedSetting::Schedule(name)) => {
            SessionParams { schedule: load_schedule(&name)?, ..SessionParams::default() }.into()
        }
    })
}

/// The machines of a session, if its servers are like this one.
pub fn machines_like_this(servers: usize, is_simulated: bool) -> Machines {
    let cpus = usable_cpus();
    Machines { client_cpus: cpus, server_cpus: cpus, servers, is_simulated }
}

/// Those of several links together.
pub fn total(each: impl IntoIterator<Item = Rates>) -> Rates {
    each.into_iter().fold(Rates::both(Rate(0)), |sum, rates| Rates {
        up: Rate(sum.up.0 + rates.up.0),
        down: Rate(sum.down.0 + rates.down.0),
    })
}

pub fn both_ways(rates: Rates) -> String {
    format!("{} up and {} down", rates.up, rates.down)
}

pub fn hourly_cost(rates: Rates) -> String {
    let gigabytes = (rates.up.0 + rates.down.0) as f64 / 8e9 * 3600.0;
    format!("{gigabytes:.*} GB an hour", if gigabytes < 1.0 { 2 } else { 1 })
}

/// What some rates come to. The simulator has the rate of a remote GPU, and so shows what that would cost.
pub fn traffic(rates: Rates, is_own_gpu: bool) -> String {
    if is_own_gpu { "all within this machine".into() } else { hourly_cost(rates) }
}

/// Says in which directions some rates fall short of a ceiling, if they do.
pub fn shortfall(rates: Rates, ceiling: Rates) -> Option<String> {
    let short = DIRECTIONS.iter().filter(|(way, _)| is_below(rates.of(*way), ceiling.of(*way)));
    let words: Vec<_> = short
        .map(|&(way, name)| format!("{} {name} of {}", rates.of(way), ceiling.of(way)))
        .collect();
    (!words.is_empty()).then(|| format!("only {}", words.join(" and ")))
}

/// By more than the rounding of a rate that is split among paths.
pub fn is_below(rate: Rate, ceiling: Rate) -> bool {
    rate.0 < ceiling.0 - ceiling.0 / 100
}

pub fn transport_name(transport: Transport) -> &'static str {
    if transport == Transport::Tcp { "TCP" } else { "UDP" }
}

/// Whether a link with this ceiling would have used datagrams, if they had passed.
pub fn is_udp_blocked(transport: Transport, ceiling: Rates) -> bool {
    transport == Transport::Tcp && ceiling.up.max(ceiling.down) <= ALWAYS_DATAGRAMS
}

pub fn how_to_pass_udp(port: impl fmt::Display) -> String {
    format!("TCP is slower where packets are lost: open UDP port {port}, unless this is a tunnel")
}

/// What to say if the machines cannot keep a rate that the user has named. Both are for all servers.
pub fn lowering(speed: Speed, asked: Rates, kept: Rates) -> Option<String> {
    let is_named = matches!(speed, Speed::Rates(_) | Speed::Scheduled);
    let short = shortfall(kept, asked).filter(|_| is_named)?;
    Some(format!("the machines' CPUs can keep {short}, so the session starts lower"))
}
