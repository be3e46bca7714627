//! Where a registered binary's code is: in the program's memory, or in an archive beside its file.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::slice;

use evenbeat_codeobj::kpack::{Archives, Reference};
use evenbeat_codeobj::{Error, image_len, select};
use evenbeat_guest_common::ffi::Ptr;

/// The code for one GPU, or why there is none.
pub type Code<'a> = Result<Cow<'a, [u8]>, Error>;

#[derive(Clone, Copy)]
pub enum Image {
    /// A bundle or a code object.
    At(Ptr),
    /// A [`Reference`], and the wrapper's number.
    Archived(Ptr, u32),
}

impl Image {
    /// Its code for a target.
    ///
    /// # Safety
    ///
    /// What it points to is there, and stays for `'a`.
    pub unsafe fn code<'a>(self, target: &str, archives: &mut Archives) -> Code<'a> {
        let (Self::At(start) | Self::Archived(start, _)) = self;
        // SAFETY: both readers ask only for bytes that what they read says it has.
        let bytes = |len| unsafe { slice::from_raw_parts(start.raw::<u8>(), len) };
        let front = |len| (!start.is_null()).then(|| bytes(len));
        let target = target.parse()?;
        match self {
            Self::At(_) => select(bytes(image_len(front)?), &target),
            Self::Archived(_, number) => {
                let reference = Reference::read(front)?;
                archives.code(&file_at(start)?, &reference, number, &target).map(Cow::Owned)
            }
        }
    }
}

/// The real path of the file that is mapped at an address. The loader's name for it may be relative to
/// a folder that the program has left.
fn file_at(addr: Ptr) -> Result<PathBuf, Error> {
    let maps = std::fs::read("/proc/self/maps")?;
    let path = |line: &[u8]| {
        let (range, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
        let mut ends = str::from_utf8(range).ok()?.split(['-', ' ']);
        let mut next = || usize::from_str_radix(ends.next()?, 16).ok();
        (next()?..next()?).contains(&addr.0).then(|| OsStr::from_bytes(path).into())
    };
    let found = maps.split(|&byte| byte == b'\n').find_map(path);
    found.ok_or_else(|| Error::Unreadable("a reference to archives lies in no file".into()))
}
