//! Writes what has been fetched into host memory, so that no thread of the program sees only a
//! part.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use evenbeat_core::device::{DeviceAddr, Extent, Patch, differing_bytes};

use super::mirror::{LINE, Mirror, Mirrors};
use super::patches::flags_last;
use super::state::{Coherence, Intruder, SyncState};
use crate::error::Error;
use crate::host::Exclusion;
use crate::os::address_space::{page_bytes, pointer};
use crate::os::{address_space, lock};

/// Past this many runs of pages, the gaps between them are closed too, since a process may have
/// only so many mappings.
const MOST_RUNS: usize = 16_384;
/// Closed pages are read and written in pieces of this many lines.
const PIECE_LINES: usize = 2048;

/// Patches of one mirror that lie in a run of pages.
struct Run<'a> {
    mirror: &'a Mirror,
    patches: &'a [Patch],
    pages: Extent,
}

/// The host address of a word that the host has changed too.
struct Conflict(DeviceAddr);

impl Coherence {
    pub(super) fn publish(&self, sync: &mut SyncState) -> Result<(), Error> {
        let patches = std::mem::take(&mut sync.fetched.patches);
        if patches.is_empty() {
            return Ok(());
        }
        // An upload that reads a shadow came before the scan, so it is over.
        let mut tracker = lock(&self.host.tracker);
        let runs = runs(&sync.mirrors, &patches);
        let mut words = patches.iter().flat_map(|patch| patch.masks).filter(|&mask| mask != 0);
        let mirrors = runs.chunk_by(|one, next| one.mirror.addr() == next.mirror.addr());
        let file_pages =
            mirrors.clone().flat_map(|runs| &runs[0].mirror.file_pages).collect::<Vec<_>>();
        let has_order = words.nth(1).is_some();
        let sharers = has_order.then(|| lock(&self.host.sharers).of(&file_pages));
        let is_alone = sharers.as_ref().is_some_and(Vec::is_empty);
        let written = write(&runs, sharers.and_then(Exclusion::new));
        runs.iter().for_each(|run| tracker.note(run.mirror.addr(), run.pages));
        drop(tracker);
        let is_kept_out = written.map_err(|Conflict(word)| self.fail_for_conflict(word))?;
        let has_hidden_sharer = |runs: &[Run<'_>]| {
            let pages: Vec<_> = runs.iter().map(|run| run.pages).collect();
            lock(&self.host.sharers).has_hidden(&runs[0].mirror.file_pages, &pages)
        };
        let happened = "a kernel's writes were put in pages that cannot be protected";
        if !is_kept_out {
            return Err(self.fail_for_intruder(Intruder::Thread, happened));
        }
        if is_alone && mirrors.into_iter().any(has_hidden_sharer) {
            return Err(self.fail_for_intruder(Intruder::Hidden, happened));
        }
        for patch in &patches {
            let mirror = sync.mirrors.of_mut(patch).ok_or(Error::NoBuffer)?;
            let offset = mirror.offset_of(patch) as usize;
            apply(patch, &mut mirror.shadow_mut()[offset..]);
        }
        Ok(())
    }
}

/// Says whether every other thread was kept out.
fn write(runs: &[Run<'_>], mut exclusion: Option<Exclusion>) -> Result<bool, Conflict> {
    let memory = exclusion.as_ref().and_then(Exclusion::memory);
    let (closed, open): (Vec<_>, Vec<_>) = runs.iter().partition(|run| {
        exclusion
            .as_mut()
            .zip(memory.as_ref())
            .is_some_and(|(exclusion, memory)| run.close(exclusion, memory))
    });
    for (run, memory) in closed.iter().zip(memory.iter().cycle()) {
        run.write_closed(memory)?;
    }
    // Nothing is allocated during the pause, since a paused thread may hold the allocator's lock.
    let mapped = open
        .into_iter()
        .filter(|run| run.mirror.block.is_own() || address_space::is_readable(run.pages));
    let mut lines: Vec<_> = mapped.map(|run| (run.mirror, flags_last(run.patches))).collect();
    lines.sort_by_key(|(_, patches)| std::cmp::Reverse(patches.len()));
    let store_all = || {
        lines.iter().try_for_each(|(mirror, patches)| {
            // SAFETY: the pages are there, and a kernel may write these bytes of the block.
            patches.iter().try_for_each(|patch| unsafe { store(mirror, patch) })
        })
    };
    let (stored, has_woken) = match exclusion.as_mut().filter(|_| !lines.is_empty()) {
        Some(exclusion) => exclusion.paused(Duration::MAX, store_all),
        None => (store_all(), false),
    };
    stored.map(|()| !has_woken)
}

/// Cuts a normalized list where the mirror changes, where a page can be closed and the next cannot,
/// and at gaps of whole pages.
fn runs<'a>(mirrors: &'a Mirrors, mut patches: &'a [Patch]) -> Vec<Run<'a>> {
    let page = page_bytes();
    let gaps = patches.windows(2).filter(|pair| pair[1].shadow.0 - pair[0].shadow.0 > page).count();
    let mut runs = Vec::new();
    while let Some(mirror) = patches.first().and_then(|first| mirrors.of(first)) {
        let line = |patch: &Patch| Extent { addr: mirror.host(mirror.offset_of(patch)), len: LINE };
        let is_closable =
            |patch: &Patch| mirror.pages.is_some_and(|pages| pages.contains(line(patch)));
        let goes_on = |pair: &&[Patch]| {
            let is_near = || line(&pair[1]).addr.0 / page <= line(&pair[0]).addr.0 / page + 1;
            mirror.offset_of(&pair[1]) < mirror.shadow().len() as u64
                && is_closable(&pair[0]) == is_closable(&pair[1])
                && (gaps > MOST_RUNS || is_near())
        };
        let own;
        (own, patches) = patches.split_at(1 + patches.windows(2).take_while(goes_on).count());
        let start = line(&own[0]).addr;
        let len = line(&own[own.len() - 1]).addr.0 + LINE - start.0;
        runs.push(Run {
            mirror,
            patches: own,
            pages: address_space::pages_around(Extent { addr: start, len }),
        });
    }
    runs
}

impl Run<'_> {
    /// Says whether its pages are closed, and the system lets us write them all the same.
    fn close(&self, exclusion: &mut Exclusion, memory: &File) -> bool {
        let mut byte = [0];
        let at = self.pages.addr.0;
        self.mirror.pages.is_some_and(|pages| pages.contains(self.pages))
            // SAFETY: they are wholly the block's, and this thread uses only `memory` to reach
            // them.
            && unsafe { exclusion.close(self.pages) }
            && (memory.read_exact_at(&mut byte, at).and_then(|()| memory.write_all_at(&byte, at)).is_ok()
                || exclusion.reopen_last())
    }

    fn write_closed(&self, memory: &File) -> Result<(), Conflict> {
        let mut bytes = Vec::new();
        let neighbours =
            self.patches.chunk_by(|one, next| next.shadow.0 - one.shadow.0 <= 8 * LINE);
        for piece in neighbours.flat_map(|near| near.chunks(PIECE_LINES)) {
            let first = self.mirror.offset_of(&piece[0]);
            let host = self.mirror.host(first);
            bytes.resize(
                (self.mirror.offset_of(&piece[piece.len() - 1]) + LINE - first) as usize,
                0,
            );
            // These fail only if the program has unmapped the memory.
            if memory.read_exact_at(&mut bytes, host.0).is_err() {
                continue;
            }
            for patch in piece {
                let line = &mut bytes[(self.mirror.offset_of(patch) - first) as usize..];
                for (at, &word) in line[..Patch::LINE].as_chunks().0.iter().enumerate() {
                    check(self.mirror, patch, at, word)?;
                }
                apply(patch, line);
            }
            let _ = memory.write_all_at(&bytes, host.0);
        }
        Ok(())
    }
}

/// Writes each word at once. The program may be writing its other bytes.
///
/// # Safety
///
/// The patch's bytes are writable, and so, since they share a page, are its words.
unsafe fn store(mirror: &Mirror, patch: &Patch) -> Result<(), Conflict> {
    let line = pointer(mirror.host(mirror.offset_of(patch))).cast::<u64>();
    for at in (0..Patch::WORDS).filter(|&at| patch.masks[at] != 0) {
        // SAFETY: the caller's promise, and the address is aligned.
        let word = unsafe { AtomicU64::from_ptr(line.add(at)) };
        let merge = |old: u64| u64::from_ne_bytes(patch.word_over(at, old.to_ne_bytes()));
        check(
            mirror,
            patch,
            at,
            word.update(Ordering::Release, Ordering::Relaxed, merge).to_ne_bytes(),
        )?;
    }
    Ok(())
}

/// Fails if the host's word has a change of its own in a byte that a patch writes.
fn check(mirror: &Mirror, patch: &Patch, at: usize, word: [u8; 8]) -> Result<(), Conflict> {
    match differing_bytes(word, mirror.shadow_words(patch)[at]) & patch.masks[at] {
        0 => Ok(()),
        _ => Err(Conflict(mirror.host(mirror.offset_of(patch) + 8 * at as u64))),
    }
}

/// Writes a patch to the line at the start of some bytes.
fn apply(patch: &Patch, bytes: &mut [u8]) {
    for (at, word) in bytes[..Patch::LINE].as_chunks_mut().0.iter_mut().enumerate() {
        *word = patch.word_over(at, *word);
    }
}
