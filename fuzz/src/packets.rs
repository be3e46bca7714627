//! A peer that has the keys sends a receiver whatever it likes.

use std::time::Duration;

use evenbeat_core::device::{Direction, Key, MAC_BYTES, Nonce};
use evenbeat_core::ending::Ending;
use evenbeat_core::failure::Failure;
use evenbeat_core::flow::{EndSignal, Receiver, Sender};
use evenbeat_core::keys::{Cipher, FlowSecrets};
use evenbeat_core::params::{Connection, Flow};
use evenbeat_core::record::{HEAD_BYTES, Header};

use crate::session::{self, RECORD};

/// The bit of the first byte that says that the flow has just resumed.
const RESUMED: u8 = 32;

/// The first byte chooses the flow, and the rest is its stream of bytes.
pub fn check(input: &[u8]) -> bool {
    let Some((&choice, mut stream)) = input.split_first() else { return false };
    let (flow, secrets) = flow(choice);
    let mut receiver = Receiver::<Transparent>::new(flow, &secrets);
    if choice & RESUMED != 0 {
        receiver.resume(&secrets);
    }
    let mut ending = Ending::new(&session::params(choice));
    while let Some(head) = stream.first_chunk() {
        let Ok(len) = receiver.record_len(head) else { return false };
        assert!((HEAD_BYTES..=flow.record_bytes()).contains(&len));
        let Some(mut record) = stream.split_off(..len).map(<[u8]>::to_vec) else { return false };
        let Ok(arrival) = receiver.open(&mut record) else { return false };
        assert!(arrival.header.content(&record).len() <= flow.capacity);
        arrival.header.write(&mut record);
        assert_eq!(Header::read(&record, flow.capacity), Ok(arrival.header));
        ending.on_record(&arrival);
        ending.signal(&flow, arrival.due);
        assert!(!arrival.failure.is_some_and(|why| why.to_string().contains(char::is_control)));
    }
    stream.is_empty()
}

/// What our own sender makes of content, of cover, and of a session's end.
pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |choice| {
        let (flow, secrets) = flow(choice);
        let mut sender = Sender::<Transparent>::new(flow, &secrets).unwrap();
        let mut seed = vec![choice];
        if choice & RESUMED != 0 {
            sender.resume(&secrets, 0, Duration::ZERO).unwrap();
        }
        let closing = flow.connection == Connection::Commands;
        let failure = closing.then(|| Failure::Link("it was cut".into()));
        let from_gpu = flow.reaches_gpu() && flow.direction == Direction::Down;
        for (header, end) in [
            (
                Header {
                    used: 32,
                    sealed: 32,
                    gpu_counter: from_gpu.then_some(20),
                    ..Header::default()
                },
                None,
            ),
            (Header::default(), Some(EndSignal { closing, ..EndSignal::default() })),
            (Header::default(), Some(EndSignal { closing: false, last: true, failure })),
        ] {
            let room = &mut [0; 2 * RECORD];
            sender.poll(Duration::ZERO);
            seed.extend(sender.finish(Duration::ZERO, header, end.unwrap_or_default(), room));
        }
        seed
    };
    (0..64).filter(|choice| choice & 4 == 0).map(seed).collect()
}

fn flow(choice: u8) -> (Flow, FlowSecrets) {
    let connection = if choice & 8 == 0 { Connection::Commands } else { Connection::Data(0) };
    let direction = if choice & 16 == 0 { Direction::Up } else { Direction::Down };
    let secrets = FlowSecrets::derive::<Transparent>(&Key([0; 32]), 0, connection, direction);
    (session::params(choice).flow(connection, direction), secrets)
}

/// Encrypts nothing, and takes any MAC that starts with a zero. So a fuzzer has the keys.
struct Transparent;

impl Cipher for Transparent {
    fn derive(secret: &Key, _: &[u8]) -> Key {
        secret.clone()
    }

    fn new(_: &Key) -> Self {
        Self
    }

    fn seal(&self, _: Nonce, _: &[u8], _: &mut [u8]) -> [u8; MAC_BYTES] {
        [0; MAC_BYTES]
    }

    fn open(&self, _: Nonce, _: &[u8], _: &mut [u8], mac: &[u8; MAC_BYTES]) -> bool {
        mac[0] == 0
    }
}
