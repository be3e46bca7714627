//! Waits for a turn on each of a session's servers, and tells the user his place.
//!
//! A server holds its GPUs from the turn on, for as long as the client goes on asking. Every client takes
//! its servers in the order of their keys, and then of their ranks, so no two hold what the other waits for.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::dial::{ConnectError, Remote, connect_with};
use super::request::SessionRequest;
use crate::handshake::{HandshakeError, Hello, Place, QUEUE_SILENCE, TlsChannel};
use crate::identity::SecretKey;

const ASK_EVERY: Duration = Duration::from_secs(1);

/// A connection on which a server holds GPUs.
pub(super) struct Turn {
    pub(super) address: SocketAddr,
    pub(super) channel: TlsChannel,
}

/// Gives one for each server, in their order, or none if the request is not to wait.
pub(super) fn await_turns(
    servers: &[Remote],
    key: &SecretKey,
    request: &SessionRequest,
) -> Result<Vec<Option<Turn>>, ConnectError> {
    let mut turns = Vec::from_iter(servers.iter().map(|_| None));
    if request.wait.is_zero() {
        return Ok(turns);
    }
    let began = Instant::now();
    let hello = Hello::Wait(request.params.mode, request.params.gpus);
    let mut asked = Instant::now();
    for index in in_order(servers, key)? {
        let server = &servers[index];
        let at = |error| (Some(index), error);
        let (address, mut channel, first) =
            connect_with::<Place>(server, key, &hello).map_err(at)?;
        let name = if servers.len() > 1 { &server.name } else { "the server" };
        let mut place = u16::from(first);
        let mut told = 0;
        while place > 0 {
            if std::mem::replace(&mut told, place) != place {
                tracing::info!("{name} is busy; waiting at place {place} in its queue");
            }
            if began.elapsed() >= request.wait {
                return Err(at(HandshakeError::StillBusy(request.wait, place)));
            }
            std::thread::sleep(ASK_EVERY);
            keep(&mut turns, &hello, &mut asked)?;
            let answer = channel.send(&hello).and_then(|()| channel.answer::<Place>(QUEUE_SILENCE));
            place = answer.map_err(at)?.into();
        }
        keep(&mut turns, &hello, &mut asked)?;
        turns[index] = Some(Turn { address, channel });
    }
    Ok(turns)
}

/// Addresses would not do, since each client may have tunnels of its own.
fn in_order(servers: &[Remote], key: &SecretKey) -> Result<Vec<usize>, ConnectError> {
    let mut order = Vec::new();
    for (index, server) in servers.iter().enumerate() {
        let is_shared = servers.iter().filter(|other| other.key == server.key).count() > 1;
        let rank = is_shared.then(|| connect_with::<[u8; 16]>(server, key, &Hello::Rank));
        let rank = rank.transpose().map_err(|error| (Some(index), error))?;
        order.push((server.key.0, rank.map(|(.., rank)| rank), index));
    }
    order.sort_unstable();
    Ok(Vec::from_iter(order.into_iter().map(|(.., index)| index)))
}

/// Asks the servers that hold GPUs to go on doing so, unless they have just been `asked`.
fn keep(
    turns: &mut [Option<Turn>],
    hello: &Hello,
    asked: &mut Instant,
) -> Result<(), ConnectError> {
    if asked.elapsed() < ASK_EVERY {
        return Ok(());
    }
    *asked = Instant::now();
    let mut each = |step: &dyn Fn(&mut TlsChannel) -> Result<(), HandshakeError>| {
        let mut held = turns.iter_mut().enumerate().filter_map(|(at, it)| Some((at, it.as_mut()?)));
        held.try_for_each(|(at, turn)| step(&mut turn.channel).map_err(|error| (Some(at), error)))
    };
    each(&|channel| channel.send(hello))?;
    each(&|channel| channel.answer::<Place>(QUEUE_SILENCE).map(drop))
}
