//! What one side has changed in shared memory while the other was running, and in which order the
//! other is to be given it.
//!
//! A program that polls a flag takes the data behind the flag to be there too. Memory does not
//! show which word is the flag, but it is nearly always the first or the last that changed in its
//! buffer. So those *ends* are read before the rest and written after it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::iter::repeat;
use std::sync::atomic::{AtomicU64, Ordering};

use evenbeat_core::device::{DeviceAddr, Patch};

use crate::address_space::pointer;

/// The most looks that are taken while the ends keep changing, as a counter does.
const LOOKS: usize = 3;
/// Unchanged memory is passed over in pieces of this size.
const STRIDE: usize = 256;
const PATCH_SPAN: u64 = 8 * Patch::WORDS as u64;

/// The changes that one pass found in each buffer, in the order of their addresses on the GPU.
#[derive(Default)]
pub(crate) struct Look(BTreeMap<DeviceAddr, Vec<Patch>>);

/// Patches, each with its buffer. No two share a byte, and buffers with more come first.
#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) body: Vec<(DeviceAddr, Patch)>,
    pub(crate) ends: Vec<(DeviceAddr, Patch)>,
}

/// New values for some bytes of an aligned 64-bit word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Word {
    pub(crate) addr: DeviceAddr,
    pub(crate) mask: u8,
    pub(crate) bytes: [u8; 8],
}

impl Changes {
    /// Looks again until the ends hold still, so that the body is no older than they are.
    pub(crate) fn gather<E>(mut look: impl FnMut() -> Result<Look, E>) -> Result<Self, E> {
        let mut earlier = look()?;
        if earlier.0.is_empty() {
            return Ok(Self::default());
        }
        let mut later = look()?;
        for _ in 2..LOOKS {
            if !earlier.ends().eq(later.ends()) {
                earlier = std::mem::replace(&mut later, look()?);
            }
        }
        // A word that is an end in either look keeps its earlier value. A newer one waits its turn.
        let ends = later.end_places().chain(earlier.end_places()).collect::<BTreeSet<_>>();
        later.take_all(&ends);
        Ok(Self::of(earlier.take_all(&ends), later))
    }

    /// From one look at memory that nothing is writing.
    pub(crate) fn at_rest(mut look: Look) -> Self {
        Self::of(look.take_all(&look.end_places().collect()), look)
    }

    fn of(mut ends: Vec<(DeviceAddr, Patch)>, Look(rest): Look) -> Self {
        ends.sort_by_key(|(buffer, _)| Reverse(rest.get(buffer).map_or(0, Vec::len)));
        let mut buffers: Vec<_> = rest.into_iter().collect();
        buffers.sort_by_key(|(_, patches)| Reverse(patches.len()));
        let all = buffers.into_iter().flat_map(|(buffer, patches)| repeat(buffer).zip(patches));
        Self { body: all.filter(|(_, patch)| patch.masks != [0; Patch::WORDS]).collect(), ends }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &(DeviceAddr, Patch)> {
        self.body.iter().chain(&self.ends)
    }
}

impl Look {
    /// Adds the bytes of a buffer that differ from `old`. They lie at `on_gpu`, after all so far.
    pub(crate) fn compare(
        &mut self,
        buffer: DeviceAddr,
        on_gpu: DeviceAddr,
        new: &[u8],
        old: &[u8],
    ) {
        if new == old {
            return;
        }
        let patches = self.0.entry(buffer).or_default();
        Word::each_changed(on_gpu, new, old, |word| {
            let (to, index) = place(word.addr);
            if patches.last().is_none_or(|last| last.to != to) {
                patches.push(Patch { to, ..Patch::default() });
            }
            if let Some(patch) = patches.last_mut() {
                patch.masks[index] |= word.mask;
                let bytes = word.over(u64::from_le_bytes(patch.words[index]));
                patch.words[index] = bytes.to_le_bytes();
            }
        });
    }

    fn ends(&self) -> impl Iterator<Item = (DeviceAddr, Word)> {
        self.0.iter().flat_map(|(&buffer, patches)| {
            let first = patches.first().and_then(|patch| Word::all(patch).next());
            let last = patches.last().and_then(|patch| Word::all(patch).last());
            first.into_iter().chain(last).map(move |word| (buffer, word))
        })
    }

    fn end_places(&self) -> impl Iterator<Item = (DeviceAddr, DeviceAddr)> {
        self.ends().map(|(buffer, word)| (buffer, word.addr))
    }

    fn take_all(&mut self, words: &BTreeSet<(DeviceAddr, DeviceAddr)>) -> Vec<(DeviceAddr, Patch)> {
        words
            .iter()
            .filter_map(|&(buffer, addr)| Some((buffer, self.take(buffer, addr)?)))
            .collect()
    }

    /// Moves one word to a patch of its own.
    fn take(&mut self, buffer: DeviceAddr, addr: DeviceAddr) -> Option<Patch> {
        let (patches, (to, index)) = (self.0.get_mut(&buffer)?, place(addr));
        let found = patches.binary_search_by_key(&to, |patch| patch.to).ok()?;
        let mut alone = Patch { masks: [0; Patch::WORDS], ..patches[found] };
        alone.masks[index] = std::mem::take(&mut patches[found].masks[index]);
        (alone.masks[index] != 0).then_some(alone)
    }
}

impl Word {
    /// Those that a patch writes to.
    pub(crate) fn all(patch: &Patch) -> impl Iterator<Item = Self> {
        (0..Patch::WORDS).filter(|&index| patch.masks[index] != 0).map(|index| Self {
            addr: patch.to.offset(8 * index as u64),
            mask: patch.masks[index],
            bytes: patch.words[index],
        })
    }

    /// Visits those in which `new` differs from `old`, if both lie at `addr`.
    pub(crate) fn each_changed(
        addr: DeviceAddr,
        new: &[u8],
        old: &[u8],
        mut visit: impl FnMut(Self),
    ) {
        let mut compare = |addr: u64, new: [u8; 8], old: [u8; 8]| {
            let mask = nonzero_bytes(u64::from_le_bytes(new) ^ u64::from_le_bytes(old));
            if mask != 0 {
                visit(Self { addr: DeviceAddr(addr), mask, bytes: new });
            }
        };
        let padded = |bytes: &[u8], skipped: usize| {
            let mut word = [0; 8];
            word[skipped..][..bytes.len()].copy_from_slice(bytes);
            word
        };
        let (skipped, head) =
            (addr.0 as usize % 8, new.len().min(addr.0.wrapping_neg() as usize % 8));
        compare(addr.0 & !7, padded(&new[..head], skipped), padded(&old[..head], skipped));
        let strides = new[head..].chunks(STRIDE).zip(old[head..].chunks(STRIDE));
        for (start, (new, old)) in (addr.0 + head as u64..).step_by(STRIDE).zip(strides) {
            if new != old {
                let ((new, new_rest), (old, old_rest)) = (new.as_chunks(), old.as_chunks());
                for (index, (new, old)) in new.iter().zip(old).enumerate() {
                    compare(start + 8 * index as u64, *new, *old);
                }
                compare(start + 8 * new.len() as u64, padded(new_rest, 0), padded(old_rest, 0));
            }
        }
    }

    /// Writes its bytes to host memory all at once. The program may be writing their neighbours.
    ///
    /// # Safety
    ///
    /// Those bytes are writable, and so, since they share a page, is the word.
    pub(crate) unsafe fn store(self) {
        // SAFETY: the caller's promise, and the address is aligned.
        let word = unsafe { AtomicU64::from_ptr(pointer(self.addr).cast()) };
        if self.mask == u8::MAX {
            word.store(u64::from_ne_bytes(self.bytes), Ordering::Release);
        } else {
            let merge = |old: u64| self.over(u64::from_le(old)).to_le();
            word.update(Ordering::Release, Ordering::Relaxed, merge);
        }
    }

    /// A little-endian word with these bytes in it.
    pub(crate) fn over(self, old: u64) -> u64 {
        // Byte `i` keeps bit `i` of the mask, and then becomes all ones if it has that.
        let spread = (u64::from(self.mask) * LOW_BITS) & 0x8040_2010_0804_0201;
        let bits = (high_bits_of_nonzero(spread) >> 7) * 0xff;
        old & !bits | u64::from_le_bytes(self.bytes) & bits
    }
}

const LOW_BITS: u64 = u64::MAX / 0xff;

/// The top bit of each byte that is not zero.
fn high_bits_of_nonzero(word: u64) -> u64 {
    let low = 0x7f * LOW_BITS;
    (((word & low) + low) | word) & !low
}

/// A bit for each byte that is not zero.
fn nonzero_bytes(word: u64) -> u8 {
    ((high_bits_of_nonzero(word) >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8
}

/// The patch that a word belongs in, and its index there.
fn place(word: DeviceAddr) -> (DeviceAddr, usize) {
    (DeviceAddr(word.0 - word.0 % PATCH_SPAN), (word.0 % PATCH_SPAN / 8) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUFFER: DeviceAddr = DeviceAddr(0x1000);

    /// The bytes of the body and of the ends, where successive looks find these bytes set.
    fn gathered(looks: &[&[(u64, u8)]]) -> [Vec<(u64, u8)>; 2] {
        let mut looks = looks.iter();
        let changes = Changes::gather(|| {
            let (mut look, mut new) = (Look::default(), [0; 1000]);
            looks.next().ok_or(())?.iter().for_each(|&(at, byte)| new[at as usize] = byte);
            look.compare(BUFFER, BUFFER, &new, &[0; 1000]);
            Ok::<_, ()>(look)
        });
        let Changes { body, ends } = changes.expect("one look too many");
        assert_eq!(looks.len(), 0, "too few looks");
        [body, ends].map(|patches| {
            let bytes = patches.iter().flat_map(|(_, patch)| patch.bytes());
            bytes.map(|(addr, byte)| (addr.0 - BUFFER.0, byte)).collect()
        })
    }

    #[test]
    fn exactly_the_changed_bytes_are_found_at_any_alignment() {
        for (skew, len) in (0..8).flat_map(|skew| [1, 7, 8, 300, 2100].map(|len| (skew, len))) {
            // Between them, the words have every mask.
            let changed = |at: usize| (at / 8 + 1) >> (at % 8) & 1 == 1;
            let new: Vec<u8> = (0..len).map(|at| u8::from(changed(at)) << (at % 7 + 1)).collect();
            let (mut look, start, cut) = (Look::default(), BUFFER.offset(skew), len / 2);
            look.compare(BUFFER, start, &new[..cut], &vec![0; cut]);
            look.compare(BUFFER, start.offset(cut as u64), &new[cut..], &vec![0; len - cut]);
            let expected = (0..len).filter(|&at| changed(at));
            let expected = expected.map(|at| (start.offset(at as u64), new[at]));
            assert!(look.0[&BUFFER].iter().flat_map(Patch::bytes).eq(expected), "{skew}, {len}");
        }
    }

    #[test]
    fn a_word_keeps_its_other_bytes() {
        for mask in 0..=u8::MAX {
            let word = Word { addr: BUFFER, mask, bytes: [0xa5; 8] };
            let expected = std::array::from_fn(|i| if mask >> i & 1 == 1 { 0xa5 } else { 0x5a });
            assert_eq!(word.over(0x5a * LOW_BITS).to_le_bytes(), expected);
        }
    }

    #[test]
    fn no_change_takes_one_look() {
        assert_eq!(gathered(&[&[]]), [[], []]);
    }

    #[test]
    fn data_that_the_first_look_missed_goes_before_its_flag() {
        let whole = [(0, 1), (200, 2), (400, 3), (800, 9)];
        let found = gathered(&[&[(800, 9)], &whole, &whole]);
        assert_eq!(found, [[(200, 2), (400, 3)], [(0, 1), (800, 9)]]);
    }

    #[test]
    fn a_counter_never_runs_ahead_of_its_data() {
        let found = gathered(&[
            &[(0, 1), (8, 7)],
            &[(0, 2), (8, 7), (16, 7)],
            &[(0, 4), (8, 7), (16, 7), (24, 7), (32, 7)],
        ]);
        assert_eq!(found, [[(8, 7), (24, 7)], [(0, 2), (16, 7)]]);
    }
}
