//! Starts a session's workers, one for each GPU, and joins each to the others.

use std::io;
use std::process::Command;

use evenbeat_core::device::{DeviceInfo, Direction, Key};
use evenbeat_core::keys::GpuSecrets;
use evenbeat_core::terms::{Hop, Terms};

use super::child::{Child, Rings, cannot_start, ring_for};
use crate::handshake::Wire;
use crate::random;
use crate::worker::Orders;

/// Returns once all have opened their GPUs, with the rings of each wire in turn.
pub(super) fn start(
    commands: impl Iterator<Item = Command>,
    terms: &Terms,
    wires: &[Wire],
) -> Result<(Vec<Child>, Rings, Vec<DeviceInfo>), String> {
    let crew = hire(commands, terms, wires).map_err(cannot_start)?;
    let gpus =
        crew.iter().map(|(child, rings)| child.await_gpu(rings)).collect::<Result<_, _>>()?;
    let (children, rings): (_, Vec<_>) = crew.into_iter().unzip();
    Ok((children, rings.into_iter().flatten().collect(), gpus))
}

fn hire(
    commands: impl Iterator<Item = Command>,
    terms: &Terms,
    wires: &[Wire],
) -> io::Result<Vec<(Child, Rings)>> {
    let count = usize::from(terms.gpus);
    let behind = |gpu: usize, hop: Hop| (gpu + count - usize::from(hop.0)) % count;
    // For each GPU, the secret of each hop that starts there.
    let secrets = |_| terms.hops().map(|_| Box::new(Key(random()))).collect();
    let hop_secrets: Vec<Vec<_>> = (0..count).map(secrets).collect();
    let mut crew = Vec::new();
    for (gpu, (command, wires)) in commands.zip(wires.chunks(wires.len() / count)).enumerate() {
        let of_wire =
            |wire: &Wire| GpuSecrets { up: wire.up.gpu.clone(), down: wire.down.gpu.clone() };
        let of_hop = |hop: Hop| {
            let [up, down] =
                [behind(gpu, hop), gpu].map(|from| hop_secrets[from][hop.index()].clone());
            GpuSecrets { up, down }
        };
        let secrets = wires.iter().map(of_wire).chain(terms.hops().map(of_hop)).collect();
        crew.push(Child::start(
            command,
            &Orders { terms: terms.clone(), gpu: wires[0].gpu, secrets },
        )?);
    }
    for (kind, hop) in (0..2).flat_map(|kind| terms.hops().map(move |hop| (kind, hop))) {
        let flow = terms.flow(terms.hop_connections(hop)[kind], Direction::Down);
        let rings = crew.iter().map(|_| ring_for(&flow)).collect::<io::Result<Vec<_>>>()?;
        for (gpu, (child, _)) in crew.iter().enumerate() {
            child.give(&rings[behind(gpu, hop)], &rings[gpu])?;
        }
    }
    Ok(crew)
}
