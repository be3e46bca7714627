//! Generates tokens, with random weights, until one ends the reply. The secret prompt decides the
//! reply's length, and how many layers each token takes before one is confident.

use rand::Rng;

use super::{Gpu, Installed, Sample, download, samples, upload};
use crate::{Error, SeededRng};

const LAYERS: usize = 3;
const TOKENS_PER_LOOK: usize = 4;
// As in kernels.hip.
const WIDTH: usize = 64;
const LONGEST_REPLY: usize = 8;
const VOCABULARY: u32 = 256;
const END_TOKENS: u32 = 56;
/// The words of a `Reply` before its state: `ended`, `length`, the tokens and `confident`.
const HEAD: usize = 3 + LONGEST_REPLY;

pub(super) fn prepare(gpu: &mut dyn Gpu, rng: &mut SeededRng) -> Result<Installed, Error> {
    let weights: Vec<u32> = (0..LAYERS * WIDTH * WIDTH).map(|_| rng.random()).collect();
    let samples = samples(|input| {
        loop {
            let secret: Vec<u32> = (0..WIDTH).map(|_| rng.random()).collect();
            let result = generate(&weights, &secret);
            if usize::from(result.len() > TOKENS_PER_LOOK) == input {
                return Sample { secret, result };
            }
        }
    });
    let weights = upload(gpu, &weights)?;
    let reply = gpu.allocate(4 * (HEAD + WIDTH))?;
    let compute = move |gpu: &mut dyn Gpu, prompt: &[u32]| {
        gpu.write(reply, bytemuck::cast_slice(&[&[0; HEAD], prompt].concat()))?;
        for _ in 0..LONGEST_REPLY / TOKENS_PER_LOOK {
            for _ in 0..TOKENS_PER_LOOK {
                for layer in 0..LAYERS {
                    let weights = weights.offset((4 * layer * WIDTH * WIDTH) as u64);
                    gpu.launch("token_layer", WIDTH as u32, &[reply.0, weights.0])?;
                }
                gpu.launch("token_pick", 1, &[reply.0])?;
            }
            if let [1, length, tokens @ ..] = &download(gpu, reply, HEAD)?[..] {
                return Ok(tokens.iter().take(*length as usize).copied().collect());
            }
        }
        Err("the reply did not end".into())
    };
    Ok(Installed { samples, compute: Box::new(compute) })
}

fn generate(weights: &[u32], prompt: &[u32]) -> Vec<u32> {
    let mut state = prompt.to_vec();
    let mut tokens = Vec::new();
    while tokens.len() < LONGEST_REPLY && tokens.last().is_none_or(|&token| token >= END_TOKENS) {
        for layer in weights.chunks(WIDTH * WIDTH) {
            let sum = |unit: usize| {
                let params = state.iter().zip(layer.chunks(WIDTH));
                params.map(|(value, row)| value.wrapping_mul(row[unit])).fold(0, u32::wrapping_add)
            };
            let sums: Vec<_> = (0..WIDTH).map(sum).collect();
            state = sums.iter().map(|sum| sum ^ sum >> 15).collect();
            if sums[0] >> 30 == 0 {
                break;
            }
        }
        let token = state[1] % VOCABULARY;
        state[0] = state[0].wrapping_add(token);
        tokens.push(token);
    }
    tokens
}
