//! Addresses and shapes in GPU memory.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An address in GPU memory. It is the same number on the client and on the GPU.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceAddr(pub u64);

impl DeviceAddr {
    /// The address `bytes` further on.
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl fmt::Debug for DeviceAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// An unbroken range of GPU memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// The first byte.
    pub addr: DeviceAddr,
    /// The number of bytes.
    pub len: u64,
}

impl Extent {
    /// Whether `other` lies wholly inside this range.
    pub fn contains(&self, other: Extent) -> bool {
        let skipped = other.addr.0.checked_sub(self.addr.0);
        skipped.is_some_and(|skipped| skipped <= self.len && other.len <= self.len - skipped)
    }

    /// Whether the two have a byte in common.
    pub fn overlaps(&self, other: Extent) -> bool {
        let end = |extent: &Self| extent.addr.0.saturating_add(extent.len);
        self.addr.0.max(other.addr.0) < end(self).min(end(&other))
    }
}

/// A box of bytes: `depth` layers of `height` rows of `width` bytes.
///
/// A copy numbers these bytes from zero, row by row and layer by layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    /// The first byte.
    pub addr: DeviceAddr,
    /// Bytes in a row.
    pub width: u64,
    /// Rows in a layer.
    pub height: u64,
    /// Layers.
    pub depth: u64,
    /// Bytes from one row to the next.
    pub row_pitch: u64,
    /// Bytes from one layer to the next.
    pub layer_pitch: u64,
}

impl Region {
    /// A single row.
    pub fn linear(addr: DeviceAddr, len: u64) -> Self {
        Self { addr, width: len, height: 1, depth: 1, row_pitch: len, layer_pitch: len }
    }

    /// The number of bytes in the box, pitches left out.
    pub fn bytes(&self) -> u64 {
        self.width.saturating_mul(self.height).saturating_mul(self.depth)
    }

    /// Whether both have the same width, height and depth.
    pub fn same_shape(&self, other: &Self) -> bool {
        (self.width, self.height, self.depth) == (other.width, other.height, other.depth)
    }

    /// The range from its first byte to its last, or `None` if it is empty, its rows or layers
    /// overlap, or it runs off the address space.
    pub fn span(&self) -> Option<Extent> {
        let repeat = |inner: u64, count: u64, pitch: u64| match count {
            0 => None,
            1 => Some(inner),
            _ if pitch < inner => None,
            _ => pitch.checked_mul(count - 1)?.checked_add(inner),
        };
        let layer = repeat(self.width, self.height, self.row_pitch)?;
        let len = repeat(layer, self.depth, self.layer_pitch)?;
        self.addr.0.checked_add(len)?;
        (self.width > 0).then_some(Extent { addr: self.addr, len })
    }

    /// The same bytes in the same order, in as few rows and layers as their gaps allow.
    pub(super) fn without_gaps(mut self) -> Self {
        if self.row_pitch.checked_mul(self.height) == Some(self.layer_pitch) {
            self = Self { height: self.height * self.depth, depth: 1, ..self };
        }
        for _ in 0..2 {
            if self.height == 1 || self.row_pitch == self.width {
                let width = self.width * self.height;
                self = Self {
                    width,
                    height: self.depth,
                    row_pitch: self.layer_pitch,
                    depth: 1,
                    ..self
                };
            }
        }
        self
    }

    /// Cuts it into boxes of at most `most` bytes, in the order of its bytes. Regions of one shape
    /// are cut alike. It must have a [`span`](Self::span).
    pub fn pieces(&self, most: u64) -> impl Iterator<Item = Self> + use<> {
        let whole = *self;
        let columns = whole.width.min(most);
        let rows = (most / whole.width).clamp(1, whole.height);
        let layers = (most / (whole.width * whole.height)).clamp(1, whole.depth);
        let starts = |len: u64, step: u64| (0..len).step_by(step as usize);
        let corners = starts(whole.depth, layers).flat_map(move |z| {
            starts(whole.height, rows)
                .flat_map(move |y| starts(whole.width, columns).map(move |x| (x, y, z)))
        });
        corners.map(move |(x, y, z)| Self {
            addr: whole.addr.offset(z * whole.layer_pitch + y * whole.row_pitch + x),
            width: columns.min(whole.width - x),
            height: rows.min(whole.height - y),
            depth: layers.min(whole.depth - z),
            ..whole
        })
    }

    /// The unbroken ranges that hold bytes `start..start + len`, in order. The region must have a
    /// [`span`](Self::span) and hold those bytes.
    pub fn runs(&self, start: u64, len: u64) -> impl Iterator<Item = Extent> + use<> {
        let region = *self;
        let end = start + len;
        let mut at = start;
        std::iter::from_fn(move || {
            (at < end).then(|| {
                let row = at / region.width;
                let column = at % region.width;
                let offset = row / region.height * region.layer_pitch
                    + row % region.height * region.row_pitch
                    + column;
                let len = (region.width - column).min(end - at);
                at += len;
                Extent { addr: region.addr.offset(offset), len }
            })
        })
    }
}
