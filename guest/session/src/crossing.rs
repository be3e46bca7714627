//! Work that involves another GPU than its stream's.

use evenbeat_core::device::{GpuId, Region};
use evenbeat_core::order::StreamKind;
use evenbeat_core::program::{Point, StreamId};

use crate::{Error, Process};

impl Process {
    /// Holds a stream until a point of any other.
    pub(crate) fn follow(&self, stream: StreamId, point: Point) -> Result<(), Error> {
        drop(self.link.order(|order, emit| order.wait(stream, point, emit))?);
        // What one GPU has written to shared memory reaches another by way of the host.
        let source = point.stream.gpu();
        if source != stream.gpu() && self.coherence[source.index()].may_have_changes()? {
            self.call(stream, || ())?;
        }
        Ok(())
    }

    /// Has `work` enqueue in a stream of a GPU, as if that were part of `stream`.
    pub(crate) fn on<T>(
        &self,
        gpu: GpuId,
        stream: StreamId,
        work: impl FnOnce(StreamId) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if gpu == stream.gpu() {
            return work(stream);
        }
        let branch = self.create_stream(gpu, StreamKind::NonBlocking)?;
        let outcome = self
            .mark(stream)
            .and_then(|start| self.follow(branch, start))
            .and_then(|()| work(branch));
        let joined = self.mark(branch).and_then(|end| self.follow(stream, end));
        self.destroy_stream(branch).and(joined).and(outcome)
    }

    /// Copies between regions of one shape on two GPUs, and gives the point where that is done.
    pub(crate) fn copy_to_peer(
        &self,
        stream: StreamId,
        (target, to): (GpuId, Region),
        (source, from): (GpuId, Region),
    ) -> Result<Point, Error> {
        let most = self.session.peer_copy_bytes;
        self.on(target, stream, |receiver| {
            self.on(source, stream, |sender| {
                from.pieces(most).zip(to.pieces(most)).try_for_each(|(from, to)| {
                    let from = (sender, from);
                    let to = (receiver, to);
                    self.link
                        .order(|order, emit| order.copy_to_peer(from, to, emit).map(drop))
                        .map(drop)
                })
            })
        })?;
        self.mark(stream)
    }

    /// The end of a stream's work so far.
    pub(crate) fn mark(&self, stream: StreamId) -> Result<Point, Error> {
        Ok(self.link.admit(stream)?.state.order.end(stream))
    }
}
