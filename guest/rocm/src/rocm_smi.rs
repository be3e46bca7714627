//! `librocm_smi64.so`, which `rocm-smi` and RCCL ask. It names a GPU by its index.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::LazyLock;

use evenbeat_core::monitor::Sensor;
use evenbeat_guest_common::ffi::{Out, require, require_or};
use evenbeat_guest_common::own_name::own_file;
use evenbeat_guest_common::status::{Error, Result};

use crate::gpus::{self, Gpu, VENDOR_ID, VENDOR_NAME, code_of, set_link, set_text};
use crate::readings::{clock, microwatts, temperature};

/// Values of `rsmi_status_t`.
const INVALID_ARGUMENTS: u32 = 1;
const NOT_SUPPORTED: u32 = 2;
const INIT_ERROR: u32 = 8;
const NOT_FOUND: u32 = 10;
const INSUFFICIENT_SIZE: u32 = 11;
const NO_DATA: u32 = 14;

/// `RSMI_IOLINK_TYPE_PCIEXPRESS`.
const PCIE: u32 = 1;

const AVERAGE_POWER: u32 = 0;

/// `rsmi_process_info_t`.
#[derive(Default)]
#[repr(C)]
struct User {
    pid: u32,
    address_space: u32,
    bytes: u64,
    copy_time: u64,
    units: u32,
}

/// `rsmi_version_t`.
#[repr(C)]
struct Version([u32; 3], *const c_char);

calls! {
    enter;
    rsmi_init() => gpus::all().map(drop);
    rsmi_shut_down() => Ok(());
    rsmi_status_string(status: u32, text: Out<*const c_char>) => text.set(describe(status));
    rsmi_version_get(version: Out<Version>) =>
        version.set(Version([7, 0, 0], c"evenbeat".as_ptr()));
    /// The driver's version, which `rocm-smi` 5 asks for whatever it is told to show.
    rsmi_version_str_get(_of: u32, name: Out<u8>, room: u32) =>
        set_text(&name, room as usize, "evenbeat");
    rsmi_num_monitor_devices(count: Out<u32>) => count.set(gpus::all()?.len() as u32);

    rsmi_dev_id_get(at: u32, id: Out<u16>) => id.set(gpu(at)?.info.chip() as u16);
    rsmi_dev_vendor_id_get(at: u32, id: Out<u16>) => gpu(at).and_then(|_| id.set(VENDOR_ID));
    rsmi_dev_vendor_name_get(at: u32, name: Out<u8>, room: u32) =>
        text(at, &name, room, |_| VENDOR_NAME);
    rsmi_dev_name_get(at: u32, name: Out<u8>, room: u32) => text(at, &name, room, product);
    rsmi_dev_brand_get(at: u32, name: Out<u8>, room: u32) => text(at, &name, room, product);
    rsmi_dev_market_name_get(at: u32, name: Out<u8>, room: u32) => text(at, &name, room, product);
    rsmi_dev_subsystem_name_get(at: u32, name: Out<u8>, room: u32) =>
        text(at, &name, room, product);
    /// `rocm-smi` 5 fails to show a product's name unless there is one of these with a hyphen.
    rsmi_dev_vbios_version_get(at: u32, name: Out<u8>, room: u32) =>
        text(at, &name, room, |_| "evenbeat-remote");
    rsmi_dev_target_graphics_version_get(at: u32, target: Out<u64>) =>
        target.set(gpus::target_number(gpu(at)?));
    rsmi_dev_unique_id_get(at: u32, id: Out<u64>) => id.set(gpu(at)?.id.serial());
    rsmi_dev_pci_id_get(at: u32, place: Out<u64>) => place.set(gpus::place_of(gpu(at)?));
    rsmi_dev_node_id_get(at: u32, node: Out<u32>) => node.set(gpu(at)?.id.node());
    /// `rocm-smi` 7 prints no table without it.
    rsmi_dev_partition_id_get(at: u32, id: Out<u32>) => gpu(at).and_then(|_| id.set(0));
    rsmi_dev_guid_get(at: u32, id: Out<u64>) => id.set(gpu(at)?.id.node().into());

    rsmi_dev_memory_total_get(at: u32, kind: u32, bytes: Out<u64>) =>
        bytes.set(gpus::with_memory(gpu(at)?, kind)?.info.arena.len);
    rsmi_dev_memory_usage_get(at: u32, kind: u32, bytes: Out<u64>) =>
        bytes.set(gpus::with_memory(gpu(at)?, kind)?.used_bytes()?);
    rsmi_compute_process_info_get(list: Out<User>, count: Out<u32>) => list_users(&list, &count);
    rsmi_compute_process_info_by_pid_get(pid: u32, user: Out<User>) =>
        user.set(users()?.into_iter().find(|it| it.pid == pid).ok_or(Error::NotFound)?);
    rsmi_compute_process_gpus_get(pid: u32, list: Out<u32>, count: Out<u32>) =>
        list_gpus_of(pid, &list, &count);

    rsmi_dev_busy_percent_get(at: u32, percent: Out<u32>) =>
        percent.set(gpu(at)?.read(Sensor::Busy)?);
    rsmi_dev_memory_busy_percent_get(at: u32, percent: Out<u32>) =>
        percent.set(gpu(at)?.read(Sensor::MemoryBusy)?);
    rsmi_dev_temp_metric_get(at: u32, place: u32, metric: u32, millidegrees: Out<i64>) =>
        millidegrees.set(temperature(gpu(at)?, place, metric)? * 1000);
    rsmi_dev_power_ave_get(at: u32, _sensor: u32, power: Out<u64>) =>
        power.set(microwatts(gpu(at)?, Sensor::Power)?);
    rsmi_dev_current_socket_power_get(at: u32, power: Out<u64>) =>
        power.set(microwatts(gpu(at)?, Sensor::Power)?);
    rsmi_dev_power_get(at: u32, power: Out<u64>, kind: Out<u32>) =>
        power.set(microwatts(gpu(at)?, Sensor::Power)?).and(kind.set(AVERAGE_POWER));
    rsmi_dev_power_cap_get(at: u32, _sensor: u32, power: Out<u64>) =>
        power.set(microwatts(gpu(at)?, Sensor::PowerLimit)?);
    rsmi_dev_gpu_clk_freq_get(at: u32, kind: u32, levels: Out<()>) =>
        set_levels(&levels, clock(gpu(at)?, kind)?[0]);
    rsmi_dev_fan_speed_get(at: u32, _sensor: u32, speed: Out<i64>) =>
        speed.set(gpu(at)?.read(Sensor::Fan)?.into());
    rsmi_dev_fan_speed_max_get(at: u32, _sensor: u32, speed: Out<u64>) =>
        gpu(at)?.read(Sensor::Fan).and_then(|_| speed.set(100));

    rsmi_is_P2P_accessible(from: u32, to: u32, can: Out<bool>) =>
        can.set(gpu(from)?.id == gpu(to)?.id);
    rsmi_topo_get_numa_node_number(at: u32, node: Out<u32>) => gpu(at).and_then(|_| node.set(0));
    rsmi_topo_get_link_type(from: u32, to: u32, hops: Out<u64>, kind: Out<u32>) =>
        set_link(gpu(from)?, gpu(to)?, &hops, &kind, PCIE);
    rsmi_topo_get_link_weight(from: u32, to: u32, weight: Out<u64>) =>
        link_weight(from, to, &weight);
}

fn enter(call: impl FnOnce() -> Result) -> u32 {
    let codes = [
        (Error::InvalidValue, INVALID_ARGUMENTS),
        (Error::NotSupported, NOT_SUPPORTED),
        (Error::NotFound, NOT_FOUND),
        (Error::NoDevice, INIT_ERROR),
        (Error::OutOfMemory, INSUFFICIENT_SIZE),
    ];
    code_of(call, &codes, NO_DATA)
}

fn describe(status: u32) -> *const c_char {
    let text = match status {
        0 => c"RSMI_STATUS_SUCCESS: done",
        INVALID_ARGUMENTS => c"RSMI_STATUS_INVALID_ARGS: an argument is wrong",
        NOT_SUPPORTED => c"RSMI_STATUS_NOT_SUPPORTED: not known of a remote GPU",
        INIT_ERROR => c"RSMI_STATUS_INIT_ERROR: there is no session with an AMD GPU",
        NOT_FOUND => c"RSMI_STATUS_NOT_FOUND: the session has no such process",
        INSUFFICIENT_SIZE => c"RSMI_STATUS_INSUFFICIENT_SIZE: the buffer is too small",
        NO_DATA => c"RSMI_STATUS_NO_DATA: the session has ended",
        _ => c"RSMI_STATUS_UNKNOWN_ERROR: an unknown error",
    };
    text.as_ptr()
}

fn gpu(index: u32) -> Result<Gpu> {
    gpus::nth(index.into())
}

fn product(gpu: Gpu) -> &'static str {
    &gpu.info.name
}

fn text(index: u32, out: &Out<u8>, room: u32, of: fn(Gpu) -> &'static str) -> Result {
    set_text(out, room as usize, of(gpu(index)?))
}

/// Two hops of PCIe, as the kernel weighs them.
fn link_weight(from: u32, to: u32, weight: &Out<u64>) -> Result {
    require(gpu(from)?.id != gpu(to)?.id).and_then(|()| weight.set(40))
}

/// Each with its memory on all the GPUs.
fn users() -> Result<Vec<User>> {
    let mut all = BTreeMap::<u32, u64>::new();
    for gpu in gpus::all()? {
        gpu.status()?.users.iter().for_each(|user| *all.entry(user.pid).or_default() += user.bytes);
    }
    Ok(all.into_iter().map(|(pid, bytes)| User { pid, bytes, ..User::default() }).collect())
}

fn list_users(list: &Out<User>, count: &Out<u32>) -> Result {
    set_list(list, count, users()?)
}

fn list_gpus_of(pid: u32, list: &Out<u32>, count: &Out<u32>) -> Result {
    let mut used = Vec::new();
    for gpu in gpus::all()? {
        let is_used = gpu.status()?.users.iter().any(|user| user.pid == pid);
        used.extend(is_used.then_some(u32::from(gpu.id.0)));
    }
    set_list(list, count, used)
}

/// With no list, it gives only the count.
fn set_list<T>(list: &Out<T>, count: &Out<u32>, items: Vec<T>) -> Result {
    let all = items.len();
    if list.is_null() {
        return count.set(all as u32);
    }
    let room = count.get_at(0)? as usize;
    items.into_iter().take(room).enumerate().try_for_each(|(at, item)| list.set_at(at, item))?;
    count.set(all.min(room) as u32).and(require_or(all <= room, Error::OutOfMemory))
}

/// Writes an `rsmi_frequencies_t` with one level. Since ROCm 6 that starts with a flag. ROCm 5 and 7 give
/// the library one name, so the file that this stands for is searched for a call of ROCm 6.
fn set_levels(levels: &Out<()>, mhz: u32) -> Result {
    static IS_OLD: LazyLock<bool> = LazyLock::new(|| {
        let call = b"rsmi_dev_power_get";
        std::fs::read(own_file()).is_ok_and(|file| !file.windows(call.len()).any(|it| it == call))
    });
    let hz = u64::from(mhz) * 1_000_000;
    if *IS_OLD { levels.cast().set([1, hz]) } else { levels.cast().set([1 << 32, 0, hz]) }
}
