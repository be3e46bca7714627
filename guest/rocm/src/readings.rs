//! The sensors, as both of ROCm's management libraries number them.

use evenbeat_core::monitor::Sensor;
use evenbeat_guest_common::ffi::require_or;
use evenbeat_guest_common::status::{Error, Result};

use crate::gpus::Gpu;

/// In degrees. A GPU reports one, which stands for its edge and its junction.
pub fn temperature(gpu: Gpu, place: u32, metric: u32) -> Result<i64> {
    const JUNCTION: u32 = 1;
    const CURRENT: u32 = 0;
    require_or(place <= JUNCTION && metric == CURRENT, Error::NotSupported)?;
    gpu.read(Sensor::Temperature).map(i64::from)
}

/// A clock now and at its highest, in MHz.
pub fn clock(gpu: Gpu, kind: u32) -> Result<[u32; 2]> {
    const CORES: u32 = 0;
    const MEMORY: u32 = 4;
    match kind {
        CORES => Ok([gpu.read(Sensor::Clock)?, gpu.info.clock_khz / 1000]),
        MEMORY => Ok([gpu.read(Sensor::MemoryClock)?, gpu.info.memory_clock_khz / 1000]),
        _ => Err(Error::NotSupported),
    }
}

pub fn microwatts(gpu: Gpu, sensor: Sensor) -> Result<u64> {
    Ok(u64::from(gpu.read(sensor)?) * 1000)
}
