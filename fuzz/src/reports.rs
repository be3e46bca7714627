//! A server that has the keys tells a busy client whatever it likes, its GPUs' properties too.

use evenbeat_core::codec;
use evenbeat_core::device::DeviceInfo;

use crate::program::{Pair, Program};
use crate::{script, session};

/// The first step's kind chooses the parameters, and its bytes are the GPUs. Each other is a record, or
/// a tick.
pub fn check(input: &[u8]) -> bool {
    let mut steps = script::steps(input);
    let Some((choice, gpus)) = steps.next() else { return false };
    let params = session::params(choice);
    let gpus = codec::decode::<Vec<DeviceInfo>>(gpus);
    let Some(gpus) = gpus.ok().filter(|gpus| gpus.len() == usize::from(params.gpus)) else {
        return false;
    };
    let mut client = session::client(&params, gpus);
    let mut program = Program::start(&mut client);
    session::send(&mut client, &params);
    for (kind, record) in steps {
        match session::place(&params, kind) {
            Some(place) if session::receive(&mut client, place, record) => {}
            Some(_) => return false,
            None => {
                program.serve(&mut client);
                session::send(&mut client, &params);
            }
        }
    }
    client.detach(program.id);
    program.done
}

/// What our own server sends.
pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |choice| {
        let mut pair = Pair::new(choice);
        script::append(&mut pair.down, choice, &codec::encode(&pair.server.gpus()));
        let mut program = pair.load();
        pair.finish(&mut program);
        pair.down
    };
    (0..16).map(seed).collect()
}
