//! Lets a client list and clear its own stores on a server, with no session.

use std::time::Instant;

use evenbeat_core::link::STEP_TIME;

use super::root::{Listed, Root, Which};
use crate::attestation::{self, Attester};
use crate::client::Remote;
use crate::handshake::{ClientKeys, HandshakeError, Hello, OPEN_TIME, TlsChannel};
use crate::identity::SecretKey;
use crate::net::dial;

/// Returns a client's stores on a server. With `clear`, it removes some and returns those. A server with a
/// policy must first prove its image. Its GPUs play no part, and may be busy.
pub fn ask(
    server: &Remote,
    key: &SecretKey,
    clear: Option<Which>,
) -> Result<Vec<Listed>, HandshakeError> {
    let keys = ClientKeys { key: key.clone(), server: server.key };
    let socket = dial(server.addresses.iter().copied())?;
    let Some(policy) = &server.policy else {
        return keys.greet(socket, &Hello::Stores(clear), STEP_TIME)?.answer(OPEN_TIME);
    };
    let mut channel = keys.greet(socket, &Hello::StoresAttested, STEP_TIME)?;
    attestation::demand_of_cpu(&mut channel, policy)?;
    channel.send(&clear)?;
    channel.answer(OPEN_TIME)
}

/// The server's side of that, for a client with a policy.
pub(crate) fn answer_attested(
    mut channel: TlsChannel,
    root: Option<&Root>,
    attester: Option<&Attester>,
) -> Result<(), HandshakeError> {
    let gathered = attestation::gather(attester, &channel.export_inspection()?, &[]);
    attestation::answer(&mut channel, gathered)?;
    let clear = channel.receive(Instant::now() + STEP_TIME)?;
    answer(channel, root, clear)
}

/// The same for any other.
pub(crate) fn answer(
    mut channel: TlsChannel,
    root: Option<&Root>,
    clear: Option<Which>,
) -> Result<(), HandshakeError> {
    let stores = match (root.zip(channel.peer()), clear) {
        (None, _) => Ok(Vec::new()),
        (Some((root, client)), None) => root.list(client),
        (Some((root, client)), Some(which)) => root.clear(client, &which),
    };
    stores
        .inspect_err(|error| channel.refuse(error))
        .map_err(HandshakeError::from)
        .and_then(|stores| channel.accept(&stores))
}
