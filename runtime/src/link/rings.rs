//! Moves records between rings and a path, a packet's worth at a time. Nothing here waits.
//!
//! Another process may write a ring at any time, so headers are copied out before they are read.

use std::time::Instant;

use evenbeat_core::params::{Connection, Flow};
use evenbeat_core::record::{HEAD_BYTES, Header};
use evenbeat_ipc::{Closed, Consumer, Producer, SharedBytesMut};

/// The header of the oldest record, which stays in the ring. One that is malformed closes the ring.
pub(crate) fn front(ring: &mut Consumer, flow: &Flow) -> Result<Option<Header>, Closed> {
    if !ring.is_ready() {
        return Ok(None);
    }
    let Some(record) = ring.peek(Some(Instant::now()))? else { return Ok(None) };
    let header = Header::read(record.read_prefix(&mut [0; HEAD_BYTES]), flow.capacity).ok();
    let header = header.filter(|header| HEAD_BYTES + header.body_bytes() <= record.len());
    if header.is_none() {
        ring.closer().close();
    }
    header.map(Some).ok_or(Closed)
}

/// Copies part of the body of the record that [`front`] has found.
pub(crate) fn read(ring: &mut Consumer, offset: usize, into: &mut [u8]) {
    let record = ring.peek(Some(Instant::now())).ok().flatten();
    let start = HEAD_BYTES + offset;
    match record.and_then(|record| record.get(start..start + into.len())) {
        Some(part) => _ = part.read_prefix(into),
        None => into.fill(0),
    }
}

/// Starts the next record, and says whether there was room for it.
pub(crate) fn begin(ring: &mut Producer, flow: &Flow, header: &Header) -> Result<bool, Closed> {
    let mut head = [0; HEAD_BYTES];
    header.write(&mut head);
    Ok(room(ring, flow)?.map(|mut room| put(&mut room, &head)).is_some())
}

/// Writes part of the body of the record that has been begun.
pub(crate) fn write(ring: &mut Producer, flow: &Flow, offset: usize, bytes: &[u8]) {
    if let Ok(Some(mut room)) = room(ring, flow) {
        room.split_off_front(HEAD_BYTES + offset);
        put(&mut room, bytes);
    }
}

/// Hands that record over. One of data keeps its full size, which a worker's copy thread expects.
pub(crate) fn end(ring: &mut Producer, flow: &Flow, header: &Header) {
    if let Ok(Some(_)) = room(ring, flow) {
        let is_commands = flow.connection == Connection::Commands;
        ring.commit(if is_commands {
            HEAD_BYTES + header.body_bytes()
        } else {
            flow.record_bytes()
        });
    }
}

fn room<'a>(ring: &'a mut Producer, flow: &Flow) -> Result<Option<SharedBytesMut<'a>>, Closed> {
    ring.reserve(flow.record_bytes(), Some(Instant::now()))
}

fn put(room: &mut SharedBytesMut<'_>, bytes: &[u8]) {
    if let Some(mut front) = room.split_off_front(bytes.len()) {
        front.copy_from(bytes);
    }
}
