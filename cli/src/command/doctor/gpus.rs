//! Names a server's GPUs.

use bytesize::ByteSize;
use evenbeat_core::failure::printable;
use evenbeat_runtime::server::GpuSummary;

/// The most GPUs that `serve` offers.
const MOST_GPUS: usize = 64;
/// The most characters that are shown of each of a server's texts.
const LONGEST_TEXT: usize = 100;

/// A line for each GPU. The words are the server's, so they may hold anything.
pub(super) fn describe(gpus: &[GpuSummary]) -> impl Iterator<Item = String> {
    gpus.iter().take(MOST_GPUS).enumerate().map(|(index, gpu)| {
        let [name, target, driver] = [&gpu.name, &gpu.target, &gpu.driver]
            .map(|text| printable(&text.chars().take(LONGEST_TEXT).collect::<String>()));
        let memory = ByteSize(gpu.memory_bytes);
        format!("GPU {index}: {name}; target {target}; {memory} for a session; driver: {driver}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_can_neither_steer_the_terminal_nor_flood_it() {
        let gpu = GpuSummary {
            name: "\x1b[2JH100\n".into(),
            target: "sm_90".into(),
            memory_bytes: 78 << 30,
            driver: "x".repeat(LONGEST_TEXT + 1),
            is_simulated: false,
        };
        let lines: Vec<_> = describe(&vec![gpu; MOST_GPUS + 1]).collect();
        assert_eq!(lines.len(), MOST_GPUS);
        let driver = "x".repeat(LONGEST_TEXT);
        let line =
            format!("GPU 1:  [2JH100 ; target sm_90; 78.0 GiB for a session; driver: {driver}");
        assert_eq!(lines[1], line);
    }
}
