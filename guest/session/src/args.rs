//! Room for a launch's arguments, which takes no allocation.

use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use bytes::{Bytes, BytesMut};
use evenbeat_core::bulk::Slab;

/// Nobody waits for it, since a forked child may find it held for good.
static SLAB: Mutex<Slab> = Mutex::new(Slab::new());

/// The bytes of a launch's arguments. They hold a chunk that others need, so whoever keeps them
/// past the call makes a copy.
pub struct Args(BytesMut);

impl Args {
    /// So many zeros.
    pub fn zeroed(len: usize) -> Self {
        Self(SLAB.try_lock().map_or_else(|_| BytesMut::zeroed(len), |mut slab| slab.zeroed(len)))
    }

    /// A copy of some bytes.
    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut args = Self::zeroed(bytes.len());
        args.copy_from_slice(bytes);
        args
    }

    /// A copy that may be kept.
    pub(crate) fn lasting(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    pub(crate) fn freeze(self) -> Bytes {
        self.0.freeze()
    }
}

impl Deref for Args {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Args {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
