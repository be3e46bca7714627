//! The options that a program gives NVIDIA's compiler and linker.

use std::time::Duration;

use evenbeat_core::device::{JitOptions, THREADS_PER_BLOCK, is_numeric_option};
use evenbeat_guest_common::entry::refuse_call;
use evenbeat_guest_common::ffi::{In, Out, Ptr};
use evenbeat_guest_common::status::{Error, Result};

const WALL_TIME: u32 = 2;
const INFO_LOG_BUFFER: u32 = 3;
const ERROR_LOG_BUFFER: u32 = 5;
const ERROR_LOG_BUFFER_SIZE_BYTES: u32 = 6;
const TARGET_FROM_CUCONTEXT: u32 = 8;
const GLOBAL_SYMBOL_COUNT: u32 = 19;
/// What the driver takes with no option: full optimisation, no debugging, verbose log or lines, no mode of
/// caching, and neither position independence nor overriding.
const DEFAULTS: [(u32, u32); 7] = [(7, 4), (11, 0), (12, 0), (13, 0), (14, 0), (30, 0), (33, 0)];

/// The options of one call: their count, their names and their values.
pub type Options = (u32, In<u32>, Out<Ptr>);

pub const NO_OPTIONS: Options = (0, In::NULL, Out::NULL);

/// Where the program wants what the compiler has to tell. It keeps that memory until it has destroyed
/// its link.
#[derive(Clone, Copy, Default)]
pub struct Outputs {
    logs: [Option<Log>; 2],
    /// These are the places of options' values, or null.
    wall_time: Ptr,
    threads: Ptr,
}

#[derive(Clone, Copy)]
struct Log {
    buffer: Ptr,
    room: usize,
    /// The value of the option that gave its size, which gets the length of its text.
    len: Ptr,
}

impl Outputs {
    /// Finds them, and empties the logs and the time.
    pub fn find((count, names, values): &Options) -> Result<Self> {
        let names = list(*count, names)?;
        let index = |name| names.iter().position(|&it| it == name);
        let place = |index: usize| Ptr(values.ptr().0 + index * size_of::<Ptr>());
        let log = |name| -> Result<_> {
            // The option after a log's gives its size.
            let Some((buffer, size)) = index(name).zip(index(name + 1)) else { return Ok(None) };
            let room = values.get_at(size)?.0 as u32 as usize;
            let buffer = values.get_at(buffer)?;
            let _ = Out::at(buffer).set_text("", room);
            Ok(Some(Log { buffer, room, len: place(size) }))
        };
        let [wall_time, threads] = [WALL_TIME, THREADS_PER_BLOCK]
            .map(|name| index(name).filter(|_| !values.is_null()).map_or(Ptr::NULL, place));
        Out::at(wall_time).set_optional(Ptr::NULL);
        Ok(Self { logs: [log(INFO_LOG_BUFFER)?, log(ERROR_LOG_BUFFER)?], wall_time, threads })
    }

    /// The time is that of the whole call, since the server's is not known.
    pub fn write(self, info: &str, errors: &str, time: Duration) {
        for (log, text) in self.logs.into_iter().zip([info, errors]) {
            let Some(Log { buffer, room, len }) = log else { continue };
            let _ = Out::at(buffer).set_text(text, room);
            Out::at(len).set_optional(text.len().min(room));
        }
        Out::at(self.wall_time).set_optional(time.as_secs_f32() * 1e3);
    }

    /// Tells of the threads in a block that the compiler aimed for.
    pub fn write_threads(self, threads: u32) {
        Out::at(self.threads).set_optional(threads);
    }
}

/// The options that the server's driver is to get.
pub fn numbers(options: &Options) -> Result<JitOptions> {
    numbers_without(options, |_| false)
}

/// The same for an image to be loaded. Machine code needs no compiler, and PTX with no options may be
/// found among what has been preloaded, so those that change nothing are left out.
pub fn for_image(options: &Options, has_ptx: impl FnOnce() -> bool) -> Result<JitOptions> {
    let (count, names, values) = options;
    let symbols = list(*count, names)?.iter().position(|&it| it == GLOBAL_SYMBOL_COUNT);
    if symbols.is_some_and(|at| values.get_at(at).is_ok_and(|count| count.0 as u32 > 0)) {
        return Err(refuse_symbols());
    }
    if *count == 0 || !has_ptx() {
        return Ok(Vec::new());
    }
    // The other lists only let a linker drop what is not used.
    let is_idle = |name| name == TARGET_FROM_CUCONTEXT || lists_symbols(name);
    let mut numbers = numbers_without(options, is_idle)?;
    numbers.retain(|option| !DEFAULTS.contains(option));
    Ok(numbers)
}

fn numbers_without(
    (count, names, values): &Options,
    is_left_out: impl Fn(u32) -> bool,
) -> Result<JitOptions> {
    let mut numbers = Vec::new();
    for (at, &name) in list(*count, names)?.iter().enumerate() {
        match name {
            WALL_TIME..=ERROR_LOG_BUFFER_SIZE_BYTES => {}
            _ if is_left_out(name) => {}
            _ if is_numeric_option(name) => numbers.push((name, values.get_at(at)?.0 as u32)),
            _ if lists_symbols(name) => return Err(refuse_symbols()),
            _ => return Err(refuse_call(&format!("with the compiler's option {name}"))),
        }
    }
    Ok(numbers)
}

fn lists_symbols(name: u32) -> bool {
    matches!(name, 17..=GLOBAL_SYMBOL_COUNT | 25..=28)
}

fn refuse_symbols() -> Error {
    refuse_call("with an option that lists symbols")
}

fn list(count: u32, names: &In<u32>) -> Result<&[u32]> {
    if count == 0 { Ok(&[]) } else { names.array(count as usize) }
}
