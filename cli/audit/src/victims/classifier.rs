//! Tells rings from discs with a network that skips activations that are zero. It makes the same
//! calls for every image, so only the time of its kernels depends on the secret.

use rand::Rng;

use super::{Gpu, Installed, SAMPLES, Sample, download, samples, upload};
use crate::{Error, SeededRng};

const SIDE: i32 = 32;
const PIXELS: usize = (SIDE * SIDE) as usize;
const HIDDEN: usize = 640;
const CLASSES: usize = 2;
const THREADS: u32 = 64;

/// A row of weights for each input, and then one of biases.
struct Layer {
    weights: Vec<i32>,
    outputs: usize,
    shift: u32,
}

pub(super) fn prepare(gpu: &mut dyn Gpu, rng: &mut SeededRng) -> Result<Installed, Error> {
    let network = train(rng);
    let samples = samples(|class| {
        let secret = draw(class, rng);
        Sample { result: classify(&network, &secret), secret }
    });
    let image = gpu.allocate(4 * PIXELS)?;
    let mut launches = Vec::new();
    let mut from = image;
    let mut inputs = PIXELS as u64;
    for Layer { weights, outputs, shift } in &network {
        let weights = upload(gpu, weights)?;
        let to = gpu.allocate(4 * outputs)?;
        launches.push([from.0, inputs, weights.0, to.0, *outputs as u64, (*shift).into()]);
        (from, inputs) = (to, *outputs as u64);
    }
    let compute = move |gpu: &mut dyn Gpu, pixels: &[u32]| {
        gpu.write(image, bytemuck::cast_slice(pixels))?;
        launches.iter().try_for_each(|args| gpu.launch("sparse_layer", THREADS, args))?;
        download(gpu, from, CLASSES)
    };
    Ok(Installed { samples, compute: Box::new(compute) })
}

/// A ring or a disc of random place, size and shading.
fn draw(class: usize, rng: &mut SeededRng) -> Vec<u32> {
    let [x, y] = [(); 2].map(|()| SIDE / 2 + rng.random_range(-1..=1));
    let outer: i32 = rng.random_range(13..=15);
    let inner = if class == 0 { outer - 1 } else { 0 };
    let pixel = |at: i32| {
        let distance = (at % SIDE - x).pow(2) + (at / SIDE - y).pow(2);
        let is_lit = (inner * inner..outer * outer).contains(&distance);
        u32::from(is_lit) * rng.random_range(128..256)
    };
    (0..SIDE * SIDE).map(pixel).collect()
}

/// A random first layer, and a second that scores each class by the nearness of its mean.
fn train(rng: &mut SeededRng) -> [Layer; 2] {
    let weights = (0..(PIXELS + 1) * HIDDEN).map(|_| rng.random_range(-8..=8)).collect();
    let first = Layer { weights, outputs: HIDDEN, shift: 7 };
    let mut weights = vec![0; (HIDDEN + 1) * CLASSES];
    for class in 0..CLASSES {
        let seen: Vec<_> = (0..SAMPLES).map(|_| first.apply(&draw(class, rng))).collect();
        for unit in 0..HIDDEN {
            let mean =
                (seen.iter().map(|hidden| hidden[unit]).sum::<u32>() / SAMPLES as u32) as i32;
            weights[unit * CLASSES + class] = 2 * mean;
            weights[HIDDEN * CLASSES + class] -= mean * mean;
        }
    }
    [first, Layer { weights, outputs: CLASSES, shift: 0 }]
}

fn classify([first, second]: &[Layer; 2], image: &[u32]) -> Vec<u32> {
    second.apply(&first.apply(image))
}

impl Layer {
    fn apply(&self, inputs: &[u32]) -> Vec<u32> {
        let mut sums = vec![0; self.outputs];
        for (&input, row) in inputs.iter().chain(&[1]).zip(self.weights.chunks(self.outputs)) {
            sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += input as i32 * weight);
        }
        sums.into_iter().map(|sum: i32| sum.max(0) as u32 >> self.shift).collect()
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn it_classifies_images_that_it_has_not_seen() {
        let rng = &mut SeededRng::seed_from_u64(2);
        let network = train(rng);
        for class in [0, 1].repeat(20) {
            let scores = classify(&network, &draw(class, rng));
            assert!(scores[class] > scores[1 - class], "{scores:?} for class {class}");
        }
    }
}
