//! A GPU's memory, which is its arena, the session's processes, and the sensors of the whole card.

use std::time::UNIX_EPOCH;

use evenbeat_core::monitor::{GpuUser, Sensor};
use evenbeat_guest_common::ffi::{Handle, Out, require, require_or};
use evenbeat_guest_common::monitor::{Gpu, process_name};
use evenbeat_guest_common::status::{Error, Result};

use super::{NOT_SUPPORTED, Return, enter, gpu};

/// `nvmlProcessInfo_t`. Since version 2 it names a MIG instance.
#[repr(C)]
pub struct User<Rest> {
    pid: u32,
    bytes: u64,
    rest: Rest,
}

/// `nvmlFieldValue_t`.
#[repr(C)]
struct Field {
    id: u32,
    scope: u32,
    microseconds: u64,
    latency: u64,
    kind: u32,
    status: Return,
    value: u64,
}

pub const NO_MIG: [u32; 2] = [u32::MAX; 2];

calls! {
    enter;
    nvmlDeviceGetMemoryInfo(of: Handle, out: Out<[u64; 3]>) => out.set(memory(gpu(of)?)?);
    /// The structure starts with its version, and has the driver's reserve after the total.
    nvmlDeviceGetMemoryInfo_v2(of: Handle, out: Out<u64>) =>
        memory(gpu(of)?).and_then(|[total, free, used]| {
            (1..).zip([total, 0, free, used]).try_for_each(|(at, bytes)| out.set_at(at, bytes))
        });

    nvmlDeviceGetComputeRunningProcesses(of: Handle, count: Out<u32>, list: Out<User<()>>) =>
        list_users(gpu(of)?, &count, &list, |_| ());
    nvmlDeviceGetComputeRunningProcesses_v2 | nvmlDeviceGetComputeRunningProcesses_v3(
        of: Handle, count: Out<u32>, list: Out<User<[u32; 2]>>
    ) => list_users(gpu(of)?, &count, &list, |_| NO_MIG);
    nvmlDeviceGetGraphicsRunningProcesses | nvmlDeviceGetGraphicsRunningProcesses_v2
        | nvmlDeviceGetGraphicsRunningProcesses_v3 | nvmlDeviceGetMPSComputeRunningProcesses
        | nvmlDeviceGetMPSComputeRunningProcesses_v2 | nvmlDeviceGetMPSComputeRunningProcesses_v3(
        of: Handle, count: Out<u32>
    ) => gpu(of).and_then(|_| count.set(0));
    nvmlSystemGetProcessName(pid: u32, name: Out<u8>, room: u32) =>
        name.set_text(&process_name(pid).ok_or(Error::NotFound)?, room as usize);

    nvmlDeviceGetUtilizationRates(of: Handle, percentages: Out<[u32; 2]>) =>
        percentages.set(utilisation(gpu(of)?)?);
    nvmlDeviceGetTemperature(of: Handle, place: u32, degrees: Out<u32>) =>
        degrees.set(temperature(gpu(of)?, place)?);
    /// The structure has its version, the place and the degrees.
    nvmlDeviceGetTemperatureV(of: Handle, out: Out<u32>) =>
        out.set_at(2, temperature(gpu(of)?, out.get_at(1)?)?);
    nvmlDeviceGetPowerUsage(of: Handle, milliwatts: Out<u32>) =>
        milliwatts.set(gpu(of)?.read(Sensor::Power)?);
    nvmlDeviceGetEnforcedPowerLimit | nvmlDeviceGetPowerManagementLimit(
        of: Handle, milliwatts: Out<u32>
    ) => milliwatts.set(gpu(of)?.read(Sensor::PowerLimit)?);
    nvmlDeviceGetFanSpeed(of: Handle, percent: Out<u32>) =>
        percent.set(gpu(of)?.read(Sensor::Fan)?);
    nvmlDeviceGetPerformanceState | nvmlDeviceGetPowerState(of: Handle, level: Out<u32>) =>
        level.set(gpu(of)?.read(Sensor::PerformanceState)?);
    nvmlDeviceGetClockInfo(of: Handle, kind: u32, mhz: Out<u32>) =>
        mhz.set(gpu(of)?.read(clock(kind)?)?);
    nvmlDeviceGetClock(of: Handle, kind: u32, which: u32, mhz: Out<u32>) =>
        require_or(which == 0, Error::NotSupported).and_then(|()| mhz.set(gpu(of)?.read(clock(kind)?)?));
    nvmlDeviceGetMaxClockInfo(of: Handle, kind: u32, mhz: Out<u32>) =>
        mhz.set(highest_clock(gpu(of)?, clock(kind)?));
    nvmlDeviceGetFieldValues(of: Handle, count: i32, fields: Out<()>) =>
        get_fields(gpu(of)?, count, &fields.cast());
}

/// If the list is too short, it gives only the count.
pub fn list_users<Rest>(
    gpu: Gpu,
    count: &Out<u32>,
    list: &Out<User<Rest>>,
    rest: impl Fn(u32) -> Rest,
) -> Result {
    let users = gpu.status()?.users;
    let room = count.get_at(0)? as usize;
    count.set(users.len() as u32).and(require_or(users.len() <= room, Error::OutOfMemory))?;
    let entries =
        users.into_iter().map(|GpuUser { pid, bytes }| User { pid, bytes, rest: rest(pid) });
    entries.enumerate().try_for_each(|(at, user)| list.set_at(at, user))
}

/// The bytes: all, free and used.
fn memory(gpu: Gpu) -> Result<[u64; 3]> {
    let used = gpu.used_bytes()?;
    Ok([gpu.info.arena.len, gpu.info.arena.len - used, used])
}

fn utilisation(gpu: Gpu) -> Result<[u32; 2]> {
    let readings = gpu.readings()?;
    let cores = readings.get(Sensor::Busy).ok_or(Error::NotSupported)?;
    Ok([cores, readings.get(Sensor::MemoryBusy).unwrap_or(0)])
}

fn temperature(gpu: Gpu, place: u32) -> Result<u32> {
    require_or(place == 0, Error::NotSupported).and_then(|()| gpu.read(Sensor::Temperature))
}

/// For an `nvmlClockType_t`.
fn clock(kind: u32) -> Result<Sensor> {
    match kind {
        0 | 1 => Ok(Sensor::Clock),
        2 => Ok(Sensor::MemoryClock),
        _ => Err(Error::NotSupported),
    }
}

fn highest_clock(gpu: Gpu, clock: Sensor) -> u32 {
    (if clock == Sensor::Clock { gpu.info.clock_khz } else { gpu.info.memory_clock_khz }) / 1000
}

/// Each field has a status of its own.
fn get_fields(gpu: Gpu, count: i32, fields: &Out<Field>) -> Result {
    const NVLINKS: u32 = 91;
    const POWER: [u32; 2] = [185, 186];
    const POWER_LIMITS: [u32; 2] = [190, 192];
    const UNSIGNED: u32 = 1;
    require(count > 0)?;
    let readings = gpu.readings()?;
    let microseconds = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    (0..count as usize).try_for_each(|at| {
        let Field { id, scope, .. } = fields.get_at(at)?;
        let value = match (id, scope) {
            (NVLINKS, _) => Some(0),
            (_, 0) if POWER.contains(&id) => readings.get(Sensor::Power),
            (_, 0) if POWER_LIMITS.contains(&id) => readings.get(Sensor::PowerLimit),
            _ => None,
        };
        let status = if value.is_some() { 0 } else { NOT_SUPPORTED };
        let value = value.unwrap_or(0).into();
        fields.set_at(
            at,
            Field { id, scope, microseconds, latency: 0, kind: UNSIGNED, status, value },
        )
    })
}
