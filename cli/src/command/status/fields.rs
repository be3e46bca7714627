//! The fields of `nvidia-smi`'s queries.

use std::time::UNIX_EPOCH;

use evenbeat_core::failure::printable;
use evenbeat_core::monitor::{GpuUser, Sensor};
use evenbeat_guest_common::gpu_choice::{pci_bus_id, uuid_text};

use super::{Seen, mebibytes, name_of};

/// One column.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub heading: &'a str,
    pub unit: Option<&'static str>,
    pub value: Value,
}

/// Only a query of processes has a user.
type Value = fn(&Seen, Option<&GpuUser>) -> Option<String>;
/// A field's names, of which the first heads its column, and its unit.
type Entry = (&'static str, Option<&'static str>, Value);

const PERCENT: Option<&str> = Some("%");
const MIB: Option<&str> = Some("MiB");
const MHZ: Option<&str> = Some("MHz");
const WATTS: Option<&str> = Some("W");

const OF_GPUS: &[Entry] = &[
    ("timestamp", None, |_, _| Some(timestamp())),
    ("index", None, |it, _| Some(it.gpu.id.0.to_string())),
    ("count", None, |_, _| Some(super::monitor::gpus().ok()?.len().to_string())),
    ("name gpu_name", None, NAME),
    ("uuid gpu_uuid", None, UUID),
    ("pci.bus_id gpu_bus_id", None, BUS_ID),
    ("driver_version", None, |it, _| it.driver()),
    ("compute_cap", None, |it, _| capability(it)),
    ("compute_mode", None, |_, _| Some("Default".into())),
    ("pcie.link.gen.current pcie.link.gen.gpucurrent", None, |it, _| link(it, 0)),
    ("pcie.link.gen.max", None, |it, _| link(it, 0)),
    ("pcie.link.width.current", None, |it, _| link(it, 1)),
    ("pcie.link.width.max", None, |it, _| link(it, 1)),
    ("memory.total", MIB, |it, _| Some(mebibytes(it.gpu.info.arena.len).to_string())),
    ("memory.reserved", MIB, |_, _| Some("0".into())),
    ("memory.used", MIB, |it, _| Some(it.used_mebibytes().to_string())),
    ("memory.free", MIB, |it, _| Some((it.status.free_bytes >> 20).to_string())),
    ("utilization.gpu", PERCENT, |it, _| read(it, Sensor::Busy)),
    ("utilization.memory", PERCENT, |it, _| read(it, Sensor::MemoryBusy)),
    ("fan.speed", PERCENT, |it, _| read(it, Sensor::Fan)),
    ("temperature.gpu", None, |it, _| read(it, Sensor::Temperature)),
    ("pstate", None, |it, _| Some(format!("P{}", read(it, Sensor::PerformanceState)?))),
    ("power.draw", WATTS, |it, _| watts(it, Sensor::Power)),
    ("power.draw.average", WATTS, |it, _| watts(it, Sensor::Power)),
    ("power.draw.instant", WATTS, |it, _| watts(it, Sensor::Power)),
    ("power.limit", WATTS, |it, _| watts(it, Sensor::PowerLimit)),
    ("enforced.power.limit", WATTS, |it, _| watts(it, Sensor::PowerLimit)),
    ("clocks.current.graphics clocks.gr", MHZ, |it, _| read(it, Sensor::Clock)),
    ("clocks.current.sm clocks.sm", MHZ, |it, _| read(it, Sensor::Clock)),
    ("clocks.current.memory clocks.mem", MHZ, |it, _| read(it, Sensor::MemoryClock)),
    ("clocks.max.graphics clocks.max.gr", MHZ, |it, _| mhz(it.gpu.info.clock_khz)),
    ("clocks.max.sm", MHZ, |it, _| mhz(it.gpu.info.clock_khz)),
    ("clocks.max.memory clocks.max.mem", MHZ, |it, _| mhz(it.gpu.info.memory_clock_khz)),
];

const OF_PROCESSES: &[Entry] = &[
    ("timestamp", None, |_, _| Some(timestamp())),
    ("gpu_name", None, NAME),
    ("gpu_uuid", None, UUID),
    ("gpu_bus_id", None, BUS_ID),
    ("gpu_serial", None, |_, _| None),
    ("pid", None, |_, user| Some(user?.pid.to_string())),
    ("process_name name", None, |_, user| user.map(name_of)),
    ("used_gpu_memory used_memory", MIB, |_, user| Some(mebibytes(user?.bytes).to_string())),
];

const NAME: Value = |it, _| Some(printable(&it.gpu.info.name));
const UUID: Value = |it, _| Some(uuid_text(it.gpu.id));
const BUS_ID: Value = |it, _| Some(format!("0000{}", pci_bus_id(it.gpu.id)));

/// How the names of NVIDIA's other fields begin. A session knows none of their values.
const UNKNOWN: &str = "accounting addressing_mode c2c clocks clocks_event_reasons clocks_throttle_reasons \
    display_active display_attached display_mode driver_model ecc encoder fabric gom gpu_operation_mode \
    gpu_serial gsp inforom mig pci pcie persistence_mode power protected_memory remapped_rows reset_status \
    retired_pages serial temperature utilization vbios_version";

impl<'a> Field<'a> {
    pub fn of_gpus(name: &'a str) -> Option<Self> {
        let is_known = UNKNOWN.split(' ').any(|start| name.split('.').next() == Some(start));
        let unknown = Self { heading: name, unit: None, value: |_, _| None };
        Self::find(OF_GPUS, name).or(is_known.then_some(unknown))
    }

    pub fn of_processes(name: &'a str) -> Option<Self> {
        Self::find(OF_PROCESSES, name)
    }

    fn find(table: &[Entry], name: &str) -> Option<Self> {
        let &(names, unit, value) = table.iter().find(|it| it.0.split(' ').any(|it| it == name))?;
        Some(Self { heading: names.split(' ').next()?, unit, value })
    }
}

fn read(seen: &Seen, sensor: Sensor) -> Option<String> {
    Some(seen.readings.get(sensor)?.to_string())
}

fn watts(seen: &Seen, sensor: Sensor) -> Option<String> {
    Some(format!("{:.2}", f64::from(seen.readings.get(sensor)?) / 1000.0))
}

fn mhz(khz: u32) -> Option<String> {
    Some((khz / 1000).to_string())
}

fn link(seen: &Seen, part: usize) -> Option<String> {
    Some(seen.gpu.info.nvidia.link?[part].to_string())
}

fn capability(seen: &Seen) -> Option<String> {
    let number: u32 = seen.gpu.info.arch.strip_prefix("sm_")?.parse().ok()?;
    Some(format!("{}.{}", number / 10, number % 10))
}

/// The local time.
fn timestamp() -> String {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    // SAFETY: zeros are a valid `tm`, and both pointers are to locals.
    let libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, tm_sec, .. } = unsafe {
        let mut parts = std::mem::zeroed();
        libc::localtime_r(&(now.as_secs() as _), &mut parts);
        parts
    };
    let day = format!("{}/{:02}/{tm_mday:02}", tm_year + 1900, tm_mon + 1);
    format!("{day} {tm_hour:02}:{tm_min:02}:{tm_sec:02}.{:03}", now.subsec_millis())
}
