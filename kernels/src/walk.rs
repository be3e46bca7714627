//! How the copy and fill kernels spread a region's rows over their threads.

use evenbeat_core::device::Region;

/// `COPY_THREADS` in the source.
pub const COPY_THREADS: u32 = 256;
/// `SLOT_COPY_THREADS` in the source.
pub const SLOT_COPY_THREADS: u32 = 32;
/// Threads that fill a compute unit. More would only wait their turn.
const UNIT_THREADS: u64 = 2048;
/// The share of a row that is worth a thread.
const THREAD_BYTES: u64 = 32;

/// The fields of the source's `Walk` that do not come straight from the region.
#[derive(Debug, PartialEq, Eq)]
pub struct Walk {
    pub first_row: u64,
    pub rows: u64,
    pub start: u64,
    pub stop: u64,
    pub team: u32,
    pub teams: u32,
}

impl Walk {
    /// Covers bytes `start..start + len` of rows that are `width` wide.
    pub fn new(width: u64, start: u64, len: u64, units: u32) -> Self {
        if len == 0 || width == 0 {
            return Self { first_row: 0, rows: 0, start: 0, stop: 0, team: 1, teams: 1 };
        }
        let last = start.saturating_add(len - 1);
        let first_row = start / width;
        let rows = last / width - first_row + 1;
        let threads = (u64::from(units) * UNIT_THREADS).min(1 << 30);
        // However many rows there are, neighbouring threads take neighbouring bytes.
        let most = (threads / rows).max(COPY_THREADS.into());
        let team = width.min(len).div_ceil(THREAD_BYTES).min(most);
        Self {
            first_row,
            rows,
            start: start % width,
            stop: last % width + 1,
            team: team as u32,
            teams: rows.min(threads / team) as u32,
        }
    }

    pub fn blocks(&self, block_threads: u32) -> u32 {
        (self.team * self.teams).div_ceil(block_threads)
    }
}

/// Joins the rows of regions of one shape into a single row, if none of them has a gap.
pub fn flatten<const N: usize>(regions: [Region; N]) -> [Region; N] {
    let dense = |region: &Region| region.span().is_some_and(|span| span.len == region.bytes());
    if regions.iter().all(dense) {
        regions.map(|region| Region::linear(region.addr, region.bytes()))
    } else {
        regions
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_past_four_gibibytes_keeps_its_rows_and_columns() {
        let walk = Walk::new(5 << 30, (9 << 30) + 1, 7 << 30, 8);
        let start = (4 << 30) + 1;
        let stop = (1 << 30) + 1;
        assert_eq!(walk, Walk { first_row: 1, rows: 3, start, stop, team: 5461, teams: 3 });
        assert_eq!(walk.blocks(COPY_THREADS), 64);
    }

    #[test]
    fn narrow_rows_get_a_thread_each_until_the_gpu_is_full() {
        let walk = Walk::new(3, 0, 3 << 40, 2);
        assert_eq!((walk.rows, walk.team, walk.teams), (1 << 40, 1, 4096));
    }
}
