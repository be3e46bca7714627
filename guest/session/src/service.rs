//! The threads that serve the client while the program does other things.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use evenbeat_core::codec;
use evenbeat_core::failure::Failure;
use evenbeat_core::limits::PIECE_BYTES;
use evenbeat_core::program::{HEAD_BYTES, Notice, Point, Request, TransferId};
use evenbeat_ipc::{Consumer, SharedBytes, wait_for_close};

use crate::link::Link;
use crate::module::Loaded;
use crate::shelved::Mover;
use crate::thread::{Thread, spawn};
use crate::transfer::Transfer;

/// How long host functions have to hear of a failure before the program's own threads do.
const HEAD_START: Duration = Duration::from_millis(250);

thread_local! {
    static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is running a host function, and so must not wait for that stream.
pub fn in_host_function() -> bool {
    IN_HOST_FUNCTION.get()
}

/// Closes the rings once the client has gone, which a killed one cannot do itself.
pub(crate) fn watch(link: Arc<Link>) -> io::Result<()> {
    let watch = move || {
        if let Ok(socket) = link.socket.get() {
            wait_for_close(socket);
        }
        link.close();
    };
    spawn(c"evenbeat-watch", watch).map(drop)
}

/// Handles notices until the session fails or the link is closed. `explain` may have more to tell the
/// user about that.
pub(crate) fn serve(
    link: Arc<Link>,
    mut notices: Consumer,
    mut mover: Mover,
    explain: impl FnOnce(&Failure) -> Option<String> + Send + 'static,
) -> io::Result<Thread> {
    spawn(c"evenbeat-serve", move || {
        let serve = AssertUnwindSafe(|| {
            loop {
                if let Err(failure) = take(&link, &mut notices, &mut mover) {
                    return failure;
                }
            }
        });
        let failure = catch_unwind(serve)
            .unwrap_or_else(|_| Failure::Protocol("the guest library panicked".into()));
        drop(mover);
        explain(&failure).inspect(|words| say(words));
        link.close();
        // A wait that ends may free what a host function uses, so those go first. But one of them
        // may be waiting for the program.
        let _ = abandon_calls(&link, &failure).recv_timeout(HEAD_START);
        link.update(|state| {
            state.failure = Some(failure.clone());
            state.transfers.clear();
        });
        abandon_calls(&link, &failure);
    })
}

pub(crate) fn next(notices: &mut Consumer) -> Result<Notice, Failure> {
    let notice = codec::decode(&peek(notices)?.to_vec());
    notices.pop();
    notice
}

fn peek(notices: &mut Consumer) -> Result<SharedBytes<'_>, Failure> {
    notices.peek(None).ok().flatten().ok_or_else(gone)
}

pub(crate) fn gone() -> Failure {
    Failure::Link("the session's client has gone".into())
}

/// Handles the next notice. Bulk data goes from the ring straight to its place.
fn take(link: &Arc<Link>, notices: &mut Consumer, mover: &mut Mover) -> Result<(), Failure> {
    let message = peek(notices)?;
    let mut head = [0; HEAD_BYTES];
    let head = message.read_prefix(&mut head);
    if let Some((id, range)) = Notice::store_in(head) {
        let bytes = message.get(range).ok_or_else(|| unexpected("piece"))?;
        return advance(link, id, |sink| sink.write(bytes)).map(|()| notices.pop());
    }
    let is_short = head.len() == message.len();
    let notice = if is_short { codec::decode(head) } else { codec::decode(&message.to_vec()) }?;
    if let Notice::FetchTo(..) | Notice::StoreFrom(..) = notice {
        return mover.take(link, notices);
    }
    notices.pop();
    handle(link, notice)
}

fn handle(link: &Arc<Link>, notice: Notice) -> Result<(), Failure> {
    match notice {
        Notice::Settled(point) => {
            link.update(|state| state.order.settle(point, &mut |request| link.send(&request)));
        }
        Notice::Stamped(point, timer) => link.update(|state| state.order.stamp(point, timer)),
        Notice::Fetch(_, _, len) if len as usize > PIECE_BYTES => return Err(unexpected("fetch")),
        Notice::Fetch(gpu, id, len) => {
            advance(link, id, |source| link.send_piece(gpu, source, len as usize))?;
        }
        Notice::Store(..) | Notice::FetchTo(..) | Notice::StoreFrom(..) => {
            return Err(unexpected("piece"));
        }
        Notice::Call(point) => call(link, point)?,
        Notice::Allocated(question, _)
        | Notice::FreeBytes(question, _)
        | Notice::Mapped(question, _)
        | Notice::Reserved(question, _) => {
            link.update(|state| state.answers.insert(question, notice));
        }
        Notice::Loaded(question, result) => {
            let result = result.map(|(id, info)| Arc::new(Loaded::new(id, info)));
            let load = link.update(|state| state.loads.remove(&question)?.set(result).ok());
            load.ok_or_else(|| unexpected("module"))?;
        }
        Notice::Attached(..) => return Err(unexpected("greeting")),
        Notice::Failed(failure) => {
            link.close();
            return Err(failure);
        }
    }
    Ok(())
}

/// Moves some bytes, with the transfer taken out of the state so that the program is not held up.
pub(crate) fn advance(
    link: &Link,
    id: TransferId,
    step: impl FnOnce(&mut Transfer) -> Option<()>,
) -> Result<(), Failure> {
    let transfer = link.state().ok().and_then(|mut state| state.transfers.remove(&id));
    let mut transfer = transfer.ok_or_else(|| unexpected("transfer"))?;
    step(&mut transfer).ok_or_else(|| unexpected("piece"))?;
    if transfer.left() == 0 {
        link.update(|state| state.retire(transfer));
    } else if let Ok(mut state) = link.state() {
        state.transfers.insert(id, transfer);
    }
    Ok(())
}

/// Each call has a thread, so one that blocks holds only its own stream. A stream has at most one.
fn call(link: &Arc<Link>, point: Point) -> Result<(), Failure> {
    let function = link.update(|state| state.calls.get_mut(&point)?.take());
    let function = function.ok_or_else(|| unexpected("call"))?;
    let link = link.clone();
    let run = move || {
        IN_HOST_FUNCTION.set(true);
        // The panic has been printed, and must not leave the stream held for good.
        let _ = catch_unwind(AssertUnwindSafe(|| function(Ok(()))));
        if link.socket.get().is_ok() {
            link.update(|state| state.calls.remove(&point));
            link.send(&Request::Returned(point.stream));
        }
    };
    spawn(c"evenbeat-call", run)
        .map(drop)
        .map_err(|error| Failure::Launch(format!("no thread for a host function: {error}")))
}

/// Gives a failure to the host functions that have yet to start, in each stream's order. The
/// channel closes when all have returned.
fn abandon_calls(link: &Arc<Link>, failure: &Failure) -> mpsc::Receiver<()> {
    let (unfinished, finished) = mpsc::channel();
    let calls: BTreeMap<_, _> = link.update(|state| {
        let waiting = state.calls.extract_if(|_, function| function.is_some());
        waiting.filter_map(|(point, function)| Some((point, function?))).collect()
    });
    if !calls.is_empty() {
        let link = link.clone();
        let failure = failure.clone();
        let _ = spawn(c"evenbeat-call", move || {
            IN_HOST_FUNCTION.set(true);
            for (point, function) in calls {
                link.wait_for_call(point.stream);
                function(Err(failure.clone().into()));
            }
            drop(unfinished);
        });
    }
    finished
}

/// Tells the user something that no error code can.
pub(crate) fn say(words: &str) {
    let _ = io::stderr().write_all(format!("evenbeat: {words}\n").as_bytes());
}

pub(crate) fn unexpected(what: &str) -> Failure {
    Failure::Protocol(format!("the client named an unexpected {what}"))
}
