//! Events that several processes have. Each is a point in a stream of whichever recorded it last.

use std::collections::BTreeMap;

use super::processes::ProcessId;
use super::resources::StreamOp;
use super::streams::Streams;
use crate::failure::{Failure, Violation, ensure};
use crate::limits::SHARED_EVENTS;
use crate::program::{Op, Point};
use crate::share::{ShareAnswer, ShareId};

#[derive(Default)]
pub(super) struct SharedEvents {
    all: BTreeMap<ShareId, Event>,
    exported: u64,
}

struct Event {
    position: Position,
    /// How many times each process must close it.
    holders: BTreeMap<ProcessId, u64>,
}

#[derive(Clone, Copy)]
enum Position {
    Unrecorded,
    At(ProcessId, Point),
    /// Its process went before it happened. Work ahead of it may have been dropped, or have had zeros
    /// for its data.
    Abandoned,
}

impl SharedEvents {
    pub(super) fn export(&mut self, process: ProcessId) -> ShareAnswer {
        if self.all.len() >= SHARED_EVENTS {
            return ShareAnswer::Full;
        }
        self.exported += 1;
        let event = Event { position: Position::Unrecorded, holders: [(process, 1)].into() };
        self.all.insert(ShareId(self.exported), event);
        ShareAnswer::Exported(ShareId(self.exported))
    }

    pub(super) fn import(&mut self, process: ProcessId, name: ShareId) -> ShareAnswer {
        let Some(event) = self.all.get_mut(&name) else { return ShareAnswer::Gone };
        *event.holders.entry(process).or_default() += 1;
        ShareAnswer::Done
    }

    pub(super) fn close(&mut self, process: ProcessId, name: ShareId) -> Result<(), Failure> {
        let holders = &mut self.held(process, name)?.holders;
        holders.entry(process).and_modify(|count| *count -= 1);
        holders.retain(|_, count| *count > 0);
        if holders.is_empty() {
            self.all.remove(&name);
        }
        Ok(())
    }

    pub(super) fn record(
        &mut self,
        process: ProcessId,
        name: ShareId,
        point: Point,
        streams: &Streams,
    ) -> Result<(), Failure> {
        ensure(streams.is_enqueued(process, point), Violation::InvalidWait)?;
        self.held(process, name)?.position = Position::At(process, point);
        Ok(())
    }

    pub(super) fn query(
        &mut self,
        process: ProcessId,
        name: ShareId,
        streams: &Streams,
    ) -> Result<ShareAnswer, Failure> {
        let point = self.point(process, name)?;
        let has_happened = point.is_none_or(|(owner, point)| streams.is_settled(owner, point));
        Ok(if has_happened { ShareAnswer::Done } else { ShareAnswer::Pending })
    }

    /// The step that waits for an event where it is now.
    pub(super) fn wait(&mut self, process: ProcessId, name: ShareId) -> Result<StreamOp, Failure> {
        Ok(match self.point(process, name)? {
            Some((owner, point)) if owner == process => StreamOp::Op(Op::Wait(point)),
            other => StreamOp::WaitForProcess(other),
        })
    }

    /// For a process that has failed or gone. Call it before its streams are abandoned.
    pub(super) fn abandon(&mut self, process: ProcessId, streams: &Streams) {
        self.all.retain(|_, event| {
            if let Position::At(owner, point) = event.position
                && owner == process
                && !streams.is_settled(owner, point)
            {
                event.position = Position::Abandoned;
            }
            event.holders.remove(&process);
            !event.holders.is_empty()
        });
    }

    fn point(
        &mut self,
        process: ProcessId,
        name: ShareId,
    ) -> Result<Option<(ProcessId, Point)>, Failure> {
        match self.held(process, name)?.position {
            Position::Unrecorded => Ok(None),
            Position::At(owner, point) => Ok(Some((owner, point))),
            Position::Abandoned => Err(Failure::EventAbandoned),
        }
    }

    fn held(&mut self, process: ProcessId, name: ShareId) -> Result<&mut Event, Violation> {
        let event = self.all.get_mut(&name).filter(|event| event.holders.contains_key(&process));
        event.ok_or(Violation::NoSuchEvent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_shares_only_so_many_events_at_once() {
        let (mut events, process) = (SharedEvents::default(), ProcessId::default());
        for _ in 0..SHARED_EVENTS {
            assert!(matches!(events.export(process), ShareAnswer::Exported(_)));
        }
        assert!(matches!(events.export(process), ShareAnswer::Full));
        events.close(process, ShareId(1)).unwrap();
        assert!(matches!(events.export(process), ShareAnswer::Exported(_)));
    }
}
