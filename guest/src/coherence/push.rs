//! Sends what the host has changed.
//!
//! A buffer that no kernel can have written goes as plain uploads. Any other goes as patches, which
//! write the changed bytes and no others.

use evenbeat_core::device::{DeviceAddr, Patch, Region};
use evenbeat_core::program::{GpuOp, Op, Point};

use super::{Coherence, Shared};
use crate::Error;
use crate::changes::{Changes, Look};
use crate::copy::STAGED_BYTES;
use crate::memory::ask_arena;
use crate::transfer::{Role, Transfer};

/// The patches of one upload and launch.
const BATCH: usize = 4096;

impl Coherence {
    /// Gives the point by which the changes are on the GPU.
    pub(super) fn push(&self, shared: &mut Shared) -> Result<Option<Point>, Error> {
        let Shared { last: Some(last), mirrors, .. } = shared else { return Ok(None) };
        for mirror in mirrors.values_mut().filter(|mirror| !mirror.written) {
            for run in mirror.take_runs() {
                let at = |base: DeviceAddr| {
                    Region::linear(base.offset(run.start as u64), run.len() as u64)
                };
                // SAFETY: the twin lives until `unshare` has seen this settle. A later push may
                // change it first, but then sends those bytes again before any kernel runs.
                let source = unsafe { Transfer::new(at(mirror.twin.addr), Role::Source) };
                *last = self.link.admit(last.stream)?.upload(at(mirror.on_gpu), source, false);
                mirror.lent = Some(*last);
            }
        }
        let changes = Changes::gather(|| {
            let mut look = Look::default();
            mirrors.values().filter(|it| it.written).for_each(|mirror| mirror.look(&mut look));
            Ok::<_, Error>(look)
        })?;
        for (buffer, patch) in changes.iter() {
            let mirror = mirrors.get_mut(buffer).ok_or(Error::NoBuffer)?;
            if let Some(upload) = mirror.lent.take() {
                // It would bring these bytes early, and the patch could then undo a kernel's answer.
                self.link.settle(&[upload])?;
            }
            mirror.agree(patch);
        }
        self.send(&changes, last)?;
        Ok(Some(*last))
    }

    fn send(&self, changes: &Changes, last: &mut Point) -> Result<(), Error> {
        let batches = changes.body.chunks(BATCH).chain(changes.ends.chunks(BATCH));
        let Some(most) = batches.clone().map(<[_]>::len).max() else { return Ok(()) };
        let Some(from) = ask_arena(&self.link, self.gpu, (most * Patch::BYTES) as u64)? else {
            return changes.iter().try_for_each(|(_, patch)| self.send_runs(patch, last));
        };
        for batch in batches {
            self.upload(from, batch.iter().map(|(_, patch)| patch.encode()), last)?;
            let patch = GpuOp::Patch { from, count: batch.len() as u16 };
            *last = self.link.admit(last.stream)?.append(Op::Gpu(patch));
        }
        self.link.admit(last.stream)?.append(Op::Free(from));
        Ok(())
    }

    /// Does a patch's work without GPU memory to put it in, at the price of an upload for each run.
    fn send_runs(&self, patch: &Patch, last: &mut Point) -> Result<(), Error> {
        let bytes: Vec<_> = patch.bytes().collect();
        let mut runs = bytes.chunk_by(|one, next| one.0.offset(1) == next.0);
        runs.try_for_each(|run| self.upload(run[0].0, run.iter().map(|it| [it.1]), last))
    }

    fn upload<const N: usize>(
        &self,
        to: DeviceAddr,
        items: impl ExactSizeIterator<Item = [u8; N]>,
        last: &mut Point,
    ) -> Result<(), Error> {
        if self.link.state()?.staged > STAGED_BYTES {
            self.link.settle(&[*last])?;
        }
        let len = items.len() * N;
        let mut block = self.link.state()?.spares.take(len);
        block.as_chunks_mut().0.iter_mut().zip(items).for_each(|(place, item)| *place = item);
        let to = Region::linear(to, len as u64);
        *last = self.link.admit(last.stream)?.upload(to, Transfer::of(block, len), false);
        Ok(())
    }
}
