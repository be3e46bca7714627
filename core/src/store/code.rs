//! Moves code between a store's packs and the workspace. A server sees code anyway, so its CPU does
//! the cipher's work.

use super::entry::Kind;
use super::keys::StoreKeys;
use super::padding::BLOCK_BYTES;
use super::version::{Disk, Miss, SaveError, Summary, Version};
use super::workspace::Workspace;
use crate::device::MAC_BYTES;
use crate::keys::{Cipher, nonce};

/// A client's store of code, as one session has opened it.
pub struct CodeStore(Version);

impl CodeStore {
    /// What such a store is called among a client's.
    pub const NAME: &str = "code";

    /// Reads all of a store into an empty workspace. Its files may take `limit` bytes.
    pub fn open<C: Cipher>(
        disk: &dyn Disk,
        keys: StoreKeys,
        limit: u64,
        workspace: &Workspace,
    ) -> Self {
        let mut sealed = vec![0; BLOCK_BYTES as usize + MAC_BYTES];
        Self(Version::open::<C>(disk, (Kind::Code, keys, limit), workspace, |pack, base, file| {
            let cipher = C::new(&pack.key);
            for number in 0..pack.label.blocks() {
                file.read_exact(&mut sealed)?;
                let (block, mac) = sealed.split_last_chunk_mut().expect("it has room for a MAC");
                if !cipher.open(nonce(number), &[], block, mac) {
                    return Err(Miss::Damaged);
                }
                let written = workspace.bytes.write(base + number * BLOCK_BYTES, block);
                written.map_err(|_| Miss::Unreadable)?;
            }
            Ok(())
        }))
    }

    /// What the client is told.
    pub fn summary(&self) -> Summary {
        self.0.summary
    }

    /// Writes the next version. Workers may still be writing, since an entry follows its code.
    ///
    /// The manifest is written even if nothing has changed, so that new tags do not show.
    pub fn save<C: Cipher>(self, disk: &dyn Disk, workspace: &Workspace) -> Result<(), SaveError> {
        let table = workspace.entries(Kind::Code)?;
        let additions = self.0.additions(&table);
        let base = self.0.summary.bytes;
        self.0.save::<C>(disk, &table, additions, |pack, file| {
            let cipher = C::new(&pack.key);
            let end = pack.entries.iter().map(|entry| entry.place.end()).max().unwrap_or(0);
            let mut sealed = vec![0; BLOCK_BYTES as usize + MAC_BYTES];
            for number in 0..pack.label.blocks() {
                let (block, mac) = sealed.split_last_chunk_mut().expect("it has room for a MAC");
                let at = end.min(number * BLOCK_BYTES);
                let (code, padding) = block.split_at_mut((end - at).min(BLOCK_BYTES) as usize);
                workspace.bytes.read(base + at, code)?;
                padding.fill(0);
                *mac = cipher.seal(nonce(number), &[], block);
                file.write_all(&sealed)?;
            }
            Ok(())
        })
    }
}
