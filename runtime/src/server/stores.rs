//! A session's stores on the server: their part of the handshake, and the writing that follows its end.
//!
//! The server's own process opens and writes the store of code. Each first worker does that for its
//! GPU's store of uploads, whose keys pass through here masked.

use std::time::Instant;

use evenbeat_core::link::STEP_TIME;
use evenbeat_core::store::{
    CodeStore, KeepName, Kind, Salt, SaveError, State, StoreKeys, Summary, Workspace, salt_of,
};
use tracing::warn;

use crate::cipher::HostCipher;
use crate::handshake::{HandshakeError, HandshakeFault, TlsChannel};
use crate::identity::PublicKey;
use crate::random;
use crate::store::{Folder, Root};
use crate::worker::KeepOrders;

/// One client's stores.
#[derive(Clone, Copy)]
pub(super) struct Stores<'a> {
    pub(super) root: &'a Root,
    pub(super) client: PublicKey,
}

/// The stores that a session will open, each with its keys: that of code, and then that of each GPU.
/// No other session can change them until this is dropped.
pub(super) struct Unlocked<'a> {
    stores: Option<Stores<'a>>,
    each: Vec<(String, Option<Folder>, StoreKeys)>,
}

impl<'a> Unlocked<'a> {
    /// Tells the client which versions there are, and takes its keys for them. A server with no stores
    /// does the same, so that the handshake has one size.
    pub(super) fn agree(
        channel: &mut TlsChannel,
        stores: Option<Stores<'a>>,
        (keep, gpus): (Option<&KeepName>, u8),
    ) -> Result<Self, HandshakeError> {
        let lock = |(kind, name): (Kind, String)| {
            let folder = stores.and_then(|it| {
                let folder = Folder::for_reading(&it.root.store(it.client, &name));
                folder.inspect_err(|error| warn!("cannot read the store `{name}`: {error}")).ok()
            });
            let salt = folder.as_ref().and_then(|folder| salt_of(folder, kind));
            ((name, folder), salt.unwrap_or_else(|| Salt(random())))
        };
        let (locked, salts): (Vec<_>, Vec<_>) = KeepName::stores(keep, gpus).map(lock).unzip();
        channel.accept(&salts)?;
        let keys: Vec<StoreKeys> = channel.receive(Instant::now() + STEP_TIME)?;
        if keys.len() != salts.len() {
            return Err(HandshakeFault::StoreCount.into());
        }
        let each = locked.into_iter().zip(keys).map(|((name, folder), keys)| (name, folder, keys));
        Ok(Self { stores, each: each.collect() })
    }

    /// What each GPU's first worker needs to open its store, if it has one.
    pub(super) fn orders(&self) -> Vec<Option<KeepOrders>> {
        let kept = &self.each[1..];
        let orders = |(name, folder, keys): &(String, Option<Folder>, StoreKeys)| {
            let Stores { root, client } = self.stores.filter(|_| folder.is_some())?;
            let limit = root.uploads_limit() / kept.len() as u64;
            Some(KeepOrders { path: root.store(client, name).into(), keys: keys.clone(), limit })
        };
        kept.iter().map(orders).collect()
    }

    pub(super) fn open_code(&self, workspace: &Workspace) -> Option<CodeStore> {
        let (_, folder, keys) = &self.each[0];
        let limit = self.stores?.root.code_limit();
        Some(CodeStore::open::<HostCipher>(folder.as_ref()?, keys.clone(), limit, workspace))
    }

    /// What the client is told of each, given those that were opened.
    pub(super) fn summaries(self, opened: impl Iterator<Item = Option<Summary>>) -> Vec<Summary> {
        let state = if self.stores.is_some() { State::Unreadable } else { State::Off };
        let unopened = Summary { state, ..Summary::default() };
        opened.take(self.each.len()).map(|summary| summary.unwrap_or(unopened)).collect()
    }
}

impl Stores<'_> {
    pub(super) fn save_code(self, store: CodeStore, workspace: &Workspace) {
        if !store.summary().is_saved() {
            return;
        }
        let path = self.root.store(self.client, CodeStore::NAME);
        let folder = Folder::for_writing(&path, &|| {});
        let saved =
            folder.map_err(SaveError::from).and_then(|it| store.save::<HostCipher>(&it, workspace));
        if let Err(error) = saved {
            warn!("this session's code was not stored in {}: {error}", self.root.path.display());
        }
    }
}
