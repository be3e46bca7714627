//! `evenbeat status`: a session's GPUs and their users, or the user's lasting sessions.

mod fields;
pub mod nvidia_smi;
mod sessions;

use std::io::Write;

use anyhow::{Result, anyhow};
use evenbeat_core::device::Vendor;
use evenbeat_core::failure::printable;
use evenbeat_core::monitor::{GpuStatus, GpuUser, Readings, Sensor};
use evenbeat_guest_common::monitor::{self, Gpu, process_name};
use evenbeat_ipc::SESSION_VARIABLE;

use super::lasting::Name;

#[derive(clap::Args)]
pub struct Args {
    /// A session from `evenbeat up` [default: the one that this runs in, or else a list of them]
    name: Option<Name>,
}

/// A GPU, as it was at one moment.
struct Seen {
    gpu: Gpu,
    status: GpuStatus,
    readings: Readings,
}

pub fn main(args: &Args) -> Result<()> {
    let text = match &args.name {
        Some(name) => sessions::describe(name)?,
        None if std::env::var_os(SESSION_VARIABLE).is_some() => summary(&look()?),
        None => sessions::list()?,
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

fn look() -> Result<Vec<Seen>> {
    let gpus = monitor::gpus()
        .map_err(|_| anyhow!("there is no session; run this under `evenbeat run`"))?;
    let see =
        |gpu: Gpu| Some(Seen { gpu, readings: gpu.readings().ok()?, status: gpu.status().ok()? });
    gpus.into_iter()
        .map(see)
        .collect::<Option<_>>()
        .ok_or_else(|| anyhow!("the session has failed or ended"))
}

/// Scripts search `nvidia-smi`'s for the versions and the memory, so those are written as it writes them.
fn summary(all: &[Seen]) -> String {
    let mut text = String::new();
    if let Some(first) = all.first().filter(|it| it.gpu.info.vendor == Vendor::Nvidia) {
        let driver = first.driver().unwrap_or_else(|| "N/A".into());
        text += &format!("Driver Version: {driver}   CUDA Version: {}\n\n", first.cuda());
    }
    let heading = ["GPU", "Name", "Target", "Memory", "Busy", "Temp", "Power", "Clock"];
    text += &columns(heading, all.iter().map(Seen::row));
    let users =
        all.iter().flat_map(|seen| seen.status.users.iter().map(|user| (seen.gpu.id, user)));
    let rows = Vec::from_iter(users.map(|(gpu, user)| {
        [
            gpu.0.to_string(),
            user.pid.to_string(),
            format!("{}MiB", mebibytes(user.bytes)),
            name_of(user),
        ]
    }));
    if rows.is_empty() {
        return text + "\nNo running processes found\n";
    }
    text + "\n" + &columns(["GPU", "PID", "Memory", "Process"], rows)
}

impl Seen {
    fn row(&self) -> [String; 8] {
        let info = self.gpu.info;
        let read = |sensor, per: u32, unit| {
            self.readings.get(sensor).map_or("N/A".into(), |value| format!("{}{unit}", value / per))
        };
        [
            self.gpu.id.0.to_string(),
            printable(&info.name),
            printable(info.arch.split(':').next().unwrap_or_default()),
            format!("{}MiB / {}MiB", self.used_mebibytes(), mebibytes(info.arena.len)),
            read(Sensor::Busy, 1, "%"),
            read(Sensor::Temperature, 1, "C"),
            format!("{} / {}", read(Sensor::Power, 1000, "W"), read(Sensor::PowerLimit, 1000, "W")),
            read(Sensor::Clock, 1, "MHz"),
        ]
    }

    fn used_mebibytes(&self) -> u64 {
        mebibytes(self.gpu.info.arena.len.saturating_sub(self.status.free_bytes))
    }

    fn driver(&self) -> Option<String> {
        self.gpu.info.nvidia.driver.as_deref().map(printable)
    }

    fn cuda(&self) -> String {
        let version = self.gpu.info.nvidia.version;
        format!("{}.{}", version / 1000, version % 1000 / 10)
    }
}

fn mebibytes(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

fn name_of(user: &GpuUser) -> String {
    process_name(user.pid).map_or("[Not Found]".into(), |name| printable(&name))
}

fn columns<const N: usize>(
    heading: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows = Vec::from_iter([heading.map(String::from)].into_iter().chain(rows));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let line = |row: &[String; N]| {
        let cells =
            row.iter().enumerate().map(|(at, cell)| format!("{cell:0$}", width(at).unwrap_or(0)));
        Vec::from_iter(cells).join("  ").trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
