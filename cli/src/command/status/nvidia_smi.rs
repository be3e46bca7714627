//! This binary under the name `nvidia-smi`, for a client that lacks NVIDIA's. It has the queries that scripts make.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use evenbeat_core::failure::printable;
use evenbeat_guest_common::gpu_choice::{pci_bus_id, uuid_text};

use super::fields::Field;
use super::{Seen, look, summary};

/// NVIDIA's exit status for a wrong argument.
pub const FAILED: u8 = 2;

/// evenbeat's stand-in for nvidia-smi, which shows the session's GPUs. For anything else, install NVIDIA's:
/// it works in a session, and needs no GPU.
#[derive(Parser)]
#[command(name = "nvidia-smi")]
struct Args {
    /// List the GPUs
    #[arg(short = 'L', long, group = "what")]
    list_gpus: bool,
    /// Print these fields of each GPU
    #[arg(long, group = "what", value_delimiter = ',', value_name = "FIELDS")]
    query_gpu: Vec<String>,
    /// Print these fields of each process
    #[arg(long, group = "what", value_delimiter = ',', value_name = "FIELDS")]
    query_compute_apps: Vec<String>,
    /// Print the versions of the server's driver
    #[arg(long, group = "what")]
    version: bool,
    #[arg(long, value_delimiter = ',', value_parser = ["csv", "noheader", "nounits"])]
    format: Vec<String>,
    /// Show only these GPUs, by number, UUID or bus ID
    #[arg(short, long, value_delimiter = ',')]
    id: Vec<String>,
    /// Repeat at this interval
    #[arg(short = 'l', long = "loop", value_name = "SECONDS", num_args = 0..=1, default_missing_value = "5")]
    seconds: Option<u64>,
    /// The same, also written -lms
    #[arg(long, value_name = "MILLISECONDS")]
    loop_ms: Option<u64>,
}

pub fn main() -> Result<ExitCode> {
    let words =
        std::env::args_os().map(|word| if word == "-lms" { "--loop-ms".into() } else { word });
    let args = Args::try_parse_from(words).or_else(|error| {
        ensure!(
            !error.use_stderr(),
            "this nvidia-smi is evenbeat's, and has only some of NVIDIA's options\n{error}"
        );
        error.exit()
    })?;
    let interval =
        args.loop_ms.map(Duration::from_millis).or(args.seconds.map(Duration::from_secs));
    let mut has_heading = !args.format.iter().any(|it| it == "noheader");
    loop {
        let text = args.answer(&args.choose(look()?)?, std::mem::take(&mut has_heading))?;
        // A reader that has gone ends the loop.
        match (std::io::stdout().write_all(text.as_bytes()), interval) {
            (Ok(()), Some(interval)) => std::thread::sleep(interval),
            _ => return Ok(ExitCode::SUCCESS),
        }
    }
}

impl Args {
    fn choose(&self, mut all: Vec<Seen>) -> Result<Vec<Seen>> {
        let names = |id: &str, seen: &Seen| {
            let gpu = seen.gpu.id;
            id.parse() == Ok(gpu.0)
                || id == uuid_text(gpu)
                || id.to_lowercase().ends_with(&pci_bus_id(gpu))
        };
        for id in &self.id {
            ensure!(all.iter().any(|seen| names(id, seen)), "the session has no GPU {id}");
        }
        all.retain(|seen| self.id.is_empty() || self.id.iter().any(|id| names(id, seen)));
        Ok(all)
    }

    fn answer(&self, gpus: &[Seen], has_heading: bool) -> Result<String> {
        let listed = |Seen { gpu, .. }: &Seen| {
            format!(
                "GPU {}: {} (UUID: {})\n",
                gpu.id.0,
                printable(&gpu.info.name),
                uuid_text(gpu.id)
            )
        };
        let versions = |first: &Seen| {
            let driver = first.driver().unwrap_or_else(|| "N/A".into());
            format!("DRIVER version      : {driver}\nCUDA Version        : {}\n", first.cuda())
        };
        Ok(match self {
            Self { list_gpus: true, .. } => gpus.iter().map(listed).collect(),
            Self { version: true, .. } => gpus.first().map(versions).unwrap_or_default(),
            _ if self.query_gpu.is_empty() && self.query_compute_apps.is_empty() => summary(gpus),
            _ => self.query(gpus, has_heading)?,
        })
    }

    fn query(&self, gpus: &[Seen], has_heading: bool) -> Result<String> {
        let of_gpus = self.query_gpu.iter().map(|name| (name, Field::of_gpus(name.trim())));
        let of_processes =
            self.query_compute_apps.iter().map(|name| (name, Field::of_processes(name.trim())));
        let fields = of_gpus.chain(of_processes).map(|(name, field)| {
            field.with_context(|| format!("Field \"{name}\" is not a valid field to query."))
        });
        let fields = fields.collect::<Result<Vec<_>>>()?;
        let has_units = !self.format.iter().any(|it| it == "nounits");
        let line = |cell: &dyn Fn(&Field<'_>) -> String| {
            Vec::from_iter(fields.iter().map(cell)).join(", ") + "\n"
        };
        let row = |seen, user| {
            line(&|field| match ((field.value)(seen, user), field.unit) {
                (Some(value), Some(unit)) if has_units => format!("{value} {unit}"),
                (value, _) => value.unwrap_or_else(|| "[N/A]".into()),
            })
        };
        let heading = |Field { heading, unit, .. }: &Field<'_>| {
            unit.map_or(heading.to_string(), |unit| format!("{heading} [{unit}]"))
        };
        let mut text = if has_heading { line(&heading) } else { String::new() };
        for seen in gpus {
            match self.query_gpu.is_empty() {
                true => text.extend(seen.status.users.iter().map(|user| row(seen, Some(user)))),
                false => text += &row(seen, None),
            }
        }
        Ok(text)
    }
}
