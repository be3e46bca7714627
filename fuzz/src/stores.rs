//! A store's manifest, under a cipher that passes anything, so that its body is reached too.

use std::cell::RefCell;
use std::io::{self, Read, Write};

use evenbeat_core::device::{Key, MAC_BYTES, Nonce};
use evenbeat_core::keys::Cipher;
use evenbeat_core::store::{
    BLOCK_BYTES, CodeStore, Disk, Entry, MANIFEST, Place, Salt, State, StoreSecret, Summary,
    Workspace,
};

struct Transparent;

/// A manifest. Every pack is one block of zeros.
struct Files(RefCell<Vec<u8>>);

/// The input is the manifest. Whatever it was, the version that follows it must be whole.
pub fn check(input: &[u8]) -> bool {
    let files = Files(RefCell::new(input.into()));
    let found = session(&files);
    let next = session(&files);
    assert!(next.state == State::Whole && next.bytes > 0, "{found:?} led to {next:?}");
    found.state == State::Whole
}

/// Manifests of one pack and of two.
pub fn seeds() -> Vec<Vec<u8>> {
    let files = Files(RefCell::default());
    let next = |_| {
        session(&files);
        files.0.borrow().clone()
    };
    (0..2).map(next).collect()
}

/// Opens the store, and adds a byte of code.
fn session(files: &Files) -> Summary {
    let key = Key([0; 32]);
    let secret = StoreSecret::new::<Transparent>(&key, &key.0);
    let keys = secret.keys::<Transparent>(CodeStore::NAME, Salt(key.0), &key);
    let workspace = Workspace::default();
    let store = CodeStore::open::<Transparent>(files, keys, 3 * BLOCK_BYTES, &workspace);
    let summary = store.summary();
    let entry = Entry { place: Place { at: summary.bytes, len: 1 }, ..Entry::default() };
    workspace.bytes.write(summary.bytes, &[1]).unwrap();
    workspace.table.write(workspace.table.end().unwrap(), &entry.to_bytes()).unwrap();
    store.save::<Transparent>(files, &workspace).unwrap();
    summary
}

impl Cipher for Transparent {
    fn derive(secret: &Key, _: &[u8]) -> Key {
        secret.clone()
    }

    fn new(_: &Key) -> Self {
        Self
    }

    fn seal(&self, _: Nonce, _: &[u8], _: &mut [u8]) -> [u8; MAC_BYTES] {
        [0; MAC_BYTES]
    }

    fn open(&self, _: Nonce, _: &[u8], _: &mut [u8], _: &[u8; MAC_BYTES]) -> bool {
        true
    }
}

impl Disk for Files {
    fn is_writable(&self) -> bool {
        true
    }

    fn read(&self, name: &str) -> io::Result<(u64, Box<dyn Read + '_>)> {
        let manifest = self.0.borrow().clone();
        Ok(match name {
            MANIFEST => (manifest.len() as u64, Box::new(io::Cursor::new(manifest))),
            _ => (BLOCK_BYTES + MAC_BYTES as u64, Box::new(io::repeat(0))),
        })
    }

    fn create(&self, _: &str, _: u64) -> io::Result<Box<dyn Write + '_>> {
        Ok(Box::new(io::sink()))
    }

    fn commit(&self, manifest: &[u8]) -> io::Result<()> {
        self.0.replace(manifest.into());
        Ok(())
    }

    fn sweep(&self, _: &[String]) {}
}
