//! What the observers see, and the trials that it is cut into. Times are in nanoseconds.

use std::fmt;

use evenbeat_core::device::Direction;
use evenbeat_core::params::Mode;
use serde::{Deserialize, Serialize};

/// One of the threat model's observers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Observer {
    /// Sees the size and time of all that is sent.
    Wire,
    /// Sees each call on the GPU's driver.
    Bus,
}

impl Observer {
    /// Both.
    pub const ALL: [Self; 2] = [Self::Wire, Self::Bus];

    /// Whether a mode pads what this one sees.
    pub fn is_blinded_by(self, mode: Mode) -> bool {
        match self {
            Self::Wire => mode.pads_wire(),
            Self::Bus => mode.pads_bus(),
        }
    }
}

/// A kind of event that an observer can tell from the others. Files hold these by their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Channel {
    /// Bytes on one of a session's connections.
    Wire(u8, Direction),
    /// A module load.
    Load,
    /// A kernel of the program's or of ours.
    Submit,
    /// A copy across the bus.
    Dma(Direction),
    /// A fence put into a queue.
    Signal,
    /// A look at a fence, and whether it had been reached.
    Poll(bool),
    /// A wait for all queues.
    Drain,
    /// A packet with no data on one of a session's connections.
    Ack(u8, Direction),
    /// A move of a page of the arena.
    Move,
    /// A datagram to or from the server's port, or several that the kernel was given as one.
    Datagrams(Direction),
}

impl Channel {
    /// Who sees it.
    pub fn observer(self) -> Observer {
        match self {
            Self::Wire(..) | Self::Ack(..) | Self::Datagrams(_) => Observer::Wire,
            _ => Observer::Bus,
        }
    }
}

/// One packet or read from a socket, or one call on the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observation {
    /// When it began. In a trial, this counts from the start of the window.
    pub time: u64,
    /// Its kind.
    pub channel: Channel,
    /// Its size, if it has one.
    pub bytes: u32,
    /// How long a call took. The GPU hears of it at some point within that time. For an
    /// acknowledgement, how long after the latest data the other way it came.
    pub took: u32,
}

impl Observation {
    /// Data is counted in bytes, since the kernel may split or join packets, and all else in events.
    pub(crate) fn weight(&self) -> u64 {
        match self.channel {
            Channel::Wire(..) | Channel::Datagrams(_) => self.bytes.into(),
            _ => 1,
        }
    }
}

/// One run of the program, in a window of fixed length.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    /// Whether the program was still running when the window closed.
    pub overran: bool,
    /// What both observers saw. Each channel's observations are in the order of their times.
    pub observations: Vec<Observation>,
}

/// A trial of each input, by the input's number. They ran one after another in a random order, so
/// where nothing leaks, every way to relabel them is as likely as the true one.
pub type Round = Vec<Trial>;

/// The trials of one session.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    /// The session's mode.
    pub mode: Mode,
    /// In the order in which they ran.
    pub rounds: Vec<Round>,
}

impl Batch {
    /// Round by round, and within each by input.
    pub fn trials(&self) -> impl Iterator<Item = &Trial> + Clone {
        self.rounds.iter().flatten()
    }
}

impl fmt::Display for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Wire { "wire" } else { "bus" })
    }
}

impl fmt::Display for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let way = |direction| if direction == Direction::Up { "up" } else { "down" };
        match *self {
            Self::Datagrams(direction) => write!(f, "datagrams {}", way(direction)),
            Self::Wire(n, direction) => write!(f, "data {} on connection {n}", way(direction)),
            Self::Ack(n, direction) => {
                write!(f, "acknowledgements {} on connection {n}", way(direction))
            }
            Self::Load => f.write_str("module loads"),
            Self::Submit => f.write_str("submissions"),
            Self::Dma(direction) => write!(f, "DMAs {}", way(direction)),
            Self::Signal => f.write_str("fences"),
            Self::Poll(true) => f.write_str("polls of finished work"),
            Self::Poll(false) => f.write_str("polls of unfinished work"),
            Self::Move => f.write_str("moves of pages"),
            Self::Drain => f.write_str("waits for the GPU"),
        }
    }
}
