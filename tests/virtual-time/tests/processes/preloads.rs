//! Code that is loaded from the program's files before any use, and what is left to load late.

use std::sync::LazyLock;
use std::time::Duration;

use evenbeat_core::client::{Diagnostic, Library, ProcessId};
use evenbeat_core::device::{GpuId, ModuleId, Region};
use evenbeat_core::length::Length;
use evenbeat_core::loading::{first_step, moment_interval, step_after};
use evenbeat_core::params::Mode;
use evenbeat_core::program::Request;
use evenbeat_core::rate::{Loads, PaddedLoads};
use evenbeat_sim_session::bus::Call;
use evenbeat_sim_session::process::{NOWHERE, PROBE};
use evenbeat_sim_session::sim::{SimSession, ms, params};

use crate::{diagnostics, work};

const GPU: GpuId = GpuId(0);
const PADDED: Call = Call::Load(64 << 10);

/// Modules with no variables, which differ in content and in size.
static PLAIN: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let code = include_bytes!("../../../../cli/audit/src/victims/built/kernels.gfx90a.hsaco");
    (0..5).map(|extra| [&code[..], &vec![0; extra]].concat()).collect()
});

fn session(mode: Mode, length: Length) -> SimSession {
    let mut params = params(mode, 1, length);
    params.schedule.commands.record = 4096;
    params.schedule.opening = ms(2);
    SimSession::new(params)
}

/// The first three plain modules, and one that has variables.
fn files() -> Vec<&'static [u8]> {
    PLAIN[..3].iter().map(Vec::as_slice).chain([PROBE]).collect()
}

/// Hands a file's code to the client, as its host does.
fn preload(sim: &mut SimSession, process: Option<ProcessId>, images: &[&[u8]]) {
    let add = |image: &&[u8]| {
        let id = sim.client.namer(GPU).name(image);
        assert!(sim.client.add_code(GPU, id, image.to_vec(), None));
        id
    };
    let library: Library = images.iter().map(add).collect();
    sim.client.preload(process, GPU, &[library]);
}

/// A session whose program's own file has some code.
fn opened(mode: Mode, length: Length, images: &[&[u8]]) -> SimSession {
    let mut sim = session(mode, length);
    sim.client.begin_opening(b"program");
    preload(&mut sim, None, images);
    sim
}

fn name_files(sim: &mut SimSession, images: &[&[u8]]) {
    preload(sim, sim.process.id, images);
}

fn loads(sim: &SimSession) -> Vec<(Duration, Call)> {
    let calls = sim.nodes[0].bus.calls.iter().copied();
    calls.filter(|(_, call)| matches!(call, Call::Load(_) | Call::Unload)).collect()
}

fn plain(sim: &mut SimSession, index: usize) -> ModuleId {
    sim.load(&PLAIN[index]).unwrap().0
}

#[test]
fn whatever_code_is_used_and_when_the_whole_bus_is_the_same() {
    for mode in [Mode::Managed, Mode::Encrypted] {
        let run = |program: fn(&mut SimSession)| {
            let mut sim = opened(mode, Length::Fixed(ms(400)), &files());
            program(&mut sim);
            sim.finish();
            assert_eq!(sim.client.loads(), Loads::default());
            (sim.nodes[0].bus.calls.clone(), sim.wire_trace())
        };
        let idle = run(|_| {});
        let early = run(|sim| {
            name_files(sim, &files());
            let (stream, region) = (sim.stream(), sim.allocate(1 << 16));
            (0..200)
                .for_each(|_| _ = sim.upload(stream, region.pieces(8).next().unwrap(), &[1; 8]));
            plain(sim, 0);
            work(sim);
        });
        let late = run(|sim| {
            sim.run_to(ms(250));
            name_files(sim, &files());
            (1..3).for_each(|index| _ = plain(sim, index));
        });
        assert!(idle == early && idle == late, "{mode}");

        // The code takes longer than the scheduled opening phase, which waits for it.
        let calls = idle.0.iter().skip_while(|(time, _)| time.is_zero());
        let first: Vec<_> = calls.take(4).collect();
        assert!(first.iter().map(|it| it.1).eq(files().iter().map(|it| Call::Load(it.len()))));
        assert!(first[0].0 > ms(4), "{first:?}");
    }
}

#[test]
fn the_first_processs_files_load_at_a_step_and_the_ledger_has_its_number() {
    let run = |arrives, index| {
        let mut sim = opened(Mode::Encrypted, Length::Ladder, &[]);
        sim.run_to(arrives);
        name_files(&mut sim, &files());
        plain(&mut sim, index);
        assert_eq!(sim.client.loads(), Loads { steps: 2, ..Loads::default() });
        let step = step_after(step_after(first_step(&sim.params.schedule)));
        assert!((step..step + ms(2)).contains(&loads(&sim)[0].0));
        loads(&sim)
    };
    assert_eq!(run(ms(280), 0), run(ms(390), 2));
}

#[test]
fn files_that_come_within_a_long_opening_phase_cost_nothing() {
    let run = |arrives| {
        let mut params = params(Mode::Encrypted, 1, Length::Ladder);
        params.schedule.opening = ms(900);
        let mut sim = SimSession::new(params);
        sim.run_to(arrives);
        name_files(&mut sim, &files());
        work(&mut sim);
        assert_eq!(sim.client.loads(), Loads::default());
        loads(&sim)
    };
    assert_eq!(run(ms(1)), run(ms(600)));
}

#[test]
fn processes_share_what_has_no_state_and_each_gets_its_own_variables_whatever_the_last_used() {
    let run = |first_uses_variables: bool| {
        let mut sim = opened(Mode::Encrypted, Length::Ladder, &files());
        let counter = |sim: &mut SimSession| {
            let (_, info) = sim.load(PROBE).unwrap();
            let counter = info.globals.iter().find(|it| it.name == "probe_counter").unwrap();
            let counter = Region::linear(counter.extent.addr, 4);
            let stream = sim.stream();
            assert_eq!(sim.read(stream, counter), 41_u32.to_le_bytes());
            sim.upload(stream, counter, &[9; 4]);
            sim.settle_all();
        };
        name_files(&mut sim, &files());
        let shared = plain(&mut sim, 0);
        if first_uses_variables {
            counter(&mut sim);
        }
        // The second starts beside the first, and the third once the second has gone.
        let _first = sim.next_process();
        for _ in 0..2 {
            name_files(&mut sim, &files());
            assert_eq!(plain(&mut sim, 0), shared);
            counter(&mut sim);
            sim.kill_process();
            sim.next_process();
        }
        let seen = sim.client.loads();
        assert_eq!((seen.late.count, seen.libraries, seen.copy_bits), (0, 0, 4));
        loads(&sim).into_iter().skip(4).map(|(_, call)| call).collect::<Vec<_>>()
    };
    let own = Call::Load(PROBE.len());
    assert_eq!([run(false), run(true)], [[own, Call::Unload, own]; 2]);
}

#[test]
fn processes_that_start_together_load_shared_code_once() {
    let mut sim = session(Mode::Encrypted, Length::Ladder);
    let mut others = Vec::new();
    for _ in 0..7 {
        name_files(&mut sim, &files());
        others.push(sim.next_process());
    }
    for process in others {
        sim.process = process;
        sim.load_probe();
        plain(&mut sim, 1);
    }
    assert_eq!((loads(&sim).len(), sim.client.loads().late.count), (3 + 7, 0));
}

#[test]
fn other_code_loads_at_a_moment_in_a_padded_size_and_only_once() {
    let run = |asked, index| {
        let mut sim = opened(Mode::Encrypted, Length::Ladder, &files());
        sim.run_to(asked);
        let module = plain(&mut sim, index);
        sim.request(Request::Unload(GPU, module));
        assert_eq!(plain(&mut sim, index), module);
        let late = PaddedLoads { count: 1, exact_bits: 16 };
        assert_eq!(sim.client.loads(), Loads { late, ..Loads::default() });
        assert_eq!(moment_interval(&sim.params.schedule), ms(20));
        loads(&sim).split_off(4)
    };
    let late = run(ms(201), 3);
    assert!(matches!(late[..], [(time, PADDED)] if (ms(220)..ms(221)).contains(&time)), "{late:?}");
    assert_eq!(late, run(ms(207), 4));
}

#[test]
fn a_library_that_is_opened_beside_running_work_loads_whole() {
    let mut sim = opened(Mode::Encrypted, Length::Ladder, &files());
    name_files(&mut sim, &files());
    sim.load_probe();
    let expected = sim.flood(60);
    name_files(&mut sim, &[&PLAIN[3], &PLAIN[4]]);
    plain(&mut sim, 4);
    sim.settle_all();
    assert_eq!(sim.check(&expected), 60 * 15_003);
    assert_eq!(loads(&sim).len(), 6);
    assert_eq!(sim.client.loads(), Loads { rounds: 1, libraries: 1, ..Loads::default() });
}

#[test]
fn a_process_that_began_with_no_code_has_its_first_library_counted() {
    let mut sim = opened(Mode::Encrypted, Length::Ladder, &[]);
    name_files(&mut sim, &[]);
    name_files(&mut sim, &files());
    plain(&mut sim, 0);
    assert_eq!(sim.client.loads().libraries, 1);
}

#[test]
fn a_load_that_is_asked_for_within_the_opening_phase_is_counted_too() {
    let mut params = params(Mode::Encrypted, 1, Length::Ladder);
    params.schedule.opening = ms(900);
    let mut sim = SimSession::new(params);
    plain(&mut sim, 0);
    let late = PaddedLoads { count: 1, exact_bits: 16 };
    assert_eq!(sim.client.loads(), Loads { late, between_moments: 1, ..Loads::default() });
}

#[test]
fn new_workers_get_all_the_code_again_and_an_idle_process_keeps_its_modules() {
    let mut sim = opened(Mode::Encrypted, Length::Ladder, &files());
    name_files(&mut sim, &files());
    let kept = plain(&mut sim, 1);
    let idle = sim.next_process();
    name_files(&mut sim, &files());
    sim.load_probe();
    let stream = sim.stream();
    sim.launch(stream, "probe_places", 1, &[0, NOWHERE.0, 0, 0]);
    assert!(sim.run_until(|sim| sim.process.failure.is_some()));
    sim.kill_process();
    let before = loads(&sim).len();
    sim.process = idle;
    work(&mut sim);
    assert_eq!(plain(&mut sim, 1), kept);
    plain(&mut sim, 2);
    assert_eq!((loads(&sim).len() - before, sim.client.loads().late.count), (4, 0));
}

#[test]
fn with_no_room_or_bad_code_the_rest_loads_when_it_is_asked_for() {
    let mut sim = opened(Mode::Encrypted, Length::Ladder, &files());
    sim.nodes[0].bus.is_nearly_full = true;
    name_files(&mut sim, &files());
    work(&mut sim);
    assert_eq!(diagnostics(&mut sim), [Diagnostic::NoRoomForCode]);
    assert_eq!(loads(&sim).into_iter().map(|it| it.1).collect::<Vec<_>>(), [PADDED]);

    let mut sim = opened(Mode::Encrypted, Length::Ladder, &[b"no code", PROBE]);
    work(&mut sim);
    assert!(sim.load(b"no code").is_err());
    assert_eq!((diagnostics(&mut sim), sim.client.loads().late.count), (vec![], 1));
}

#[test]
fn a_lasting_session_counts_the_files_of_its_first_program_too() {
    let mut sim = session(Mode::Encrypted, Length::Ladder);
    sim.client.count_all_files();
    name_files(&mut sim, &files());
    plain(&mut sim, 0);
    assert_eq!(sim.client.loads().libraries, 1);
}

#[test]
fn the_code_of_files_that_no_process_has_named_for_long_leaves_the_gpu() {
    let mut sim = session(Mode::Encrypted, Length::Ladder);
    let unloads = |sim: &SimSession| loads(sim).iter().filter(|it| it.1 == Call::Unload).count();
    // Each is another build of one program, beside a library that stays the same.
    for build in 0..300_u32 {
        name_files(&mut sim, &[&[&PLAIN[0][..], &build.to_le_bytes(), b"end"].concat()]);
        name_files(&mut sim, &[&PLAIN[1]]);
        plain(&mut sim, 1);
        sim.kill_process();
        sim.next_process();
    }
    let unloaded = unloads(&sim);
    assert_eq!((loads(&sim).len() - unloaded, unloaded), (301, 300 - 256));
    assert_eq!(sim.client.loads().late.count, 0);
}

#[test]
fn the_code_of_processes_that_have_gone_makes_room_for_that_of_the_next() {
    let mut sim = session(Mode::Encrypted, Length::Ladder);
    name_files(&mut sim, &[&PLAIN[0], &PLAIN[1]]);
    plain(&mut sim, 0);
    sim.kill_process();
    sim.next_process();
    sim.nodes[0].bus.is_nearly_full = true;
    name_files(&mut sim, &[&PLAIN[2]]);
    assert!(sim.run_until(|sim| sim.client.loads().rounds == 1));
    sim.nodes[0].bus.is_nearly_full = false;
    plain(&mut sim, 2);
    let calls = Vec::from_iter(loads(&sim).into_iter().skip(2).map(|it| it.1));
    assert_eq!(calls, [Call::Unload, Call::Unload, Call::Load(PLAIN[2].len())]);
    assert_eq!((diagnostics(&mut sim), sim.client.loads().late.count), (vec![], 0));
}
