//! The program that the cases run. It checks every result.

use anyhow::{Result, ensure};
use evenbeat::{Grid, Session};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

const PROBE: &[u8] = include_bytes!("../../backend-common/conformance/code/probe.gfx90a.hsaco");
const THREADS: u32 = 64;
const LAUNCHES: u32 = 21;

/// Runs round after round, and one more after its input has ended. It says when the first is done.
pub fn run() -> Result<()> {
    let input = std::thread::spawn(|| std::io::read_to_string(std::io::stdin()));
    let session = Session::inherit()?;
    let module = session.gpu().load(PROBE)?;
    let reverse = module.kernel("probe_reverse")?;
    let count = module.kernel("probe_count")?;
    let counter = module.variable::<u32>("probe_counter")?;
    let stream = session.gpu().stream()?;
    let first_count = stream.download(&counter)?[0];
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    for round in 1.. {
        let is_last = input.is_finished();
        // From under one packet to about a thousand.
        let len = THREADS + (random.next_u32() >> (14 + round % 4 * 4));
        let mut words: Vec<u32> = (0..len).map(|_| random.next_u32()).collect();
        let buffer = stream.upload(&words)?;
        for _ in 0..LAUNCHES {
            stream.launch(
                &reverse,
                Grid::new(1, THREADS).shared_bytes(4 * THREADS),
                &[&buffer, &THREADS],
            )?;
            words[..THREADS as usize].reverse();
            stream.launch(&count, Grid::new(1, THREADS), &[])?;
        }
        ensure!(stream.download(&buffer)? == words, "wrong data in round {round}");
        let counted = stream.download(&counter)?[0] - first_count;
        ensure!(
            counted == round * LAUNCHES * THREADS,
            "a wrong count of launches in round {round}"
        );
        if round == 1 {
            println!("the job has started");
        }
        if is_last {
            println!("the job is right after {round} rounds");
            break;
        }
    }
    Ok(())
}
