//! A byte string as its differences from another of the same length.
//!
//! They are a list of runs. Each has the bytes to skip and its length, as varints, and then its
//! new bytes.

/// A run takes in this many equal bytes, since starting another would cost no less.
const LONGEST_GAP: usize = 2;
const WORD: usize = size_of::<u64>();

/// The 64-bit words in which two strings differ, counted no further than `most`.
pub(super) fn count(old: &[u8], new: &[u8], most: usize) -> usize {
    let (old_words, old_rest) = old.as_chunks::<WORD>();
    let (new_words, new_rest) = new.as_chunks::<WORD>();
    let words = old_words.iter().zip(new_words).filter(|(old, new)| old != new);
    words.take(most).count() + usize::from(old_rest != new_rest)
}

/// Appends the differences that turn `old` into `new`.
pub(super) fn write(old: &[u8], new: &[u8], out: &mut Vec<u8>) {
    let mut done = 0;
    while let Some(skip) = first_difference(&old[done..], &new[done..]) {
        let start = done + skip;
        done = start + 1;
        while let Some(at) = (done..new.len()).take(LONGEST_GAP + 1).find(|&i| old[i] != new[i]) {
            done = at + 1;
        }
        super::encode_to(&(skip, done - start), &mut *out);
        out.extend_from_slice(&new[start..done]);
    }
}

/// Applies a peer's differences. Gives `None` if they are cut short or reach past the end.
pub(super) fn apply(mut differences: &[u8], mut bytes: &mut [u8]) -> Option<()> {
    while !differences.is_empty() {
        let ((skip, len), rest) = postcard::take_from_bytes::<(usize, usize)>(differences).ok()?;
        differences = rest;
        bytes.split_off_mut(..skip)?;
        // Every run moves on, so their number is bounded by the string's length.
        let run = bytes.split_off_mut(..len).filter(|run| !run.is_empty())?;
        run.copy_from_slice(differences.split_off(..len)?);
    }
    Some(())
}

fn first_difference(old: &[u8], new: &[u8]) -> Option<usize> {
    let words = old.as_chunks::<WORD>().0.iter().zip(new.as_chunks::<WORD>().0);
    let equal = words.take_while(|(old, new)| old == new).count() * WORD;
    (equal..new.len()).find(|&at| old[at] != new[at])
}
