//! Attestation's part of the handshake. [`evenbeat_attest`] makes and checks the evidence.
//!
//! The challenge is exported from TLS, so nobody can pass off evidence from another connection, even
//! with the server's key.

use std::path::Path;
use std::time::{Duration, SystemTime};

pub use evenbeat_attest::Policy;
use evenbeat_attest::{Challenge, Claims, EVIDENCE_BYTES, Evidence};
use evenbeat_core::failure::printable;
use evenbeat_core::link::STEP_TIME;

use crate::client::Remote;
use crate::handshake::{ClientKeys, HandshakeError, Hello, OPEN_TIME, TlsChannel};
use crate::identity::SecretKey;
use crate::net::dial;
use crate::read_trusted_text;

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

/// Reads a policy from a file. An error names the file.
pub fn load_policy(path: &Path) -> Result<Policy, String> {
    let text = read_trusted_text(path).map_err(|error| error.to_string());
    let policy = text.and_then(|text| text.parse::<Policy>().map_err(|error| error.to_string()));
    policy.map_err(|why| format!("the policy {}: {}", path.display(), printable(&why)))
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

/// The same with no session, and so with no GPU.
pub(crate) fn demand_of_cpu(
    channel: &mut TlsChannel,
    policy: &Policy,
) -> Result<(), HandshakeError> {
    Ok(policy.admit_cpu(&receive(channel)?, &channel.export_inspection()?, now())?)
}

/// A server's evidence, or why it has none.
pub(crate) fn gather(
    attester: Option<&Attester>,
    challenge: &Challenge,
    gpus: &[usize],
) -> Result<Evidence, String> {
    let evidence = attester.ok_or("it gathers none")?(challenge, gpus)?;
    let fits = evidence.encode().len() <= EVIDENCE_BYTES;
    fits.then_some(evidence).ok_or("its certificates and lists are over 2 MiB".into())
}

/// Sends either, and gives the evidence back.
pub(crate) fn answer(
    channel: &mut TlsChannel,
    gathered: Result<Evidence, String>,
) -> Result<Evidence, HandshakeError> {
    match gathered {
        Ok(evidence) => channel.accept(&evidence.encode()).map(|()| evidence),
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
