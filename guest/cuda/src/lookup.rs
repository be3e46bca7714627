//! `cuGetProcAddress`: finds the version of a call that a program was built for.

use evenbeat_guest_common::ffi::{In, Out, Ptr, require, require_or};
use evenbeat_guest_common::status::{Error, Result};

use crate::refused;
use crate::symbol::Symbol;

const PER_THREAD_DEFAULT_STREAM: u64 = 2;
const SYMBOL_NOT_FOUND: u32 = 1;
const VERSION_NOT_SUFFICIENT: u32 = 2;

/// The later version of the call, which reports a missing call through `outcome`, and succeeds.
pub fn find(
    supported: &[&[Symbol]],
    name: In<u8>,
    function: Out<Ptr>,
    version: u32,
    flags: u64,
    outcome: Out<u32>,
) -> Result {
    let found = function.check().and_then(|()| search(supported, &name, version, flags))?;
    outcome.set_optional(found.err().unwrap_or(0));
    function.set(found.unwrap_or_default())
}

/// The first version of the call, for which a missing one is an error.
pub fn find_or_fail(
    supported: &[&[Symbol]],
    name: In<u8>,
    function: Out<Ptr>,
    version: u32,
    flags: u64,
) -> Result {
    let found = search(supported, &name, version, flags)?;
    function.set(found.unwrap_or_default()).and(require_or(found.is_ok(), Error::NotFound))
}

fn search(
    supported: &[&[Symbol]],
    name: &In<u8>,
    version: u32,
    flags: u64,
) -> Result<std::result::Result<Ptr, u32>> {
    let name = require(flags <= PER_THREAD_DEFAULT_STREAM).and(name.text())?.to_bytes();
    let all = supported.iter().copied().flatten().chain(refused::SYMBOLS);
    let versions: Vec<_> = all
        .filter(|it| it.name.as_bytes().starts_with(name) && it.call().len() == name.len())
        .collect();
    let best = versions
        .iter()
        .filter(|symbol| symbol.since <= version)
        .max_by_key(|symbol| (symbol.since, !symbol.name.contains("_pt")));
    Ok(match best {
        Some(symbol) => {
            let per_thread_form =
                symbol.per_thread_form.filter(|_| flags == PER_THREAD_DEFAULT_STREAM);
            Ok(Ptr::of(per_thread_form.unwrap_or(symbol.function)))
        }
        None if versions.is_empty() => Err(SYMBOL_NOT_FOUND),
        None => Err(VERSION_NOT_SUFFICIENT),
    })
}
