//! A kernel's text.

use std::sync::LazyLock;

use evenbeat_core::device::Builtin;
use evenbeat_core::failure::Failure;
use evenbeat_core::length::Length;
use evenbeat_core::params::Mode;
use evenbeat_sim_session::sim::{MODES, SimSession, ms, params};

static CODE: LazyLock<&[u8]> = LazyLock::new(|| crate::speaker::code("printing"));

#[test]
fn text_shows_only_without_padding_and_comes_before_its_kernel_settles() {
    for mode in MODES {
        let [silent, talking] = [0, 20].map(|lines| {
            let mut sim = SimSession::new(params(mode, 1, Length::Fixed(ms(1000))));
            sim.process.probes = vec![sim.load(*CODE).unwrap()];
            sim.run_to(ms(100));
            let stream = sim.stream();
            for round in 1..=2 {
                let point = sim.launch(stream, "speak", 64, &[lines]);
                sim.settle(point);
                assert_eq!(sim.process.printed.len() as u64, round * lines * 64, "{mode}");
            }
            sim.finish();
            sim
        });
        assert_eq!(silent.bus_trace() == talking.bus_trace(), mode.pads_bus(), "{mode}");
        assert_eq!(silent.wire_trace() == talking.wire_trace(), mode.pads_wire(), "{mode}");
    }
}

/// They have more streams than there are queues. The smallest batch has room for little but an announcement.
#[test]
fn processes_that_print_at_once_each_get_their_own_text_and_the_bus_shows_none_of_it() {
    for (mode, launches) in [(Mode::Encrypted, 4), (Mode::Encrypted, 32), (Mode::Wire, 32)] {
        let [idle, busy] = [0, 3].map(|rounds| {
            let mut params = params(mode, 1, Length::Fixed(ms(2000)));
            params.schedule.launches = launches;
            let mut sim = SimSession::new(params);
            let mut processes = [(); 3].map(|()| {
                sim.process.probes = vec![sim.load(*CODE).unwrap()];
                ([(); 5].map(|()| sim.stream()), sim.next_process())
            });
            sim.run_to(ms(200));
            for index in 0..5 * rounds {
                for (number, (streams, process)) in (0..).zip(&mut processes) {
                    std::mem::swap(&mut sim.process, process);
                    sim.launch(streams[index % 5], "say", 1, &[number]);
                    std::mem::swap(&mut sim.process, process);
                }
            }
            for (number, (_, process)) in (0_u64..).zip(processes) {
                sim.process = process;
                sim.settle_all();
                assert_eq!(sim.process.printed.len(), 5 * rounds, "{mode}");
                assert!(
                    sim.process.printed.iter().all(|it| it.body.ends_with(&number.to_le_bytes()))
                );
            }
            sim.finish();
            sim
        });
        assert_eq!(idle.bus_trace() == busy.bus_trace(), mode.pads_bus(), "{mode}");
        assert!(idle.wire_trace() == busy.wire_trace(), "{mode}");
    }
}

/// With no announcement, text has no owner, as that of a child grid has on NVIDIA.
#[test]
fn text_with_no_owner_goes_to_the_only_process_that_could_have_made_it_or_fails_them_all() {
    let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Fixed(ms(1000))));
    sim.nodes[0].bus.flaw = Some(|kernel| match kernel {
        Builtin::Announce { .. } => Some(Builtin::NoOp),
        other => Some(other),
    });
    sim.process.probes = vec![sim.load(*CODE).unwrap()];
    let stream = sim.stream();
    let point = sim.launch(stream, "say", 1, &[1]);
    sim.settle(point);
    let mut first = sim.next_process();
    sim.process.probes = vec![sim.load(*CODE).unwrap()];
    for _ in 0..2 {
        let stream = sim.stream();
        sim.launch(stream, "say", 1, &[2]);
        std::mem::swap(&mut sim.process, &mut first);
    }
    sim.run_to(sim.now + ms(200));
    first.serve(&mut sim.client);
    let got = [&first, &sim.process].map(|it| (it.printed.len(), it.failure.clone()));
    assert_eq!(got, [1, 0].map(|lines| (lines, Some(Failure::TextOfSeveral))));
}
