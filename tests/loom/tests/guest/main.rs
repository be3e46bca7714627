//! The guest's link and its service thread, on the shipped rings, with the test as their client.

// The models reach only part of the shipped files.
#![allow(dead_code)]

extern crate self as evenbeat_ipc;

#[path = "../../../../guest/session/src/link.rs"]
mod link;
#[path = "../../../../guest/session/src/service.rs"]
mod service;
#[path = "../../../../guest/session/src/spares.rs"]
mod spares;
mod surroundings;

use std::sync::Arc;

use evenbeat_core::device::{DeviceAddr, GpuId, Region};
use evenbeat_core::failure::Failure;
use evenbeat_core::order::NULL_STREAM;
use evenbeat_core::program::{Notice, Op, Point, Request};
use evenbeat_loom::{
    Closer, Consumer, Producer, SharedBytes, assert_caught, ends, explore, receive, send, sync,
};
use loom::thread::JoinHandle;

use self::link::Link;
use self::surroundings::{Error, fork, lock, module, shelved, thread, transfer, wait_for_close};

/// The client's ends of the rings.
struct Client {
    requests: Consumer,
    notices: Producer,
}

impl Client {
    /// Each ring has room for this many messages.
    fn attach(room: usize) -> (Self, Arc<Link>, thread::Thread) {
        let (to_client, requests) = ends(room, 32);
        let (notices, from_client) = ends(room, 32);
        let link = Arc::new(Link::new(to_client, from_client.closer(), fork::Unshared));
        let service = service::serve(link.clone(), from_client, shelved::Mover, |_| None).unwrap();
        (Self { requests, notices }, link, service)
    }

    fn hear(&mut self) -> Request {
        receive(&mut self.requests)
    }

    fn tell(&mut self, notice: &Notice) {
        send(&mut self.notices, notice);
    }
}

fn program<T: 'static>(link: &Arc<Link>, run: impl FnOnce(&Link) -> T + 'static) -> JoinHandle<T> {
    let link = link.clone();
    loom::thread::spawn(move || run(&link))
}

/// Submits an operation that bears a mark, and waits for it.
fn work(link: &Link, mark: u64) -> Result<u64, Error> {
    let point = link.admit(NULL_STREAM)?.append(Op::Free(DeviceAddr(mark)));
    link.settle(&[point]).map(|()| point.count)
}

fn settled(count: u64) -> Notice {
    Notice::Settled(Point { stream: NULL_STREAM, count })
}

#[test]
fn two_threads_submit_in_the_order_of_their_points_and_both_are_woken() {
    explore(1, || {
        let (mut client, link, service) = Client::attach(1);
        let threads = [1, 2].map(|mark| program(&link, move |link| work(link, mark)));
        let heard = [client.hear(), client.hear()];
        client.tell(&settled(2));
        for (thread, mark) in threads.into_iter().zip(1..) {
            let count = thread.join().unwrap().unwrap();
            let sent = Request::Enqueue(NULL_STREAM, Op::Free(DeviceAddr(mark)));
            assert_eq!(heard[count as usize - 1], sent);
        }
        link.close();
        service.join().unwrap();
    });
}

#[test]
fn an_answer_finds_its_question_however_soon_it_comes() {
    explore(2, || {
        let (mut client, link, service) = Client::attach(1);
        let asker = program(&link, |link| link.ask(|asked| Request::FreeBytes(asked, GpuId(0))));
        let Request::FreeBytes(question, _) = client.hear() else { panic!("another request") };
        client.tell(&Notice::FreeBytes(question, 7));
        assert_eq!(asker.join().unwrap(), Ok(Notice::FreeBytes(question, 7)));
        drop(client);
        service.join().unwrap();
    });
}

/// The second thread finds the ring full, and waits for room with the state locked.
#[test]
fn a_client_that_goes_fails_every_thread_wherever_it_waits() {
    explore(1, || {
        let (client, link, service) = Client::attach(1);
        let threads = [1, 2].map(|mark| program(&link, move |link| work(link, mark)));
        drop(client);
        for thread in threads {
            assert!(matches!(thread.join().unwrap(), Err(Error::Failed(Failure::Link(_)))));
        }
        service.join().unwrap();
    });
}

/// Whether it ends well or not, the service thread is done with the program's memory by then.
#[test]
fn a_wait_that_races_with_a_shutdown_returns_only_once_its_memory_is_its_own() {
    explore(1, || {
        let (mut client, link, service) = Client::attach(2);
        let reader = program(&link, |link| {
            let (sink, memory) = transfer::Transfer::sink();
            let point = link.admit(NULL_STREAM)?.download(sink, Region::linear(DeviceAddr(0), 1));
            let outcome = link.settle(&[point]);
            let byte = memory.take();
            outcome.map(|()| byte)
        });
        let Request::Enqueue(_, Op::Download { transfer, .. }) = client.hear() else {
            panic!("another request")
        };
        program(&link, Link::close);
        client.tell(&Notice::Store(transfer, vec![9].into()));
        client.tell(&settled(1));
        assert!(matches!(reader.join().unwrap(), Ok(9) | Err(Error::Failed(Failure::Link(_)))));
        service.join().unwrap();
    });
}

#[test]
fn waking_too_few_threads_is_caught() {
    let test = "two_threads_submit_in_the_order_of_their_points_and_both_are_woken";
    assert_caught(test, "wakes one", "deadlock");
}
