//! Carries records between a client and a server, in packets of one size at a public rate.
//!
//! Only records with content travel. They are cut into one stream of bytes each way, and every packet
//! has room for a stretch of that. A packet that has nothing new carries a repeat, or padding.
//!
//! ```text
//!  Source -> mux -> send_buffer -> packet, sealed ==> opened -> receive_buffer -> demux -> Sink
//!                      ^   pacer says when                 |
//!                      +---- sent_log <--- Feedback <------+  (the receiver at the same end)
//! ```
//!
//! | file | decides |
//! | --- | --- |
//! | `path` | the ticks of each [`Path`], the channels that it carries, and the size of its packets |
//! | `pacer` | *when* packets leave, and how many |
//! | `dither` | the secret delay that is added to that |
//! | `flight` | without padding, how much may be on its way |
//! | `protection` | each packet's key and nonce |
//! | `packet` | the layout of an opened packet |
//! | `mux`, `demux` | which record's bytes come next, and where they go |
//! | `send_buffer`, `sent_log` | what is sent again, and when a packet counts as lost |
//! | `receive_buffer`, `feedback` | the order of what has come, and what is acknowledged |
//! | `address` | whether a server may send datagrams to an address |
//! | `survey` | what a handshake's trains of packets say of the link |
//!
//! Whoever drives a [`Sender`], a thread or a simulation, calls [`Sender::poll`] with the time and does
//! what the [`SendStep`] says. A [`Receiver`] takes what arrives. Both outlive their sockets: after a
//! cut they go on with new keys, and perhaps another [`Transport`].
//!
//! The pacer and the [rate](crate::rate) are told of packets and never of what those hold, so the
//! program has no way to move one.

mod address;
mod demux;
mod dither;
mod feedback;
mod flight;
mod mux;
mod pacer;
mod packet;
mod path;
mod protection;
mod receive_buffer;
mod receiver;
mod ring;
mod send_buffer;
mod sender;
mod sent_log;
mod survey;

pub use self::address::{AddressChecker, AddressProver, PROOF_BYTES, Verdict};
pub use self::demux::Sink;
pub use self::feedback::Feedback;
pub use self::mux::Source;
pub use self::pacer::{SendStep, TickTimes, Wait};
pub use self::path::{
    DATAGRAM_BYTES, DATAGRAM_CEILING, FRAME_BYTES, LARGEST_PACKET, Path, Route,
    SMALL_DATAGRAM_BYTES, Transport,
};
pub use self::protection::{PacketKeys, PathSecret};
pub use self::receiver::{Arrival, Receiver};
pub use self::sender::{Burst, SendStatus, Sender};
pub use self::survey::{Finding, Survey, Train, estimate};
