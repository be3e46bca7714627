//! Linking. The inputs are gathered here, and the server's driver links them when the link is completed.
//! The program gets that driver's own cubin, so it may keep it for a run on a local GPU.

use std::time::{Duration, Instant};

use evenbeat_core::device::{LinkInput, Made, Object};
use evenbeat_core::limits::MODULE_BYTES;
use evenbeat_guest::{Error as Guest, lock};
use evenbeat_guest_common::ffi::{Class, Handle, In, Out, Ptr, require};
use evenbeat_guest_common::status::{Error, Result};
use evenbeat_guest_common::stderr::print_once;

use crate::image;
use crate::jit::{self, Options, Outputs};
use crate::runtime::Runtime;
use crate::state::Link;

const INPUT_PTX: u32 = 1;
const INPUT_TYPES: u32 = 6;

pub fn create(rt: &Runtime, given: Options, out: Out<Handle>) -> Result {
    let options = out.check().and_then(|()| jit::numbers(&given))?;
    let outputs = Outputs::find(&given)?;
    let handle = rt.new_handle(Class::Link);
    lock(&rt.links).insert(handle, Link { options, outputs, ..Link::default() });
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
    let describe = |it: &Link| (Object::Link(it.options.clone(), it.inputs.clone()), it.outputs);
    let (object, outputs) = lock(&rt.links).get(&link).map(describe).ok_or(Error::InvalidHandle)?;
    let began = Instant::now();
    let made = rt.process.modules().make(rt.context()?, &object);
    let made =
        made.inspect_err(|error: &Guest| outputs.write("", &error.to_string(), began.elapsed()))?;
    let (_, Made::Linked(cubin, log)) = made else { return Err(Error::Unknown) };
    outputs.write(&log, "", began.elapsed());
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
    given: Options,
) -> Result {
    require(kind < INPUT_TYPES && !bytes.is_empty())?;
    let options = jit::numbers(&given)?;
    Outputs::find(&given)?.write("", "", Duration::ZERO);
    let mut links = lock(&rt.links);
    let inputs = &mut links.get_mut(&link).ok_or(Error::InvalidHandle)?.inputs;
    if inputs.iter().map(|it| it.bytes.len()).sum::<usize>() + bytes.len() > MODULE_BYTES {
        print_once(&format!("the inputs of a link are at most {} MiB", MODULE_BYTES >> 20));
        return Err(Error::OutOfMemory);
    }
    inputs.push(LinkInput { kind, name, bytes: bytes.into(), options });
    Ok(())
}
