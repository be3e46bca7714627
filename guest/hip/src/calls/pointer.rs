//! What a pointer points to.

use evenbeat_guest::{BufferPos, Kind, lock};
use evenbeat_guest_common::abi::Abi;
use evenbeat_guest_common::advice::NO_DEVICE;
use evenbeat_guest_common::entry::refuse;
use evenbeat_guest_common::ffi::{In, Out, Ptr, require};
use evenbeat_guest_common::memory::{flags_of, kind_of};
use evenbeat_guest_common::status::{Error, Result, Status};
use evenbeat_guest_common::strided::MemoryType;

use crate::entry::api;
use crate::runtime::Runtime;
use crate::version::abi;

const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const MAPPED: u32 = 13;
const ACCESS_FLAGS: u32 = 16;
const LAST_ATTRIBUTE: u32 = 17;

/// `hipPointerAttribute_t`.
#[derive(Default)]
#[repr(C)]
struct Attributes {
    memory_type: u32,
    device: i32,
    on_gpu: Ptr,
    on_host: Ptr,
    is_managed: u32,
    flags: u32,
}

#[unsafe(no_mangle)]
extern "C" fn hipPointerGetAttributes(attributes: Out<Attributes>, ptr: Ptr) -> Status {
    api(|rt| {
        require(!ptr.is_null() || abi() >= Abi::V7)?;
        let Ok(pos) = rt.locate(ptr) else {
            attributes.set(Attributes { device: NO_DEVICE, ..Attributes::default() })?;
            return require(abi() >= Abi::V6);
        };
        let managed = kind_of(&pos) == Kind::Managed;
        let named = managed && abi() >= Abi::V6;
        attributes.set(Attributes {
            memory_type: if named { MemoryType::Managed } else { MemoryType::of(&pos) }
                .number(abi()),
            device: rt.ordinal(pos.buffer.gpu),
            on_gpu: for_kernels(rt, &pos),
            on_host: on_host(&pos).unwrap_or_default(),
            is_managed: managed.into(),
            flags: flags_of(&pos),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipPointerGetAttribute(value: Out<()>, attribute: u32, ptr: Ptr) -> Status {
    api(|rt| {
        require(!ptr.is_null() && !value.is_null()).and_then(|()| get(rt, &value, attribute, ptr))
    })
}

/// An attribute that the pointer lacks is no error here.
#[unsafe(no_mangle)]
extern "C" fn hipDrvPointerGetAttributes(
    count: u32,
    attributes: In<u32>,
    values: In<Out<()>>,
    ptr: Ptr,
) -> Status {
    api(|rt| {
        require(count > 0 && !ptr.is_null())?;
        let values = values.array(count as usize)?;
        for (&attribute, value) in attributes.array(count as usize)?.iter().zip(values) {
            let _ = get(rt, value, attribute, ptr);
        }
        Ok(())
    })
}

/// Programs pass a `bool` or an `int`, and the first byte serves for both.
#[unsafe(no_mangle)]
extern "C" fn hipPointerSetAttribute(value: In<u8>, attribute: u32, ptr: Ptr) -> Status {
    api(|rt| {
        require(!ptr.is_null() && attribute == SYNC_MEMOPS && *value.get()? <= 1)?;
        let buffer = rt.locate(ptr).or(Err(Error::InvalidDevicePointer))?.buffer;
        lock(&rt.buffer_settings).entry(buffer.id).or_default().sync_memops = *value.get()? == 1;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemGetAddressRange(start: Out<Ptr>, len: Out<u64>, ptr: Ptr) -> Status {
    api(|rt| {
        let pos = rt.locate(ptr).or(Err(Error::NotFound))?;
        start.set_optional(Ptr(ptr.0 - pos.offset as usize));
        len.set_optional(pos.buffer.extent.len);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipMemPtrGetInfo(ptr: Ptr, len: Out<u64>) -> Status {
    api(|rt| len.set(rt.locate(ptr)?.buffer.extent.len))
}

/// Each value is as wide as AMD's runtime writes it. With no buffer it is zero, beside an error.
fn get(rt: &Runtime, value: &Out<()>, attribute: u32, ptr: Ptr) -> Result {
    fn answer<T: Default>(value: &Out<()>, found: Option<T>) -> Result {
        let known = require(found.is_some());
        value.cast().set(found.unwrap_or_default()).and(known)
    }
    let pos = rt.locate(ptr).ok();
    match attribute {
        MEMORY_TYPE if pos.is_none() && rt.array(ptr).is_ok() => {
            value.cast().set(MemoryType::Array.number(abi()))
        }
        MEMORY_TYPE => answer(value, pos.map(|it| MemoryType::of(&it).number(abi()))),
        DEVICE_POINTER => {
            let user =
                |it: BufferPos| if it.buffer.kind.is_host() { rt.current() } else { it.buffer.gpu };
            answer(
                value,
                pos.map(|it| rt.process.host_memory().reach(it, user(it)))
                    .transpose()?
                    .map(Ptr::from),
            )
        }
        HOST_POINTER => answer(value, pos.and_then(|it| on_host(&it))),
        SYNC_MEMOPS => answer(value, pos.map(|it| rt.syncs_memops(&it))),
        BUFFER_ID => answer(value, pos.map(|it| it.buffer.id as u32)),
        IS_MANAGED => answer(value, pos.map(|it| kind_of(&it) == Kind::Managed)),
        DEVICE_ORDINAL => value
            .cast()
            .set(pos.map_or(NO_DEVICE, |it| rt.ordinal(it.buffer.gpu)))
            .and(require(pos.is_some())),
        RANGE_START => answer(value, pos.map(|it| Ptr::from(it.buffer.extent.addr))),
        RANGE_SIZE if abi() >= Abi::V7 => answer(value, pos.map(|it| it.buffer.extent.len)),
        RANGE_SIZE => answer(value, pos.map(|it| it.buffer.extent.len as u32)),
        MAPPED => answer(value, pos.map(|_| true)),
        ACCESS_FLAGS => value.cast().set(pos.map_or(0, |it| flags_of(&it))),
        1..=LAST_ATTRIBUTE => Err(refuse(&format!("pointer attribute {attribute}"))),
        _ => Err(Error::InvalidValue),
    }
}

/// Libraries ask for all attributes just to learn a pointer's kind, so this takes no GPU memory.
/// The host's own pointer does for a kernel.
fn for_kernels(rt: &Runtime, pos: &BufferPos) -> Ptr {
    rt.process.addresses().on_gpu(pos, rt.current()).unwrap_or(pos.addr()).into()
}

fn on_host(pos: &BufferPos) -> Option<Ptr> {
    pos.buffer.kind.is_host().then(|| pos.addr().into())
}
