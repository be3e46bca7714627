//! Moves the arena's pages on a thread of its own, since a driver takes longer for that than some
//! schedules have between two calls.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};
use std::thread::JoinHandle;

use evenbeat_core::device::{DeviceAddr, DeviceError, Extent, PageMove};
use evenbeat_core::failure::FaultKind;

use crate::driver::Pager;

pub(crate) struct Mover {
    requests: SyncSender<Option<PageMove>>,
    outcomes: Receiver<Result<bool, DeviceError>>,
    thread: JoinHandle<()>,
    /// The move that is under way. One of the spare page holds `None`.
    moving: Option<Option<PageMove>>,
    /// Where each page that has left the arena is mapped now, by its address in the arena.
    away: BTreeMap<DeviceAddr, DeviceAddr>,
}

impl Mover {
    pub(crate) fn start(mut pager: Box<dyn Pager>) -> Result<Self, DeviceError> {
        let (requests, requested) = sync_channel(1);
        let (done, outcomes) = sync_channel(1);
        let work =
            move || _ = requested.iter().try_for_each(|step| done.send(pager.move_page(step)));
        let thread = std::thread::Builder::new().name("pages".into()).spawn(work);
        let thread = thread.map_err(|error| DeviceError::Refused(format!("no thread: {error}")))?;
        Ok(Self { requests, outcomes, thread, moving: None, away: BTreeMap::new() })
    }

    pub(crate) fn begin(&mut self, step: Option<PageMove>) -> Result<(), DeviceError> {
        self.moving = Some(step);
        self.requests.send(step).map_err(|_| lost())
    }

    pub(crate) fn poll(&mut self) -> Result<Option<bool>, DeviceError> {
        match self.outcomes.try_recv() {
            Ok(outcome) => Ok(Some(self.note(outcome?))),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(lost()),
        }
    }

    /// Ends the thread, and gives the ranges where the arena's memory lies.
    pub(crate) fn stop(mut self, arena: Extent, page_bytes: u64) -> Vec<Extent> {
        if self.moving.is_some()
            && let Ok(Ok(moved)) = self.outcomes.recv()
        {
            self.note(moved);
        }
        drop(self.requests);
        let _ = self.thread.join();
        let mut start = arena.addr;
        let mut ranges = Vec::new();
        for (home, addr) in self.away {
            ranges.push(Extent { addr: start, len: home.0 - start.0 });
            ranges.push(Extent { addr, len: page_bytes });
            start = home.offset(page_bytes);
        }
        ranges.push(Extent { addr: start, len: arena.len - (start.0 - arena.addr.0) });
        // The fewer they are, the less a queue can fill with their clearing.
        ranges.retain(|range| range.len > 0 && PageMove::is_in_reach(range.addr));
        ranges.sort_by_key(|range| range.addr);
        ranges.dedup_by(|next, last| {
            let touches = last.addr.offset(last.len) == next.addr;
            last.len += if touches { next.len } else { 0 };
            touches
        });
        ranges
    }

    fn note(&mut self, moved: bool) -> bool {
        if let Some(PageMove { from, to }) = self.moving.take().flatten().filter(|_| moved)
            && self.away.remove(&to).is_none()
        {
            self.away.insert(from, to);
        }
        moved
    }
}

fn lost() -> DeviceError {
    DeviceError::Fault(FaultKind::Other, "the thread that moves pages has ended".into())
}
