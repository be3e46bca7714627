//! What `printf` returns.

use std::ffi::CStr;
use std::ptr::null_mut;

use evenbeat_core::console::{Message, Value};

/// The characters that a call prints, or -1 if they are more than an `int` can count.
pub fn length(message: &Message) -> i32 {
    let mut converted = Some(0_i32);
    let mut count = |spec: &CStr, value: Value<'_>, _: &mut Vec<u8>| {
        converted = converted.and_then(|so_far| so_far.checked_add(measure(spec, value)));
    };
    let mut literal = Vec::new();
    message.print(&mut count, &mut literal);
    converted.and_then(|converted| converted.checked_add(literal.len() as i32)).unwrap_or(-1)
}

fn measure(spec: &CStr, value: Value<'_>) -> i32 {
    let spec = spec.as_ptr();
    // SAFETY: a `Converter` is given one conversion, and the value that it takes. An `int` is passed in
    // a whole register. Nothing is written.
    unsafe {
        match value {
            Value::Word(word) => libc::snprintf(null_mut(), 0, spec, word),
            Value::Real(real) => libc::snprintf(null_mut(), 0, spec, real),
            Value::String(string) => libc::snprintf(null_mut(), 0, spec, string.as_ptr()),
        }
    }
}
