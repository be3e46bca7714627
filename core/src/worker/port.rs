//! How records reach the worker and leave it.

use crate::device::{Device, HostBuffer};
use crate::params::{Connection, Flow};
use crate::record::{HEAD_BYTES, Header};

/// The worker's view of the wire's process and of the session's other workers: a queue of records
/// each way for each [`Connection`], with their headers in the clear.
///
/// Each queue holds [`port_records`] of its flow. Cover joins a queue only when that is empty, so
/// a backlog always clears.
pub trait Port {
    /// The oldest record from the client. Of a record of data, the head is enough.
    fn peek(&mut self, connection: Connection) -> Option<&[u8]>;

    /// Drops the record that [`peek`](Self::peek) gave.
    fn pop(&mut self, connection: Connection);

    /// Whether a record for the client has yet to be sent.
    fn has_backlog(&mut self, connection: Connection) -> bool;

    /// Queues a record for the client, and says whether there was room. `write` is given space
    /// for the flow's largest.
    fn push(&mut self, connection: Connection, write: &mut dyn FnMut(&mut [u8])) -> bool;

    /// Takes an empty host buffer, and gives one that holds a body. It gives `None` if the record is
    /// cut short.
    fn stage_up(
        &mut self,
        connection: Connection,
        device: &mut dyn Device,
        buffer: HostBuffer,
        body: Body<'_>,
    ) -> Option<HostBuffer> {
        copy_up(self, connection, device, buffer, body)
    }

    /// Whether [`send_down`](Self::send_down) has a buffer to give. It must never wait for one, since
    /// only content would, and the bus would show it.
    fn can_send_down(&mut self, _connection: Connection) -> bool {
        true
    }

    /// Queues a record of data whose body is the front of a host buffer, and gives an empty buffer
    /// for that one. It gives `None` if there was no room.
    fn send_down(
        &mut self,
        connection: Connection,
        device: &mut dyn Device,
        header: &Header,
        buffer: HostBuffer,
        len: usize,
    ) -> Option<HostBuffer> {
        copy_down(self, connection, device, header, buffer, len)
    }
}

/// What is to cross the bus next on a flow up.
#[derive(Clone, Copy)]
pub enum Body<'a> {
    /// This many bytes of the oldest record's body.
    Oldest(usize),
    /// Bytes that no key opens, since no record has come. It must take the same work.
    Filler(&'a [u8]),
}

/// [`Port::stage_up`], by copying.
pub fn copy_up(
    port: &mut (impl Port + ?Sized),
    connection: Connection,
    device: &mut dyn Device,
    buffer: HostBuffer,
    body: Body<'_>,
) -> Option<HostBuffer> {
    let bytes = match body {
        Body::Oldest(len) => port.peek(connection)?.get(HEAD_BYTES..HEAD_BYTES + len)?,
        Body::Filler(bytes) => bytes,
    };
    device.host_buffer(buffer)[..bytes.len()].copy_from_slice(bytes);
    Some(buffer)
}

/// [`Port::send_down`], by copying.
pub fn copy_down(
    port: &mut (impl Port + ?Sized),
    connection: Connection,
    device: &mut dyn Device,
    header: &Header,
    buffer: HostBuffer,
    len: usize,
) -> Option<HostBuffer> {
    let queued = port.push(connection, &mut |record| {
        record[HEAD_BYTES..][..len].copy_from_slice(&device.host_buffer(buffer)[..len]);
        header.write(record);
    });
    queued.then_some(buffer)
}

/// The records that a [`Port`] must have room for: the window, one of cover, and one in the making.
pub fn port_records(flow: &Flow) -> usize {
    flow.window as usize + 2
}

/// Whether a verified record from the client is passed to the worker. Cover for the GPU is, so that
/// it takes the same path as data, unless records are already waiting.
pub fn joins_port(flow: &Flow, header: &Header, has_backlog: bool) -> bool {
    let takes_cover = flow.mode.is_padded() && flow.connection != Connection::Commands;
    if header.is_cover() { takes_cover && !has_backlog } else { !header.failure }
}
