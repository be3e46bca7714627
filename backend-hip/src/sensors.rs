//! A GPU's sensors, in the files of AMD's kernel driver.

use std::fs;
use std::path::Path;

use evenbeat_core::monitor::Sensor;

/// `folder` is the GPU's under `/sys/bus/pci/devices`.
pub fn read(folder: &Path, sensor: Sensor) -> Option<u32> {
    let number = |path: &Path| fs::read_to_string(path).ok()?.trim().parse::<u64>().ok();
    // A product has one name or the other.
    let monitored = |names: &[&str]| {
        let monitor = fs::read_dir(folder.join("hwmon")).ok()?.next()?.ok()?.path();
        names.iter().find_map(|name| number(&monitor.join(name)))
    };
    let value = match sensor {
        Sensor::Busy => number(&folder.join("gpu_busy_percent"))?,
        Sensor::MemoryBusy => number(&folder.join("mem_busy_percent"))?,
        // The junction's, or else the edge's.
        Sensor::Temperature => monitored(&["temp2_input", "temp1_input"])? / 1000,
        Sensor::Power => monitored(&["power1_average", "power1_input"])? / 1000,
        Sensor::PowerLimit => monitored(&["power1_cap"])? / 1000,
        Sensor::Clock => monitored(&["freq1_input"])? / 1_000_000,
        Sensor::MemoryClock => monitored(&["freq2_input"])? / 1_000_000,
        Sensor::Fan => monitored(&["pwm1"])?.saturating_mul(100) / 255,
        Sensor::PerformanceState => return None,
    };
    value.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drivers_units_become_ours() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir_all(folder.path().join("hwmon/hwmon3")).unwrap();
        for (name, text) in [
            ("gpu_busy_percent", "97\n"),
            ("hwmon/hwmon3/temp2_input", "61000\n"),
            ("hwmon/hwmon3/power1_input", "512000000\n"),
            ("hwmon/hwmon3/power1_cap", "750000000\n"),
            ("hwmon/hwmon3/freq1_input", "2100000000\n"),
            ("hwmon/hwmon3/freq2_input", "\n"),
        ] {
            fs::write(folder.path().join(name), text).unwrap();
        }
        let values = Sensor::ALL.map(|sensor| read(folder.path(), sensor).unwrap_or(0));
        assert_eq!(values, [97, 0, 61, 512_000, 750_000, 2100, 0, 0, 0]);
    }
}
