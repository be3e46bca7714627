//! `ncclResult_t`, and the words that go with an error.

use std::sync::atomic::{AtomicU8, Ordering};

use evenbeat_core::collective::Breakage;
use evenbeat_core::failure::Failure;
use evenbeat_guest::{CollectiveError, Error as Guest};

use crate::ffi::Ptr;
use crate::stderr::print_once;

pub(super) type Result<T = ()> = std::result::Result<T, Error>;

/// The latest error's words. Callers keep a pointer to them, so they stay in place, and end in a zero.
static LAST: [AtomicU8; 512] = [const { AtomicU8::new(0) }; 512];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Code {
    Gpu = 1,
    System = 2,
    Internal = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    Remote = 6,
    InProgress = 7,
}

#[derive(Clone, Debug)]
pub(super) struct Error {
    pub(super) code: Code,
    words: String,
}

impl Error {
    /// No failure: a communicator that does not block has yet to be made.
    pub(super) const IN_PROGRESS: Self = Self { code: Code::InProgress, words: String::new() };

    pub(super) fn new(code: Code, words: impl ToString) -> Self {
        Self { code, words: words.to_string() }
    }

    pub(super) fn argument(words: impl ToString) -> Self {
        Self::new(Code::InvalidArgument, words)
    }

    pub(super) fn unsupported(what: &str) -> Self {
        Self::new(Code::InvalidUsage, format!("{what} is not supported"))
    }

    /// Tells the user, and keeps the words for the program.
    pub(super) fn report(&self, call: &str) -> Code {
        if self.code != Code::InProgress {
            let words = format!("{call}: {}", self.words);
            print_once(&words);
            let bytes = words.bytes().take(words.floor_char_boundary(LAST.len() - 1)).chain([0]);
            bytes.zip(&LAST).for_each(|(byte, place)| place.store(byte, Ordering::Relaxed));
        }
        self.code
    }
}

impl From<Guest> for Error {
    fn from(error: Guest) -> Self {
        let code = match &error {
            Guest::Collective(CollectiveError::Broken(Breakage::Misuse(_))) => Code::InvalidUsage,
            Guest::Collective(CollectiveError::Broken(_))
            | Guest::Failed(Failure::Collective(_)) => Code::Remote,
            Guest::Collective(_) => Code::InvalidArgument,
            _ => Code::Gpu,
        };
        Self::new(code, error)
    }
}

impl From<crate::status::Error> for Error {
    fn from(error: crate::status::Error) -> Self {
        match error {
            crate::status::Error::InvalidValue => Self::argument("a pointer is null or wrong"),
            _ => Self::new(Code::Gpu, format!("the GPU's library gives {error:?}")),
        }
    }
}

pub(super) fn last() -> Ptr {
    Ptr::of(LAST.as_ptr())
}

pub(super) fn describe(code: u32) -> Ptr {
    let words = [
        c"no error",
        c"error of the GPU's library",
        c"system error",
        c"internal error",
        c"invalid argument",
        c"invalid usage",
        c"another rank has ended or failed",
        c"operation in progress",
        c"timeout",
    ];
    Ptr::of(words.get(code as usize).unwrap_or(&c"unknown result code").as_ptr())
}
