//! Nothing on the wire can be recognised as it goes by again. Every simulated session also fails on a nonce
//! that is used twice.

use evenbeat_core::length::Length;
use evenbeat_core::params::{Mode, SessionParams};
use evenbeat_core::rate::{Rate, Rates};
use evenbeat_core::wire::Transport;
use evenbeat_sim_session::nonces;
use evenbeat_sim_session::sim::{SimSession, ms, params};

use crate::far_away;

/// Whether any 16 bytes, at any offset, come twice.
fn repeats<'a>(packets: impl Iterator<Item = &'a [u8]>) -> bool {
    let windows = packets.flat_map(|packet| packet.windows(16));
    let mut words: Vec<_> = windows.map(|it| u128::from_le_bytes(it.try_into().unwrap())).collect();
    words.sort_unstable();
    words.windows(2).any(|pair| pair[0] == pair[1])
}

#[test]
fn no_ciphertext_repeats_across_repairs_spare_copies_epochs_resumptions_and_the_end() {
    let rates = Some(Rates::both(Rate::megabits(8)));
    let params = SessionParams { rates, ..params(Mode::Encrypted, 1, Length::Fixed(ms(1000))) };
    let mut sim = SimSession::over(Transport::SmallDatagrams, params);
    far_away(&mut sim.links[0], ms(10), 0.05);
    let stream = sim.stream();
    let region = sim.allocate(20_000);
    for (cut, transport) in [(700, Transport::Tcp), (800, Transport::Datagrams)] {
        // The rate has room for a spare copy of the end of each. The cut takes some that are in flight.
        sim.upload(stream, region, &[0; 20_000]);
        assert!(sim.read(stream, region) == [0; 20_000]);
        sim.run_to(ms(cut - 10));
        sim.upload(stream, region, &[0; 20_000]);
        sim.download(stream, region);
        sim.links[0].route.transport = transport;
        sim.cut(0, ms(cut)..ms(cut + 5));
    }
    sim.finish();
    assert_eq!((sim.links[0].attempts.len(), nonces::packet_census().0), (2, 1024));
    for wire in sim.wires() {
        let sizes: Vec<_> = wire.trace().into_iter().map(|(_, len)| len).collect();
        assert!(sizes.ends_with(&[1202, 1206]) && wire.sending.sender.status().lost > 20);
    }
    let packets = || sim.wires().flat_map(|wire| &wire.log).map(|(_, packet)| &packet[..]);
    assert!(!repeats(packets()));
    assert!(repeats(packets().take(9).chain(packets().map(|packet| &packet[3..19]).take(1))));
}
