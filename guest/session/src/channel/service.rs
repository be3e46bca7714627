//! The threads that serve the client while the program does other things.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use evenbeat_core::codec;
use evenbeat_core::failure::{Failure, Violation};
use evenbeat_core::limits::{PIECE_BYTES, TABLE_BYTES};
use evenbeat_core::program::{HEAD_BYTES, Notice};
use evenbeat_ipc::{Consumer, SharedBytes, wait_for_close};

use super::host_function::{abandon_calls, start_call};
use super::loaded::Loaded;
use super::pooled::PooledCopier;
use super::printer::Printer;
use super::requests::Channel;
use crate::error::{Error, gone};
use crate::os::say;
use crate::os::thread::{Thread, spawn};

/// How long host functions have to hear of a failure before the program's own threads do.
const HEAD_START: Duration = Duration::from_millis(250);

/// Closes the rings once the client has gone, which a killed one cannot do itself.
pub(crate) fn watch(channel: Arc<Channel>) -> io::Result<()> {
    let watch = move || {
        if let Ok(socket) = channel.socket.get() {
            wait_for_close(socket);
        }
        channel.close();
    };
    spawn(c"evenbeat-watch", watch).map(drop)
}

/// Starts the service thread, which handles notices until the session fails or the channel is
/// closed. `explain` may have more to tell the user about that failure.
pub(crate) fn serve(
    channel: Arc<Channel>,
    mut notices: Consumer,
    mut pooled: PooledCopier,
    explain: impl FnOnce(&Failure) -> Option<String> + Send + 'static,
) -> io::Result<Thread> {
    spawn(c"evenbeat-serve", move || {
        let mut printer = Printer::default();
        let serve = AssertUnwindSafe(|| {
            loop {
                if let Err(failure) = handle_next(&channel, &mut notices, &mut pooled, &mut printer)
                {
                    return failure;
                }
            }
        });
        let failure =
            catch_unwind(serve).unwrap_or_else(|_| Failure::from(Violation::GuestPanicked));
        drop(pooled);
        printer.finish();
        explain(&failure).inspect(|words| say(words));
        channel.close();
        // Once a wait of the program's has failed, the program may free what a host function uses.
        // So host functions hear first. But one may be waiting for the program, hence the time
        // limit.
        let _ = abandon_calls(&channel, &failure).recv_timeout(HEAD_START);
        channel.update(|state| {
            state.failure = Some(failure.clone());
            state.transfers.clear();
        });
        abandon_calls(&channel, &failure);
    })
}

/// Waits for a notice that carries no bulk data.
pub(crate) fn next(notices: &mut Consumer) -> Result<Notice, Failure> {
    let notice = codec::decode(&peek(notices)?.to_vec());
    notices.pop();
    notice
}

fn peek(notices: &mut Consumer) -> Result<SharedBytes<'_>, Failure> {
    notices.peek(None).ok().flatten().ok_or_else(gone)
}

/// Handles the next notice. Bulk data goes from the ring straight to the program's memory.
fn handle_next(
    channel: &Arc<Channel>,
    notices: &mut Consumer,
    pooled: &mut PooledCopier,
    printer: &mut Printer,
) -> Result<(), Failure> {
    let message = peek(notices)?;
    // The client could change the message as it is parsed, so only a copy is.
    let mut head = [0; HEAD_BYTES];
    let head = message.read_prefix(&mut head);
    if let Some((id, range)) = Notice::store_in(head) {
        let bytes = message.get(range).ok_or_else(|| Failure::from(Violation::UnexpectedPiece))?;
        return channel.advance(id, |sink| sink.write(bytes)).map(|()| notices.pop());
    }
    let is_short = head.len() == message.len();
    let notice = if is_short { codec::decode(head) } else { codec::decode(&message.to_vec()) }?;
    if let Notice::FetchTo(..) | Notice::StoreFrom(..) = notice {
        return pooled.take(channel, notices);
    }
    notices.pop();
    match whole(notice, notices)? {
        Notice::Printed(messages) => printer.print(messages),
        notice @ (Notice::Settled(_) | Notice::Call(_)) if !printer.is_idle() => {
            let channel = channel.clone();
            // The service thread then finds the client gone.
            printer.then(move || handle(&channel, notice).unwrap_or_else(|_| channel.close()));
            Ok(())
        }
        notice => handle(channel, notice),
    }
}

/// Reads the rest of a notice that comes in parts.
fn whole(mut notice: Notice, notices: &mut Consumer) -> Result<Notice, Failure> {
    let mut bytes = Vec::new();
    while let Notice::Part(part, is_last) = notice {
        if bytes.len() + part.len() > TABLE_BYTES {
            return Err(Violation::MessageTooLong.into());
        }
        bytes.extend_from_slice(&part);
        if is_last {
            return codec::decode(&bytes);
        }
        notice = next(notices)?;
    }
    if bytes.is_empty() { Ok(notice) } else { Err(Violation::MalformedMessage.into()) }
}

fn handle(channel: &Arc<Channel>, notice: Notice) -> Result<(), Failure> {
    match notice {
        Notice::Settled(point) => {
            channel.trace.settled(point);
            channel
                .update(|state| state.order.settle(point, &mut |request| channel.send(&request)));
        }
        Notice::Stamped(point, timer) => channel.update(|state| state.order.stamp(point, timer)),
        Notice::Fetch(_, _, len) if len as usize > PIECE_BYTES => {
            return Err(Violation::UnexpectedFetch.into());
        }
        Notice::Fetch(gpu, id, len) => {
            channel.advance(id, |source| channel.send_piece(gpu, source, len as usize))?;
        }
        Notice::Store(..)
        | Notice::FetchTo(..)
        | Notice::StoreFrom(..)
        | Notice::Part(..)
        | Notice::Printed(_) => {
            return Err(Violation::UnexpectedPiece.into());
        }
        Notice::Call(point) => start_call(channel, point)?,
        Notice::Allocated(question, _)
        | Notice::FreeBytes(question, _)
        | Notice::Mapped(question, _)
        | Notice::Status(question, _)
        | Notice::Shared(question, _)
        | Notice::Reserved(question, _) => {
            channel.update(|state| state.answers.insert(question, notice));
        }
        Notice::Loaded(question, result) => {
            let result = result.map(|(id, info)| Arc::new(Loaded::new(id, info)));
            channel.trace.loaded(question, result.as_ref().ok());
            let result = result.map_err(Error::Refused);
            let load = channel.update(|state| state.loads.remove(&question)?.set(result).ok());
            load.ok_or_else(|| Failure::from(Violation::UnexpectedModule))?;
        }
        Notice::Member(member, news) => {
            channel.update(|state| _ = state.members.entry(member).and_modify(|it| it.hear(news)));
        }
        Notice::Attached(..) => return Err(Violation::UnexpectedGreeting.into()),
        Notice::Failed(failure) => {
            channel.close();
            return Err(failure);
        }
    }
    Ok(())
}
