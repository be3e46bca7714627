//! Opens the version of a store that a server has, and writes the next.
//!
//! All that is read, written and removed follows from the packs' padded sizes and their order.

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};

use super::entry::{Entry, Kind, Place};
use super::keys::StoreKeys;
use super::manifest::{self, Head, Label, Pack};
use super::padding::{Padded, largest_within};
use super::workspace::Workspace;
use crate::device::DeviceError;
use crate::keys::Cipher;
use crate::limits::PACKS;

/// The files of one store. Its holder keeps other writers out.
pub trait Disk {
    /// Whether files can be made.
    fn is_writable(&self) -> bool;

    /// A file's size, and its bytes.
    fn read(&self, name: &str) -> io::Result<(u64, Box<dyn Read + '_>)>;

    /// Makes a file that will have so many bytes.
    fn create(&self, name: &str, len: u64) -> io::Result<Box<dyn Write + '_>>;

    /// Replaces the manifest, whole or not at all.
    fn commit(&self, manifest: &[u8]) -> io::Result<()>;

    /// Removes every file but the manifest and these.
    fn sweep(&self, packs: &[String]);
}

/// What a server found of a store. Its encoding has one size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    /// Whether it can be used.
    pub state: State,
    /// The slots of its table. New objects go after them.
    #[serde(with = "postcard::fixint::le")]
    pub slots: u32,
    /// Its padded bytes, likewise.
    #[serde(with = "postcard::fixint::le")]
    pub bytes: u64,
    /// The most bytes that the session can add.
    #[serde(with = "postcard::fixint::le")]
    pub room: u64,
}

/// Whether a store can be used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// The server keeps none.
    #[default]
    Off,
    /// It is whole. It may be empty.
    Whole,
    /// Some of it failed to verify, so it starts again from nothing.
    Damaged,
    /// It could not be read just now. It is left alone.
    Unreadable,
    /// Nothing can be added.
    ReadOnly,
}

/// Why a session's version of a store was not written. The one before it stands.
#[derive(Debug, thiserror::Error)]
pub enum SaveError {
    /// The disk refused.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The GPU could not seal it.
    #[error("the GPU failed")]
    Gpu(#[from] DeviceError),
    /// Its files are not those that were opened.
    #[error("another session has changed it, or it was cleared")]
    Overtaken,
}

/// Why none of a store is used.
pub(super) enum Miss {
    Absent,
    Damaged,
    Unreadable,
}

pub(super) struct Version {
    kind: Kind,
    pub(super) keys: StoreKeys,
    pub(super) summary: Summary,
    packs: Vec<Pack>,
    /// The packs that the disk named, whether or not they opened.
    named: Vec<Label>,
    /// The most bytes that its files may take.
    limit: u64,
}

impl Summary {
    /// Whether the session may write a new version.
    pub fn is_saved(&self) -> bool {
        matches!(self.state, State::Whole | State::Damaged)
    }
}

impl From<io::Error> for Miss {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::UnexpectedEof => Self::Damaged,
            _ => Self::Unreadable,
        }
    }
}

impl Version {
    /// Opens the manifest, and has `open_pack` open each pack to its offset among the store's bytes.
    /// Only if all are whole does the workspace get their entries.
    pub(super) fn open<C: Cipher>(
        disk: &dyn Disk,
        (kind, keys, limit): (Kind, StoreKeys, u64),
        workspace: &Workspace,
        mut open_pack: impl FnMut(&Pack, u64, &mut dyn Read) -> Result<(), Miss>,
    ) -> Self {
        let mut open_all = || {
            let packs = manifest::open::<C>(disk, kind, &keys.present)?;
            let mut table = Vec::new();
            let mut base = 0;
            for pack in &packs {
                let (len, mut file) = disk.read(&pack.label.file_name())?;
                if len != pack.label.file_bytes() {
                    return Err(Miss::Damaged);
                }
                open_pack(pack, base, &mut file)?;
                table.extend(pack.entries.iter().map(|entry| moved(entry, base + entry.place.at)));
                base += pack.label.size.bytes;
            }
            workspace.record(kind, 0, &table).map_err(|_| Miss::Unreadable)?;
            Ok(packs)
        };
        let (state, packs) = match open_all() {
            Err(Miss::Unreadable) => (State::Unreadable, Vec::new()),
            packs if !disk.is_writable() => (State::ReadOnly, packs.unwrap_or_default()),
            Err(Miss::Damaged) => (State::Damaged, Vec::new()),
            packs => (State::Whole, packs.unwrap_or_default()),
        };
        let sizes = || packs.iter().map(|pack| pack.label.size);
        // The rest is for the MACs and the manifest.
        let room = largest_within((limit - limit / 64).min(kind.most().1));
        let mut summary = Summary {
            state,
            slots: sizes().map(|size| size.slots).sum(),
            bytes: sizes().map(|size| size.bytes).sum(),
            room: 0,
        };
        summary.room = if summary.is_saved() { room } else { 0 };
        Self { kind, keys, summary, packs, named: named_packs(disk, kind), limit }
    }

    /// The entries that the session has added, as far as there is room, with places that count from the
    /// first new byte.
    pub(super) fn additions(&self, table: &[Entry]) -> Vec<Entry> {
        let Summary { slots, bytes, room, .. } = self.summary;
        let new = table.iter().skip(slots as usize).take(self.kind.most().0 as usize);
        new.map(|entry| within(entry, bytes, room)).collect()
    }

    /// Writes the next version. The old entries take their tags from `table`. If there are `additions`,
    /// `seal_pack` writes their pack, and may empty the slots of any that it leaves out.
    pub(super) fn save<C: Cipher>(
        mut self,
        disk: &dyn Disk,
        table: &[Entry],
        mut additions: Vec<Entry>,
        seal_pack: impl FnOnce(&mut Pack, &mut dyn Write) -> Result<(), SaveError>,
    ) -> Result<(), SaveError> {
        if !self.summary.is_saved() {
            return Ok(());
        }
        if named_packs(disk, self.kind) != self.named {
            return if additions.is_empty() { Ok(()) } else { Err(SaveError::Overtaken) };
        }
        for (old, now) in self.packs.iter_mut().flat_map(|pack| &mut pack.entries).zip(table) {
            old.extra = now.extra;
        }
        let names =
            |packs: &[Pack]| packs.iter().map(|it| it.label.file_name()).collect::<Vec<_>>();
        let before = names(&self.packs);
        // A server that was killed may have left a part of a pack.
        disk.sweep(&before);

        additions.truncate(additions.iter().rposition(|it| !it.is_empty()).map_or(0, |at| at + 1));
        let end = additions.iter().map(|entry| entry.place.end()).max().unwrap_or(0);
        let id = std::array::from_fn(|index| self.keys.next_salt.0[index]);
        let label = Padded::of(end, additions.len() as u32).map(|size| Label { id, size });
        let write = || {
            if let Some(label) = label.filter(|&label| self.fits(&[label])) {
                additions.resize(label.size.slots as usize, Entry::default());
                let mut pack = Pack { label, key: self.keys.pack.clone(), entries: additions };
                seal_pack(&mut pack, &mut disk.create(&label.file_name(), label.file_bytes())?)?;
                self.packs.push(pack);
            }
            self.make_room();
            disk.commit(&manifest::seal::<C>(&self.packs, self.keys.next_salt, &self.keys.next))?;
            Ok(names(&self.packs))
        };
        let written = write();
        disk.sweep(written.as_ref().unwrap_or(&before));
        written.map(drop)
    }

    fn fits(&self, labels: &[Label]) -> bool {
        let packs: u64 = labels.iter().map(Label::file_bytes).sum();
        manifest::is_within_limits(labels, self.kind)
            && packs + manifest::file_bytes(labels) <= self.limit
    }

    /// Drops packs until the rest fit. To drop those that were least used would show which they are. So
    /// the oldest goes if bytes are short, and otherwise the one that is smallest for its age.
    fn make_room(&mut self) {
        loop {
            let labels: Vec<_> = self.packs.iter().map(|pack| pack.label).collect();
            if labels.is_empty() || self.fits(&labels) {
                return;
            }
            let worth = |&index: &usize| labels[index].size.bytes / (labels.len() - index) as u64;
            let least = (0..labels.len() - 1).min_by_key(worth).filter(|_| labels.len() > PACKS);
            self.packs.remove(least.unwrap_or(0));
        }
    }
}

fn named_packs(disk: &dyn Disk, kind: Kind) -> Vec<Label> {
    Head::of(disk, kind).map_or_else(Vec::new, |head| head.labels)
}

fn moved(entry: &Entry, at: u64) -> Entry {
    Entry { place: Place { at, ..entry.place }, ..*entry }
}

/// An entry with its place counted from `base`, or an empty one unless it lies in the `len` bytes there.
fn within(entry: &Entry, base: u64, len: u64) -> Entry {
    let entry = entry.place.at.checked_sub(base).map(|at| moved(entry, at));
    entry.filter(|entry| !entry.is_empty() && entry.place.end() <= len).unwrap_or_default()
}
