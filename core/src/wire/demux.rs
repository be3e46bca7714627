//! Takes the stream's [frames](super::mux) apart, and hands each channel its records.

use std::ops::Range;

use arrayvec::ArrayVec;
use bytes::Buf;

use super::mux::{CHANNEL_BYTES, LENGTH_BYTES, STARTS_RECORD};
use super::path::Path;
use crate::failure::{Failure, Violation, ensure};
use crate::params::Flow;
use crate::record::{HEAD_BYTES, Header};

/// Where a path's records go. A channel is an index into [`Path::channels`]. No method may wait.
pub trait Sink {
    /// Makes room for a channel's next record, or says that there is none yet. The stream then waits,
    /// and the packets go on as ever.
    fn begin(&mut self, channel: usize, header: &Header) -> bool;

    /// Takes part of that record's body.
    fn write(&mut self, channel: usize, offset: usize, bytes: &[u8]);

    /// All of that record has come. One of cover only names a new generation of workers.
    fn end(&mut self, channel: usize, header: &Header);
}

pub(super) struct Demux {
    channels: Vec<Channel>,
    /// The start of the next frame, up to the last byte before any body.
    front: ArrayVec<u8, { CHANNEL_BYTES + HEAD_BYTES }>,
    /// The channel of the frame in hand, and the bytes of it that have yet to come.
    body: (usize, usize),
}

struct Channel {
    flow: Flow,
    /// That of its latest record, and what is missing of that record's body.
    header: Header,
    left: Range<usize>,
}

impl Demux {
    pub(super) fn new(path: &Path) -> Self {
        let channel =
            |&(_, flow): &(u8, Flow)| Channel { flow, header: Header::default(), left: 0..0 };
        let channels = path.channels.iter().map(channel).collect();
        Self { channels, front: ArrayVec::new(), body: (0, 0) }
    }

    /// Takes the next bytes of the stream, and returns how many the sink had room for.
    pub(super) fn feed(&mut self, bytes: &[u8], sink: &mut impl Sink) -> Result<usize, Failure> {
        let mut rest = bytes;
        while let Some(&byte) = rest.first() {
            let (index, missing) = self.body;
            if missing > 0 {
                let part = rest.split_off(..missing.min(rest.len())).expect("it was cut to fit");
                self.body.1 -= part.len();
                self.channels[index].write(index, part, sink);
                continue;
            }
            self.front.push(byte);
            if !self.read_front(sink)? {
                // The byte that completed the header is offered again later.
                self.front.pop();
                break;
            }
            rest.advance(1);
        }
        Ok(bytes.len() - rest.len())
    }

    /// Acts on the start of a frame, if all of that is here. Returns false if the sink has no room.
    fn read_front(&mut self, sink: &mut impl Sink) -> Result<bool, Failure> {
        let Some((&tag, mut fields)) = self.front.split_first_chunk() else { return Ok(true) };
        let tag = u16::from_le_bytes(tag);
        let index = usize::from(tag & !STARTS_RECORD);
        let channel = self.channels.get_mut(index).ok_or(Violation::MalformedFrame)?;
        if tag & STARTS_RECORD == 0 {
            if fields.len() < LENGTH_BYTES {
                return Ok(true);
            }
            let len = fields.get_uint_le(LENGTH_BYTES) as usize;
            ensure(len <= channel.left.len(), Violation::MalformedFrame)?;
            self.body = (index, len);
        } else if fields.len() < Header::wire_bytes(channel.flow.connection) {
            return Ok(true);
        } else if !channel.begin(index, fields, sink)? {
            return Ok(false);
        }
        self.front.clear();
        Ok(true)
    }
}

impl Channel {
    fn begin(
        &mut self,
        index: usize,
        fields: &[u8],
        sink: &mut impl Sink,
    ) -> Result<bool, Failure> {
        let mut head = [0; HEAD_BYTES];
        head[..fields.len()].copy_from_slice(fields);
        let header = Header::read(&head, self.flow.capacity)?;
        let is_for_gpu = self.flow.reaches_gpu() && !header.is_cover();
        ensure(self.left.is_empty(), Violation::MalformedFrame)?;
        ensure(header.gpu_counter.is_some() == is_for_gpu, Violation::WrongBodyKey)?;
        let is_notice = header.failure || header.is_share;
        ensure(!is_notice || self.flow.carries_reports(), Violation::MalformedHeader)?;
        ensure(header.generation >= self.header.generation, Violation::StaleGeneration)?;
        if !sink.begin(index, &header) {
            return Ok(false);
        }
        self.header = header;
        self.left = 0..header.body_bytes();
        if self.left.is_empty() {
            sink.end(index, &header);
        }
        Ok(true)
    }

    fn write(&mut self, index: usize, part: &[u8], sink: &mut impl Sink) {
        sink.write(index, self.left.start, part);
        self.left.start += part.len();
        if self.left.is_empty() {
            sink.end(index, &self.header);
        }
    }
}
