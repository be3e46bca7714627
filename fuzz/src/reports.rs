//! A server that has the keys tells a busy client whatever it likes, its GPU's properties too.

use evenbeat_core::client::Client;
use evenbeat_core::codec;
use evenbeat_core::device::Device;
use evenbeat_core::terms::Connection;

use crate::program::{Pair, Program};
use crate::{script, session};

/// The first step's kind chooses the terms, and its bytes are the GPU. Each other is a record, or
/// a tick.
pub fn check(input: &[u8]) -> bool {
    let mut steps = script::steps(input);
    let Some((choice, Ok(gpu))) = steps.next().map(|(choice, gpu)| (choice, codec::decode(gpu)))
    else {
        return false;
    };
    let terms = session::terms(choice);
    let mut client = Client::new(&terms, gpu);
    let mut program = Program::start(&mut client);
    session::send(&mut client, &terms);
    for (kind, record) in steps {
        if kind > terms.schedule.connections {
            program.serve(&mut client);
            session::send(&mut client, &terms);
        } else if !session::receive(&mut client, Connection(kind), record) {
            return false;
        }
    }
    client.detach(program.id);
    program.done
}

/// What our own server sends.
pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |choice| {
        let mut pair = Pair::new(choice);
        script::append(&mut pair.down, choice, &codec::encode(pair.server.gpu.info()));
        let mut program = pair.load();
        pair.finish(&mut program);
        pair.down
    };
    (0..8).map(seed).collect()
}
