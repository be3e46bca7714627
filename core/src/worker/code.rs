//! Code as it arrives, and the tables of the stores. The client says where each part and entry goes in
//! the workspace.

use std::io;

use crate::codec::Outbox;
use crate::failure::{Failure, Violation, ensure};
use crate::limits::{CODE_BYTES, MODULE_BYTES};
use crate::message::Report;
use crate::store::{Entry, Kind, Place, Workspace};

/// The entries in one report.
const LISTED_ENTRIES: usize = 256;

#[derive(Default)]
pub(super) struct Code {
    workspace: Workspace,
    /// For each kind, whether its table has been listed.
    is_listed: [bool; 2],
}

impl Code {
    pub(super) fn new(workspace: Workspace) -> Self {
        Self { workspace, is_listed: [false; 2] }
    }

    /// A workspace has room for a full store, and for as much again that is new.
    pub(super) fn write(&self, at: u64, part: &[u8]) -> Result<(), Failure> {
        ensure(at.saturating_add(part.len() as u64) <= 2 * CODE_BYTES, Violation::TooMuchCode)?;
        self.workspace.bytes.write(at, part).map_err(no_room)
    }

    /// Fills a slot of a table. For code it tells the client, which can then forget that.
    pub(super) fn record(
        &self,
        (kind, slot): (Kind, u32),
        entry: Entry,
        outbox: &mut Outbox,
    ) -> Result<(), Failure> {
        ensure(slot <= 2 * kind.most().0, Violation::TooMuchCode)?;
        self.workspace.record(kind, slot, &[entry]).map_err(no_room)?;
        if kind == Kind::Code {
            outbox.push(&Report::Recorded);
        }
        Ok(())
    }

    /// Reports all of a table. The opening phase waits for that, so its size must not show how
    /// many slots are full.
    pub(super) fn list(&mut self, kind: Kind, outbox: &mut Outbox) -> Result<(), Failure> {
        let was_listed = std::mem::replace(&mut self.is_listed[kind as usize], true);
        ensure(!was_listed, Violation::ListedTwice)?;
        let entries = self.workspace.entries(kind).map_err(no_room)?;
        for part in entries.chunks(LISTED_ENTRIES).chain([&[][..]]) {
            outbox.push(&Report::Listed(kind, part.iter().flat_map(Entry::to_bytes).collect()));
        }
        Ok(())
    }

    pub(super) fn read(&self, place: Place) -> Result<Vec<u8>, Failure> {
        ensure(place.len as usize <= MODULE_BYTES, Violation::TooMuchCode)?;
        let mut code = vec![0; place.len as usize];
        self.workspace.bytes.read(place.at, &mut code).map_err(|_| Violation::MissingCode)?;
        Ok(code)
    }
}

fn no_room(error: io::Error) -> Failure {
    Failure::WorkerDied(format!("it has no memory for the program's code: {error}"))
}
