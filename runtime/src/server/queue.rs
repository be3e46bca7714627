//! Answers a client that waits for GPUs, until it goes on to open its session.
//!
//! The client asks once a second and is answered at once, in a message of one size. So the server needs
//! no timer, and a client that stops asking loses its place.

use std::sync::Arc;
use std::time::Instant;

use super::error::{Refusal, ServeError};
use super::handoff::SessionHandle;
use super::leases::{GpuLeases, Lease};
use crate::handshake::{Hello, Place, QUEUE_SILENCE, TlsChannel};

/// Gives the message with which the client opens its session, and the GPUs that are held for that.
/// `on_joined` is called once it has a place, and `is_allowed` says whether its key still is.
pub(super) fn wait<'a>(
    channel: &mut TlsChannel,
    leases: &'a GpuLeases,
    (session, gpus): (&Arc<SessionHandle>, usize),
    on_joined: impl FnOnce(),
    is_allowed: impl Fn() -> bool,
) -> Result<(Hello, Lease<'a>), ServeError> {
    let waiter = leases.join(gpus, session).map_err(|refusal| refusal.send(channel))?;
    on_joined();
    let mut lease = None;
    loop {
        let mut place = 0;
        if lease.is_none() {
            lease = waiter.take_turn().inspect_err(|&waiting| place = waiting).ok();
        }
        channel.accept(&Place::from(place))?;
        let hello = channel.receive(Instant::now() + QUEUE_SILENCE)?;
        if !leases.is_serving() {
            return Err(Refusal::ShuttingDown.send(channel));
        } else if !is_allowed() {
            return Err(Refusal::KeyRemoved.send(channel));
        }
        match (hello, lease) {
            (Hello::Wait(..), held) => lease = held,
            (hello @ (Hello::Open | Hello::OpenAttested), Some(held)) => return Ok((hello, held)),
            _ => return Err(Refusal::Busy.send(channel)),
        }
    }
}
