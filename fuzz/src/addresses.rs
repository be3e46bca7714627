//! Someone on the path, who has no keys, sends datagrams to both ends and alters the proofs of an address.

use std::time::Duration;

use evenbeat_core::device::{Direction, Key};
use evenbeat_core::wire::{
    AddressChecker, AddressProver, DATAGRAM_BYTES, PROOF_BYTES, PacketKeys, PathSecret, Verdict,
};
use evenbeat_runtime::HostCipher;

use crate::script;

/// A step with this bit passes on a real packet, its challenge and the response. Any other is a datagram.
const EXCHANGE: u8 = 1;
/// These choose between two addresses, for the packet and for the response.
const PACKET_MOVED: u8 = 2;
const RESPONSE_MOVED: u8 = 4;

/// An exchange's bytes are added to the challenge and then to the response. An address must be proved just
/// if both are intact, and the response comes from where the challenge went.
pub fn check(input: &[u8]) -> bool {
    let secret = PathSecret(Box::new(Key([1; 32])));
    let mut checker = AddressChecker::<HostCipher>::new(&secret, Key([2; 32]));
    let mut prover = AddressProver::new::<HostCipher>(&secret);
    let mut keys = PacketKeys::<HostCipher>::for_survey(&secret, Direction::Up);
    let mut has_proved = false;
    for ((kind, bytes), second) in script::steps(input).zip(0..) {
        let now = Duration::from_secs(second);
        let [from, answers_from] =
            [PACKET_MOVED, RESPONSE_MOVED].map(|bit| [u8::from(kind & bit > 0)]);
        if kind & EXCHANGE == 0 {
            // A stranger's bytes get a challenge once in a million.
            let verdict = checker.on_datagram(bytes, &from, now);
            assert!(
                verdict.is_none() || verdict != Some(Verdict::Proved) && bytes.len() > PROOF_BYTES
            );
            assert_eq!(prover.respond::<HostCipher>(bytes), None);
            continue;
        }
        let mut packet = [0; DATAGRAM_BYTES];
        keys.seal(&mut packet);
        let Some(Verdict::Challenge(challenge)) = checker.on_datagram(&packet, &from, now) else {
            panic!("a real packet was not challenged");
        };
        let change = |at: usize| bytes.get(at).copied().unwrap_or(0);
        let altered = |proof: [u8; PROOF_BYTES], first: usize| -> [u8; PROOF_BYTES] {
            std::array::from_fn(|at| proof[at] ^ change(first + at))
        };
        let response = prover.respond::<HostCipher>(&altered(challenge, 0));
        let verdict = response
            .and_then(|it| checker.on_datagram(&altered(it, PROOF_BYTES), &answers_from, now));
        let is_honest = from == answers_from && (0..2 * PROOF_BYTES).all(|at| change(at) == 0);
        assert_eq!(verdict, is_honest.then_some(Verdict::Proved));
        has_proved |= is_honest;
    }
    has_proved
}

/// A client that proves an address, and then another.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut seed = Vec::new();
    script::append(&mut seed, 0, &[7; PROOF_BYTES]);
    script::append(&mut seed, EXCHANGE, &[0; 2 * PROOF_BYTES]);
    script::append(&mut seed, EXCHANGE | PACKET_MOVED | RESPONSE_MOVED, &[]);
    vec![seed]
}
