//! The client's side of the stores' part of the handshake.

use std::sync::Arc;

use evenbeat_attest::Claims;
use evenbeat_core::device::{GpuId, Key};
use evenbeat_core::keys::Agreements;
use evenbeat_core::link::STEP_TIME;
use evenbeat_core::restart::Generation;
use evenbeat_core::store::{Access, KeepName, Kind, Salt, State, StoreKeys, StoreSecret, Summary};
use tracing::warn;

use crate::agreement::WorkerKeys;
use crate::cipher::{HostCipher, random};
use crate::handshake::{HandshakeError, HandshakeFault, OPEN_TIME, TlsChannel};

/// A store that a server has opened, and the GPU that it is reached through.
pub(super) type Opened = (GpuId, Kind, Access);

/// Stores whose keys a server has been given.
pub(super) struct Unlocked {
    secret: StoreSecret,
    keys: Vec<StoreKeys>,
}

impl Unlocked {
    /// Learns which versions a server has, and gives it their keys. Those for uploads are masked for
    /// each GPU's first worker.
    pub(super) fn agree(
        channel: &mut TlsChannel,
        secret: StoreSecret,
        attested: Option<&Claims>,
        (keep, workers): (Option<&KeepName>, &[Arc<WorkerKeys>]),
    ) -> Result<Self, HandshakeError> {
        let gpus = workers.len() as u8;
        // Another session may be writing them.
        let salts: Vec<Salt> = channel.answer(OPEN_TIME)?;
        if salts.len() != KeepName::stores(keep, gpus).count() {
            return Err(HandshakeFault::StoreCount.into());
        }
        let secret =
            attested.map(|it| secret.for_image::<HostCipher>(&it.image())).unwrap_or(secret);
        let keys = |((_, name), salt): ((_, String), _)| {
            secret.keys::<HostCipher>(&name, salt, &Key(random()))
        };
        let keys: Vec<_> = KeepName::stores(keep, gpus).zip(salts).map(keys).collect();
        let masked = |(keys, worker): (&StoreKeys, &Arc<WorkerKeys>)| {
            keys.clone().masked::<HostCipher>(&worker.agreed(Generation::default()))
        };
        let of_uploads = keys[1..].iter().zip(workers).map(masked);
        channel.send(&[keys[0].clone()].into_iter().chain(of_uploads).collect::<Vec<_>>())?;
        Ok(Self { secret, keys })
    }

    /// Learns what the server has found. `first` is the number of its first GPU.
    pub(super) fn finish(
        self,
        channel: &mut TlsChannel,
        first: GpuId,
    ) -> Result<Vec<Opened>, HandshakeError> {
        let summaries: Vec<Summary> = channel.answer(STEP_TIME)?;
        if summaries.len() != self.keys.len() {
            return Err(HandshakeFault::StoreCount.into());
        }
        let opened = |(index, (keys, summary)): (u8, (_, Summary))| {
            let (kind, gpu) =
                index.checked_sub(1).map_or((Kind::Code, 0), |it| (Kind::Uploads, it));
            tell_of(kind, summary.state);
            (GpuId(first.0 + gpu), kind, self.secret.access::<HostCipher>(keys, summary))
        };
        Ok((0..).zip(self.keys.iter().zip(summaries)).map(opened).collect())
    }
}

fn tell_of(kind: Kind, state: State) {
    let what = if kind == Kind::Code { "code" } else { "uploads" };
    match state {
        State::Off if kind == Kind::Uploads => {
            warn!("the server has no store, so it keeps nothing")
        }
        State::Off | State::Whole => {}
        State::Damaged => warn!("the server's store of {what} failed to verify, and starts again"),
        State::Unreadable => warn!("the server cannot read its store of {what}"),
        State::ReadOnly => warn!("the server cannot write to its store of {what}"),
    }
}
