//! Prints kernels' text through the C library's streams, as the vendors' runtimes do.

use std::ffi::CStr;

use evenbeat_core::console::{Message, Value};
use evenbeat_core::limits::PRINT_BYTES;

use super::say;

unsafe extern "C" {
    static mut stdout: *mut libc::FILE;
    static mut stderr: *mut libc::FILE;
}

pub(crate) fn print(messages: &[Message]) {
    let mut text = Vec::new();
    for run in messages.chunk_by(|a, b| a.is_error() == b.is_error()) {
        // SAFETY: the C library sets both before any of our code runs.
        let stream = unsafe { if run[0].is_error() { stderr } else { stdout } };
        for message in run {
            text.clear();
            message.print(&mut convert, &mut text);
            // SAFETY: the text is as long as stated.
            unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
        }
        // SAFETY: it is one of the standard streams.
        unsafe { libc::fflush(stream) };
    }
    if messages.iter().any(Message::is_cut) {
        say(&format!("a kernel's printf was cut at {} KiB", PRINT_BYTES >> 10));
    }
}

fn convert(spec: &CStr, value: Value<'_>, text: &mut Vec<u8>) {
    let print = |room: &mut [u8]| {
        let (to, len, spec) = (room.as_mut_ptr().cast(), room.len(), spec.as_ptr());
        // SAFETY: a `Converter` is given one conversion, and the value that it takes. An `int` is
        // passed in a whole register.
        let needed = unsafe {
            match value {
                Value::Word(word) => libc::snprintf(to, len, spec, word),
                Value::Real(real) => libc::snprintf(to, len, spec, real),
                Value::String(string) => libc::snprintf(to, len, spec, string.as_ptr()),
            }
        };
        usize::try_from(needed).unwrap_or(0)
    };
    let start = text.len();
    text.resize(start + print(&mut []) + 1, 0);
    print(&mut text[start..]);
    text.pop();
}
