//! A program that keeps every core busy, as data loaders do, or sleeps for as long. Its calls on the
//! GPU are the same either way, so only the CPU's load can give the input away.

use std::hint::black_box;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use super::{Gpu, Installed, Sample};
use crate::{Error, SeededRng};

/// The default schedule repeats itself in this time.
const LENGTH: Duration = Duration::from_millis(12);
const LAUNCHES: u32 = 4;

pub(super) fn prepare(gpu: &mut dyn Gpu, _: &mut SeededRng) -> Result<Installed, Error> {
    let out = gpu.allocate(4)?;
    let mut loaders = Vec::new();
    for _ in 0..thread::available_parallelism()?.get() {
        let (loader, ends) = mpsc::sync_channel(1);
        thread::Builder::new().name("load".into()).spawn(move || load(&ends))?;
        loaders.push(loader);
    }
    let compute = move |gpu: &mut dyn Gpu, is_busy: &[u32]| {
        let start = Instant::now();
        if is_busy == [1] {
            loaders.iter().try_for_each(|loader| loader.send(start + LENGTH))?;
        }
        for launch in 1..=LAUNCHES {
            gpu.launch("echo", 1, &[0, out.0])?;
            let next = start + LENGTH * launch / LAUNCHES;
            thread::sleep(next.saturating_duration_since(Instant::now()));
        }
        Ok(Vec::new())
    };
    let samples = [0, 1].map(|input| vec![Sample { secret: vec![input], result: Vec::new() }]);
    Ok(Installed { samples, compute: Box::new(compute) })
}

/// Computes until each time that it is given. A spin's pause would spare the core's other thread.
fn load(ends: &Receiver<Instant>) {
    let mut numbers = [1_u64; 512];
    for end in ends {
        while Instant::now() < end {
            numbers = black_box(numbers.map(|number| number.wrapping_mul(number) ^ 5));
        }
    }
}
