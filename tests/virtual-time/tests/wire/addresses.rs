//! A server sends its stream only to an address that has answered a challenge.

use std::time::Duration;

use evenbeat_core::device::{Direction, Key};
use evenbeat_core::wire::{
    AddressChecker, AddressProver, PROOF_BYTES, PacketKeys, PathSecret, SMALL_DATAGRAM_BYTES,
    Verdict,
};
use evenbeat_runtime::HostCipher;
use evenbeat_sim_session::process::noise;
use evenbeat_sim_session::sim::ms;

type Proof = [u8; PROOF_BYTES];

const HOME: &[u8] = b"home";
const ELSEWHERE: &[u8] = b"elsewhere";

/// Both ends of a path, on a clock that leaves each challenge time enough.
struct Ends {
    server: AddressChecker<HostCipher>,
    client: AddressProver,
    keys: PacketKeys<HostCipher>,
    now: Duration,
}

impl Ends {
    fn new(key: u8, random: u8) -> Self {
        let secret = PathSecret(Box::new(Key([key; 32])));
        Self {
            server: AddressChecker::new(&secret, Key([random; 32])),
            client: AddressProver::new::<HostCipher>(&secret),
            keys: PacketKeys::for_survey(&secret, Direction::Up),
            now: Duration::ZERO,
        }
    }

    fn packet(&mut self) -> Vec<u8> {
        let mut packet = vec![0; SMALL_DATAGRAM_BYTES];
        self.keys.seal(&mut packet);
        packet
    }

    fn hear(&mut self, datagram: &[u8], from: &[u8]) -> Option<Verdict> {
        self.now += ms(20);
        self.server.on_datagram(datagram, from, self.now)
    }

    fn challenge(&mut self, to: &[u8]) -> Proof {
        let packet = self.packet();
        match self.hear(&packet, to) {
            Some(Verdict::Challenge(challenge)) => challenge,
            other => panic!("{other:?}"),
        }
    }

    fn response(&mut self, to: &[u8]) -> Proof {
        let challenge = self.challenge(to);
        self.client.respond::<HostCipher>(&challenge).unwrap()
    }
}

#[test]
fn only_the_response_from_the_challenged_address_proves_it() {
    let mut ends = Ends::new(1, 2);
    let challenge = ends.challenge(HOME);
    assert_eq!(ends.hear(&challenge, HOME), None, "an echo is no response");
    let response = ends.client.respond::<HostCipher>(&challenge).unwrap();
    assert_eq!(ends.hear(&response, ELSEWHERE), None);
    for bit in 0..8 * PROOF_BYTES {
        let mut altered = response;
        altered[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(ends.hear(&altered, HOME), None, "bit {bit}");
    }
    assert!((0..PROOF_BYTES).all(|len| ends.hear(&response[..len], HOME).is_none()));
    assert_eq!(ends.hear(&response, HOME), Some(Verdict::Proved));
}

#[test]
fn a_replay_neither_proves_an_address_again_nor_takes_the_stream_back() {
    let mut ends = Ends::new(1, 2);
    let [first, held_back] = [(); 2].map(|()| ends.response(HOME));
    assert_eq!([ends.hear(&first, HOME), ends.hear(&first, HOME)], [Some(Verdict::Proved), None]);
    let challenge = ends.challenge(ELSEWHERE);
    let moved = ends.client.respond::<HostCipher>(&challenge).unwrap();
    assert_eq!(ends.client.respond::<HostCipher>(&challenge), None);
    assert_eq!(ends.hear(&moved, ELSEWHERE), Some(Verdict::Proved));
    assert_eq!([first, held_back].map(|old| ends.hear(&old, HOME)), [None, None]);
}

#[test]
fn a_stranger_gets_no_challenge_and_proves_nothing() {
    let mut ends = Ends::new(1, 2);
    let mut stranger = Ends::new(3, 2);
    let challenge = ends.challenge(HOME);
    assert_eq!(stranger.client.respond::<HostCipher>(&challenge), None);
    let others = (0..1300).map(|len| noise(len, len));
    for datagram in [stranger.packet(), stranger.response(HOME).into()].into_iter().chain(others) {
        assert_eq!(ends.hear(&datagram, HOME), None, "{} bytes", datagram.len());
    }
}

#[test]
fn a_client_cannot_prove_an_address_at_which_it_does_not_receive() {
    let mut ends = Ends::new(1, 2);
    ends.challenge(ELSEWHERE);
    // It has the path's keys, and so can make all of a challenge but the server's cookie.
    let forged = Ends::new(1, 3).response(ELSEWHERE);
    assert_eq!(ends.hear(&forged, ELSEWHERE), None);
    let known = Ends::new(1, 2).response(ELSEWHERE);
    assert_eq!(ends.hear(&known, ELSEWHERE), Some(Verdict::Proved));
}

#[test]
fn challenges_are_20_ms_apart_and_smaller_than_what_provoked_them() {
    let mut ends = Ends::new(1, 2);
    let packet = ends.packet();
    // A packet's two ends are all that it takes to provoke one.
    for len in 24..=packet.len() {
        let shortened = [&packet[..len - 16], &packet[packet.len() - 16..]].concat();
        assert_eq!(ends.hear(&shortened, HOME).is_some(), len > PROOF_BYTES, "{len} bytes");
    }
    let start = ends.now + ms(20);
    let is_challenged = |&millis: &u64| {
        ends.server.on_datagram(&packet, &millis.to_le_bytes(), start + ms(millis)).is_some()
    };
    assert_eq!((0..70).filter(is_challenged).collect::<Vec<_>>(), [0, 20, 40, 60]);
}
