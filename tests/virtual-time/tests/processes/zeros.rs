//! The zeros that stand for a killed process's uploads, and those who share its memory.

use evenbeat_core::device::{Extent, GpuId, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::length::Length;
use evenbeat_core::params::Mode;
use evenbeat_core::program::{GpuOp, Notice, Op, Question, Request, StreamId};
use evenbeat_core::share::{ShareAnswer, ShareId, ShareRequest};
use evenbeat_sim_session::process::Process;
use evenbeat_sim_session::sim::{SimSession, ms, params};

use self::Step::{Fill, Launch, Move, Upload};
use crate::{with_slow_gpu, work};

fn share(sim: &mut SimSession, request: ShareRequest) -> ShareAnswer {
    match sim.ask(Request::Share(Question(0), request)) {
        Notice::Shared(_, answer) => answer,
        other => panic!("{other:?}"),
    }
}

/// Has the present process make a word of threes, and a new one open it. Gives the first.
fn hand_on(sim: &mut SimSession) -> (Process, Region, ShareId) {
    let (stream, word) = (sim.stream(), sim.allocate(8));
    sim.upload(stream, word, &[3; 8]);
    sim.settle_all();
    let extent = Extent { addr: word.addr, len: 8 };
    let ShareAnswer::Exported(name) = share(sim, ShareRequest::ExportMemory(GpuId(0), extent))
    else {
        panic!("it has that memory")
    };
    let exporter = sim.next_process();
    share(sim, ShareRequest::ImportMemory(name));
    (exporter, word, name)
}

/// What a process does before it is killed. It has the shared word, and two of its own.
#[derive(Clone, Copy, Debug)]
enum Step {
    Upload(usize),
    Move(usize, usize),
    Fill(usize),
    Launch,
}

/// Its uploads are of ones, if it lives to supply them.
fn die(sim: &mut SimSession, shared: Region, steps: &[Step], supplies: bool) {
    let (stream, words) = (sim.stream(), [shared, sim.allocate(8), sim.allocate(8)]);
    sim.process.stopped = !supplies;
    for &step in steps {
        match step {
            Upload(to) => sim.upload(stream, words[to], &[1; 8]),
            Move(from, to) => {
                sim.enqueue(stream, Op::Gpu(GpuOp::Copy { from: words[from], to: words[to] }))
            }
            Fill(to) => {
                sim.enqueue(stream, Op::Gpu(GpuOp::Fill { to: words[to], pattern: [2; 4] }))
            }
            Launch => sim.launch(stream, "probe_count", 1, &[]),
        };
    }
    sim.process.serve(&mut sim.client);
    sim.kill_process();
}

fn read(sim: &mut SimSession, stream: StreamId, word: Region) -> Result<u8, Failure> {
    sim.run_to(sim.now + ms(30));
    let (transfer, end) = sim.download(stream, word);
    sim.run_until(|sim| sim.process.order.is_settled(end) || sim.process.failure.is_some());
    sim.process.failure.clone().map_or_else(|| Ok(sim.process.stored[&transfer][0]), Err)
}

#[test]
fn a_survivor_fails_by_name_only_if_zeros_can_reach_what_it_shares() {
    for (steps, supplies, wanted) in [
        (&[Upload(0)][..], true, Ok(1)),
        (&[Upload(1), Launch, Move(1, 0)], true, Ok(1)),
        (&[Launch, Upload(1), Move(1, 2), Fill(0)], false, Ok(2)),
        (&[Upload(0)], false, Err(Failure::Zeros)),
        (&[Upload(1), Move(1, 0)], false, Err(Failure::Zeros)),
        (&[Upload(1), Launch], false, Err(Failure::Zeros)),
    ] {
        let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Ladder));
        let (survivor, word, _) = hand_on(&mut sim);
        sim.load_probe();
        die(&mut sim, word, steps, supplies);
        sim.process = survivor;
        let stream = sim.stream();
        assert_eq!(read(&mut sim, stream, word), wanted, "{steps:?}");
    }
}

#[test]
fn an_idle_one_goes_on_if_it_frees_that_first_and_nobody_can_open_it() {
    let mut sim = SimSession::new(params(Mode::Encrypted, 1, Length::Ladder));
    let (survivor, word, name) = hand_on(&mut sim);
    die(&mut sim, word, &[Upload(0)], false);
    sim.next_process();
    assert_eq!(share(&mut sim, ShareRequest::ImportMemory(name)), ShareAnswer::Gone);
    sim.process = survivor;
    sim.request(Request::Free(word.addr));
    work(&mut sim);
}

#[test]
fn a_busy_one_fails_at_once_and_so_does_whoever_shares_its_own_memory() {
    let mut sim = with_slow_gpu();
    let (third, far, _) = hand_on(&mut sim);
    sim.load_probe();
    let (mut second, near, _) = hand_on(&mut sim);
    std::mem::swap(&mut second, &mut sim.process);
    let stream = sim.stream();
    sim.block(stream);
    std::mem::swap(&mut second, &mut sim.process);
    die(&mut sim, near, &[Upload(0)], false);
    second.serve(&mut sim.client);
    assert_eq!(second.failure, Some(Failure::Zeros));
    sim.process = third;
    let stream = sim.stream();
    assert_eq!(read(&mut sim, stream, far), Err(Failure::Zeros));
}
