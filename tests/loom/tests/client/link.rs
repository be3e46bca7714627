//! What the client's ends use of the link's threads.

use std::time::Instant;

#[path = "../../../../runtime/src/link/rings.rs"]
pub mod rings;

pub trait PathSource {
    fn start_tick(&mut self, deadline: Instant);
}

pub trait PathSink {
    fn on_packet(&mut self);
}
