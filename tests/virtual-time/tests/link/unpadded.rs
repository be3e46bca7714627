//! Without padding a record leaves only when there is something to say.

use std::time::Duration;

use evenbeat_core::device::{Direction, Key};
use evenbeat_core::flow::{EndSignal, Feedback, SendStep, Sender};
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::params::{Connection, Mode};
use evenbeat_core::program::Op;
use evenbeat_core::record::Header;
use evenbeat_core::restart::Generation;
use evenbeat_runtime::HostCipher;
use evenbeat_sim_session::sim::{SimSession, ms};

use crate::{commands, every, secs, sent_from, slow_session, us};

/// Gives the client a command, and returns when.
fn command_at(sim: &mut SimSession, time: Duration) -> Duration {
    sim.run_to(time);
    let stream = sim.stream();
    sim.enqueue(stream, Op::Stamp);
    sim.now
}

/// One end of the connection for commands, with no session around it.
fn lone_sender(direction: Direction) -> Sender<HostCipher> {
    let flow = every(ms(1), Mode::Baseline).flow(Connection::Commands, direction);
    let secrets = FlowSecrets::derive::<HostCipher>(&Key([1; 32]), 0, flow.connection, direction);
    Sender::new(flow, &secrets).unwrap()
}

/// Says whether anything is sent.
fn offer(sender: &mut Sender<HostCipher>, header: Header) -> bool {
    !sender.finish(ms(1), header, EndSignal::default(), &mut [0; 2048]).is_empty()
}

#[test]
fn baseline_sends_a_command_at_once() {
    let mut sim = SimSession::new(every(ms(10), Mode::Baseline));
    let given = command_at(&mut sim, ms(33));
    sim.run_to(ms(60));
    assert_eq!(sent_from(commands(&mut sim), us(0)), [given]);
}

#[test]
fn batched_sends_commands_on_the_next_tick_and_one_record_to_a_tick() {
    let mut sim = SimSession::new(every(ms(10), Mode::Batched));
    command_at(&mut sim, ms(73));
    // Too many for one record.
    let stream = sim.stream();
    (0..200).for_each(|_| _ = sim.enqueue(stream, Op::Stamp));
    sim.run_to(ms(95));
    assert_eq!(sent_from(commands(&mut sim), us(0)), [ms(80), ms(90)]);
}

#[test]
fn an_idle_flow_sends_a_heartbeat_each_second_and_so_keeps_its_link() {
    let mut sim = slow_session(|params| params.mode = Mode::Baseline);
    sim.poll_every(ms(100));
    sim.run_to(secs(12) + ms(500));
    for wire in sim.nodes[0].wires() {
        assert_eq!(sent_from(wire, us(0)), (1..=12).map(secs).collect::<Vec<_>>());
    }
    assert!(sim.links[0].client.cuts.is_empty() && sim.links[0].client.outcome.is_none());
}

#[test]
fn an_idle_sender_notices_the_end_within_20_ms() {
    let mut sim = SimSession::new(every(ms(10), Mode::Baseline));
    sim.run_to(ms(103));
    sim.finish();
    assert_eq!(sent_from(commands(&mut sim), us(0)), [ms(120)]);
}

#[test]
fn a_sender_with_a_full_window_looks_for_a_receipt_each_millisecond() {
    let mut sender = lone_sender(Direction::Down);
    while sender.takes_content() {
        offer(&mut sender, Header { used: 16, ..Header::default() });
    }
    assert_eq!(sender.poll(ms(2)), SendStep::Sleep(ms(1)));
    assert!(matches!(sender.poll(ms(3)), SendStep::Send(times) if times.due == ms(3)));
    sender.on_feedback(Feedback { received: 0, receipt: 1 });
    assert_eq!(sender.poll(ms(3)), SendStep::AwaitContent(ms(20)));
}

#[test]
fn lost_content_is_sent_again_without_waiting_for_new() {
    let mut sim = SimSession::new(every(ms(10), Mode::Baseline));
    sim.cut(0, ms(30)..ms(50));
    let given = command_at(&mut sim, ms(33));
    sim.run_to(ms(60));
    assert_eq!(sent_from(commands(&mut sim), us(0)), [given, ms(50)]);
}

#[test]
fn eight_reports_are_worth_a_receipt_and_a_new_generation_is_worth_a_record() {
    let mut sender = lone_sender(Direction::Up);
    let is_sent = [7, 8, 8, 15, 16].map(|received| {
        sender.on_feedback(Feedback { received, receipt: 0 });
        offer(&mut sender, Header::default())
    });
    assert_eq!(is_sent, [false, true, false, false, true]);
    let next = Header { generation: Generation(1), ..Header::default() };
    assert_eq!([offer(&mut sender, next), offer(&mut sender, next)], [true, false]);
}
