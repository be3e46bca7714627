//! The options that a program gives NVIDIA's compiler and linker.

use evenbeat_core::device::{JitOptions, is_numeric_option};
use evenbeat_guest_common::entry::refuse_call;
use evenbeat_guest_common::ffi::{In, Out, Ptr};
use evenbeat_guest_common::status::Result;

const WALL_TIME: u32 = 2;
const INFO_LOG_BUFFER: u32 = 3;
const ERROR_LOG_BUFFER: u32 = 5;
const ERROR_LOG_BUFFER_SIZE_BYTES: u32 = 6;

/// Where the program wants the two logs. It keeps that memory until it has destroyed its link.
#[derive(Clone, Copy, Default)]
pub struct Logs([Option<Log>; 2]);

#[derive(Clone, Copy)]
struct Log {
    buffer: Ptr,
    room: usize,
    /// The value of the option that gave its size, which gets the length of its text.
    len: Ptr,
}

impl Logs {
    pub fn find(count: u32, options: &In<u32>, values: &Out<Ptr>) -> Result<Self> {
        let options = names(count, options)?;
        let find = |log| {
            // The option after a log's gives its size.
            let [buffer, size] =
                [log, log + 1].map(|name| options.iter().position(|&it| it == name));
            let Some((buffer, size)) = buffer.zip(size) else { return Ok(None) };
            let len = Ptr(values.ptr().0 + size * size_of::<Ptr>());
            let room = values.get_at(size)?.0 as u32 as usize;
            values.get_at(buffer).map(|buffer| Some(Log { buffer, room, len }))
        };
        Ok(Self([find(INFO_LOG_BUFFER)?, find(ERROR_LOG_BUFFER)?]))
    }

    pub fn write(self, info: &str, errors: &str) {
        for (log, text) in self.0.into_iter().zip([info, errors]) {
            let Some(Log { buffer, room, len }) = log else { continue };
            let _ = Out::at(buffer).set_text(text, room);
            Out::at(len).set_optional(text.len().min(room));
        }
    }
}

/// The options that the server's driver is to get.
pub fn numbers(count: u32, options: &In<u32>, values: &Out<Ptr>) -> Result<JitOptions> {
    let mut numbers = Vec::new();
    for (at, &name) in names(count, options)?.iter().enumerate() {
        match name {
            WALL_TIME => values.set_at(at, Ptr::NULL)?,
            INFO_LOG_BUFFER..=ERROR_LOG_BUFFER_SIZE_BYTES => {}
            _ if is_numeric_option(name) => numbers.push((name, values.get_at(at)?.0 as u32)),
            _ => return Err(refuse_call("with an option that lists symbols")),
        }
    }
    Ok(numbers)
}

fn names(count: u32, options: &In<u32>) -> Result<&[u32]> {
    if count == 0 { Ok(&[]) } else { options.array(count as usize) }
}
