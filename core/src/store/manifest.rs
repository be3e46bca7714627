//! The manifest's format. Its head is public, and its body has each pack's key and entries.

use std::io::{self, Read};

use zeroize::Zeroizing;

use super::entry::{ENTRY_BYTES, Entry, Kind};
use super::keys::Salt;
use super::padding::{BLOCK_BYTES, Padded};
use super::version::{Disk, Miss};
use crate::device::{Key, MAC_BYTES};
use crate::keys::{Cipher, nonce};
use crate::limits::PACKS;

/// The name of a store's manifest among its files.
pub const MANIFEST: &str = "manifest";

const MAGIC: [u8; 14] = *b"evenbeat-store";
const VERSION: u16 = 1;
/// The magic, the version, the salt and the number of packs.
const FRONT_BYTES: usize = 14 + 2 + 32 + 4;
/// A pack's ID, bytes and slots.
const LABEL_BYTES: usize = 16 + 8 + 4;
const KEY_BYTES: usize = 32;

/// What anyone can read of a manifest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Head {
    pub(super) salt: Salt,
    /// Oldest first.
    pub(super) labels: Vec<Label>,
}

/// What anyone can know of a pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Label {
    pub(super) id: [u8; 16],
    pub(super) size: Padded,
}

pub(super) struct Pack {
    pub(super) label: Label,
    pub(super) key: Key,
    /// One for each slot. Their places count from the pack's start.
    pub(super) entries: Vec<Entry>,
}

/// The salt of a store's manifest, if it has one that can be read.
pub fn salt_of(disk: &dyn Disk, kind: Kind) -> Option<Salt> {
    Head::of(disk, kind).map(|head| head.salt)
}

/// Opens a whole manifest.
pub(super) fn open<C: Cipher>(disk: &dyn Disk, kind: Kind, key: &Key) -> Result<Vec<Pack>, Miss> {
    let (len, mut file) = disk.read(MANIFEST).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => Miss::Absent,
        _ => error.into(),
    })?;
    let head = Head::read(&mut file, kind)?;
    if len != file_bytes(&head.labels) {
        return Err(Miss::Damaged);
    }
    let mut body = Zeroizing::new(vec![0; head.labels.iter().map(Label::body_bytes).sum()]);
    let mut mac = [0; MAC_BYTES];
    file.read_exact(&mut body).and_then(|()| file.read_exact(&mut mac))?;
    if !C::new(key).open(nonce(0), &head.to_bytes(), &mut body, &mac) {
        return Err(Miss::Damaged);
    }
    let mut rest = &body[..];
    let pack = |label: Label| {
        let (key, table) = rest.split_off(..label.body_bytes())?.split_first_chunk()?;
        let entries: Vec<_> = table.as_chunks().0.iter().map(Entry::from_bytes).collect();
        let is_sound = entries.iter().all(|entry| entry.place.end() <= label.size.bytes);
        is_sound.then_some(Pack { label, key: Key(*key), entries })
    };
    head.labels.into_iter().map(pack).collect::<Option<_>>().ok_or(Miss::Damaged)
}

/// Makes a manifest. No key may be given twice.
pub(super) fn seal<C: Cipher>(packs: &[Pack], salt: Salt, key: &Key) -> Vec<u8> {
    let head = Head { salt, labels: packs.iter().map(|pack| pack.label).collect() };
    // With all its room from the start, it leaves no copy of a key behind.
    let mut file = Vec::with_capacity(file_bytes(&head.labels) as usize);
    file.extend(head.to_bytes());
    let head_bytes = file.len();
    for pack in packs {
        file.extend(&pack.key.0);
        file.extend(pack.entries.iter().flat_map(Entry::to_bytes));
    }
    let (head, body) = file.split_at_mut(head_bytes);
    let mac = C::new(key).seal(nonce(0), head, body);
    file.extend(mac);
    file
}

/// The size of a manifest with these packs.
pub(super) fn file_bytes(labels: &[Label]) -> u64 {
    let packs: usize = labels.iter().map(|label| LABEL_BYTES + label.body_bytes()).sum();
    (FRONT_BYTES + packs + MAC_BYTES) as u64
}

/// Whether a store of some kind can have these packs.
pub(super) fn is_within_limits(labels: &[Label], kind: Kind) -> bool {
    let (most_slots, most_bytes) = kind.most();
    let slots: u64 = labels.iter().map(|label| u64::from(label.size.slots)).sum();
    let bytes = labels.iter().fold(0, |sum: u64, label| sum.saturating_add(label.size.bytes));
    labels.len() <= PACKS && slots <= most_slots.into() && bytes <= most_bytes
}

impl Head {
    pub(super) fn of(disk: &dyn Disk, kind: Kind) -> Option<Self> {
        Self::read(&mut disk.read(MANIFEST).ok()?.1, kind).ok()
    }

    fn read(file: &mut dyn Read, kind: Kind) -> Result<Self, Miss> {
        if take(file)? != MAGIC || take(file)? != VERSION.to_le_bytes() {
            return Err(Miss::Damaged);
        }
        let salt = Salt(take(file)?);
        let count = u32::from_le_bytes(take(file)?) as usize;
        let label = |_| {
            let id = take(file)?;
            let bytes = u64::from_le_bytes(take(file)?);
            let size = Padded { bytes, slots: u32::from_le_bytes(take(file)?) };
            let is_padded = Padded::of(size.bytes, size.slots) == Some(size);
            is_padded.then_some(Label { id, size }).ok_or(Miss::Damaged)
        };
        let labels: Vec<_> = (0..count.min(PACKS + 1)).map(label).collect::<Result<_, _>>()?;
        is_within_limits(&labels, kind).then_some(Self { salt, labels }).ok_or(Miss::Damaged)
    }

    fn to_bytes(&self) -> Vec<u8> {
        let count = (self.labels.len() as u32).to_le_bytes();
        let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &self.salt.0, &count].concat();
        for Label { id, size } in &self.labels {
            bytes.extend([&id[..], &size.bytes.to_le_bytes(), &size.slots.to_le_bytes()].concat());
        }
        bytes
    }
}

impl Label {
    pub(super) fn file_name(&self) -> String {
        format!("pack-{:032x}", u128::from_be_bytes(self.id))
    }

    pub(super) fn blocks(&self) -> u64 {
        self.size.bytes / BLOCK_BYTES
    }

    pub(super) fn file_bytes(&self) -> u64 {
        self.size.bytes + self.blocks() * MAC_BYTES as u64
    }

    fn body_bytes(&self) -> usize {
        KEY_BYTES + self.size.slots as usize * ENTRY_BYTES
    }
}

fn take<const N: usize>(file: &mut dyn Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact(&mut bytes).map(|()| bytes)
}
