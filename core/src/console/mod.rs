//! The console, through which a kernel's `printf` and `assert` text leaves the GPU.
//!
//! It is a ring of 64-bit words in GPU memory, which carries a stream of [`Message`]s. A writer takes
//! its places by adding to [`RESERVED`], and fills each once [`CREDIT`] shows it free. A word has seven
//! bytes of the stream and a *mark* of its place, so a reader can take words in any order and tell which
//! have been written. The kernels in `backend-cuda/src/console.cu` and `backend-hip/src/hsa/hostcalls.hip`
//! have these numbers too.
//!
//! | file | job |
//! | --- | --- |
//! | `messages` | puts messages together from the stream, on the client |
//! | `text` | turns one into text, in the program's process |

mod messages;
mod text;

pub(crate) use self::messages::Messages;
pub use self::messages::{Kind, Message};
pub use self::text::{Converter, Value};

/// The size of the ring.
pub const RING_WORDS: u64 = 1 << 19;
/// A padded bus shows the worker this much of the ring at a time.
pub const WINDOW_WORDS: u64 = 128;
/// The word that holds twice the number of words that have been sent on, plus one. It is zero until
/// the worker has seen that there are any.
pub const CREDIT: u64 = RING_WORDS;
/// The word that counts the places that writers have taken.
pub const RESERVED: u64 = RING_WORDS + 32;
/// The memory up to [`RESERVED`].
pub const HEAD_BYTES: u64 = RESERVED * 8;
/// All of it.
pub const BYTES: u64 = HEAD_BYTES + 16;
/// A call that ends within this many words of the start waits until its text has been sent on, so that a
/// fault just after it loses nothing. So does any call before there is credit, so that the worker knows
/// of the console before a kernel that prints has ended.
pub const PROMPT_WORDS: u64 = 8192;

/// The bytes of the stream in each word.
pub(crate) const WORD_BYTES: usize = 7;
/// A message starts with its kind and its length, in a new word.
const MESSAGE_HEAD_BYTES: usize = 5;

/// A console's memory.
pub trait Words {
    /// Reads a word, whole.
    fn load(&mut self, index: u64) -> u64;
    /// Writes one.
    fn store(&mut self, index: u64, word: u64);
}

/// Appends a message, if the ring has room and nobody else writes. Gives the place of its end.
pub fn append(words: &mut dyn Words, kind: Kind, body: &[u8]) -> Option<u64> {
    let start = words.load(RESERVED);
    if !has_room(words, body.len()) {
        return None;
    }
    let end = start + words_for(body.len());
    words.store(RESERVED, end);
    let mut bytes = [&[kind as u8][..], &(body.len() as u32).to_le_bytes(), body].concat();
    bytes.resize(bytes.len().next_multiple_of(WORD_BYTES), 0);
    for (place, part) in (start..).zip(bytes.chunks(WORD_BYTES)) {
        let mut word = [mark(place); 8];
        word[..WORD_BYTES].copy_from_slice(part);
        words.store(place % RING_WORDS, u64::from_le_bytes(word));
    }
    Some(end)
}

/// Whether a message with this many bytes can be appended.
pub fn has_room(words: &mut dyn Words, len: usize) -> bool {
    words.load(RESERVED).saturating_add(words_for(len)) <= words.load(CREDIT) / 2 + RING_WORDS
}

/// The places that it takes.
pub fn words_for(len: usize) -> u64 {
    (MESSAGE_HEAD_BYTES + len).div_ceil(WORD_BYTES) as u64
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
