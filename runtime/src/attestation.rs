//! Attestation's part of the handshake. [`evenbeat_attest`] makes and checks the evidence.
//!
//! The challenge is exported from TLS, so nobody can pass off evidence from another connection, even
//! with the server's key.

use std::time::{Duration, SystemTime};

use evenbeat_attest::{Challenge, Claims, EVIDENCE_BYTES, Evidence, Policy};
use evenbeat_core::link::STEP_TIME;

use crate::client::Remote;
use crate::handshake::{ClientKeys, HandshakeError, Hello, OPEN_TIME, TlsChannel};
use crate::identity::SecretKey;
use crate::net::dial;

/// Gathers a server's evidence, with that of these GPUs. An error says why it has none.
pub type Attester = dyn Fn(&Challenge, &[usize]) -> Result<Evidence, String> + Send + Sync;

/// Evidence that has not been verified, with what it should be bound to.
pub struct Shown {
    /// As the server sent it.
    pub evidence: Evidence,
    /// That of the connection that it came on.
    pub challenge: Challenge,
}

/// Asks for the evidence of all a server's GPUs, with no session. It gives out no key.
pub fn ask(server: &Remote, key: &SecretKey) -> Result<Shown, HandshakeError> {
    let keys = ClientKeys { key: key.clone(), server: server.key };
    let socket = dial(server.addresses.iter().copied())?;
    let mut channel = keys.greet(socket, &Hello::Evidence, STEP_TIME)?;
    Ok(Shown { challenge: channel.export_inspection()?, evidence: receive(&mut channel)? })
}

/// The time that certificates are held to. A clock that is set before 1970 makes none valid.
pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// Receives a server's evidence, and holds it to a policy.
pub(crate) fn demand(
    channel: &mut TlsChannel,
    challenge: &Challenge,
    policy: &Policy,
    gpus: u8,
) -> Result<Claims, HandshakeError> {
    Ok(policy.admit(&receive(channel)?, challenge, gpus.into(), now())?)
}

/// A server's evidence as it travels, or why it has none.
pub(crate) fn gather(
    attester: Option<&Attester>,
    challenge: &Challenge,
    gpus: &[usize],
) -> Result<Vec<u8>, String> {
    let bytes = attester.ok_or("it gathers none")?(challenge, gpus)?.encode();
    let fits = bytes.len() <= EVIDENCE_BYTES;
    fits.then_some(bytes).ok_or("its certificates and lists are over 2 MiB".into())
}

/// Sends either.
pub(crate) fn answer(
    channel: &mut TlsChannel,
    gathered: Result<Vec<u8>, String>,
) -> Result<(), HandshakeError> {
    match gathered {
        Ok(bytes) => channel.accept(&bytes),
        Err(why) => {
            channel.refuse(&why);
            Err(HandshakeError::NoEvidence(why))
        }
    }
}

fn receive(channel: &mut TlsChannel) -> Result<Evidence, HandshakeError> {
    match channel.answer::<Vec<u8>>(OPEN_TIME) {
        Ok(bytes) => Ok(Evidence::decode(&bytes)?),
        Err(HandshakeError::Refused(why)) => Err(HandshakeError::NoEvidence(why)),
        Err(error) => Err(error),
    }
}
