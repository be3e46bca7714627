//! How messages become bytes: `postcard`, with a length in front where they share a byte stream.
//! Launches for the worker are coded against earlier ones, in `launches`.

mod differences;
mod history;
mod launches;

use std::io::Write;

use bytes::{Buf, Bytes, BytesMut};
use postcard::ser_flavors::Size;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use self::launches::{LaunchDecoder, LaunchEncoder};
use crate::device::Launch;
use crate::failure::{Failure, Violation};
use crate::limits::MESSAGE_BYTES;

const PREFIX: usize = size_of::<u32>();

/// The size of a message's encoding.
pub fn encoded_len(message: &impl Serialize) -> usize {
    postcard::serialize_with_flavor(message, Size::default()).expect("our messages all encode")
}

/// Encodes a message into room of at least its [`encoded_len`].
pub fn encode_into(message: &impl Serialize, room: &mut [u8]) {
    postcard::to_slice(message, room).expect("the caller measured the message");
}

/// The same, for room that is no slice, such as memory that another process shares.
pub fn encode_to(message: &impl Serialize, room: impl Write) {
    postcard::to_io(message, room).expect("the caller measured the message");
}

/// Encodes a message.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![0; encoded_len(message)];
    encode_into(message, &mut bytes);
    bytes
}

/// Decodes a message from the front of `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Failure> {
    postcard::from_bytes(bytes).map_err(|_| Violation::MalformedMessage.into())
}

/// Decodes a message that enqueues a launch, if it is one, with no allocation. `Enqueue`, `Gpu` and
/// `Launch` are each the first of their enums.
pub(crate) fn launch_in<To: DeserializeOwned>(
    message: &[u8],
    keep_args: impl FnOnce(&[u8]) -> Bytes,
) -> Option<(To, Launch)> {
    let (to, rest) = postcard::take_from_bytes(message.strip_prefix(&[0])?).ok()?;
    let Launch {
        module,
        kernel,
        grid,
        block,
        short_by,
        cluster,
        shared_bytes,
        cooperative,
        owner,
        args,
    } = postcard::from_bytes(rest.strip_prefix(&[0, 0])?).ok()?;
    let plain = Launch::plain(module, kernel, grid, block, keep_args(args));
    Some((to, Launch { short_by, cluster, shared_bytes, cooperative, owner, ..plain }))
}

/// Messages on their way into records, where small ones share a record and large ones span several.
#[derive(Default)]
pub struct Outbox(BytesMut);

impl Outbox {
    /// Appends a message.
    pub fn push(&mut self, message: &impl Serialize) {
        let len = encoded_len(message);
        self.0.extend_from_slice(&(len as u32).to_le_bytes());
        let start = self.0.len();
        self.0.resize(start + len, 0);
        encode_into(message, &mut self.0[start..]);
    }

    /// Appends a message that is already encoded.
    pub(crate) fn push_encoded(&mut self, message: &[u8]) {
        self.0.extend_from_slice(&(message.len() as u32).to_le_bytes());
        self.0.extend_from_slice(message);
    }

    /// Bytes that wait for a record.
    pub fn waiting(&self) -> usize {
        self.0.len()
    }

    /// Lends as many bytes as fit a record, and then drops them.
    pub fn take<T>(&mut self, capacity: usize, read: impl FnOnce(&[u8]) -> T) -> T {
        let len = capacity.min(self.0.len());
        let result = read(&self.0[..len]);
        self.0.advance(len);
        result
    }
}

/// Puts messages back together from the bodies of records. Emptied after each body, it holds at
/// most that body and one message.
#[derive(Default)]
pub struct Inbox<const LIMIT: usize = MESSAGE_BYTES>(BytesMut);

impl<const LIMIT: usize> Inbox<LIMIT> {
    /// Appends the used part of a record's body.
    pub fn extend(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// Appends `len` bytes, for the caller to fill with the used part of a record's body.
    pub(crate) fn grow(&mut self, len: usize) -> &mut [u8] {
        let start = self.0.len();
        self.0.resize(start + len, 0);
        &mut self.0[start..]
    }

    /// Takes the next message, if all of it is here.
    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Failure> {
        self.pop_with(decode)
    }

    /// The same, for a caller who decodes it.
    pub(crate) fn pop_with<T>(
        &mut self,
        decode: impl FnOnce(&[u8]) -> Result<T, Failure>,
    ) -> Result<Option<T>, Failure> {
        let Some((prefix, rest)) = self.0.split_first_chunk::<PREFIX>() else { return Ok(None) };
        let len = u32::from_le_bytes(*prefix) as usize;
        if len > LIMIT {
            return Err(Violation::MessageTooLong.into());
        }
        let Some(bytes) = rest.get(..len) else { return Ok(None) };
        let message = decode(bytes)?;
        self.0.advance(PREFIX + len);
        Ok(Some(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_share_and_span_records() {
        let messages = [1, 0, 5000, 2, 3].map(|len| vec![len as u8; len]);
        let mut outbox = Outbox::default();
        let mut inbox = <Inbox>::default();
        let mut received = Vec::new();
        messages.iter().for_each(|message| outbox.push(message));
        let records = std::iter::from_fn(|| {
            Some(outbox.take(1024, <[u8]>::to_vec)).filter(|record| !record.is_empty())
        });
        let counts: Vec<_> = records
            .map(|record| {
                inbox.extend(&record);
                received.extend(std::iter::from_fn(|| inbox.pop::<Vec<u8>>().unwrap()));
                received.len()
            })
            .collect();
        assert_eq!((counts, received), (vec![2, 2, 2, 2, 5], messages.into()));
    }

    #[test]
    fn a_message_past_the_limit_is_refused_before_it_arrives() {
        for (len, allowed) in [(MESSAGE_BYTES, true), (MESSAGE_BYTES + 1, false)] {
            let mut inbox = <Inbox>::default();
            inbox.extend(&(len as u32).to_le_bytes());
            assert_eq!(inbox.pop::<u8>().is_ok(), allowed);
        }
    }
}
