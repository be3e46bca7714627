//! Advice about managed memory. It is kept for the program to read back, and changes nothing:
//! both sides always hold a whole copy.

use std::ops::Range;

use evenbeat_guest::{BufferPos, Kind, lock};

use crate::ffi::{Handle, In, Out, Ptr, require};
use crate::memory::{ATTACH_GLOBAL, ATTACH_HOST, HOST_NON_COHERENT, flags_of, kind_of};
use crate::runtime::Runtime;
use crate::state::buffers::{Advice, Page};
use crate::status::{Error, Result};

pub const NO_DEVICE: i32 = -2;
pub const CPU: i32 = -1;
const ATTACH_SINGLE: u32 = 4;
const PAGE: u64 = 4096;

pub fn advise(rt: &Runtime, ptr: Ptr, len: u64, advice: u32, device: i32) -> Result {
    if !matches!(advice, 1 | 2) {
        check_processor(rt, device)?;
    }
    let pos = range(rt, ptr, len)?;
    require(matches!(advice, 1..=6 | 100 | 101) && pos.buffer.kind.is_host())?;
    change(rt, &pos, len, |page| match advice {
        1 | 2 => page.read_mostly = advice == 1,
        3 | 4 => page.preferred = (advice == 3).then_some(device),
        5 | 6 if device == CPU => page.accessed_by_cpu = advice == 5,
        5 => page.accessed_by_gpus |= 1 << device,
        6 => page.accessed_by_gpus &= !(1 << device),
        _ => page.coarse = advice == 100,
    });
    Ok(())
}

pub fn prefetch_async(
    rt: &'static Runtime,
    ptr: Ptr,
    len: u64,
    device: i32,
    stream: Handle,
) -> Result {
    require(!ptr.is_null() && len > 0)?;
    rt.stream(stream)?;
    let pos = range(rt, ptr, len)?;
    check_processor(rt, device)?;
    change(rt, &pos, len, |page| page.prefetched = Some(device));
    Ok(())
}

/// Managed memory is always open to every stream and to the host, which meets any attachment.
pub fn stream_attach_mem_async(
    rt: &'static Runtime,
    stream: Handle,
    ptr: Ptr,
    len: u64,
    flags: u32,
) -> Result {
    ptr.addr().and(rt.stream(stream))?;
    let single = flags == ATTACH_SINGLE && !stream.is_null();
    require(single || [ATTACH_GLOBAL, ATTACH_HOST].contains(&flags))?;
    let buffer = rt.locate(ptr)?.buffer;
    require(len == 0 || len == buffer.extent.len || !buffer.kind.is_host())
}

pub fn range_get_attribute(
    rt: &Runtime,
    value: Out<i32>,
    size: usize,
    attribute: u32,
    ptr: Ptr,
    len: u64,
) -> Result {
    get(rt, &value, size, attribute, ptr, len)
}

pub fn range_get_attributes(
    rt: &Runtime,
    values: In<Out<i32>>,
    sizes: In<usize>,
    attributes: In<u32>,
    count: usize,
    ptr: Ptr,
    len: u64,
) -> Result {
    require(count > 0)?;
    let values = values.array(count)?;
    let sizes = sizes.array(count)?;
    let mut asked = attributes.array(count)?.iter().enumerate();
    asked.try_for_each(|(i, &attribute)| get(rt, &values[i], sizes[i], attribute, ptr, len))
}

/// A range has an attribute only if all its pages do.
fn get(rt: &Runtime, value: &Out<i32>, size: usize, attribute: u32, ptr: Ptr, len: u64) -> Result {
    const ACCESSED_BY: u32 = 3;
    const COHERENCY: u32 = 100;
    let pos = range(rt, ptr, len)?;
    require(size == 4 || attribute == ACCESSED_BY && size > 0 && size.is_multiple_of(4))?;
    require(kind_of(&pos) == Kind::Managed || attribute == COHERENCY)?;
    let buffer_settings = lock(&rt.buffer_settings);
    let advised = buffer_settings
        .get(&pos.buffer.id)
        .map_or(&[][..], |buffer_settings| &buffer_settings.advice.0);
    let common = |field: &dyn Fn(Page) -> Option<i32>| {
        let mut all =
            pages(&pos, len).map(|at| field(advised.get(at).copied().unwrap_or_default()));
        let first = all.next()?;
        if all.all(|other| other == first) { first } else { None }
    };
    value.set(match attribute {
        1 => common(&|page| Some(page.read_mostly.into())).unwrap_or(0),
        2 => common(&|page| page.preferred).unwrap_or(NO_DEVICE),
        4 => common(&|page| page.prefetched).unwrap_or(NO_DEVICE),
        ACCESSED_BY => {
            let gpus = (0..rt.gpus().count() as i32).filter_map(|device| {
                common(&|page| (page.accessed_by_gpus >> device & 1 == 1).then_some(device))
            });
            let mut by = gpus.chain(common(&|page| page.accessed_by_cpu.then_some(CPU)));
            return (0..size / 4).try_for_each(|i| value.set_at(i, by.next().unwrap_or(NO_DEVICE)));
        }
        // Fine, coarse or mixed, as it was asked for.
        COHERENCY if kind_of(&pos) == Kind::Managed => {
            common(&|page| Some(page.coarse.into())).unwrap_or(2)
        }
        COHERENCY if pos.buffer.kind.is_host() => (flags_of(&pos) & HOST_NON_COHERENT != 0).into(),
        COHERENCY => (flags_of(&pos) == 0).into(),
        _ => return Err(Error::InvalidValue),
    })
}

fn change(rt: &Runtime, pos: &BufferPos, len: u64, change: impl Fn(&mut Page)) {
    let mut buffer_settings = lock(&rt.buffer_settings);
    let pages = pages(pos, len);
    let Advice(advised) = &mut buffer_settings.entry(pos.buffer.id).or_default().advice;
    advised.resize(advised.len().max(pages.end), Page::default());
    advised[pages].iter_mut().for_each(change);
}

fn range(rt: &Runtime, ptr: Ptr, len: u64) -> Result<BufferPos> {
    let pos = rt.locate(ptr)?;
    require((1..=pos.room()).contains(&len)).map(|()| pos)
}

fn pages(pos: &BufferPos, len: u64) -> Range<usize> {
    (pos.offset / PAGE) as usize..(pos.offset + len).div_ceil(PAGE) as usize
}

fn check_processor(rt: &Runtime, device: i32) -> Result {
    if device == CPU { Ok(()) } else { rt.gpu(device).map(drop) }
}
