//! The guest's channel and its service thread, on the shipped rings, with the test as their client.

// The models reach only part of the shipped files.
#![allow(dead_code, unused_imports)]

extern crate self as evenbeat_ipc;

#[path = "../../../../guest/session/src/access.rs"]
mod access;
#[path = "../../../../guest/session/src/channel/mod.rs"]
mod channel;
#[path = "../../../../guest/session/src/error.rs"]
mod error;
mod memory;
mod os;
mod trace;

use std::sync::Arc;

use evenbeat_core::device::{DeviceAddr, GpuId, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::order::NULL_STREAM;
use evenbeat_core::program::{Notice, Op, Point, Request};
use evenbeat_loom::{
    Closer, Consumer, Pools, Producer, SharedBytes, SharedBytesMut, assert_caught, ends, explore,
    receive, send, sync, wait_for_close,
};
use loom::thread::JoinHandle;

use self::channel::{Channel, CopyThreads, PooledCopier, Role, service};
use self::error::Error;
use self::memory::ProgramMemory;
use self::os::fork::ForkSafeSocket;
use self::os::thread::Thread;

/// The client's ends of the rings.
struct Client {
    requests: Consumer,
    notices: Producer,
}

impl Client {
    /// Each ring has room for this many messages.
    fn attach(room: usize) -> (Self, Arc<Channel>, Thread) {
        let (to_client, requests) = ends(room, 32);
        let (notices, from_client) = ends(room, 32);
        let channel = Arc::new(Channel::new(to_client, from_client.closer(), ForkSafeSocket));
        let pooled = PooledCopier::new(None, CopyThreads::with_helpers(0));
        let service = service::serve(channel.clone(), from_client, pooled, |_| None).unwrap();
        (Self { requests, notices }, channel, service)
    }

    fn hear(&mut self) -> Request {
        receive(&mut self.requests)
    }

    fn tell(&mut self, notice: &Notice) {
        send(&mut self.notices, notice);
    }
}

fn program<T: 'static>(
    channel: &Arc<Channel>,
    run: impl FnOnce(&Channel) -> T + 'static,
) -> JoinHandle<T> {
    let channel = channel.clone();
    loom::thread::spawn(move || run(&channel))
}

/// Submits an operation that bears a mark, and waits for it.
fn work(channel: &Channel, mark: u64) -> Result<u64, Error> {
    let point = channel.admit(NULL_STREAM)?.append(Op::Free(DeviceAddr(mark)));
    channel.settle(&[point]).map(|()| point.count)
}

fn settled(count: u64) -> Notice {
    Notice::Settled(Point { stream: NULL_STREAM, count })
}

#[test]
fn two_threads_submit_in_the_order_of_their_points_and_both_are_woken() {
    explore(1, || {
        let (mut client, channel, service) = Client::attach(1);
        let threads = [1, 2].map(|mark| program(&channel, move |channel| work(channel, mark)));
        let heard = [client.hear(), client.hear()];
        client.tell(&settled(2));
        for (thread, mark) in threads.into_iter().zip(1..) {
            let count = thread.join().unwrap().unwrap();
            let sent = Request::Enqueue(NULL_STREAM, Op::Free(DeviceAddr(mark)));
            assert_eq!(heard[count as usize - 1], sent);
        }
        channel.close();
        service.join();
    });
}

#[test]
fn an_answer_finds_its_question_however_soon_it_comes() {
    explore(2, || {
        let (mut client, channel, service) = Client::attach(1);
        let asker =
            program(&channel, |channel| channel.ask(|asked| Request::FreeBytes(asked, GpuId(0))));
        let Request::FreeBytes(question, _) = client.hear() else { panic!("another request") };
        client.tell(&Notice::FreeBytes(question, 7));
        assert_eq!(asker.join().unwrap(), Ok(Notice::FreeBytes(question, 7)));
        drop(client);
        service.join();
    });
}

/// The second thread finds the ring full, and waits for room with the state locked.
#[test]
fn a_client_that_goes_fails_every_thread_wherever_it_waits() {
    explore(1, || {
        let (client, channel, service) = Client::attach(1);
        let threads = [1, 2].map(|mark| program(&channel, move |channel| work(channel, mark)));
        drop(client);
        for thread in threads {
            assert!(matches!(thread.join().unwrap(), Err(Error::Failed(Failure::Link(_)))));
        }
        service.join();
    });
}

/// Whether it ends well or not, the service thread is done with the program's memory by then.
#[test]
fn a_wait_that_races_with_a_shutdown_returns_only_once_its_memory_is_its_own() {
    explore(1, || {
        let (mut client, channel, service) = Client::attach(2);
        let reader = program(&channel, |channel| {
            let mut memory = ProgramMemory::new(1);
            let sink = memory.transfer(Role::Sink(None));
            let point =
                channel.admit(NULL_STREAM)?.download(sink, Region::linear(DeviceAddr(0), 1));
            let outcome = channel.settle(&[point]);
            let byte = memory.bytes()[0];
            // The memory must outlive the service thread for loom to see a late write.
            Ok::<_, Error>((outcome.map(|()| byte), memory))
        });
        let Request::Enqueue(_, Op::Download { transfer, .. }) = client.hear() else {
            panic!("another request")
        };
        program(&channel, Channel::close);
        client.tell(&Notice::Store(transfer, vec![9].into()));
        client.tell(&settled(1));
        let (outcome, _memory) = reader.join().unwrap().unwrap();
        assert!(matches!(outcome, Ok(9) | Err(Error::Failed(Failure::Link(_)))));
        service.join();
    });
}

#[test]
fn waking_too_few_threads_is_caught() {
    let test = "two_threads_submit_in_the_order_of_their_points_and_both_are_woken";
    assert_caught(test, "wakes one", "deadlock");
}
