//! A breadth-first search of a grid. The secret source decides how many levels there are, and so
//! how many kernels are launched and how often the host asks whether it has ended.

use rand::Rng;

use super::{Gpu, Installed, Sample, download, samples, upload};
use crate::{Error, SeededRng};

const SIDE: u32 = 16;
const NODES: u32 = SIDE * SIDE;
const LEVELS_PER_LOOK: u32 = 20;

pub(super) fn prepare(gpu: &mut dyn Gpu, rng: &mut SeededRng) -> Result<Installed, Error> {
    let mut offsets = vec![0];
    let mut heads = Vec::new();
    for node in 0..NODES {
        heads.extend((0..NODES).filter(|&other| distance(node, other) == 1));
        offsets.push(heads.len() as u32);
    }
    let samples = samples(|input| {
        let corner = [SIDE / 2 - 1, 0][input];
        let [x, y] = [(); 2].map(|()| corner + rng.random_range(0..3));
        let source = y * SIDE + x;
        Sample {
            secret: (0..NODES).map(|node| if node == source { 0 } else { u32::MAX }).collect(),
            result: (0..NODES).map(|node| distance(source, node)).collect(),
        }
    });
    let offsets = upload(gpu, &offsets)?;
    let heads = upload(gpu, &heads)?;
    let levels = gpu.allocate(4 * NODES as usize)?;
    let compute = move |gpu: &mut dyn Gpu, start: &[u32]| {
        gpu.write(levels, bytemuck::cast_slice(start))?;
        let mut found = start.to_vec();
        let mut next = 0;
        while found.contains(&next) {
            for level in next..next + LEVELS_PER_LOOK {
                gpu.launch("search_level", NODES, &[offsets.0, heads.0, levels.0, level.into()])?;
            }
            (found, next) = (download(gpu, levels, start.len())?, next + LEVELS_PER_LOOK);
        }
        Ok(found)
    };
    Ok(Installed { samples, compute: Box::new(compute) })
}

fn distance(a: u32, b: u32) -> u32 {
    (a % SIDE).abs_diff(b % SIDE) + (a / SIDE).abs_diff(b / SIDE)
}
