//! `--leak-bits`: the traces that programs can give, and the traffic that it saves.

use std::collections::BTreeSet;
use std::time::Duration;

use evenbeat_core::length::Length;
use evenbeat_core::params::SessionParams;
use evenbeat_core::rate::Rate;
use evenbeat_core::schedule::DEFAULT_CEILING;
use evenbeat_core::wire::Transport;
use evenbeat_sim_session::bare::{self, BareLink};
use evenbeat_sim_session::link::SimLink;
use evenbeat_sim_session::sim::ms;
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use crate::{Traces, far_away, secs, traces_of};

/// The shortest in which all the moments of decision fall: one each second.
const LENGTH: u64 = 60;
const HOUR: Duration = secs(3600);

/// Acts each second, on what it has seen.
type Attacker = fn(&mut SimLink, u64);

/// Drops what would starve a program just before a decision, and more while the rate is high.
fn dropping(link: &mut SimLink, second: u64) {
    for wire in link.wires_mut() {
        let lately = wire.log.iter().rev().take_while(|(time, _)| *time + secs(1) >= secs(second));
        let seen = lately.count() as u64;
        wire.network.loss = if seen > 120 { 0.06 } else { 0.01 };
        wire.network.blackout = secs(second) + ms(950 - seen % 7 * 10)..secs(second + 1);
    }
}

/// The program that a seed gives is busy or idle each way, in stretches of a few seconds.
fn traces(leak_bits: u8, seed: u64, attacker: Attacker) -> Traces {
    let length = Length::Fixed(secs(LENGTH));
    let params = SessionParams { leak_bits, length, ..bare::params(Rate(1_500_000)) };
    let mut bare = BareLink::over(Transport::Datagrams, &params);
    far_away(&mut bare.link, ms(20), 0.0);
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut demand = [0; 2];
    for second in 0..LENGTH {
        if second == 0 || rng.next_u32().is_multiple_of(8) {
            demand = [(); 2]
                .map(|()| [0, 0, 0, 0, 0, 500, 30_000, 400_000][rng.next_u32() as usize % 8]);
        }
        bare.traffic.wanted = demand;
        attacker(&mut bare.link, second);
        bare.run_to(secs(second + 1));
    }
    bare.finish();
    traces_of(&bare.link)
}

fn distinct(leak_bits: u8, programs: u64, attacker: Attacker) -> usize {
    let all: BTreeSet<_> = (0..programs).map(|seed| traces(leak_bits, seed, attacker)).collect();
    println!("{leak_bits} bits: {} traces from seeds 0..{programs}", all.len());
    all.len()
}

fn keeps_the_bound(attacker: Attacker) {
    assert_eq!(distinct(0, 3, attacker), 1);
    for (bits, programs) in [(1, 10), (2, 20), (3, 32)] {
        assert!((2..=1 << bits).contains(&distinct(bits, programs, attacker)));
    }
    // With more bits, the same programs do differ by more.
    assert!(distinct(32, 12, attacker) > 8);
}

#[test]
fn n_bits_give_at_most_two_to_the_n_traces() {
    keeps_the_bound(|_, _| {});
}

#[test]
fn an_attacker_who_drops_packets_sees_no_more_traces() {
    keeps_the_bound(dropping);
}

/// With `EVENBEAT_TEST_DEFAULT_RATE` set, it runs at the default rate. That takes four times as long, and
/// saves more, since the low rate stays the same.
#[test]
fn sixteen_bits_save_four_fifths_of_an_hour_that_is_busy_for_five_minutes() {
    const BUSY: Duration = secs(300);
    /// Just after a moment of decision, which is the worst time.
    const STARTS: Duration = secs(20 * 60 + 1);
    let is_default = std::env::var_os("EVENBEAT_TEST_DEFAULT_RATE").is_some();
    let ceiling = if is_default { DEFAULT_CEILING } else { Rate::megabits(24) };
    let link = |leak_bits| {
        let params = SessionParams { leak_bits, ..bare::params(ceiling) };
        let mut bare = BareLink::over(Transport::Datagrams, &params);
        far_away(&mut bare.link, ms(50), 0.0);
        bare.link.wires_mut().for_each(|wire| wire.keeps_log = false);
        bare
    };
    let sent = |bare: &BareLink| -> u64 {
        bare.link.wires().map(|wire| wire.sending.sender.status().sent_bytes).sum()
    };

    // A fixed rate does the same in every second.
    let mut fixed = link(0);
    fixed.traffic.wanted = [u64::MAX, 0];
    fixed.run_to(secs(5));
    let work = fixed.traffic.sent[0] / 5 * BUSY.as_secs();
    let fixed_bytes = sent(&fixed) / 5 * HOUR.as_secs();

    let mut bare = link(16);
    bare.run_to(STARTS);
    bare.traffic.wanted = [work, 0];
    while !bare.traffic.is_done() && bare.now < HOUR {
        bare.run_to(bare.now + ms(100));
    }
    let later = bare.now - STARTS - BUSY;
    bare.run_to(HOUR + later);
    // This counts the rest of its step of the ladder too, which the fixed rate is spared.
    bare.finish();
    let share = sent(&bare) as f64 / fixed_bytes as f64;
    println!(
        "{ceiling}: {:.2} GB against {:.2} GB, or {:.1}%. It ends {later:.1?} later. {:?}",
        sent(&bare) as f64 / 1e9,
        fixed_bytes as f64 / 1e9,
        100.0 * share,
        bare.governor.spent()
    );
    assert!(share < 0.2 && later < secs(120) && bare.link.attempts.is_empty());
}
