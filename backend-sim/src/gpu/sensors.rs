//! The simulator's sensors. Its load is measured, and its power and temperature follow from that.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use evenbeat_core::device::DeviceInfo;
use evenbeat_core::monitor::{Sensor, Sensors};

const IDLE_MILLIWATTS: u32 = 50_000;
const MOST_MILLIWATTS: u32 = 300_000;
const IDLE_DEGREES: u32 = 30;

/// The nanoseconds since the load was last read: without a kernel of the program's, and with one.
#[derive(Default)]
pub struct Activity([AtomicU64; 2]);

impl Activity {
    pub fn add(&self, ns: u64, is_busy: bool) {
        self.0[usize::from(is_busy)].fetch_add(ns, Ordering::Relaxed);
    }

    pub fn sensors(self: Arc<Self>, gpu: &DeviceInfo) -> Sensors {
        let [clock, memory_clock] = [gpu.clock_khz, gpu.memory_clock_khz].map(|khz| khz / 1000);
        let mut percent = 0;
        Box::new(move |sensor| match sensor {
            Sensor::Busy => {
                let [idle, busy] = self.0.each_ref().map(|ns| ns.swap(0, Ordering::Relaxed) as f64);
                percent = (100.0 * busy / (idle + busy).max(1.0)).round() as u32;
                Some(percent)
            }
            Sensor::Temperature => Some(IDLE_DEGREES + percent / 2),
            Sensor::Power => {
                Some(IDLE_MILLIWATTS + (MOST_MILLIWATTS - IDLE_MILLIWATTS) / 100 * percent)
            }
            Sensor::PowerLimit => Some(MOST_MILLIWATTS),
            Sensor::Clock => Some(clock),
            Sensor::MemoryClock => Some(memory_clock),
            Sensor::MemoryBusy | Sensor::Fan | Sensor::PerformanceState => None,
        })
    }
}
