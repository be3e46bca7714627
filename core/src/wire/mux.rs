//! Cuts the records of a path's channels into one stream of bytes, with commands first.
//!
//! The stream is a series of frames. Each starts with two bytes: its channel, and in the top bit its kind.
//!
//! | kind | then |
//! | --- | --- |
//! | 1 | the header of that channel's next record |
//! | 0 | a length in three bytes, and so many bytes of that record's body |
//!
//! A frame is made only when a packet has room for it, so a command never waits behind a record of data.

use std::ops::Range;
use std::time::Duration;

use bytes::BufMut;

use super::path::Path;
use crate::params::{Connection, Flow, Mode};
use crate::record::{HEAD_BYTES, Header};
use crate::restart::Generation;

pub(super) const CHANNEL_BYTES: usize = 2;
pub(super) const LENGTH_BYTES: usize = 3;
pub(super) const STARTS_RECORD: u16 = 1 << 15;

/// Where a path's records come from. A channel is an index into [`Path::channels`]. No method may wait.
pub trait Source {
    /// The header of a channel's next record. If there is none it is cover, and names the present
    /// generation of workers.
    fn begin(&mut self, channel: usize) -> Header;

    /// Copies part of that record's body.
    fn read(&mut self, channel: usize, offset: usize, into: &mut [u8]);

    /// All of a record with content has been read.
    fn end(&mut self, channel: usize);
}

pub(super) struct Mux {
    channels: Vec<Channel>,
    /// The channels of commands and those of data, and whose turn it is among each.
    classes: [(Range<usize>, usize); 2],
}

struct Channel {
    flow: Flow,
    /// What is left of the body of the record in hand.
    left: Range<usize>,
    /// The latest generation that it has named in a record of cover.
    announced: Generation,
    /// Whether it has had its turn in this tick, and has nothing more.
    is_spent: bool,
    /// In `batched` mode, when it may next begin a record.
    not_before: Duration,
}

impl Mux {
    pub(super) fn new(path: &Path) -> Self {
        let channel = |&(_, flow): &(u8, Flow)| Channel {
            flow,
            left: 0..0,
            announced: Generation::default(),
            is_spent: false,
            not_before: Duration::ZERO,
        };
        let channels: Vec<_> = path.channels.iter().map(channel).collect();
        let data = channels.partition_point(|it| it.flow.connection == Connection::Commands);
        Self { classes: [(0..data, 0), (data..channels.len(), 0)], channels }
    }

    /// Call before the first packet of each tick.
    pub(super) fn start_tick(&mut self, due: Duration) {
        for channel in &mut self.channels {
            let is_batched = channel.flow.mode == Mode::Batched && channel.flow.carries_commands();
            channel.is_spent = is_batched && due < channel.not_before;
            if is_batched && !channel.is_spent {
                channel.not_before = channel.flow.ticks(0).tick_from(due + Duration::from_nanos(1));
            }
        }
    }

    /// Fills as much of some room as there is content for, and returns the length of that.
    pub(super) fn fill(&mut self, mut room: &mut [u8], source: &mut impl Source) -> usize {
        let whole = room.len();
        for (class, turn) in &mut self.classes {
            let mut idle = 0;
            while idle < class.len() && room.len() > CHANNEL_BYTES + LENGTH_BYTES {
                let index = class.start + *turn;
                let before = room.len();
                if !self.channels[index].advance(index, &mut room, source) {
                    // A record that has begun keeps its turn.
                    return whole - room.len();
                }
                idle = if room.len() == before { idle + 1 } else { 0 };
                *turn = (*turn + 1) % class.len();
            }
        }
        whole - room.len()
    }
}

impl Channel {
    /// Writes up to one record. Returns false if the room ran out first.
    fn advance(&mut self, index: usize, room: &mut &mut [u8], source: &mut impl Source) -> bool {
        if self.left.is_empty() && !self.is_spent {
            if room.len() < CHANNEL_BYTES + Header::wire_bytes(self.flow.connection) {
                return false;
            }
            self.begin(index, room, source);
        }
        let space = room.len().saturating_sub(CHANNEL_BYTES + LENGTH_BYTES);
        let len = self.left.len().min(space);
        if len > 0 {
            room.put_u16_le(index as u16);
            room.put_uint_le(len as u64, LENGTH_BYTES);
            let body = room.split_off_mut(..len).expect("the length was cut to fit");
            source.read(index, self.left.start, body);
            self.left.start += len;
            if self.left.is_empty() {
                source.end(index);
            }
        }
        self.left.is_empty()
    }

    fn begin(&mut self, index: usize, room: &mut &mut [u8], source: &mut impl Source) {
        let mut header = source.begin(index);
        // Commands that trickle in meanwhile wait for the next tick, and share a record there.
        let may_have_more = !self.flow.carries_commands()
            || header.used as usize == self.flow.capacity && self.flow.mode != Mode::Batched;
        self.is_spent = header.is_cover() || !may_have_more;
        if header.is_cover() {
            if header.generation <= self.announced {
                return;
            }
            self.announced = header.generation;
            header = Header { generation: header.generation, ..Header::default() };
        }
        let mut head = [0; HEAD_BYTES];
        header.write(&mut head);
        room.put_u16_le(index as u16 | STARTS_RECORD);
        room.put_slice(&head[..Header::wire_bytes(self.flow.connection)]);
        self.left = 0..header.body_bytes();
    }
}
