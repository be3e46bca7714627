//! The threads that serve one process of the program, through its two rings.

use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use evenbeat_core::bulk::Slab;
use evenbeat_core::client::{Client, ProcessId};
use evenbeat_core::codec;
use evenbeat_core::limits::PROCESSES;
use evenbeat_core::program::Request;
use evenbeat_ipc::{Attachment, Consumer, Producer, wait_for_close};

use super::shared::Shared;
use super::shelves::{Asked, Shelver};
use super::sync::{UnixStream, doze};
use crate::spawn;

/// Longer than PyTorch takes from one launch to the next.
const LEAST_PATIENCE: Duration = Duration::from_micros(200);

pub(super) fn serve(shared: &Arc<Shared>, socket: UnixStream) -> io::Result<()> {
    serve_as(shared, socket, Client::attach)
}

/// The same, for the program's own process.
pub(super) fn serve_program(shared: &Arc<Shared>, socket: UnixStream) -> io::Result<()> {
    serve_as(shared, socket, |client| client.attach().inspect(|&process| client.follow(process)))
}

fn serve_as(
    shared: &Arc<Shared>,
    socket: UnixStream,
    attach: fn(&mut Client) -> Option<ProcessId>,
) -> io::Result<()> {
    let process = shared.update(attach);
    let process = process
        .ok_or_else(|| io::Error::other(format!("a session has at most {PROCESSES} processes")))?;
    start(shared, process, socket).inspect_err(|_| detach(shared, process))
}

fn start(shared: &Arc<Shared>, process: ProcessId, socket: UnixStream) -> io::Result<()> {
    let (Attachment { producer, consumer, socket, .. }, mut shelver, asked) =
        shared.shelves.offer(socket)?;
    let watched = socket.try_clone()?;
    let closers = [producer.closer(), consumer.closer()];
    spawn("watch", move || {
        wait_for_close(&watched);
        closers.iter().for_each(|closer| closer.close());
    })?;
    let for_notices = Arc::clone(shared);
    let for_requests = Arc::clone(shared);
    spawn("notices", move || {
        write_notices(&for_notices, process, producer, &mut shelver);
        for_notices.shelves.take_back(shelver);
    })?;
    spawn("requests", move || {
        read_requests(&for_requests, process, consumer, asked);
        detach(&for_requests, process);
        let _ = socket.shutdown(Shutdown::Both);
    })
}

fn read_requests(shared: &Shared, process: ProcessId, mut ring: Consumer, asked: Asked) {
    // Waking this thread would cost a program more than all the rest of a launch.
    let patience = shared.params.schedule.spin_budget().max(LEAST_PATIENCE);
    let mut slab = Slab::default();
    while let Ok(Some(message)) = ring.peek(None) {
        let request = match Request::decode(message, &mut slab) {
            Ok(Request::Fetched) => asked.try_recv().unwrap_or(Request::Fetched),
            Ok(request) => request,
            Err(_) => return,
        };
        ring.pop();
        shared.update(|client| client.request(process, request));
        doze(patience, || ring.is_ready());
    }
}

fn write_notices(shared: &Shared, process: ProcessId, mut ring: Producer, shelver: &mut Shelver) {
    loop {
        let mut client = shared.client.lock();
        let notice = loop {
            match client.notice(process) {
                Some(notice) => break notice,
                None if client.is_attached(process) => shared.notices.wait(&mut client),
                None => return,
            }
        };
        // Taking a download can give the server credit.
        shared.wake(&client);
        drop(client);
        let Ok(notice) = shelver.shelve(notice, &ring) else { return };
        let len = codec::encoded_len(&notice);
        let Ok(Some(room)) = ring.reserve(len, None) else { return };
        codec::encode_into(&notice, room);
        ring.commit(len);
    }
}

fn detach(shared: &Shared, process: ProcessId) {
    shared.update(|client| client.detach(process));
    shared.notices.notify_all();
}
