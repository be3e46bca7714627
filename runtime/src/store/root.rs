//! The folder of all a server's stores: how its limit is shared out, and how they are listed and removed.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use evenbeat_core::limits::STORED_CODE_BYTES;
use evenbeat_core::store::{CodeStore, KeepName};
use serde::{Deserialize, Serialize};

use super::folder::{Folder, make};
use crate::identity::{PublicKey, SecretKey};

/// How long a store that is to be cleared may stay in use.
const CLEAR_TIME: Duration = Duration::from_secs(5);
const LOCAL_KEY: &str = "local.key";

/// Where a server keeps its clients' stores.
#[derive(Clone, Debug)]
pub struct Root {
    /// The folder. It is made when it is first needed.
    pub path: PathBuf,
    /// The most bytes that one client's stores may take.
    pub limit: u64,
    /// For a server with one client, whose key is new each time: the key that its stores are kept under.
    pub owner: Option<PublicKey>,
}

/// All that a server knows of one store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    /// For uploads, their name and their GPU. Otherwise it holds code.
    pub kept: Option<(KeepName, u8)>,
    /// The size of its files.
    pub bytes: u64,
    /// The time since a session last opened or wrote it.
    pub idle: Duration,
}

/// Some of a client's stores.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Which {
    /// Every one.
    All,
    /// That of its code.
    Code,
    /// Those of the uploads under one name.
    Kept(KeepName),
}

impl Root {
    /// The clients that have a folder.
    pub fn clients(&self) -> io::Result<Vec<PublicKey>> {
        let client = |name: String| {
            let mut key = [0; 32];
            hex::decode_to_slice(name, &mut key).ok().map(|()| PublicKey(key))
        };
        Ok(names_in(&self.path)?.into_iter().filter_map(client).collect())
    }

    /// A client's stores, in the order of their names.
    pub fn list(&self, client: PublicKey) -> io::Result<Vec<Listed>> {
        let listed = |name: String| {
            let kept = KeepName::of_store(&name);
            (kept.is_some() || name == CodeStore::NAME).then_some(())?;
            let path = self.store(client, &name);
            let files = fs::read_dir(&path).ok()?.flatten().flat_map(|file| file.metadata());
            let used = path.metadata().and_then(|folder| folder.modified()).ok()?;
            let idle = SystemTime::now().duration_since(used).unwrap_or_default();
            Some(Listed { kept, bytes: files.map(|file| file.len()).sum(), idle })
        };
        Ok(names_in(&self.folder_of(client))?.into_iter().filter_map(listed).collect())
    }

    /// Removes some of a client's stores, and returns those.
    pub fn clear(&self, client: PublicKey, which: &Which) -> io::Result<Vec<Listed>> {
        let mut chosen = self.list(client)?;
        chosen.retain(|store| match which {
            Which::All => true,
            Which::Code => store.kept.is_none(),
            Which::Kept(name) => store.kept.as_ref().is_some_and(|(its, _)| its == name),
        });
        for store in &chosen {
            Folder::remove(&self.store(client, &store.name()), CLEAR_TIME)?;
        }
        // The client's folder stays, since a running worker's sandbox is tied to it.
        Ok(chosen)
    }

    /// A key that lasts as long as this folder, for a client and a server in one process. It is made if
    /// there is no file of its name.
    pub fn local_key(&self) -> io::Result<SecretKey> {
        lasting_key(&self.path, LOCAL_KEY)
    }

    pub(crate) fn store(&self, client: PublicKey, name: &str) -> PathBuf {
        self.folder_of(client).join(name)
    }

    /// The share of the limit that is for code. It is fixed, so that uploads never push code out.
    pub(crate) fn code_limit(&self) -> u64 {
        // A full store's files are a little larger than its code.
        (self.limit / 2).min(STORED_CODE_BYTES + STORED_CODE_BYTES / 32)
    }

    pub(crate) fn uploads_limit(&self) -> u64 {
        self.limit - self.code_limit()
    }

    /// Removes a client's stores of uploads that have been idle longest, until the rest fit.
    pub(crate) fn trim(&self, client: PublicKey) {
        let mut stores = self.list(client).unwrap_or_default();
        stores.retain(|store| store.kept.is_some());
        stores.sort_by_key(|store| store.idle);
        let mut bytes = 0;
        for store in stores {
            bytes += store.bytes;
            if bytes > self.uploads_limit() || store.bytes == 0 {
                let _ = Folder::remove(&self.store(client, &store.name()), Duration::ZERO);
            }
        }
    }

    fn folder_of(&self, client: PublicKey) -> PathBuf {
        self.path.join(hex::encode(self.owner.unwrap_or(client).0))
    }
}

impl Listed {
    fn name(&self) -> String {
        self.kept.as_ref().map_or(CodeStore::NAME.into(), |(name, gpu)| name.store(*gpu))
    }
}

/// Reads a key from a file in a folder. Both are made if there is no file of that name.
pub fn lasting_key(folder: &Path, name: &str) -> io::Result<SecretKey> {
    let path = folder.join(name);
    if !path.exists() {
        make(folder)?;
        // Two first sessions must end up with the same key.
        let _turn = Folder::for_writing(folder, &|| {})?;
        if !path.exists() {
            SecretKey::generate().save(&path).map_err(io::Error::other)?;
        }
    }
    // The other may still be writing it.
    let _turn = Folder::for_reading(folder);
    SecretKey::load(&path).map_err(io::Error::other)
}

/// In order. A folder that is not there is empty.
fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut names: Vec<_> = entries.flatten().flat_map(|it| it.file_name().into_string()).collect();
    names.sort();
    Ok(names)
}
