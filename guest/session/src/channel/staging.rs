//! Memory for staged uploads.
//!
//! A small upload is *staged*: it is copied aside at once, so that its call need not wait until the
//! client asks for the bytes. The blocks of finished ones are kept for the next.

/// What all staged uploads may hold at once. Past it, a call waits for its upload instead.
pub(crate) const STAGED_BYTES: u64 = 32 << 20;
/// The most that the cache keeps.
const MOST_BYTES: usize = 16 << 20;
const LEAST_BLOCK: usize = 64;

/// Free blocks, whose lengths are powers of two.
#[derive(Default)]
pub(crate) struct StagingCache {
    by_power: Vec<Vec<Vec<u8>>>,
    bytes: usize,
}

impl StagingCache {
    /// A block of at least `len` bytes, which may still hold what it was last used for.
    pub(crate) fn take(&mut self, len: usize) -> Vec<u8> {
        let len = len.max(LEAST_BLOCK).next_power_of_two();
        let spare = self.by_power.get_mut(len.ilog2() as usize).and_then(Vec::pop);
        spare.inspect(|_| self.bytes -= len).unwrap_or_else(|| vec![0; len])
    }

    /// Takes a block back. At the limit it lets all others go, so that lengths no longer in use
    /// cannot keep new ones out.
    pub(crate) fn keep(&mut self, block: Vec<u8>) {
        let len = block.len();
        if len > MOST_BYTES {
            return;
        }
        if self.bytes + len > MOST_BYTES {
            *self = Self::default();
        }
        let power = len.ilog2() as usize;
        self.by_power.resize_with(self.by_power.len().max(power + 1), Vec::new);
        self.by_power[power].push(block);
        self.bytes += len;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_serves_again_for_lengths_that_need_its_size() {
        let mut staging_cache = StagingCache::default();
        staging_cache.keep(vec![7; 1024]);
        let taken = [0, 512, 1025, 513, 1024].map(|len| staging_cache.take(len));
        assert_eq!(taken.each_ref().map(Vec::len), [64, 512, 2048, 1024, 1024]);
        assert_eq!(taken.map(|block| block[0]), [0, 0, 0, 7, 0]);
        assert_eq!(staging_cache.bytes, 0);
    }

    #[test]
    fn one_block_past_the_limit_replaces_the_others() {
        let mut staging_cache = StagingCache::default();
        (0..4).for_each(|_| staging_cache.keep(vec![7; MOST_BYTES / 4]));
        staging_cache.keep(vec![0; 2 * MOST_BYTES]);
        assert_eq!(staging_cache.bytes, MOST_BYTES);
        staging_cache.keep(vec![8; LEAST_BLOCK]);
        assert_eq!(staging_cache.bytes, LEAST_BLOCK);
        assert_eq!([MOST_BYTES / 4, 1].map(|len| staging_cache.take(len)[0]), [0, 8]);
    }
}
