//! A kernel's text.

use evenbeat_core::length::Length;
use evenbeat_sim_session::sim::{MODES, SimSession, ms, params};

#[test]
fn text_shows_only_without_padding_and_comes_before_its_kernel_settles() {
    let code = crate::speaker::code("printing");
    for mode in MODES {
        let [silent, talking] = [0, 20].map(|lines| {
            let mut sim = SimSession::new(params(mode, 1, Length::Fixed(ms(1000))));
            sim.process.probes = vec![sim.load(code).unwrap()];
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
