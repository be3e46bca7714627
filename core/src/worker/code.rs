//! Code as it arrives. The client says where each part goes in the server's workspace.

use std::io;

use crate::codec::Outbox;
use crate::failure::{Failure, Violation, ensure};
use crate::limits::{CODE_BYTES, CODE_OBJECTS, MODULE_BYTES};
use crate::message::Report;
use crate::store::{ENTRY_BYTES, Entry, Place, Workspace};

#[derive(Default)]
pub(super) struct Code(pub(super) Workspace);

impl Code {
    /// A workspace has room for a full store, and for as much again that is new.
    pub(super) fn write(&self, at: u64, part: &[u8]) -> Result<(), Failure> {
        ensure(at.saturating_add(part.len() as u64) <= 2 * CODE_BYTES, Violation::TooMuchCode)?;
        self.0.bytes.write(at, part).map_err(no_room)
    }

    /// Fills a slot of the table, and tells the client.
    pub(super) fn record(
        &self,
        slot: u32,
        entry: &Entry,
        outbox: &mut Outbox,
    ) -> Result<(), Failure> {
        ensure(slot < 2 * CODE_OBJECTS, Violation::TooMuchCode)?;
        let at = u64::from(slot) * ENTRY_BYTES as u64;
        self.0.table.write(at, &entry.to_bytes()).map_err(no_room)?;
        outbox.push(&Report::Recorded);
        Ok(())
    }

    pub(super) fn read(&self, place: Place) -> Result<Vec<u8>, Failure> {
        ensure(place.len as usize <= MODULE_BYTES, Violation::TooMuchCode)?;
        let mut code = vec![0; place.len as usize];
        self.0.bytes.read(place.at, &mut code).map_err(|_| Violation::MissingCode)?;
        Ok(code)
    }
}

fn no_room(error: io::Error) -> Failure {
    Failure::WorkerDied(format!("it has no memory for the program's code: {error}"))
}
