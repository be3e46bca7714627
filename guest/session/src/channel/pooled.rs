//! Copies the pieces of a transfer that travel in shared buffers.
//!
//! All the waiting pieces of one transfer are copied as a batch. So the further the service thread
//! falls behind, the more the [`CopyThreads`] can help it.

use std::ptr::NonNull;

use evenbeat_core::codec;
use evenbeat_core::device::Direction;
use evenbeat_core::failure::{Failure, Violation};
use evenbeat_core::program::{HEAD_BYTES, Notice, PoolRange, Request, TransferId};
use evenbeat_ipc::{Consumer, Pools, SharedBytes, SharedBytesMut};

use super::copy_threads::{CopyThreads, Job};
use super::requests::Channel;
use super::transfer::Transfer;
use crate::error::gone;

/// The most pieces in a batch. The client hears of none of them before all are done.
const BATCH: usize = 6;

pub(crate) struct PooledCopier {
    pools: Option<Pools>,
    threads: CopyThreads,
}

/// What a notice about a piece in a shared buffer says.
struct Piece {
    transfer: TransferId,
    direction: Direction,
    range: PoolRange,
}

impl PooledCopier {
    pub(crate) fn new(pools: Option<Pools>, threads: CopyThreads) -> Self {
        Self { pools, threads }
    }

    /// Handles the notice at the front of the ring, which names a shared buffer, along with those
    /// right behind it that are about the same transfer.
    pub(super) fn take(
        &mut self,
        channel: &Channel,
        notices: &mut Consumer,
    ) -> Result<(), Failure> {
        let (Some(Pools { up, down }), Some(Piece { transfer, direction, .. })) =
            (&self.pools, front(notices))
        else {
            return Err(Violation::UnexpectedBufferPool.into());
        };
        let is_in_batch = |next: &Piece| next.transfer == transfer && next.direction == direction;
        let mut pieces = [NonNull::from(&[][..]); BATCH];
        let mut count = 0;
        while count < BATCH
            && let Some(Piece { range, .. }) = front(notices).filter(is_in_batch)
        {
            let memory = match direction {
                Direction::Up => {
                    up.range(range.offset, range.len).map(|it| it.as_shared().as_raw())
                }
                Direction::Down => down.range(range.offset, range.len).map(SharedBytes::as_raw),
            };
            pieces[count] = memory.ok_or_else(|| Failure::from(Violation::UnexpectedBuffer))?;
            count += 1;
            notices.pass();
        }
        // SAFETY: the pieces lie in the pool for their direction, which stays mapped.
        channel.advance(transfer, |transfer| unsafe {
            copy(&mut self.threads, transfer, direction, &pieces[..count])
        })?;
        // The client holds a download's buffer until we release its notice, or until it closes the
        // ring. In the second case, what we have just copied may have been a later record.
        if direction == Direction::Down && notices.is_closed() {
            return Err(gone());
        }
        notices.release();
        if direction == Direction::Up {
            (0..count).for_each(|_| channel.send(&Request::Fetched));
        }
        Ok(())
    }
}

/// The piece that the next notice names, if that has come and names one.
fn front(notices: &mut Consumer) -> Option<Piece> {
    let message = notices.is_ready().then(|| notices.peek(None))?.ok()??;
    // No such notice is longer, and a longer one may be costly to decode.
    let mut copy = [0; HEAD_BYTES];
    let copy = (message.len() <= HEAD_BYTES).then(|| message.read_prefix(&mut copy))?;
    match codec::decode(copy).ok()? {
        Notice::FetchTo(transfer, range) => {
            Some(Piece { transfer, direction: Direction::Up, range })
        }
        Notice::StoreFrom(transfer, range) => {
            Some(Piece { transfer, direction: Direction::Down, range })
        }
        _ => None,
    }
}

/// # Safety
///
/// The pieces are readable for the call, and writable too if the direction is up.
unsafe fn copy(
    threads: &mut CopyThreads,
    transfer: &mut Transfer,
    direction: Direction,
    pieces: &[NonNull<[u8]>],
) -> Option<()> {
    let len = pieces.iter().map(|piece| piece.len()).sum();
    let Some(mut host) = transfer.take_run(direction, len) else {
        // SAFETY: the caller's promise.
        return pieces.iter().copied().try_for_each(|piece| unsafe {
            match direction {
                Direction::Up => transfer.read(SharedBytesMut::from_raw(piece)),
                Direction::Down => transfer.write(SharedBytes::from_raw(piece)),
            }
        });
    };
    let jobs = pieces.iter().map(|&piece| {
        let own = NonNull::slice_from_raw_parts(host, piece.len());
        // SAFETY: the run has as many bytes as the pieces have together.
        host = unsafe { host.add(piece.len()) };
        match direction {
            Direction::Up => Job { to: piece, from: own },
            Direction::Down => Job { to: own, from: piece },
        }
    });
    // SAFETY: the caller's promise, and that of whoever made the transfer.
    unsafe { threads.copy(jobs) };
    Some(())
}
