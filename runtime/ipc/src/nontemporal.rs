//! A copy for bytes that this core will not read again.

use std::ptr;

/// Copies between slices of one length. Where the CPU can, it writes past the caches: an ordinary
/// store first reads the line that it replaces, and takes up to three times as long.
pub fn copy_nontemporal(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len(), "both sides of a copy have one length");
    // SAFETY: both slices have this many bytes.
    unsafe { copy_raw(from.as_ptr(), to.as_mut_ptr(), to.len()) };
}

/// # Safety
///
/// `from` is readable and `to` is writable for `len` bytes. If they overlap, the copy is garbled.
pub(crate) unsafe fn copy_raw(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    #[cfg(not(target_arch = "x86_64"))]
    unsafe {
        ptr::copy(from, to, len);
    }
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::*;
        const LINE: usize = 64;
        /// The CPU's own prefetching stops at the end of each page.
        const AHEAD: usize = 2048;

        // Whole cache lines of `to` lie between these offsets.
        let start = (to.addr().wrapping_neg() % LINE).min(len);
        let lines = (len - start) / LINE;
        let end = start + lines * LINE;
        // SAFETY: every x86-64 has SSE2. Each load and store lies within `len` bytes, and the
        // streaming stores are aligned. A prefetch cannot fault. The fence orders the stores like
        // any others.
        unsafe {
            ptr::copy(from, to, start);
            ptr::copy(from.add(end), to.add(end), len - end);
            for line in 0..lines {
                let from = from.add(start + line * LINE);
                _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(AHEAD).cast());
                let to = to.add(start + line * LINE).cast::<__m128i>();
                let from = from.cast::<__m128i>();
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
            copy_nontemporal(&mut ours[start..][..len], &from[3..][..len]);
            expected[start..][..len].copy_from_slice(&from[3..][..len]);
            assert_eq!(ours, expected, "{len} bytes at {start}");
        }
    }
}
