//! Moves the pieces that pass on shelves.
//!
//! All of one transfer's that wait are moved together. So the further this thread falls behind, the
//! more a [`Crew`] can help it.

use std::ptr::NonNull;

use evenbeat_core::codec;
use evenbeat_core::device::Direction;
use evenbeat_core::failure::Failure;
use evenbeat_core::program::{Notice, PoolRange, Request, TransferId};
use evenbeat_ipc::{Consumer, Pools, SharedBytes, SharedBytesMut};

use crate::crew::{Crew, Job};
use crate::link::Link;
use crate::service::{advance, gone, unexpected};
use crate::transfer::Transfer;

/// The most pieces moved together. The client hears of none before all are done.
const BATCH: usize = 6;
/// No notice of a shelved piece is longer, and a longer one may be costly to decode.
const NOTICE_BYTES: usize = 32;

pub(crate) struct Mover {
    shelves: Option<Pools>,
    crew: Crew,
}

impl Mover {
    pub(crate) fn new(shelves: Option<Pools>) -> Self {
        Self { shelves, crew: Crew::default() }
    }

    /// Handles the notice at the front of the ring, which is of a shelved piece, and any like it.
    pub(crate) fn take(&mut self, link: &Link, notices: &mut Consumer) -> Result<(), Failure> {
        let (Some(Pools { up, down }), Some((work @ (id, way), _))) =
            (&self.shelves, front(notices))
        else {
            return Err(unexpected("shelf"));
        };
        let mut pieces = [NonNull::from(&[][..]); BATCH];
        let mut count = 0;
        while count < BATCH
            && let Some((_, PoolRange { offset, len })) =
                front(notices).filter(|next| next.0 == work)
        {
            let piece = match way {
                Direction::Up => up.range(offset, len).map(|it| it.as_shared().as_raw()),
                Direction::Down => down.range(offset, len).map(SharedBytes::as_raw),
            };
            pieces[count] = piece.ok_or_else(|| unexpected("place"))?;
            count += 1;
            notices.pass();
        }
        // SAFETY: the client leaves these places to us until it hears from us, or closes the ring.
        advance(link, id, |transfer| unsafe {
            copy(&mut self.crew, transfer, way, &pieces[..count])
        })?;
        if way == Direction::Down && notices.is_closed() {
            return Err(gone());
        }
        notices.release();
        if way == Direction::Up {
            (0..count).for_each(|_| link.send(&Request::Fetched));
        }
        Ok(())
    }
}

/// The piece that the next notice names, if it has come and names one.
fn front(notices: &mut Consumer) -> Option<((TransferId, Direction), PoolRange)> {
    let message = notices.is_ready().then(|| notices.peek(None))?.ok()??;
    match (message.len() <= NOTICE_BYTES)
        .then(|| codec::decode(message.read_prefix(&mut [0; NOTICE_BYTES])))?
        .ok()?
    {
        Notice::FetchTo(id, place) => Some(((id, Direction::Up), place)),
        Notice::StoreFrom(id, place) => Some(((id, Direction::Down), place)),
        _ => None,
    }
}

/// The pieces are apart, and valid for the call.
unsafe fn copy(
    crew: &mut Crew,
    transfer: &mut Transfer,
    way: Direction,
    pieces: &[NonNull<[u8]>],
) -> Option<()> {
    let len = pieces.iter().map(|piece| piece.len()).sum();
    let Some(mut host) = transfer.lend(way, len) else {
        // SAFETY: the caller's promise.
        return pieces.iter().copied().try_for_each(|piece| unsafe {
            match way {
                Direction::Up => transfer.read(SharedBytesMut::from_raw(piece)),
                Direction::Down => transfer.write(SharedBytes::from_raw(piece)),
            }
        });
    };
    let jobs = pieces.iter().map(|&piece| {
        let own = NonNull::slice_from_raw_parts(host, piece.len());
        // SAFETY: the transfer has lent as many bytes as the pieces have.
        host = unsafe { host.add(piece.len()) };
        if way == Direction::Up {
            Job { to: piece, from: own }
        } else {
            Job { to: own, from: piece }
        }
    });
    // SAFETY: the caller's promise, and that of whoever made the transfer.
    unsafe { crew.copy(jobs) };
    Some(())
}
