//! The thread that packs a path's uploads into records and seals them for the GPU, a little ahead of
//! the sender. The sender never wakes it, and never waits for it.

use std::time::{Duration, Instant};

use evenbeat_core::client::{Client, RecordContent};
use evenbeat_core::device::GpuId;
use evenbeat_core::params::Flow;
use evenbeat_core::record::{BodyCipher, HEAD_BYTES};
use evenbeat_core::restart::Generation;
use evenbeat_ipc::{Closed, Producer};

use super::shared::Shared;
use crate::cipher::HostCipher;
use crate::clock::sharpen_sleeps;

/// How often it looks for room in a full ring.
const ROOM_POLL: Duration = Duration::from_micros(200);
/// How often it looks, with nothing to send, for a new generation of workers and for the session's end.
const IDLE_POLL: Duration = Duration::from_millis(10);

/// One channel of data up.
pub(super) struct Upload {
    gpu: GpuId,
    flow: Flow,
    ring: Producer,
    cipher: BodyCipher<HostCipher>,
    /// The latest generation that it has put in the ring.
    announced: Generation,
    is_full: bool,
}

/// Runs until the sender has dropped its end of the rings.
pub(super) fn run(shared: &Shared, mut channels: Vec<Upload>) -> Closed {
    sharpen_sleeps();
    let mut content = RecordContent::default();
    loop {
        let mut has_moved = false;
        for channel in &mut channels {
            match channel.seal_one(shared, &mut content) {
                Ok(is_sealed) => has_moved |= is_sealed,
                Err(closed) => return closed,
            }
        }
        if has_moved {
            continue;
        }
        if channels.iter().any(|channel| channel.is_full) {
            std::thread::sleep(ROOM_POLL);
            continue;
        }
        let is_idle = |client: &mut Client| {
            !channels.iter().any(|channel| client.has_content(channel.gpu, channel.flow.connection))
        };
        shared.uploads.wait_while_until(
            &mut shared.client.lock(),
            is_idle,
            Instant::now() + IDLE_POLL,
        );
    }
}

impl Upload {
    pub(super) fn new(
        gpu: GpuId,
        flow: Flow,
        ring: Producer,
        cipher: BodyCipher<HostCipher>,
    ) -> Self {
        Self { gpu, flow, ring, cipher, announced: Generation::default(), is_full: false }
    }

    /// Says whether there was a record, and room for it.
    #[expect(unsafe_code, reason = "a record is sealed where it lies")]
    fn seal_one(&mut self, shared: &Shared, content: &mut RecordContent) -> Result<bool, Closed> {
        let room = self.ring.reserve(self.flow.record_bytes(), Some(Instant::now()))?;
        self.is_full = room.is_none();
        let Some(room) = room else { return Ok(false) };
        // SAFETY: both ends of this ring are in this process, and the sender does not look at the room
        // before it is committed.
        let record = unsafe { room.into_slice() };
        shared.update(|client| client.take_content(self.gpu, self.flow.connection, content));
        let header = content.write(record);
        if header.is_cover() && header.generation <= self.announced {
            return Ok(false);
        }
        self.announced = header.generation;
        let header = self.cipher.seal(header, record);
        self.ring.commit(HEAD_BYTES + header.body_bytes());
        Ok(true)
    }
}
