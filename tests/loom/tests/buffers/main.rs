//! The handover of shared buffers, with the shipped code at both ends: the client's receive pool,
//! its reading of requests and writing of notices, and the guest's service thread and copy threads.
//!
//! Loom is shown every access to a buffer, so a reuse that races with a read fails a model even in
//! an order where the bytes come out right. The test plays the client's core, which only passes
//! pieces on.

// The models reach only part of the shipped files.
#![allow(dead_code, unused_imports)]

extern crate self as evenbeat_ipc;

#[path = "../../../../guest/session/src/access.rs"]
mod access;
#[path = "../../../../guest/session/src/channel/mod.rs"]
mod channel;
mod client;
#[path = "../../../../guest/session/src/error.rs"]
mod error;
#[path = "../guest/memory.rs"]
mod memory;
#[path = "../guest/os.rs"]
mod os;
#[path = "../guest/trace.rs"]
mod trace;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use evenbeat_core::bulk::{Bulk, Slab};
use evenbeat_core::device::{DeviceAddr, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::order::NULL_STREAM;
use evenbeat_core::program::{Notice, Op, Point, Request, TransferId};
use evenbeat_loom::{
    BufferPool, Closed, Closer, Consumer, IncomingBuffer, OutgoingBuffer, Pools, Producer,
    SharedBytes, SharedBytesMut, allow_races_in_pools, assert_caught, explore, sync,
};

use self::channel::{Channel, CopyThreads, PooledCopier, Role, service};
use self::client::surroundings::{Attachment, spawn};
use self::client::sync::Offer;
use self::client::{Client, GPU, PIECE, Receiver};
use self::error::Error;
use self::memory::ProgramMemory;
use self::os::fork::ForkSafeSocket;
use self::os::thread::Thread;

/// What a later record leaves in its buffer.
const LATER: u8 = 0xcc;
const END: Point = Point { stream: NULL_STREAM, count: 1 };

/// The client's `process.rs` and the guest's `service.rs` both name this. No model here calls it.
fn wait_for_close<Socket>(socket: &Socket) {
    evenbeat_loom::wait_for_close(socket);
}

/// A process of the program, with one copy under way.
struct Program {
    channel: Arc<Channel>,
    service: Thread,
    memory: ProgramMemory,
}

impl Program {
    fn attach(Offer { requests, notices, pools }: Offer, pieces: usize, helpers: usize) -> Self {
        let channel = Arc::new(Channel::new(requests, notices.closer(), ForkSafeSocket));
        let memory = ProgramMemory::new(pieces * PIECE);
        let pooled = PooledCopier::new(Some(pools), CopyThreads::with_helpers(helpers));
        let service = service::serve(channel.clone(), notices, pooled, |_| None).unwrap();
        Self { channel, service, memory }
    }

    fn download(&mut self) {
        let sink = self.memory.transfer(Role::Sink(None));
        let from = Region::linear(DeviceAddr(0), sink.bytes());
        self.channel.admit(NULL_STREAM).unwrap().download(sink, from);
    }

    /// Piece `n` of the upload is filled with `n`, counting from one.
    fn upload(&mut self) {
        self.memory.bytes().chunks_mut(PIECE).zip(1..).for_each(|(piece, n)| piece.fill(n));
        let source = self.memory.transfer(Role::Source);
        let to = Region::linear(DeviceAddr(0), source.bytes());
        self.channel.admit(NULL_STREAM).unwrap().upload(to, source, false);
    }

    /// Waits for the copy, and gives the byte that each piece of its memory is filled with.
    fn finish(mut self) -> Result<Vec<u8>, Error> {
        let outcome = self.channel.settle(&[END]);
        let pieces = self.memory.bytes().chunks(PIECE).map(fill_of).collect();
        self.channel.close();
        self.service.join();
        outcome.map(|()| pieces)
    }
}

/// No model switches threads in the midst of a copy, so its ends speak for a whole piece.
fn fill_of(piece: &[u8]) -> u8 {
    assert_eq!((piece.len(), piece[0]), (PIECE, piece[PIECE - 1]));
    piece[0]
}

fn transfer_of(request: Request) -> TransferId {
    match request {
        Request::Enqueue(_, Op::Download { transfer, .. } | Op::Upload { transfer, .. }) => {
            transfer
        }
        other => panic!("{other:?} starts no copy"),
    }
}

/// Receives more records on another thread. It notes whether one took the buffer that held `piece`.
fn receive_more(
    mut receiver: Receiver,
    piece: &Bulk,
    reused: &'static AtomicBool,
) -> loom::thread::JoinHandle<Receiver> {
    let watched = piece.as_ptr();
    loom::thread::spawn(move || {
        for _ in 0..2 {
            reused.fetch_or(receiver.receive(LATER, PIECE).as_ptr() == watched, Ordering::Relaxed);
        }
        receiver
    })
}

#[test]
fn a_record_takes_the_buffer_of_a_download_only_once_the_program_has_read_it() {
    static REUSED: AtomicBool = AtomicBool::new(false);
    explore(1, || {
        let (mut client, mut receiver, offer) = Client::new(2);
        let mut program = Program::attach(offer, 1, 0);
        program.download();
        let transfer = transfer_of(client.requests.next());
        let piece = receiver.receive(1, PIECE);
        let more = receive_more(receiver, &piece, &REUSED);
        client.notices.write(Notice::Store(transfer, piece));
        // The client lets go of a buffer only as it writes a later notice.
        client.notices.write(Notice::Settled(END));
        client.notices.write(Notice::Settled(END));
        assert_eq!(program.finish(), Ok(vec![1]));
        more.join().unwrap();
    });
    assert!(REUSED.load(Ordering::Relaxed), "no order used the buffer again");
}

#[test]
fn the_buffers_of_a_batch_are_released_only_once_every_copy_thread_is_done() {
    explore(1, || {
        let (mut client, mut receiver, offer) = Client::new(3);
        let mut program = Program::attach(offer, 2, 1);
        program.download();
        let transfer = transfer_of(client.requests.next());
        for byte in [1, 2] {
            client.notices.write(Notice::Store(transfer, receiver.receive(byte, PIECE)));
        }
        (0..2).for_each(|_| drop(receiver.receive(LATER, PIECE)));
        // The ring is full, so these are written only once the program has released the batch.
        client.notices.write(Notice::Settled(END));
        client.notices.write(Notice::Settled(END));
        (0..3).for_each(|_| drop(receiver.receive(LATER, PIECE)));
        assert_eq!(program.finish(), Ok(vec![1, 2]), "a wrong result");
    });
}

/// The client does not wait for a process that it has detached, so here the read and the reuse do
/// race. The process must then throw away what it has read.
#[test]
fn a_detached_program_never_takes_a_later_record_for_its_download() {
    static OUTCOMES: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];
    explore(1, || {
        allow_races_in_pools();
        let (mut client, mut receiver, offer) = Client::new(2);
        let mut program = Program::attach(offer, 1, 0);
        program.download();
        let transfer = transfer_of(client.requests.next());
        client.notices.write(Notice::Store(transfer, receiver.receive(1, PIECE)));
        client.notices.write(Notice::Settled(END));
        let _rest = client.detach();
        (0..2).for_each(|_| drop(receiver.receive(LATER, PIECE)));
        let outcome = program.finish();
        OUTCOMES[usize::from(outcome.is_ok())].store(true, Ordering::Relaxed);
        let is_lost = matches!(outcome, Err(Error::Failed(Failure::Link(_))));
        assert!(is_lost || outcome == Ok(vec![1]), "a wrong result: {outcome:?}");
    });
    assert!(OUTCOMES.iter().all(|it| it.load(Ordering::Relaxed)), "every order ended alike");
}

#[test]
fn the_program_fills_an_upload_buffer_again_only_once_its_piece_has_been_sent() {
    static REUSED: AtomicBool = AtomicBool::new(false);
    let model = |lets_others_go_first| {
        let (Client { mut requests, mut notices, session: _session }, _, offer) = Client::new(1);
        let mut program = Program::attach(offer, 2, 0);
        program.upload();
        let transfer = transfer_of(requests.next());
        let sender = loom::thread::spawn(move || {
            let [first, second] = [1, 2].map(|byte| {
                let Request::Piece(GPU, piece) = requests.next() else { panic!("no piece") };
                assert_eq!(fill_of(&piece), byte, "a wrong result");
                piece.as_ptr()
            });
            REUSED.fetch_or(first == second, Ordering::Relaxed);
            requests
        });
        notices.write(Notice::Fetch(GPU, transfer, PIECE as u32));
        if lets_others_go_first {
            (0..8).for_each(|_| loom::thread::yield_now());
        }
        notices.write(Notice::Fetch(GPU, transfer, PIECE as u32));
        let _requests = sender.join().unwrap();
        notices.write(Notice::Settled(END));
        assert_eq!(program.finish(), Ok(vec![1, 2]), "a wrong result");
    };
    // One preemption does not get the first piece all the way to the sender and back.
    explore(1, move || model(false));
    explore(1, move || model(true));
    assert!(REUSED.load(Ordering::Relaxed), "no order used the buffer again");
}

#[test]
fn a_buffer_that_is_handed_back_too_soon_is_caught() {
    let flaw = "lends without holding";
    let test = "a_record_takes_the_buffer_of_a_download_only_once_the_program_has_read_it";
    assert_caught(test, flaw, "Causality violation");
    let test = "the_buffers_of_a_batch_are_released_only_once_every_copy_thread_is_done";
    assert_caught(test, flaw, "a wrong result");
    let test = "the_program_fills_an_upload_buffer_again_only_once_its_piece_has_been_sent";
    assert_caught(test, flaw, "a wrong result");
}
