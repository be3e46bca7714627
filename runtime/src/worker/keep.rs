//! A worker's store of uploads: opened before its session, and written after it if the server says so.
//!
//! The server says that with a byte on a socket of its own, which it closes instead if it is replacing
//! the worker. The worker answers with a zero every second, and then with the words of any error.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use evenbeat_core::device::{Device, Key, Setup};
use evenbeat_core::store::{SaveError, Staging, StoreKeys, Summary, UploadStore, Workspace};
use evenbeat_ipc::receive_files;
use serde::{Deserialize, Serialize};

use crate::cipher::HostCipher;
use crate::store::Folder;

const SIGN_OF_LIFE: Duration = Duration::from_secs(1);

/// The store that a session's first worker on a GPU is to open.
#[derive(Serialize, Deserialize)]
pub(crate) struct KeepOrders {
    /// Its folder. A path could be encoded only if it were text.
    pub(crate) path: OsString,
    /// [Masked](StoreKeys::masked) by the client.
    pub(crate) keys: StoreKeys,
    pub(crate) limit: u64,
}

pub(super) struct Unopened {
    orders: KeepOrders,
    staging: Staging,
    server: UnixStream,
}

pub(super) struct Keeper {
    store: UploadStore,
    path: PathBuf,
    server: UnixStream,
}

impl Unopened {
    /// Takes the socket that follows the orders, and adds what the store needs to a device's setup.
    pub(super) fn new(
        orders: KeepOrders,
        socket: &UnixStream,
        setup: &mut Setup,
    ) -> io::Result<Self> {
        let server = receive_files(socket)?.pop().ok_or(io::ErrorKind::UnexpectedEof)?.into();
        Ok(Self { orders, staging: Staging::add_to(setup), server })
    }

    /// The folder above the store's own, which another session may remove while it is empty.
    pub(super) fn stores(&self) -> Option<&Path> {
        Path::new(&self.orders.path).parent()
    }

    pub(super) fn open(
        self,
        agreed: &Key,
        workspace: &Workspace,
        device: &mut dyn Device,
    ) -> Option<Keeper> {
        let Self { orders: KeepOrders { path, keys, limit }, staging, server } = self;
        let keys = keys.masked::<HostCipher>(agreed);
        let path = PathBuf::from(path);
        let folder = Folder::for_reading(&path).ok()?;
        let store =
            UploadStore::open::<HostCipher>(&folder, (keys, limit), workspace, (device, staging));
        Some(Keeper { store, path, server })
    }
}

impl Keeper {
    pub(super) fn summary(&self) -> Summary {
        self.store.summary()
    }

    /// Call once the worker's rings have closed.
    pub(super) fn finish(self, workspace: &Workspace, device: &mut dyn Device) {
        let Self { store, path, server } = self;
        if (&server).read_exact(&mut [0]).is_err() || !store.summary().is_saved() {
            return;
        }
        let told = Cell::new(Instant::now());
        let on_step = || {
            if told.get().elapsed() >= SIGN_OF_LIFE {
                told.set(Instant::now());
                let _ = (&server).write_all(&[0]);
            }
        };
        let folder = Folder::for_writing(&path, &on_step).map_err(SaveError::from);
        match folder
            .and_then(|folder| store.save::<HostCipher>(&folder, workspace, device, &on_step))
        {
            // The server's log must not say that the program faulted.
            Ok(()) | Err(SaveError::Gpu(_)) => {}
            Err(error) => _ = write!(&server, "{error}"),
        }
    }
}
