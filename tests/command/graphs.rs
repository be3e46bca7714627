//! Graphs of work, through the Rust API.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use evenbeat::{Buffer, Error, ErrorKind, Grid, Kernel, Node, Work};
use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{RngCore, SeedableRng};

use crate::harness::{Server, probe};

/// Sets a buffer's first word.
fn set(places: &Kernel, buffer: &Buffer<u64>, value: u8) -> Result<Work, Error> {
    Work::kernel(places, Grid::new(1, 1), &[&value, buffer, &0_u16, &0_u32])
}

#[test]
fn random_graphs_on_two_gpus_match_a_sequential_reference() -> Result<(), Error> {
    let (_server, session) = Server::with_session(2);
    let streams = session.streams()?;
    let kernels: Vec<_> =
        session.gpus().iter().map(|gpu| probe(gpu).kernel("probe_places").unwrap()).collect();
    // The last is the only one on the second GPU.
    let home = |cell: usize| usize::from(cell == 5);
    for seed in 0..6 {
        println!("seed {seed}");
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let cells: Vec<Buffer<u64>> =
            (0..6).map(|cell| streams[home(cell)].zeros(1).unwrap()).collect();
        let mut graph = session.gpu().graph()?;
        let mut last = [None::<Node>; 6];
        let mut steps = Vec::new();
        let mut expected_calls = Vec::new();
        let calls = Arc::new(Mutex::new(Vec::new()));
        for step in 0..30 {
            let [kind, one, ahead] = [8, 6, 5].map(|bound| rng.next_u32() as usize % bound);
            let other = if kind == 0 { 0 } else { (one + 1 + ahead) % 6 };
            let mut work = match kind {
                0 => {
                    expected_calls.push(step);
                    let calls = calls.clone();
                    Work::host(move || calls.lock().unwrap().push(step))
                }
                1..4 => set(&kernels[home(one)], &cells[one], step)?,
                _ => Work::copy(&cells[other], &cells[one])?,
            };
            steps.push((kind, one, other, step));
            let mut child = session.gpu().graph()?;
            if step % 7 == 0 {
                child.add(work, &[])?;
                work = Work::child(&child);
            }
            let mut after: Vec<_> = last[one].into_iter().chain(last[other]).collect();
            after.dedup();
            let node = graph.add(work, &after)?;
            (last[one], last[other]) = (Some(node), Some(node));
        }
        streams.wait()?;
        let mut instance = graph.instantiate()?;
        let mut expected = [0; 6];
        // An instance's launches follow one another, whichever GPU each stream is on.
        for stream in streams.iter() {
            stream.replay(&mut instance)?;
            for &(kind, one, other, step) in &steps {
                expected[one] = [expected[one], step.into(), expected[other]]
                    [usize::from(kind > 0) + usize::from(kind > 3)];
            }
        }
        drop((graph, instance));
        let found: Vec<_> =
            cells.iter().map(|cell| streams[1].download(cell).unwrap()[0]).collect();
        assert_eq!(
            (found, calls.lock().unwrap().clone()),
            (expected.into(), expected_calls.repeat(2))
        );
    }
    Ok(())
}

#[test]
fn changes_spare_the_launches_that_are_queued() -> Result<(), Error> {
    let (_server, session) = Server::with_session(1);
    let gpu = session.gpu();
    let module = probe(session.gpu());
    let stream = gpu.stream()?;
    let opener = gpu.stream()?;
    let places = module.kernel("probe_places")?;
    let gate = stream.zeros::<u64>(1)?;
    let word = stream.zeros(1)?;
    let results: Vec<Buffer<u64>> = (0..5).map(|_| stream.zeros(1).unwrap()).collect();
    let build = |value| {
        let mut graph = gpu.graph()?;
        let clear = graph.add(Work::fill(&word, 0)?, &[])?;
        let write = graph.add(set(&places, &word, value)?, &[clear])?;
        Ok::<_, Error>((graph, clear, write))
    };
    let (graph, clear, write) = build(1)?;
    let (newer, ..) = build(4)?;
    let mut instance = graph.instantiate()?;
    stream.wait()?;
    stream.launch(&module.kernel("probe_wait")?, Grid::new(1, 1), &[&gate])?;
    for (round, result) in results.iter().enumerate() {
        match round {
            1 => instance.set(write, set(&places, &word, 2)?)?,
            2 => instance.enable(write, false)?,
            3 => instance.update(&newer)?,
            4 => instance.enable(write, true)?,
            _ => {}
        }
        stream.replay(&mut instance)?;
        stream.copy(&word, result)?;
    }
    assert_eq!(
        instance.set(clear, set(&places, &word, 9)?).unwrap_err().to_string(),
        "the node is of another kind"
    );
    assert_eq!(
        instance.update(&gpu.graph()?).unwrap_err().to_string(),
        "the graph has another shape"
    );
    drop(instance);
    opener.write(&gate, &[1])?;
    assert_eq!(
        results.iter().map(|result| stream.download(result).unwrap()[0]).collect::<Vec<_>>(),
        [1, 2, 0, 0, 4]
    );
    Ok(())
}

#[test]
fn nodes_copy_to_and_from_the_host_and_a_variable() -> Result<(), Error> {
    let (_server, session) = Server::with_session(2);
    let streams = session.streams()?;
    let module = probe(session.gpu());
    let counter = module.variable::<u32>("probe_counter")?;
    let none = streams[0].zeros::<u32>(0)?;
    assert_eq!(streams[0].download(&module.variable::<u8>("probe_counter")?)?, [41, 0, 0, 0]);
    assert_eq!(
        module.variable::<u64>("probe_counter").err().unwrap().to_string(),
        "\"probe_counter\" has 4 bytes, which do not make values of 8"
    );
    assert_eq!(Work::write(&counter, &[1, 2]).err().unwrap().kind(), ErrorKind::Invalid);

    // It takes several records, and is on another GPU than the launching stream.
    let many: Vec<u32> = (0..20_000).collect();
    let large = streams[1].zeros(many.len())?;
    let seen = Arc::new(Mutex::new(Vec::new()));
    streams.wait()?;
    let read = |buffer| {
        let seen = seen.clone();
        Work::read(buffer, move |values| seen.lock().unwrap().push(values))
    };
    let mut graph = session.gpu().graph()?;
    let mut nodes = Vec::new();
    for work in [
        Work::write(&counter, &[7])?,
        Work::kernel(&module.kernel("probe_count")?, Grid::new(1, 3), &[])?,
        read(&counter)?,
        Work::write(&large, &many)?,
        read(&large)?,
        Work::write(&none, &[])?,
        read(&none)?,
    ] {
        nodes.push(graph.add(work, nodes.last_chunk::<1>().map_or(&[], |last| last))?);
    }
    let mut instance = graph.instantiate()?;
    streams[0].replay(&mut instance)?;
    instance.enable(nodes[4], false).and(instance.enable(nodes[6], false))?;
    instance.set(nodes[0], Work::write(&counter, &[100])?)?;
    streams[0].replay(&mut instance)?;
    instance.enable(nodes[0], false)?;
    streams[0].replay(&mut instance)?;
    drop((graph, instance));
    streams[0].wait()?;
    assert_eq!(*seen.lock().unwrap(), [vec![10], many, vec![], vec![103], vec![106]]);
    Ok(())
}

#[test]
fn windows_copy_boxes_within_and_between_gpus() -> Result<(), Error> {
    let (_server, session) = Server::with_session(2);
    let streams = session.streams()?;
    let whole = streams[0].upload(&Vec::from_iter(0..36_u16))?;
    let near = streams[0].zeros(4)?;
    let far = streams[1].zeros(12)?;
    streams.wait()?;
    let from = whole.window([4, 3], [1..3, 2..3, 1..3])?;
    let mut graph = session.gpu().graph()?;
    graph.add(Work::copy_window(&from, &far.window([3, 2], [1..3, 0..1, 0..2])?)?, &[])?;
    streams[0].replay(&mut graph.instantiate()?)?;
    streams[0].copy_window(&from, &near.window([2, 1], [0..2, 0..1, 0..2])?)?;
    assert_eq!(streams[0].download(&near)?, [21, 22, 33, 34]);
    assert_eq!(streams[0].download(&far)?, [0, 21, 22, 0, 0, 0, 0, 33, 34, 0, 0, 0]);

    let other_shape = near.window([2, 2], [0..2, 0..2, 0..1])?;
    assert_eq!(Work::copy_window(&from, &other_shape).err().unwrap().kind(), ErrorKind::Invalid);
    assert_eq!(
        whole.window([4, 3], [0..4, 0..3, 1..4]).err().unwrap().to_string(),
        "0..4 x 0..3 x 1..4 is not within 4 x 3 x 3 values"
    );
    assert!(whole.window([usize::MAX; 2], [0..1, 0..1, 0..1]).is_err());
    Ok(())
}

#[test]
fn a_capture_forks_joins_and_keeps_its_buffers() -> Result<(), Error> {
    let (_server, session) = Server::with_session(1);
    let gpu = session.gpu();
    let places = probe(session.gpu()).kernel("probe_places")?;
    let stream = gpu.stream()?;
    let side = gpu.stream()?;
    let left = stream.zeros::<u64>(1)?;
    let right = stream.zeros::<u64>(1)?;
    let graph = stream.capture(|| {
        let between = stream.zeros::<u64>(1)?;
        stream.launch(&places, Grid::new(1, 1), &[&5_u8, &between, &0_u16, &0_u32])?;
        side.follow(&stream.record()?)?;
        stream.copy(&between, &left)?;
        side.copy(&between, &right)?;
        stream.follow(&side.record()?)
    })?;
    assert_eq!([graph.roots().len(), graph.leaves().len(), graph.edges().len()], [1, 2, 3]);
    assert!(graph.dot().contains("KERNEL probe_places"));
    let (copy, counterparts) = graph.duplicate()?;
    assert_eq!(copy.roots(), [counterparts[0].1]);
    drop(graph);
    let bystander = stream.upload(&[8_u64])?;
    assert_eq!(stream.download(&left)?, [0], "capturing runs nothing");
    stream.replay(&mut copy.instantiate()?)?;
    assert_eq!(
        [&left, &right, &bystander].map(|buffer| stream.download(buffer).unwrap()[0]),
        [5, 5, 8]
    );

    let refusal = |enqueue: &dyn Fn() -> Result<(), Error>| {
        stream.capture(enqueue).err().unwrap().to_string()
    };
    assert_eq!(refusal(&|| stream.wait()), "a stream that is being captured cannot do this");
    assert_eq!(
        refusal(&|| side.follow(&stream.record()?).and(side.copy(&left, &right))),
        "a forked stream was not joined"
    );
    side.wait()
}

#[test]
fn live_memory_refuses_a_relaunch_unless_it_is_freed() -> Result<(), Error> {
    let (_server, session) = Server::with_session(1);
    let gpu = session.gpu();
    let stream = session.gpu().stream()?;
    // The arena has no room for two, so each round's must have gone back.
    for _ in 0..3 {
        let mut graph = gpu.graph()?;
        let (_, large) = graph.allocate::<u8>(gpu, gpu.memory_bytes() as usize / 3 * 2, &[])?;
        stream.replay(&mut graph.instantiate()?)?;
        drop((graph, large));
        gpu.wait()?;
    }
    let mut graph = gpu.graph()?;
    let mut freeing = gpu.graph()?;
    let (allocated, buffer) = graph.allocate::<u8>(gpu, 2, &[])?;
    graph.add(Work::fill(&buffer, 6)?, &[allocated])?;
    freeing.add(Work::free(&buffer)?, &[])?;
    let mut plain = graph.instantiate()?;
    let mut freeing = freeing.instantiate()?;
    stream.replay(&mut plain)?;
    assert_eq!(stream.download(&buffer)?, [6, 6]);
    assert!(stream.replay(&mut plain).unwrap_err().to_string().contains("has not been freed"));
    stream.replay(&mut freeing)?;
    assert_eq!(stream.replay(&mut freeing).unwrap_err().kind(), ErrorKind::Invalid);
    stream.replay(&mut plain)?;
    stream.replay(&mut plain.free_on_relaunch())?;
    stream.wait()
}

#[test]
fn instances_that_allocate_one_buffer_take_turns_and_keep_their_events() -> Result<(), Error> {
    let (_server, session) = Server::with_session(1);
    let gpu = session.gpu();
    let streams = [session.streams()?, session.streams()?];
    let opener = gpu.stream()?;
    let wait = probe(gpu).kernel("probe_wait")?;
    let gate = opener.upload(&[0_u64])?;
    let outs = [opener.upload(&[0_u8])?, opener.upload(&[0])?];
    opener.wait()?;
    let mut graph = gpu.graph()?;
    let (allocated, buffer) = graph.allocate::<u8>(gpu, 1, &[])?;
    let fill = graph.add(Work::fill(&buffer, 1)?, &[allocated])?;
    let waited = graph.add(Work::kernel(&wait, Grid::new(1, 1), &[&gate])?, &[fill])?;
    let copy = graph.add(Work::copy(&buffer, &outs[0])?, &[waited])?;
    let freed = graph.add(Work::free(&buffer)?, &[copy])?;
    graph.add(Work::record(&opener.record()?)?, &[freed])?;
    let mut instances = [graph.instantiate()?, graph.instantiate()?];
    instances[1].set(fill, Work::fill(&buffer, 2)?)?;
    instances[1].set(copy, Work::copy(&buffer, &outs[1])?)?;
    instances[1].enable(waited, false)?;
    streams.iter().zip(&mut instances).try_for_each(|(set, instance)| set[0].replay(instance))?;
    // Two round trips are time enough for the second to have run, if nothing held it.
    opener.download(&gate).and(opener.download(&gate)).and(opener.write(&gate, &[1]))?;
    gpu.wait()?;
    assert_eq!([opener.download(&outs[0])?, opener.download(&outs[1])?], [[1], [2]]);
    Ok(())
}

#[test]
fn an_empty_graph_launches_a_cycle_does_not_and_a_childs_fault_ends_its_parent() -> Result<(), Error>
{
    let (_server, session) = Server::with_session(1);
    let gpu = session.gpu();
    let stream = session.gpu().stream()?;
    let mut parent = gpu.graph()?;
    let mut child = gpu.graph()?;
    stream.replay(&mut parent.instantiate()?).and(stream.wait())?;

    child.add(Work::kernel(&probe(gpu).kernel("probe_trap")?, Grid::new(1, 1), &[])?, &[])?;
    let first = parent.add(Work::child(&child), &[])?;
    let calls = Arc::new(AtomicU32::new(0));
    let counted = calls.clone();
    let then =
        parent.add(Work::host(move || _ = counted.fetch_add(1, Ordering::SeqCst)), &[first])?;
    parent.connect(then, first)?;
    assert_eq!(parent.instantiate().err().unwrap().to_string(), "the graph has a cycle");
    parent.disconnect(then, first)?;
    assert_eq!(child.remove(then).unwrap_err().to_string(), "no such node in this graph");
    let outcome = stream.replay(&mut parent.instantiate()?).and_then(|()| stream.wait());
    assert_eq!((outcome.unwrap_err().kind(), calls.load(Ordering::SeqCst)), (ErrorKind::Gpu, 0));
    Ok(())
}
