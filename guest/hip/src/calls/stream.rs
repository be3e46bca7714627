//! The calls on streams that only HIP has.

use evenbeat_guest_common::entry::{quietly, refuse};
use evenbeat_guest_common::ffi::{Handle, In, Out, require, require_or};
use evenbeat_guest_common::status::{Error, Status};
use evenbeat_guest_common::stream;

use crate::entry::api;
use crate::runtime::Runtime;

#[unsafe(no_mangle)]
extern "C" fn hipExtStreamCreateWithCUMask(
    stream: Out<Handle>,
    words: u32,
    mask: In<u32>,
) -> Status {
    api(|rt| {
        require_or(!stream.is_null(), Error::InvalidHandle)?;
        require(words > 0)?;
        let mask = mask.array(words as usize)?;
        let chosen = || all_units(rt).zip(mask).map(|(all, word)| all & word);
        // A mask that chooses no unit means all of them.
        if !chosen().eq(all_units(rt)) && chosen().any(|word| word != 0) {
            return Err(refuse("hipExtStreamCreateWithCUMask with only some compute units"));
        }
        stream::create_with_priority(rt, stream, 0, 0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipExtStreamGetCUMask(stream: Handle, words: u32, mask: Out<u32>) -> Status {
    api(|rt| {
        require(!mask.is_null() && words as usize >= all_units(rt).count())?;
        rt.stream(stream)?;
        all_units(rt).enumerate().try_for_each(|(index, word)| mask.set_at(index, word))
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipGetStreamDeviceId(stream: Handle) -> i32 {
    let device = || Runtime::get().and_then(|rt| Ok(rt.ordinal(rt.stream(stream)?.gpu())));
    quietly(device).unwrap_or(-1)
}

/// One bit for each compute unit.
fn all_units(rt: &Runtime) -> impl Iterator<Item = u32> {
    let units = rt.process.gpu(rt.current()).compute_units;
    (0..units).step_by(32).map(move |first| u32::MAX >> 32u32.saturating_sub(units - first))
}
