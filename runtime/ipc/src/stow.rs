//! A copy for bytes that this core will not read again.

/// Copies between slices of one length. Where the CPU can, it writes past the caches: an ordinary
/// store first reads the line that it replaces, and takes up to three times as long.
pub fn stow(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len(), "both sides of a copy have one length");
    #[cfg(not(target_arch = "x86_64"))]
    to.copy_from_slice(from);
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::*;
        const LINE: usize = 64;
        /// The CPU's own prefetching stops at the end of each page.
        const AHEAD: usize = 2048;

        let head = to.as_ptr().addr().wrapping_neg() % LINE;
        let (to_head, to) = to.split_at_mut(head.min(from.len()));
        let (from_head, from) = from.split_at(head.min(from.len()));
        let (to_lines, to_tail) = to.as_chunks_mut::<LINE>();
        let (from_lines, from_tail) = from.as_chunks::<LINE>();
        to_head.copy_from_slice(from_head);
        to_tail.copy_from_slice(from_tail);
        // SAFETY: every x86-64 has SSE2. Each load and store lies within its line, and those of
        // `to` are aligned. A prefetch cannot fault. The fence orders the stores like any others.
        unsafe {
            for (to, from) in to_lines.iter_mut().zip(from_lines) {
                _mm_prefetch::<_MM_HINT_T1>(from.as_ptr().wrapping_add(AHEAD).cast());
                let to = to.as_mut_ptr().cast::<__m128i>();
                let from = from.as_ptr().cast::<__m128i>();
                for part in 0..LINE / size_of::<__m128i>() {
                    _mm_stream_si128(to.add(part), _mm_loadu_si128(from.add(part)));
                }
            }
            _mm_sfence();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_copies_every_length_at_every_alignment_and_nothing_beside() {
        let from: Vec<u8> = (1..=255).cycle().take(300).collect();
        for (start, len) in (0..64).flat_map(|start| (0..200).map(move |len| (start, len))) {
            let mut ours = [0; 300];
            let mut expected = [0; 300];
            stow(&mut ours[start..][..len], &from[3..][..len]);
            expected[start..][..len].copy_from_slice(&from[3..][..len]);
            assert_eq!(ours, expected, "{len} bytes at {start}");
        }
    }
}
