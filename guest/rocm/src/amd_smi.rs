//! `libamd_smi.so`, which PyTorch, vLLM, RCCL and XLA ask. Each GPU is alone in a socket, and one handle
//! names both.

use std::ffi::c_char;

use evenbeat_codeobj::HostFile;
use evenbeat_core::device::AmdInfo;
use evenbeat_core::monitor::{GpuUser, Sensor};
use evenbeat_guest_common::ffi::{Class, Handle, Out, require_or};
use evenbeat_guest_common::gpu_choice::{pci_bus_id, serial_text, uuid_text};
use evenbeat_guest_common::monitor::process_name;
use evenbeat_guest_common::own_name::own_file;
use evenbeat_guest_common::status::{Error, Result};

use crate::gpus::{self, Gpu, VENDOR_ID, VENDOR_NAME, code_of, padded, set_link, set_text};
use crate::readings::{clock, microwatts, temperature};

/// Values of `amdsmi_status_t`.
const INVALID: u32 = 1;
const NOT_SUPPORTED: u32 = 2;
const NOT_FOUND: u32 = 31;
const DRIVER_NOT_LOADED: u32 = 34;
const NO_DATA: u32 = 40;
const INSUFFICIENT_SIZE: u32 = 41;

/// `AMDSMI_PROCESSOR_TYPE_AMD_GPU`.
const AMD_GPU: u32 = 1;
/// `AMDSMI_LINK_TYPE_PCIE`.
const PCIE: u32 = 1;
/// A number that the GPU does not have.
const NONE: u32 = u32::MAX;
/// A reading that it does not have.
const NO_READING: u32 = 0xffff;

/// The fields that `amdsmi_asic_info_t` has room for in every version. Its texts have grown.
#[repr(C)]
struct Asic<const NAME: usize, const VENDOR: usize, const SERIAL: usize> {
    name: [u8; NAME],
    vendor_id: u32,
    vendor: [u8; VENDOR],
    subvendor_id: u32,
    chip: u64,
    revision: u32,
    serial: [u8; SERIAL],
    slot: u32,
    units: u32,
    target: u64,
}

/// `amdsmi_enumeration_info_t`.
#[repr(C)]
struct Enumeration {
    render_node_and_card: [u32; 2],
    node: u32,
    index: u32,
    uuid: [u8; 256],
}

/// `amdsmi_kfd_info_t`.
#[repr(C)]
struct Node {
    id: u64,
    node: u32,
    partition: u32,
}

/// `amdsmi_proc_info_t`. Its texts and its end have grown.
#[repr(C)]
struct User<const TEXT: usize, const REST: usize> {
    name: [u8; TEXT],
    pid: u32,
    bytes: u64,
    engine_times: [u64; 8],
    /// Of the host's two kinds of memory, and of the GPU's.
    bytes_by_kind: [u64; 8],
    container: [u8; TEXT],
    rest: [u32; REST],
}

/// `amdsmi_version_t`. Before version 26 it has four numbers, and since then three.
#[repr(C)]
struct Version([u32; 4], *const c_char);

calls! {
    enter;
    amdsmi_init() => gpus::all().map(drop);
    amdsmi_shut_down() => Ok(());
    amdsmi_status_code_to_string(status: u32, text: Out<*const c_char>) =>
        text.set(describe(status));
    amdsmi_get_lib_version(out: Out<Version>) => get_version(&out);

    amdsmi_get_socket_handles(count: Out<u32>, list: Out<Handle>) =>
        set_list(&count, &list, &gpus::all()?);
    amdsmi_get_socket_info(socket: Handle, room: usize, name: Out<u8>) =>
        set_text(&name, room, &pci_bus_id(gpu(socket)?.id));
    amdsmi_get_processor_handles(socket: Handle, count: Out<u32>, list: Out<Handle>) =>
        set_list(&count, &list, &[gpu(socket)?]);
    amdsmi_get_processor_handles_by_type(
        socket: Handle, kind: u32, list: Out<Handle>, count: Out<u32>
    ) => set_list(&count, &list, &[gpu(socket)?][..usize::from(kind == AMD_GPU)]);
    amdsmi_get_processor_type(of: Handle, kind: Out<u32>) =>
        gpu(of).and_then(|_| kind.set(AMD_GPU));
    amdsmi_get_processor_handle_from_bdf(place: u64, found: Out<Handle>) => by_place(place, &found);

    amdsmi_get_gpu_id(of: Handle, id: Out<u16>) => id.set(gpu(of)?.info.chip() as u16);
    amdsmi_get_gpu_vendor_name(of: Handle, name: Out<u8>, room: usize) =>
        gpu(of).and_then(|_| set_text(&name, room, VENDOR_NAME));
    amdsmi_get_gpu_device_bdf(of: Handle, place: Out<u64>) => place.set(gpus::place_of(gpu(of)?));
    amdsmi_get_gpu_bdf_id(of: Handle, place: Out<u64>) => place.set(gpus::place_of(gpu(of)?));
    amdsmi_get_gpu_device_uuid(of: Handle, room: Out<u32>, uuid: Out<u8>) =>
        get_uuid(gpu(of)?, &room, &uuid);
    amdsmi_get_gpu_asic_info(of: Handle, out: Out<()>) => get_asic(gpu(of)?, &out);
    amdsmi_get_gpu_enumeration_info(of: Handle, out: Out<Enumeration>) =>
        get_enumeration(gpu(of)?, &out);
    amdsmi_get_gpu_kfd_info(of: Handle, out: Out<Node>) => get_node(gpu(of)?, &out);

    amdsmi_get_gpu_memory_total(of: Handle, kind: u32, bytes: Out<u64>) =>
        bytes.set(gpus::with_memory(gpu(of)?, kind)?.info.arena.len);
    amdsmi_get_gpu_memory_usage(of: Handle, kind: u32, bytes: Out<u64>) =>
        bytes.set(gpus::with_memory(gpu(of)?, kind)?.used_bytes()?);
    amdsmi_get_gpu_vram_usage(of: Handle, mebibytes: Out<[u32; 2]>) =>
        get_usage(gpu(of)?, &mebibytes);
    amdsmi_get_gpu_process_list(of: Handle, count: Out<u32>, list: Out<()>) =>
        list_users(gpu(of)?, &count, &list);

    amdsmi_get_gpu_activity(of: Handle, percentages: Out<[u32; 3]>) =>
        get_activity(gpu(of)?, &percentages);
    amdsmi_get_gpu_busy_percent(of: Handle, percent: Out<u32>) =>
        percent.set(gpu(of)?.read(Sensor::Busy)?);
    amdsmi_get_temp_metric(of: Handle, place: u32, metric: u32, degrees: Out<i64>) =>
        degrees.set(temperature(gpu(of)?, place, metric)?);
    amdsmi_get_power_info(of: Handle, out: Out<()>) => get_power(gpu(of)?, &out);
    /// The cap, its default, a clock, and the least and the most that the cap can be.
    amdsmi_get_power_cap_info(of: Handle, _sensor: u32, out: Out<[u64; 5]>) =>
        microwatts(gpu(of)?, Sensor::PowerLimit).and_then(|cap| out.set([cap, cap, 0, cap, cap]));
    /// The clock, its least and its most, and flags.
    amdsmi_get_clock_info(of: Handle, kind: u32, out: Out<[u32; 4]>) =>
        clock(gpu(of)?, kind).and_then(|[now, most]| out.set([now, 0, most, 0]));

    amdsmi_is_P2P_accessible(from: Handle, to: Handle, can: Out<bool>) =>
        can.set(gpu(from)?.id == gpu(to)?.id);
    amdsmi_topo_get_numa_node_number(of: Handle, node: Out<u32>) =>
        gpu(of).and_then(|_| node.set(0));
    amdsmi_topo_get_link_type(from: Handle, to: Handle, hops: Out<u64>, kind: Out<u32>) =>
        set_link(gpu(from)?, gpu(to)?, &hops, &kind, PCIE);
}

fn enter(call: impl FnOnce() -> Result) -> u32 {
    let codes = [
        (Error::InvalidValue, INVALID),
        (Error::NotSupported, NOT_SUPPORTED),
        (Error::NotFound, NOT_FOUND),
        (Error::NoDevice, DRIVER_NOT_LOADED),
        (Error::OutOfMemory, INSUFFICIENT_SIZE),
    ];
    code_of(call, &codes, NO_DATA)
}

fn describe(status: u32) -> *const c_char {
    let text = match status {
        0 => c"AMDSMI_STATUS_SUCCESS: done",
        INVALID => c"AMDSMI_STATUS_INVAL: an argument is wrong",
        NOT_SUPPORTED => c"AMDSMI_STATUS_NOT_SUPPORTED: not known of a remote GPU",
        NOT_FOUND => c"AMDSMI_STATUS_NOT_FOUND: the session has no such GPU",
        DRIVER_NOT_LOADED => {
            c"AMDSMI_STATUS_DRIVER_NOT_LOADED: there is no session with an AMD GPU"
        }
        NO_DATA => c"AMDSMI_STATUS_NO_DATA: the session has ended",
        INSUFFICIENT_SIZE => c"AMDSMI_STATUS_INSUFFICIENT_SIZE: the buffer is too small",
        _ => c"AMDSMI_STATUS_UNKNOWN_ERROR: an unknown error",
    };
    text.as_ptr()
}

fn handle(gpu: Gpu) -> Handle {
    Handle::new(Class::Device, gpu.id.0.into())
}

fn gpu(handle: Handle) -> Result<Gpu> {
    gpus::nth(handle.number(Class::Device).ok_or(Error::InvalidValue)?)
}

/// The numbers in the version of the file that this one stands for, which decides the layouts. With no
/// such file it is ROCm 7's.
fn version() -> Vec<u32> {
    let numbers = |name: &[u8]| {
        let name = String::from_utf8_lossy(name);
        let numbers = name.split_once(".so.")?.1.split('.').map_while(|it| it.parse().ok());
        Some(numbers.collect())
    };
    let path = own_file().canonicalize().unwrap_or_else(|_| own_file().into());
    let named = path.file_name().and_then(|name| numbers(name.as_encoded_bytes()));
    named.or_else(|| numbers(HostFile::open(&path).ok()?.soname()?)).unwrap_or(vec![26])
}

fn get_version(out: &Out<Version>) -> Result {
    let version = version();
    out.set(Version(std::array::from_fn(|at| *version.get(at).unwrap_or(&0)), c"evenbeat".as_ptr()))
}

/// With no list, it gives only the count.
fn set_list(count: &Out<u32>, list: &Out<Handle>, gpus: &[Gpu]) -> Result {
    if list.is_null() {
        return count.set(gpus.len() as u32);
    }
    let fitting = &gpus[..gpus.len().min(count.get_at(0)? as usize)];
    fitting.iter().enumerate().try_for_each(|(at, &gpu)| list.set_at(at, handle(gpu)))?;
    count.set(fitting.len() as u32)
}

fn by_place(place: u64, found: &Out<Handle>) -> Result {
    found.set(handle(
        gpus::all()?.into_iter().find(|&it| gpus::place_of(it) == place).ok_or(Error::NotFound)?,
    ))
}

fn get_uuid(gpu: Gpu, room: &Out<u32>, out: &Out<u8>) -> Result {
    set_text(out, room.get_at(0)? as usize, uuid_text(gpu.id).trim_start_matches("GPU-"))
}

fn get_asic(gpu: Gpu, out: &Out<()>) -> Result {
    let version = version();
    // A file with no more than 24 in its name may have either layout, and the wrong one would overflow.
    require_or(version != [24], Error::NotSupported)?;
    match version[..] {
        [(25..), ..] => out.cast().set(Asic::<256, 256, 256>::of(gpu)),
        [24, (6..), ..] => out.cast().set(Asic::<256, 64, 32>::of(gpu)),
        _ => out.cast().set(Asic::<64, 64, 32>::of(gpu)),
    }
}

impl<const NAME: usize, const VENDOR: usize, const SERIAL: usize> Asic<NAME, VENDOR, SERIAL> {
    fn of(gpu: Gpu) -> Self {
        Self {
            name: padded(&gpu.info.name),
            vendor_id: VENDOR_ID.into(),
            vendor: padded(VENDOR_NAME),
            subvendor_id: VENDOR_ID.into(),
            chip: gpu.info.chip().into(),
            revision: gpu.info.amd.attribute(AmdInfo::REVISION).unwrap_or(0),
            serial: padded(&format!("{:016X}", gpu.id.serial())),
            slot: NONE,
            units: gpu.info.cus(),
            target: gpus::target_number(gpu),
        }
    }
}

fn get_enumeration(gpu: Gpu, out: &Out<Enumeration>) -> Result {
    out.set(Enumeration {
        render_node_and_card: [NONE; 2],
        node: gpu.id.node(),
        index: gpu.id.0.into(),
        uuid: padded(&serial_text(gpu.id)),
    })
}

fn get_node(gpu: Gpu, out: &Out<Node>) -> Result {
    out.set(Node { id: gpu.id.node().into(), node: gpu.id.node(), partition: 0 })
}

fn get_usage(gpu: Gpu, out: &Out<[u32; 2]>) -> Result {
    out.set([gpu.info.arena.len, gpu.used_bytes()?].map(|bytes| (bytes >> 20) as u32))
}

fn list_users(gpu: Gpu, count: &Out<u32>, list: &Out<()>) -> Result {
    let version = version();
    // Before that, the list held other things.
    require_or(version[..] >= [24, 6][..], Error::NotSupported)?;
    let users = gpu.status()?.users;
    let room = if list.is_null() { 0 } else { count.get_at(0)? as usize };
    for (at, &user) in users.iter().take(room).enumerate() {
        match version[..] {
            [..=24, ..] => list.cast().set_at(at, User::<32, 4>::of(user)),
            _ => list.cast().set_at(at, User::<256, 12>::of(user)),
        }?;
    }
    count.set(if room == 0 { users.len() } else { users.len().min(room) } as u32)
}

impl<const TEXT: usize, const REST: usize> User<TEXT, REST> {
    fn of(GpuUser { pid, bytes }: GpuUser) -> Self {
        Self {
            name: padded(&process_name(pid).unwrap_or_default()),
            pid,
            bytes,
            engine_times: [0; 8],
            bytes_by_kind: [0, 0, bytes, 0, 0, 0, 0, 0],
            container: [0; TEXT],
            rest: [0; REST],
        }
    }
}

/// Of the cores, the memory and the video engines.
fn get_activity(gpu: Gpu, percentages: &Out<[u32; 3]>) -> Result {
    let readings = gpu.readings()?;
    let cores = readings.get(Sensor::Busy).ok_or(Error::NotSupported)?;
    percentages.set([cores, readings.get(Sensor::MemoryBusy).unwrap_or(NO_READING), NO_READING])
}

/// Writes an `amdsmi_power_info_t`: the watts in up to three ways, three voltages, and the limit.
fn get_power(gpu: Gpu, out: &Out<()>) -> Result {
    const NO: u32 = NO_READING;
    let readings = gpu.readings()?;
    let watts = readings.get(Sensor::Power).ok_or(Error::NotSupported)? / 1000;
    let limit = readings.get(Sensor::PowerLimit).map_or(NO, |milliwatts| milliwatts / 1000);
    match version()[..] {
        [..=24, ..] => out.cast().set([watts, watts, NO, NO, NO, limit]),
        [25, ..] => out.cast().set([watts, 0, watts, watts, NO, NO, NO, limit]),
        _ => out.cast().set([watts, 0, watts, watts, NO, 0, NO, 0, NO, 0, limit]),
    }
}
