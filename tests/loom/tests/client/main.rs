//! The client's threads, on the shipped rings, with the test as their program and their link.

// The models reach only part of the shipped files.
#![allow(dead_code)]

extern crate self as evenbeat_ipc;

#[path = "../../../../runtime/src/client/buffers.rs"]
mod buffers;
mod cipher;
#[path = "../../../../runtime/src/client/dispatcher.rs"]
mod dispatcher;
#[path = "../../../../runtime/src/client/ends.rs"]
mod ends;
mod files;
mod link;
#[path = "../../../../runtime/src/client/process.rs"]
mod process;
#[path = "../../../../runtime/src/client/receive_pool.rs"]
mod receive_pool;
#[path = "../../../../runtime/src/client/shared.rs"]
mod shared;
mod surroundings;
mod sync;

use std::net::Shutdown;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use evenbeat_core::codec::Outbox;
use evenbeat_core::device::{DeviceAddr, DeviceInfo, Direction, Extent, GpuId, Key, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::keys::FlowSecrets;
use evenbeat_core::limits::QUEUES;
use evenbeat_core::params::{Connection, Flow, Mode, SessionParams};
use evenbeat_core::program::{GpuOp, Notice, Op, Point, Question, Request, StreamId};
use evenbeat_core::record::{BodyCipher, Header};
use evenbeat_core::wire::{Sink, Source};
use evenbeat_loom::{
    BufferPool, Closed, Closer, Consumer, IncomingBuffer, OutgoingBuffer, Producer, SharedBytes,
    SharedBytesMut, assert_caught, explore, receive, send,
};

use self::buffers::SessionBuffers;
use self::cipher::HostCipher;
use self::dispatcher::Incoming;
use self::ends::{ClientSink, ClientSource, Outgoing};
use self::link::{PathSink, PathSource};
use self::shared::Shared;
use self::surroundings::{Attachment, spawn};
use self::sync::{Offer, UnixStream, sync_channel, wait_for_close};

const GPU: GpuId = GpuId(0);
const STREAM: StreamId = StreamId(1);
const ARENA: Extent = Extent { addr: DeviceAddr(4096), len: 4096 };
const FILL: Request =
    Request::Enqueue(STREAM, Op::Gpu(GpuOp::Fill { to: WORD, pattern: *b"mark" }));
const WORD: Region =
    Region { addr: ARENA.addr, width: 4, height: 1, depth: 1, row_pitch: 4, layer_pitch: 4 };

fn session(mode: Mode) -> Arc<Shared> {
    static PARAMS: LazyLock<SessionParams> = LazyLock::new(SessionParams::default);
    let gpu = DeviceInfo { arena: ARENA, ..DeviceInfo::default() };
    Arc::new(Shared::new(
        SessionParams { mode, ..PARAMS.clone() },
        vec![String::new()],
        vec![gpu],
        SessionBuffers::with_sizes(&[vec![1024]], 1).unwrap(),
    ))
}

/// The flow of reports, with records that fit a model's ring.
fn reports(shared: &Shared) -> Flow {
    let mut flow = shared.params.flow(Connection::Commands, Direction::Down);
    flow.capacity = 48;
    flow
}

fn source(shared: &Shared) -> ClientSource<'_> {
    let flow = shared.params.flow(Connection::Commands, Direction::Up);
    ClientSource::new(shared, vec![Outgoing::commands(GPU, &flow)])
}

/// Takes a record, and says whether the fill is in it.
fn tick(source: &mut ClientSource, deadline: Instant) -> bool {
    source.start_tick(deadline);
    let mut content = vec![0; source.begin(0).used as usize];
    source.read(0, 0, &mut content);
    content.ends_with(b"mark")
}

fn never() -> Instant {
    Instant::now() + Duration::from_secs(3600)
}

/// A process of the program. Like one that is killed, it never closes its rings.
struct Process {
    requests: Producer,
    notices: Consumer,
    socket: UnixStream,
}

impl Process {
    fn attach(shared: &Arc<Shared>) -> Self {
        let socket = UnixStream::default();
        process::serve(shared, socket.clone(), evenbeat_core::client::RunId::FIRST, false).unwrap();
        let Offer { requests, notices, .. } = socket.offered.lock().unwrap().take().unwrap();
        Self { requests, notices, socket }
    }

    /// The first notice after the greeting.
    fn hear(&mut self) -> Notice {
        assert!(matches!(receive(&mut self.notices), Notice::Attached(..)));
        receive(&mut self.notices)
    }

    /// Loom finds a deadlock unless every thread that served it then ends.
    fn die(self) {
        self.socket.shutdown(Shutdown::Both).unwrap();
        std::mem::forget((self.requests, self.notices));
    }
}

#[test]
fn a_report_wakes_the_dispatcher_and_that_wakes_the_process() {
    explore(1, || {
        let shared = session(Mode::Baseline);
        let mut process = Process::attach(&shared);
        send(&mut process.requests, &FILL);
        let mut source = source(&shared);
        send(&mut process.requests, &Request::FreeBytes(Question(0), GPU));
        assert_eq!(process.hear(), Notice::FreeBytes(Question(0), ARENA.len));
        assert!(tick(&mut source, never()));

        // A report of progress: the first queue has completed a command, from one record.
        let mut report = Outbox::default();
        let mut completed = [0_u64; QUEUES];
        completed[0] = 1;
        report.push(&(0_u8, completed, [0_u64; QUEUES], vec![1_u64, 0]));
        let report = report.take(usize::MAX, <[u8]>::to_vec);
        let flow = reports(&shared);
        let (producer, ring) = evenbeat_loom::ends(1, flow.record_bytes());
        let (dispatcher, packets) = sync_channel(1);
        let secrets =
            FlowSecrets::derive::<HostCipher>(&Key([0; 32]), 0, flow.connection, flow.direction);
        let pool = shared.buffers.receive_pool(GPU, flow.connection);
        let incoming =
            Incoming { gpu: GPU, flow, ring, cipher: BodyCipher::new(flow, &secrets), pool };
        let taking = shared.clone();
        let taker = loom::thread::spawn(move || dispatcher::run(&taking, vec![incoming], &packets));
        let mut sink = ClientSink { channels: vec![(flow, producer)], dispatcher };
        let header = Header { used: report.len() as u32, ..Header::default() };
        assert!(sink.begin(0, &header));
        sink.write(0, 0, &report);
        sink.end(0, &header);
        sink.on_packet();
        let settled = Notice::Settled(Point { stream: STREAM, count: 1 });
        assert_eq!(receive::<Notice>(&mut process.notices), settled);
        drop(sink);
        taker.join().unwrap();
        process.die();
    });
}

#[test]
fn a_request_that_races_with_the_ticks_is_in_exactly_one_record() {
    explore(1, || {
        let shared = session(Mode::Encrypted);
        let mut process = Process::attach(&shared);
        let mut source = source(&shared);
        send(&mut process.requests, &FILL);
        let early = tick(&mut source, Instant::now());
        send(&mut process.requests, &Request::FreeBytes(Question(0), GPU));
        assert_eq!(process.hear(), Notice::FreeBytes(Question(0), ARENA.len));
        assert_ne!(early, tick(&mut source, never()));
        process.die();
    });
}

#[test]
fn a_tick_that_finds_the_client_locked_sends_cover_and_loses_nothing() {
    explore(1, || {
        let shared = session(Mode::Encrypted);
        let mut source = source(&shared);
        shared.update(|client| {
            let process = client.attach().unwrap();
            client.request(process, FILL);
            assert!(!tick(&mut source, Instant::now()));
        });
        assert!(tick(&mut source, Instant::now()));
    });
}

#[test]
fn the_end_reaches_whoever_waits_and_a_process_whenever_it_attaches() {
    explore(1, || {
        let shared = session(Mode::Encrypted);
        let ending = shared.clone();
        loom::thread::spawn(move || ending.end(Ok(())));
        let mut process = Process::attach(&shared);
        assert_eq!(shared.wait(), Ok(()));
        assert_eq!(shared.client.lock().failure(), Some(&Failure::Ended));
        assert_eq!(process.hear(), Notice::Failed(Failure::Ended));
        process.die();
    });
}

/// It has read nothing, so the thread that writes its notices may be waiting for room.
#[test]
fn a_killed_process_leaves_no_thread_behind() {
    explore(2, || {
        let mut process = Process::attach(&session(Mode::Encrypted));
        send(&mut process.requests, &Request::FreeBytes(Question(0), GPU));
        process.die();
    });
}

#[test]
fn a_lost_wake_up_is_caught() {
    let test = "a_report_wakes_the_dispatcher_and_that_wakes_the_process";
    assert_caught(test, "wakes none", "deadlock");
}
