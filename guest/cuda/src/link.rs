//! Linking. The inputs are gathered here, and the server's driver links them when the link is completed.
//! The program gets that driver's own cubin, so it may keep it for a run on a local GPU.

use evenbeat_core::device::{LinkInput, Made, Object};
use evenbeat_core::limits::MODULE_BYTES;
use evenbeat_guest::{Error as Guest, lock};
use evenbeat_guest_common::ffi::{Class, Handle, In, Out, Ptr, require};
use evenbeat_guest_common::status::{Error, Result};
use evenbeat_guest_common::stderr::print_once;

use crate::image;
use crate::jit::{self, Logs};
use crate::runtime::Runtime;
use crate::state::Link;

const INPUT_PTX: u32 = 1;
const INPUT_TYPES: u32 = 6;

/// The options of one call: their count, their names and their values.
pub type Options = (u32, In<u32>, Out<Ptr>);

pub fn create(rt: &Runtime, (count, names, values): Options, out: Out<Handle>) -> Result {
    let options = out.check().and_then(|()| jit::numbers(count, &names, &values))?;
    let logs = Logs::find(count, &names, &values)?;
    let handle = rt.new_handle(Class::Link);
    lock(&rt.links).insert(handle, Link { options, logs, ..Link::default() });
    out.set(handle)
}

pub fn add_data(
    rt: &Runtime,
    link: Handle,
    kind: u32,
    (data, len): (In<u8>, usize),
    name: In<u8>,
    options: Options,
) -> Result {
    // The driver reads text up to its zero, whatever length it is told.
    let bytes = if kind == INPUT_PTX { data.text()?.to_bytes_with_nul() } else { data.array(len)? };
    add(rt, link, kind, bytes.to_vec(), name.name().unwrap_or_default(), options)
}

pub fn add_file(rt: &Runtime, link: Handle, kind: u32, path: In<u8>, options: Options) -> Result {
    add(rt, link, kind, image::read(&path)?, path.name()?, options)
}

pub fn complete(rt: &Runtime, link: Handle, start: Out<Ptr>, len: Out<usize>) -> Result {
    let describe = |it: &Link| (Object::Link(it.options.clone(), it.inputs.clone()), it.logs);
    let (object, logs) = lock(&rt.links).get(&link).map(describe).ok_or(Error::InvalidHandle)?;
    let made = rt.process.modules().make(rt.context()?, &object);
    let made = made.inspect_err(|error: &Guest| logs.write("", &error.to_string()))?;
    let (_, Made::Linked(cubin, log)) = made else { return Err(Error::Unknown) };
    logs.write(&log, "");
    let mut links = lock(&rt.links);
    let kept = &mut links.get_mut(&link).ok_or(Error::InvalidHandle)?.cubin;
    *kept = cubin.into();
    len.set_optional(kept.len());
    start.set(Ptr::of(kept.as_ptr()))
}

pub fn destroy(rt: &Runtime, link: Handle) -> Result {
    lock(&rt.links).remove(&link).map(drop).ok_or(Error::InvalidHandle)
}

fn add(
    rt: &Runtime,
    link: Handle,
    kind: u32,
    bytes: Vec<u8>,
    name: String,
    (count, names, values): Options,
) -> Result {
    require(kind < INPUT_TYPES && !bytes.is_empty())?;
    let options = jit::numbers(count, &names, &values)?;
    let mut links = lock(&rt.links);
    let inputs = &mut links.get_mut(&link).ok_or(Error::InvalidHandle)?.inputs;
    if inputs.iter().map(|it| it.bytes.len()).sum::<usize>() + bytes.len() > MODULE_BYTES {
        print_once(&format!("the inputs of a link are at most {} MiB", MODULE_BYTES >> 20));
        return Err(Error::OutOfMemory);
    }
    inputs.push(LinkInput { kind, name, bytes: bytes.into(), options });
    Ok(())
}
