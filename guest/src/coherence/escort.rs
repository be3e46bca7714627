//! Brings the GPU's changes along with the end of a stream, which saves a wait its second round trip.
//!
//! cuDNN maps four bytes, so without this every wait of a program that uses it would take two.

use evenbeat_core::device::{DeviceAddr, Region};
use evenbeat_core::program::Point;

use super::{Coherence, Shared};
use crate::Error;
use crate::address_space::address;
use crate::changes::{Changes, Look};
use crate::transfer::{Role, Transfer};

/// The most that is downloaded in the hope that nothing will have made it stale.
const MOST_BYTES: u64 = 64 << 10;
const MOST_BUFFERS: usize = 8;

impl Coherence {
    /// Waits for a point. If all that may write shared memory is known to come before it, this
    /// also does the work of a [pull](Self::pull), unless another thread comes between.
    pub(crate) fn settle_with_changes(&self, point: Point) -> Result<(), Error> {
        let mut copies = Vec::new();
        let Some((end, before)) = self.enqueue_copies(point, &mut copies) else {
            return self.link.settle(&[point]);
        };
        self.link.settle(&[end])?;
        let Some(mut shared) = self.shared()?.filter(|it| it.version() == Some(before)) else {
            return Ok(());
        };
        let mut look = Look::default();
        for (host, copy) in &copies {
            let mirror = &shared.mirrors[host];
            look.compare(*host, mirror.on_gpu, copy, mirror.twin());
        }
        for (buffer, patch) in Changes::at_rest(look).iter() {
            shared.mirrors.get_mut(buffer).ok_or(Error::NoBuffer)?.take_from_gpu(patch);
        }
        shared.mirrors.values_mut().for_each(|mirror| mirror.written = false);
        shared.writers.clear();
        shared.epoch += 1;
        Ok(())
    }

    /// Gives the point by which `copies` are full, and the version that they are good for.
    fn enqueue_copies(
        &self,
        point: Point,
        copies: &mut Vec<(DeviceAddr, Vec<u8>)>,
    ) -> Option<(Point, Version)> {
        let shared = self.shared().ok()??;
        let version = shared.version()?;
        let written = || shared.mirrors.values().filter(|mirror| mirror.written);
        if written().count() > MOST_BUFFERS
            || written().map(|it| it.host.len).sum::<u64>() > MOST_BYTES
        {
            return None;
        }
        // Waiting for room here would hold the lock that a host function in the stream needs.
        let mut admitted = self.link.admit_at(point, MOST_BUFFERS as u64)?;
        // The point is its stream's end, so it follows whatever that stream has waited for.
        let order = &admitted.state.order;
        let is_before = |it| order.is_settled(it) || order.follows(point.stream, it) == Ok(true);
        let writers = shared.writers.iter().map(|(&stream, &count)| Point { stream, count });
        writers.chain(shared.last).all(is_before).then_some(())?;
        let mut end = point;
        for mirror in written() {
            let mut copy = vec![0; mirror.host.len as usize];
            let to = Region::linear(address(copy.as_mut_ptr()), mirror.host.len);
            // SAFETY: the caller keeps the copy until this has settled or the session has failed.
            let sink = unsafe { Transfer::new(to, Role::Sink(None)) };
            end = admitted.download(sink, Region::linear(mirror.on_gpu, mirror.host.len));
            copies.push((mirror.host.addr, copy));
        }
        Some((end, version))
    }
}

/// Changes with any push, pull, writer, or end of a buffer.
type Version = (u64, u64, Option<Point>);

impl Shared {
    /// `None` unless there are writers, and all have their places.
    fn version(&self) -> Option<Version> {
        let has_placed_writers = self.entering == 0 && !self.writers.is_empty();
        has_placed_writers.then_some((self.epoch, self.entered, self.last))
    }
}
