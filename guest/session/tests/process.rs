//! A process against a client that the test plays by hand.

use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use evenbeat_core::codec;
use evenbeat_core::device::{DeviceAddr, DeviceInfo, Extent, Patch, Region, ScanSummary};
use evenbeat_core::failure::Failure;
use evenbeat_core::limits::{MESSAGE_BYTES, STREAM_OPS};
use evenbeat_core::program::{
    GpuOp, Notice, Op, Point, Request, Session, StreamId, TransferId, VERSION,
};
use evenbeat_guest::{Error, GpuId, NULL_STREAM, Process, StreamKind, Until};
use evenbeat_ipc::Attachment;

const GPU: GpuId = GpuId(0);
const ARENA: Extent = Extent { addr: DeviceAddr(0x2a00_0000_0000), len: 1 << 30 };
/// The process has a page of its own here before the arena is reserved.
const TAKEN: DeviceAddr = DeviceAddr(ARENA.addr.0 + (512 << 20));

/// The second allocation of [`Client::share`].
const SHADOW: DeviceAddr = DeviceAddr(ARENA.addr.0 + (2 << 20));

/// It keeps the offset of the last allocation that it chose by itself.
struct Client(Attachment, u64);

impl Client {
    fn greeting(version: u32) -> (Self, Result<Process, Error>) {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: this replaces nothing. Only the first test's call succeeds.
        unsafe { libc::mmap(TAKEN.0 as *mut _, 4096, libc::PROT_READ, flags, -1, 0) };
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut client = Self(Attachment::offer(ours, MESSAGE_BYTES).unwrap(), 0);
        let gpu = DeviceInfo { arena: ARENA, timer_khz: 100_000, ..DeviceInfo::default() };
        client.tell(Notice::Attached(
            version,
            Session {
                process: Default::default(),
                gpus: vec![gpu],
                peer_copy_bytes: 1024,
                spin_budget: Default::default(),
                preloads: false,
            },
        ));
        let process = Process::attach(Attachment::take(theirs).unwrap());
        (client, process.and_then(Process::reserve_addresses))
    }

    /// A process that has allocated the first page of the arena.
    fn start() -> (Self, Process) {
        let (mut client, process) = Self::greeting(VERSION);
        let process = process.unwrap();
        thread::scope(|scope| {
            scope.spawn(|| assert_eq!(process.memory().allocate(GPU, 4096, 0), Ok(ARENA.addr)));
            let Request::Allocate(question, GPU, 4096) = client.next() else { panic!() };
            client.tell(Notice::Allocated(question, Some(ARENA.addr)));
        });
        (client, process)
    }

    fn tell(&mut self, notice: Notice) {
        let bytes = codec::encode(&notice);
        self.0.producer.reserve(bytes.len(), None).unwrap().unwrap().copy_from(&bytes[..]);
        self.0.producer.commit(bytes.len());
    }

    fn within(&mut self, time: Duration) -> Option<Request> {
        let bytes = self.0.consumer.peek(Some(Instant::now() + time)).unwrap()?;
        let request = codec::decode(&bytes.to_vec()).unwrap();
        self.0.consumer.pop();
        Some(request)
    }

    fn next(&mut self) -> Request {
        self.within(Duration::from_secs(30)).expect("a request")
    }

    fn op(&mut self) -> Op {
        match self.next() {
            Request::Enqueue(_, op) => op,
            other => panic!("{other:?} is no operation"),
        }
    }

    /// Lets kernels reach a word that outlives the process's use of it. Its shadow is at
    /// [`SHADOW`].
    fn share(&mut self, process: &Process, word: &mut u64) -> Region {
        let addr = DeviceAddr(&raw mut *word as u64);
        // SAFETY: a test reads the word only once the process is done with it.
        unsafe { process.host_memory().register(GPU, Extent { addr, len: 8 }, 0).unwrap() };
        self.serve(|| {
            process.host_memory().reach(process.addresses().locate(addr).unwrap(), GPU).unwrap()
        });
        Region::linear(addr, 8)
    }

    /// Answers a call's requests for memory, and gives the operations that it enqueues.
    fn serve<T: Send>(&mut self, call: impl FnOnce() -> T + Send) -> Vec<(StreamId, Op)> {
        thread::scope(|scope| {
            let call = scope.spawn(call);
            let mut ops = Vec::new();
            while !call.is_finished() {
                ops.extend(self.ops_within(Duration::from_millis(1)));
            }
            ops.extend(self.ops_within(Duration::ZERO));
            ops
        })
    }

    /// Answers requests for memory until a call has sent its outcome, or for so many milliseconds.
    fn serve_until<T>(&mut self, outcome: &mpsc::Receiver<T>, millis: u64) -> Option<T> {
        let deadline = Instant::now() + Duration::from_millis(millis);
        std::iter::repeat_with(|| self.ops_within(Duration::from_millis(1)))
            .take_while(|_| Instant::now() < deadline)
            .find_map(|_| outcome.try_recv().ok())
    }

    /// Answers requests for memory and gives the operations, until no request comes for a while.
    fn ops_within(&mut self, time: Duration) -> Vec<(StreamId, Op)> {
        let mut ops = Vec::new();
        while let Some(request) = self.within(time) {
            match request {
                Request::Allocate(question, ..) => {
                    self.1 += 1 << 20;
                    self.tell(Notice::Allocated(question, Some(ARENA.addr.offset(self.1))));
                }
                Request::Enqueue(stream, op) => ops.push((stream, op)),
                _ => {}
            }
        }
        ops
    }

    /// Finishes the null stream up to so many operations. A probe there has found these changes.
    fn finish(&mut self, ops: &[(StreamId, Op)], count: u64, found: &[Patch]) {
        let [(transfer, len)] = downloads(ops)[..] else { panic!("{ops:?}") };
        let summary = ScanSummary { count: found.len() as u32, ..ScanSummary::default() };
        let mut list = summary.encode().to_vec();
        list.extend(found.iter().flat_map(Patch::encode));
        list.resize(len as usize, 0);
        self.tell(Notice::Store(transfer, list.into()));
        self.tell(Notice::Settled(at(count)));
    }

    fn fetch(&mut self, transfer: TransferId, len: u32) -> Vec<u8> {
        self.tell(Notice::Fetch(GPU, transfer, len));
        let Request::Piece(GPU, bytes) = self.next() else { panic!() };
        bytes.to_vec()
    }
}

/// Those of the null stream, with their sizes.
fn downloads(ops: &[(StreamId, Op)]) -> Vec<(TransferId, u64)> {
    let download = |op: &_| match op {
        (NULL_STREAM, Op::Download { transfer, from }) => Some((*transfer, from.bytes())),
        _ => None,
    };
    ops.iter().filter_map(download).collect()
}

/// What a scan lists if a shared word has become all sevens.
fn sevens(word: Region) -> Patch {
    let mut patch = Patch { shadow: SHADOW, words: [[7; 8]; Patch::WORDS], ..Patch::default() };
    patch.masks[word.addr.0 as usize % Patch::LINE / 8] = 0xff;
    patch
}

fn at(count: u64) -> Point {
    Point { stream: NULL_STREAM, count }
}

fn gpu(len: u64) -> Region {
    Region::linear(ARENA.addr, len)
}

#[test]
fn a_pageable_source_is_consumed_before_the_call_returns() {
    let (mut client, process) = Client::start();
    let mut bytes = vec![1, 2, 3, 4];
    process.copies().upload(NULL_STREAM, ARENA.addr, &bytes).unwrap();
    bytes.fill(0);
    let Op::Upload { transfer, after_downloads: false, .. } = client.op() else { panic!() };
    assert_eq!([client.fetch(transfer, 3), client.fetch(transfer, 1)].concat(), [1, 2, 3, 4]);
}

#[test]
fn a_pageable_upload_of_any_size_and_its_wait_need_no_word_from_the_gpu() {
    const ROW: u32 = 4096;
    for rows in [1, 2000] {
        let (mut client, process) = Client::start();
        let bytes = vec![7_u8; (rows * ROW) as usize];
        let shape = Region { height: rows.into(), row_pitch: ROW.into(), ..gpu(ROW.into()) };
        let from = Region { addr: DeviceAddr(bytes.as_ptr() as u64), ..shape };
        let mut to = shape;
        client.serve(|| to.addr = process.memory().allocate(GPU, bytes.len() as u64, 0).unwrap());
        thread::scope(|scope| {
            // SAFETY: the bytes outlive the call.
            let copy = || unsafe { process.copies().copy(NULL_STREAM, to, from, Until::Enqueued) };
            let copy = scope.spawn(copy);
            let Op::Upload { transfer, .. } = client.op() else { panic!() };
            (0..rows).for_each(|_| assert_eq!(client.fetch(transfer, ROW), [7; ROW as usize]));
            assert_eq!(copy.join().unwrap(), Ok(()));
        });
        assert_eq!(process.streams().is_idle(NULL_STREAM), Ok(false));
        assert_eq!(process.streams().spare_wait(NULL_STREAM), Ok(true));
        assert_eq!(process.streams().is_idle(NULL_STREAM), Ok(true));

        // Behind other work, the wait's outcome is that work's.
        process.copies().copy_on_gpu(NULL_STREAM, gpu(8), gpu(8)).unwrap();
        process.copies().upload(NULL_STREAM, ARENA.addr, &[1]).unwrap();
        assert_eq!(process.streams().spare_wait(NULL_STREAM), Ok(false));
    }
}

#[test]
fn a_strided_pinned_source_is_read_after_the_download_that_writes_it() {
    let mut bytes = [0_u8; 8];
    let (mut client, process) = Client::start();
    let pinned = DeviceAddr(bytes.as_mut_ptr() as u64);
    // SAFETY: the bytes outlive the process.
    unsafe { process.host_memory().register(GPU, Extent { addr: pinned, len: 8 }, 0).unwrap() };
    let rows = |addr, row_pitch| Region { addr, height: 2, row_pitch, ..gpu(2) };
    let copies = [(Region::linear(pinned, 8), gpu(8)), (rows(ARENA.addr, 2), rows(pinned, 4))];
    for (to, from) in copies {
        // SAFETY: both regions lie in buffers.
        unsafe { process.copies().copy(NULL_STREAM, to, from, Until::Enqueued) }.unwrap();
    }
    let Op::Download { transfer, .. } = client.op() else { panic!() };
    client.tell(Notice::Store(transfer, Vec::from_iter(1..=8).into()));
    let Op::Upload { transfer, after_downloads: true, .. } = client.op() else { panic!() };
    assert_eq!(client.fetch(transfer, 4), [1, 2, 5, 6]);
}

#[test]
fn regions_outside_an_allocation_never_reach_the_client() {
    let (mut client, process) = Client::start();
    let fill = |to| process.copies().fill(NULL_STREAM, to, [0; 4], Until::Enqueued);
    assert_eq!(fill(gpu(4097)), Err(Error::BadRegion));
    assert_eq!(fill(Region { height: 2, row_pitch: 7, ..gpu(8) }), Err(Error::BadRegion));
    assert_eq!(fill(Region::linear(ARENA.addr.offset(4096), 1)), Err(Error::NoBuffer));
    assert_eq!(process.memory().free(ARENA.addr.offset(1)), Err(Error::NoBuffer));
    assert_eq!(fill(gpu(0)), Ok(()));
    assert_eq!(client.within(Duration::ZERO), None);
}

#[test]
fn an_allocation_never_lies_where_the_process_has_memory() {
    let (mut client, process) = Client::start();
    let rest = TAKEN.offset(256);
    let beyond = TAKEN.offset(1 << 20);
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(process.memory().allocate(GPU, 10, 0), Ok(beyond)));
        for (wanted, addr) in [(10, TAKEN), ((1 << 20) - 256, rest), (10, beyond)] {
            let Request::Allocate(question, GPU, len) = client.next() else { panic!() };
            client.tell(Notice::Allocated(question, Some(addr)));
            assert_eq!(len, wanted);
        }
    });
    assert_eq!([client.next(), client.next()], [TAKEN, rest].map(Request::Free));
}

#[test]
fn one_operation_past_the_limit_blocks_only_its_own_call() {
    let (mut client, process) = Client::start();
    let fill = |stream| process.copies().fill(stream, gpu(1), [0; 4], Until::Enqueued).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| (0..=STREAM_OPS).for_each(|_| fill(NULL_STREAM)));
        (0..STREAM_OPS).for_each(|_| drop(client.op()));
        assert_eq!(client.within(Duration::from_millis(50)), None);
        let other = process.streams().create(GPU, StreamKind::NonBlocking).unwrap();
        fill(other);
        assert!(matches!(client.next(), Request::Enqueue(stream, _) if stream == other));
        client.tell(Notice::Settled(at(1)));
        assert!(matches!(client.next(), Request::Enqueue(NULL_STREAM, _)));
    });
}

#[test]
fn a_push_staging_cache_the_bytes_of_a_writer_that_is_still_on_its_way() {
    let (mut client, process) = Client::start();
    let mut managed = DeviceAddr::default();
    client.serve(|| managed = process.host_memory().allocate_managed(GPU, 8192, 0).unwrap());
    client.serve(|| {
        (0..STREAM_OPS)
            .try_for_each(|_| process.copies().fill(NULL_STREAM, gpu(1), [0; 4], Until::Enqueued))
    });
    let byte = |at| Region::linear(managed.offset(at), 1);
    // SAFETY: the bytes are in the managed buffer.
    let write = |at, len| unsafe { (managed.offset(at).0 as *mut u8).write_bytes(1, len) };
    let other = process.streams().create(GPU, StreamKind::NonBlocking).unwrap();
    let ops = thread::scope(|scope| {
        // This copy has had its push once those bytes are sent, and then finds its stream full.
        write(0, 32);
        scope.spawn(|| process.copies().copy_on_gpu(NULL_STREAM, byte(8000), gpu(1)).unwrap());
        while !matches!(client.next(), Request::Enqueue(_, Op::Gpu(GpuOp::Patch(_)))) {}
        write(32, 6969);
        let ops = client.serve(|| process.copies().copy_on_gpu(other, gpu(1), byte(0)).unwrap());
        client.tell(Notice::Settled(at(STREAM_OPS)));
        ops
    });
    let writes_in_place = |op: &Op| matches!(op, Op::Upload { to, .. } if to.addr == managed);
    assert!(!ops.iter().any(|(_, op)| writes_in_place(op)), "{ops:?}");
    let is_patch = |op: &Op| matches!(op, Op::Gpu(GpuOp::Patch(patches)) if patches.count == 55);
    assert!(ops.iter().any(|(_, op)| is_patch(op)), "{ops:?}");
}

#[test]
fn an_event_that_has_happened_costs_a_round_trip_only_if_shared_memory_has_changed() {
    for has_changed in [false, true] {
        let mut host = 0;
        let (mut client, process) = Client::start();
        let process = &process;
        let shared = client.share(process, &mut host);
        let event = process.events().create(false).unwrap();
        let ops = client.serve(|| {
            process.copies().copy_on_gpu(NULL_STREAM, shared, gpu(8)).unwrap();
            process.events().record(event, NULL_STREAM).unwrap();
            process.copies().copy_on_gpu(NULL_STREAM, shared, gpu(8)).unwrap();
        });
        // The null stream has a wait, a copy, a probe of two parts and the event. The second copy
        // never ends.
        client.finish(&ops, 5, &[sevens(shared)][..has_changed.into()]);
        let (answer, answered) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(move || {
                answer.send(
                    process
                        .events()
                        .synchronize(event)
                        .and_then(|()| process.events().has_happened(event)),
                )
            });
            // Nothing else is ever finished, so a pull would wait until the client goes.
            let outcome = client.serve_until(&answered, if has_changed { 200 } else { 30_000 });
            drop(client);
            assert_eq!(outcome, (!has_changed).then_some(Ok(true)));
        });
    }
}

#[test]
fn an_event_that_the_host_never_asks_about_stops_looking_at_shared_memory() {
    let mut host = 0;
    let (mut client, process) = Client::start();
    let shared = client.share(&process, &mut host);
    let [asked, unasked] = [(); 2].map(|()| process.events().create(false).unwrap());
    let record = |event, client: &mut Client| {
        client.serve(|| {
            process.copies().copy_on_gpu(NULL_STREAM, shared, gpu(8)).unwrap();
            process.events().record(event, NULL_STREAM).unwrap();
        })
    };
    let ops = record(asked, &mut client);
    assert_eq!(downloads(&record(unasked, &mut client)).len(), 1);
    client.finish(&ops, 5, &[]);
    client.serve(|| process.events().synchronize(asked).unwrap());
    for _ in 0..2 {
        assert_eq!(
            [asked, unasked].map(|event| downloads(&record(event, &mut client)).len()),
            [1, 0]
        );
    }
}

#[test]
fn new_events_stop_looking_at_shared_memory_until_the_host_asks_about_their_stream() {
    let mut host = 0;
    let (mut client, process) = Client::start();
    let shared = client.share(&process, &mut host);
    let record_new = |client: &mut Client| {
        let event = process.events().create(false).unwrap();
        let ops = client.serve(|| {
            process.copies().copy_on_gpu(NULL_STREAM, shared, gpu(8)).unwrap();
            process.events().record(event, NULL_STREAM).unwrap();
        });
        (event, ops)
    };
    let (first, ops) = record_new(&mut client);
    let later: Vec<_> = (0..12).map(|_| downloads(&record_new(&mut client).1).len()).collect();
    assert_eq!(later, [1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0]);
    client.finish(&ops, 5, &[]);
    client.serve(|| process.events().synchronize(first).unwrap());
    assert_eq!(downloads(&record_new(&mut client).1).len(), 1);
}

#[test]
fn a_wait_brings_changes_along_only_if_it_follows_every_stream_that_may_write() {
    for is_joined in [true, false] {
        let mut host = 0;
        let (mut client, process) = Client::start();
        let process = &process;
        let shared = client.share(process, &mut host);
        let side = process.streams().create(GPU, StreamKind::NonBlocking).unwrap();
        let event = process.events().create(true).unwrap();
        let ops = client.serve(|| {
            process.copies().copy_on_gpu(side, shared, gpu(8)).unwrap();
            process.events().record(event, side).unwrap();
            process.copies().copy_on_gpu(NULL_STREAM, shared, gpu(8)).unwrap();
            if is_joined {
                process.events().enqueue_wait(NULL_STREAM, event).unwrap();
            }
        });
        assert_eq!(downloads(&ops), []);
        let (answer, answered) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(move || answer.send(process.streams().synchronize(NULL_STREAM)));
            let mut ops = Vec::new();
            while downloads(&ops).is_empty() {
                ops.extend(client.ops_within(Duration::from_millis(1)));
            }
            // The null stream has up to two waits, a copy and the probe. Nothing else is finished.
            client.finish(&ops, 5, &[sevens(shared)]);
            let outcome = client.serve_until(&answered, if is_joined { 30_000 } else { 200 });
            drop(client);
            assert_eq!(outcome, is_joined.then_some(Ok(())));
        });
        assert_eq!(host.to_ne_bytes(), [if is_joined { 7 } else { 0 }; 8]);
    }
}

#[test]
fn notices_are_handled_while_a_host_function_runs() {
    let (mut client, process) = Client::start();
    let (release, released) = mpsc::channel();
    process.streams().call(NULL_STREAM, move || released.recv().unwrap()).unwrap();
    assert_eq!(client.op(), Op::Call);
    client.tell(Notice::Call(at(1)));
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(process.memory().free_bytes(GPU), Ok(5)));
        let Request::FreeBytes(question, GPU) = client.next() else { panic!() };
        client.tell(Notice::FreeBytes(question, 5));
    });
    release.send(()).unwrap();
    assert_eq!(client.next(), Request::Returned(NULL_STREAM));
}

#[test]
fn events_are_timed_by_the_gpu() {
    let (mut client, process) = Client::start();
    let [start, stop] = [(); 2].map(|()| process.events().create(true).unwrap());
    process.events().record(start, NULL_STREAM).unwrap();
    assert_eq!(process.events().elapsed_ms(start, stop), Err(Error::Untimed));
    process.events().record(stop, NULL_STREAM).unwrap();
    assert_eq!(process.events().elapsed_ms(start, stop), Err(Error::NotReady));
    client.tell(Notice::Stamped(at(1), 100_000));
    client.tell(Notice::Stamped(at(2), 350_000));
    client.tell(Notice::Settled(at(2)));
    process.events().synchronize(stop).unwrap();
    assert_eq!(process.events().elapsed_ms(start, stop), Ok(2.5));
    assert_eq!(process.events().elapsed_ms(stop, start), Ok(-2.5));
}

#[test]
fn a_failure_ends_a_wait_and_stays() {
    let (mut client, process) = Client::start();
    let failed = Err(Error::Failed(Failure::Ended));
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(process.copies().download(NULL_STREAM, &mut [0], ARENA.addr), failed)
        });
        client.op();
        client.tell(Notice::Failed(Failure::Ended));
    });
    assert_eq!(process.streams().synchronize_all(), failed);
    assert_eq!(process.memory().allocate(GPU, 1, 0).map(drop), failed);
}

#[test]
fn a_killed_client_ends_a_wait() {
    let (client, process) = Client::start();
    process.copies().upload(NULL_STREAM, ARENA.addr, &[1]).unwrap();
    // A kill closes the socket, but not the rings.
    drop(client.0.socket);
    assert!(matches!(process.streams().synchronize_all(), Err(Error::Failed(Failure::Link(_)))));
}

#[test]
fn a_client_that_overruns_a_transfer_is_refused() {
    let (mut client, process) = Client::start();
    process.copies().upload(NULL_STREAM, ARENA.addr, &[1]).unwrap();
    let Op::Upload { transfer, .. } = client.op() else { panic!() };
    client.tell(Notice::Fetch(GPU, transfer, 2));
    assert!(matches!(
        process.streams().synchronize_all(),
        Err(Error::Failed(Failure::Protocol(_)))
    ));
}

#[test]
fn another_version_is_refused() {
    assert!(matches!(Client::greeting(VERSION + 1).1, Err(Error::Attach(_))));
}

#[test]
fn a_process_that_fails_itself_tells_its_client_and_stays_failed() {
    let (mut client, process) = Client::start();
    let cause = Failure::HostMemory("an update was lost".into());
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(process.fail(cause.clone()), cause.clone().into()));
        assert_eq!(client.next(), Request::Fail(cause.clone()));
        client.tell(Notice::Failed(cause.clone()));
    });
    assert_eq!(process.check(), Err(cause.into()));
}

#[test]
fn a_forked_child_leaves_the_session_alone() {
    let (mut client, process) = Client::start();
    let mut status = 0;
    // SAFETY: the child makes only calls that take no lock of another thread's, and then exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let refused =
                process.copies().upload(NULL_STREAM, ARENA.addr, &[1]) == Err(Error::Forked);
            drop(process);
            libc::_exit((!refused).into());
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
    process.copies().upload(NULL_STREAM, ARENA.addr, &[2]).unwrap();
    let Op::Upload { transfer, .. } = client.op() else { panic!() };
    assert_eq!(client.fetch(transfer, 1), [2]);
}
