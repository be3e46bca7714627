//! The console, through which a kernel's `printf` and `assert` text leaves the GPU.
//!
//! It is a ring of 64-bit words in GPU memory, which carries a stream of [`Message`]s. A writer takes
//! its places by adding to [`RESERVED`], and fills each once [`CREDIT`] shows it free. A word has seven
//! bytes of the stream and a *mark* of its place, so a reader can take words in any order and tell which
//! have been written. The kernels in `backend-cuda/src/console.cu` and `backend-hip/src/hsa/hostcalls.hip`
//! have these numbers too.
//!
//! Each message names its [`Owner`]. A kernel cannot tell whose it is, so the worker
//! [announces](crate::device::Builtin::Announce) that ahead of it, in its queue's word among the [`OWNERS`].
//!
//! | file | job |
//! | --- | --- |
//! | `messages` | puts messages together from the stream, on the client |
//! | `packets` | joins the parts in which AMD's device library sends a call |
//! | `text` | turns one into text, in the program's process |

mod messages;
mod packets;
mod text;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::messages::Messages;
pub use self::messages::{Kind, Message};
pub use self::packets::Packets;
pub use self::text::{Converter, Value};

/// The size of the ring.
pub const RING_WORDS: u64 = 1 << 19;
/// A padded bus shows the worker this much of the ring at a time.
pub const WINDOW_WORDS: u64 = 128;
/// The word that holds twice the number of words that have been sent on, plus one. It is zero until
/// the worker has seen that there are any. Until then a call waits, so that the worker knows of the text
/// before its kernel has ended.
pub const CREDIT: u64 = RING_WORDS;
/// The first of the words that say whose kernels each of the program's driver queues is running.
pub const OWNERS: u64 = RING_WORDS + 16;
/// The word that counts the places that writers have taken.
pub const RESERVED: u64 = RING_WORDS + 32;
/// The memory up to [`RESERVED`].
pub const HEAD_BYTES: u64 = RESERVED * 8;
/// All of it.
pub const BYTES: u64 = HEAD_BYTES + 16;

const _: () = assert!(OWNERS + crate::limits::QUEUES as u64 <= RESERVED);

/// How long a call on NVIDIA waits for its text to be sent on, while none is. The worker may itself be waiting
/// for the kernel, in a launch that needs more stack than any before.
pub const PATIENCE: Duration = Duration::from_secs(2);

/// The bytes of the stream in each word.
pub(crate) const WORD_BYTES: usize = 7;
/// A message starts with a word that has its kind, four bytes of length and two of its owner.
const MESSAGE_HEAD_BYTES: usize = WORD_BYTES;

/// The process whose kernel may print. No two that are attached have the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner(pub u16);

impl Owner {
    /// That of a kernel that cannot print, and of a message whose writer could not tell.
    pub const NONE: Self = Self(0);
}

/// A console's memory.
pub trait Words {
    /// Reads a word, whole.
    fn load(&mut self, index: u64) -> u64;
    /// Writes one.
    fn store(&mut self, index: u64, word: u64);
}

/// Appends a message, if the ring has room and nobody else writes. Gives the place of its end.
pub fn append(words: &mut dyn Words, kind: Kind, owner: Owner, body: &[u8]) -> Option<u64> {
    let start = words.load(RESERVED);
    let end = start.checked_add(1 + body.len().div_ceil(WORD_BYTES) as u64)?;
    if end > words.load(CREDIT) / 2 + RING_WORDS {
        return None;
    }
    words.store(RESERVED, end);
    let len = (body.len() as u32).to_le_bytes();
    let mut bytes = [&[kind as u8][..], &len, &owner.0.to_le_bytes(), body].concat();
    bytes.resize(bytes.len().next_multiple_of(WORD_BYTES), 0);
    for (place, part) in (start..).zip(bytes.chunks(WORD_BYTES)) {
        let mut word = [mark(place); 8];
        word[..WORD_BYTES].copy_from_slice(part);
        words.store(place % RING_WORDS, u64::from_le_bytes(word));
    }
    Some(end)
}

/// Adds to the words of a fault that it may have come before all text had left the GPU.
pub fn mention_loss(fault: &mut String) {
    const LOSS: &str = "; the last of the kernels' text may be lost, a failed assert's included";
    if !fault.ends_with(LOSS) {
        fault.push_str(LOSS);
    }
}

/// The last byte of a word that was written for a place. It differs from zero, and from the marks of the
/// lap before and of the window before.
pub(crate) fn mark(place: u64) -> u8 {
    (0x80 | (place / RING_WORDS % 2) << 6 | (place / WINDOW_WORDS % 64)) as u8
}

impl Words for Vec<u64> {
    fn load(&mut self, index: u64) -> u64 {
        self[index as usize]
    }

    fn store(&mut self, index: u64, word: u64) {
        self[index as usize] = word;
    }
}
