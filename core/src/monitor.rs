//! What tools such as `nvidia-smi` show of a GPU.
//!
//! A worker reads the GPU's sensors at fixed times, whether or not anyone asks, and reports them once a
//! second. The client answers from the latest report, so a question reaches neither the wire nor the bus.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Each sensor has a slot of its own, so that how long one takes to answer does not move the next.
const SLOT: Duration = Duration::from_nanos(1_000_000_000 / Sensor::ALL.len() as u64);

/// Something that a GPU measures of itself, as a whole card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sensor {
    /// The percentage of recent time in which a kernel ran.
    Busy,
    /// The percentage in which its memory was read or written.
    MemoryBusy,
    /// In degrees Celsius.
    Temperature,
    /// In milliwatts.
    Power,
    /// In milliwatts.
    PowerLimit,
    /// The cores' present clock, in MHz.
    Clock,
    /// The memory's.
    MemoryClock,
    /// The percentage of its fan's top speed.
    Fan,
    /// NVIDIA's level of performance, of which 0 is the highest.
    PerformanceState,
}

impl Sensor {
    /// In the order in which they are read.
    pub const ALL: [Self; 9] = [
        Self::Busy,
        Self::MemoryBusy,
        Self::Temperature,
        Self::Power,
        Self::PowerLimit,
        Self::Clock,
        Self::MemoryClock,
        Self::Fan,
        Self::PerformanceState,
    ];
}

/// Reads a sensor, unless the GPU lacks it. It may take milliseconds, so it runs on a thread of its own.
pub type Sensors = Box<dyn FnMut(Sensor) -> Option<u32> + Send>;

/// The value of each sensor that a GPU has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Readings([Option<u32>; Sensor::ALL.len()]);

impl Readings {
    /// The value of one.
    pub fn get(&self, sensor: Sensor) -> Option<u32> {
        self.0[sensor as usize]
    }
}

/// How a GPU is doing now.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuStatus {
    /// The bytes of its arena that are free.
    pub free_bytes: u64,
    /// The latest that its worker has reported. The first come with the session's first packets.
    pub readings: Option<Readings>,
    /// The session's processes that use it.
    pub users: Vec<GpuUser>,
}

/// A process that uses a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuUser {
    /// Its ID on the client's machine.
    pub pid: u32,
    /// The bytes of the arena that it has.
    pub bytes: u64,
}

/// Decides when each sensor is read.
pub struct Sampler {
    sensors: Sensors,
    readings: Readings,
    /// The next slot, counted from the session's start.
    slot: u32,
}

impl Sampler {
    /// Reads every sensor once. Call it before the schedule begins.
    pub fn new(mut sensors: Sensors) -> Self {
        Self { readings: Readings(Sensor::ALL.map(&mut sensors)), sensors, slot: 0 }
    }

    /// The latest values.
    pub fn readings(&self) -> Readings {
        self.readings
    }

    /// When to poll next.
    pub fn due(&self) -> Duration {
        SLOT * self.slot
    }

    /// Reads the sensor whose slot it is, and says whether a report is due. Slots that have passed
    /// are not made up for.
    pub fn poll(&mut self, now: Duration) -> bool {
        let slot = self.slot.max((now.as_nanos() / SLOT.as_nanos()) as u32);
        let index = slot as usize % Sensor::ALL.len();
        self.readings.0[index] = (self.sensors)(Sensor::ALL[index]);
        self.slot = slot.saturating_add(1);
        index == Sensor::ALL.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    /// Each call's time and sensor and whether a report followed, where a call takes `micros` of its
    /// number and gives that as its value.
    fn trace(micros: fn(u32) -> Option<u32>) -> (Vec<(Duration, Sensor, bool)>, Readings) {
        let (called, calls) = mpsc::channel();
        let mut count = 0;
        let mut sampler = Sampler::new(Box::new(move |sensor| {
            count += 1;
            called.send((sensor, micros(count))).unwrap();
            micros(count)
        }));
        assert_eq!(calls.try_iter().count(), Sensor::ALL.len());
        let mut now = Duration::ZERO;
        let mut trace = Vec::new();
        while sampler.due() < Duration::from_millis(2950) {
            now = now.max(sampler.due());
            let reports = sampler.poll(now);
            let (sensor, took) = calls.try_recv().unwrap();
            trace.push((now, sensor, reports));
            now += Duration::from_micros(took.unwrap_or(0).into());
        }
        (trace, sampler.readings())
    }

    #[test]
    fn an_idle_and_a_busy_gpu_are_read_and_reported_at_the_same_times() {
        let (idle, none) = trace(|_| None);
        let (busy, latest) = trace(|call| Some(call * 2500));
        assert_eq!(idle, busy);
        assert_eq!(idle.iter().filter(|(.., reports)| *reports).count(), 3);
        assert_eq!([none, latest].map(|it| it.get(Sensor::Fan)), [None, Some(35 * 2500)]);
    }

    #[test]
    fn a_late_sampler_does_not_catch_up() {
        let mut sampler = Sampler::new(Box::new(|_| None));
        sampler.poll(Duration::from_secs(60));
        assert!(sampler.due() > Duration::from_secs(60));
    }
}
