//! Lets a client list and clear its own stores on a server, with no session.

use evenbeat_core::link::STEP_TIME;

use super::root::{Listed, Root, Which};
use crate::client::Remote;
use crate::handshake::{ClientKeys, HandshakeError, Hello, OPEN_TIME, TlsChannel};
use crate::identity::SecretKey;
use crate::net::dial;

/// Returns a client's stores on a server. With `clear`, it removes some and returns those.
pub fn ask(
    server: &Remote,
    key: &SecretKey,
    clear: Option<Which>,
) -> Result<Vec<Listed>, HandshakeError> {
    let keys = ClientKeys { key: key.clone(), server: server.key };
    let socket = dial(server.addresses.iter().copied())?;
    keys.greet(socket, &Hello::Stores(clear), STEP_TIME)?.answer(OPEN_TIME)
}

/// The server's side of that.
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
