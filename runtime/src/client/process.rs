//! The three threads that serve one process of the program.
//!
//! One reads its ring of requests, and one writes its ring of notices. The third watches its
//! socket, and closes both rings once it has gone.

use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use evenbeat_core::bulk::Slab;
use evenbeat_core::client::{ProcessId, RunId};
use evenbeat_core::codec;
use evenbeat_core::limits::{MESSAGE_BYTES, PIECE_BYTES, PROCESSES};
use evenbeat_core::program::{HEAD_BYTES, Notice, Request};
use evenbeat_core::schedule::DEFAULT_CEILING;
use evenbeat_ipc::{Attachment, Closed, Consumer, Producer, SharedBytes, wait_for_close};

use super::buffers::{PendingUploads, ProcessBuffers};
use super::files::FileReader;
use super::shared::Shared;
use super::sync::{UnixStream, poll_wait};
use crate::spawn;

/// The least time for which the ring of requests is polled before its reader sleeps. It is longer
/// than PyTorch takes from one launch to the next.
const LEAST_POLL: Duration = Duration::from_micros(200);
/// The sleep between two polls. Each wake takes several microseconds in a virtual machine, so this
/// costs over half a core while requests keep coming.
const QUICK_POLL: Duration = Duration::from_micros(10);
/// The same up to the default rate, where a client is to take at most one core.
const FRUGAL_POLL: Duration = Duration::from_micros(60);

/// `is_program` says that it is the program's own process.
pub(super) fn serve(
    shared: &Arc<Shared>,
    socket: UnixStream,
    run: RunId,
    is_program: bool,
) -> io::Result<()> {
    let process = shared.update(|client| {
        let process = client.attach_to(run)?;
        is_program.then(|| client.follow(process));
        Some(process)
    });
    let process = process
        .ok_or_else(|| io::Error::other(format!("a session has at most {PROCESSES} processes")))?;
    start(shared, process, socket).inspect_err(|_| detach(shared, process))
}

fn start(shared: &Arc<Shared>, process: ProcessId, socket: UnixStream) -> io::Result<()> {
    let (Attachment { producer, consumer, socket, .. }, mut buffers, pending) =
        shared.buffers.offer(socket)?;
    let watched = socket.try_clone()?;
    let closers = [producer.closer(), consumer.closer()];
    spawn("watch", move || {
        wait_for_close(&watched);
        closers.iter().for_each(|closer| closer.close());
    })?;
    let for_notices = Arc::clone(shared);
    let for_requests = Arc::clone(shared);
    spawn("notices", move || {
        write_notices(&for_notices, process, producer, &mut buffers);
        for_notices.buffers.take_back(buffers);
    })?;
    spawn("requests", move || {
        read_requests(&for_requests, process, consumer, pending);
        detach(&for_requests, process);
        let _ = socket.shutdown(Shutdown::Both);
    })
}

fn read_requests(shared: &Shared, process: ProcessId, mut ring: Consumer, pending: PendingUploads) {
    // Waking this thread would cost a program more than all the rest of a launch.
    let poll_budget = shared.params.schedule.spin_budget().max(LEAST_POLL);
    let is_frugal = shared.params.ceiling().up <= DEFAULT_CEILING;
    let interval = if is_frugal { FRUGAL_POLL } else { QUICK_POLL };
    let mut slab = Slab::default();
    let mut files = FileReader::default();
    while let Some(request) = read_request(&mut ring, &mut slab, &pending) {
        match request {
            Request::Files(paths) => {
                files.read(shared, Some(process), &paths, || !ring.is_closed())
            }
            _ => shared.update(|client| client.request(process, request)),
        }
        poll_wait(poll_budget, interval, || ring.is_ready());
    }
}

/// Waits for the next request. There is none once the ring has closed or held nonsense.
pub(super) fn read_request(
    ring: &mut Consumer,
    slab: &mut Slab,
    pending: &PendingUploads,
) -> Option<Request> {
    let message = ring.peek(None).ok()??;
    // The process could change the message as it is parsed, so only a copy is parsed. For a piece,
    // code or a launch that is no extra work: their bytes must be copied anyway, and stay in this copy.
    let mut copy = |bytes: SharedBytes<'_>| slab.copy_with(bytes.len(), |to| bytes.append_to(to));
    let request = match Request::piece_in(message.read_prefix(&mut [0; HEAD_BYTES])) {
        Some((gpu, range)) => Request::Piece(gpu, copy(message.get(range)?).into()),
        None => pending.resolve(Request::decode(&copy(message)).ok()?),
    };
    ring.pop();
    Some(request)
}

fn write_notices(
    shared: &Shared,
    process: ProcessId,
    mut ring: Producer,
    buffers: &mut ProcessBuffers,
) {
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
        if write_notice(&mut ring, buffers, notice).is_err() {
            return;
        }
    }
}

/// Writes a notice, and waits for room if it must.
pub(super) fn write_notice(
    ring: &mut Producer,
    buffers: &mut ProcessBuffers,
    notice: Notice,
) -> Result<(), Closed> {
    let notice = buffers.redirect(notice, ring)?;
    let len = codec::encoded_len(&notice);
    if len <= MESSAGE_BYTES {
        return write(ring, &notice, len);
    }
    for (index, bytes) in codec::encode(&notice).chunks(PIECE_BYTES).enumerate() {
        let part = Notice::Part(bytes.to_vec().into(), (index + 1) * PIECE_BYTES >= len);
        write(ring, &part, codec::encoded_len(&part))?;
    }
    Ok(())
}

fn write(ring: &mut Producer, notice: &Notice, len: usize) -> Result<(), Closed> {
    codec::encode_to(notice, ring.reserve(len, None)?.ok_or(Closed)?);
    ring.commit(len);
    Ok(())
}

fn detach(shared: &Shared, process: ProcessId) {
    shared.update(|client| client.detach(process));
    shared.notices.notify_all();
}
