//! Handles by which a session's processes give each other memory and events.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use evenbeat_guest::{Kind, SESSION_VARIABLE, ShareId, lock};

use crate::abi::Abi;
use crate::event::{event_id, handle_of, is_shareable};
use crate::ffi::{Handle, Out, Ptr, require, require_or};
use crate::runtime::Runtime;
use crate::status::{Error, Result};
use crate::stderr::print_once;

const MEMORY: u64 = u64::from_le_bytes(*b"evbt-mem");
const EVENT: u64 = u64::from_le_bytes(*b"evbt-evt");
const LAZY_PEER_ACCESS: u32 = 1;

/// Tells this session's handles from those of another, which has the same numbers.
pub(crate) static SESSION: LazyLock<u64> = LazyLock::new(|| {
    let mut hasher = DefaultHasher::new();
    // What follows a slash names one of a lasting session's runs.
    std::env::var(SESSION_VARIABLE).unwrap_or_default().split('/').next().hash(&mut hasher);
    hasher.finish()
});

/// `hipIpcMemHandle_t` and `CUipcMemHandle`, and the same for events. The calls that open one take it
/// by value.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle {
    kind: u64,
    session: u64,
    name: u64,
    /// From the start of the allocation to the pointer that opening gives.
    offset: u64,
    process: u64,
    unused: [u64; 3],
}

impl IpcHandle {
    fn new(kind: u64, ShareId(name): ShareId, offset: u64) -> Self {
        let process = std::process::id().into();
        Self { kind, session: *SESSION, name, offset, process, unused: [0; 3] }
    }

    /// Neither vendor lets a process open a handle of its own.
    fn name(&self, kind: u64) -> Result<ShareId> {
        require(self.kind == kind)?;
        if self.session != *SESSION {
            print_once("a handle for memory or an event opens only in the session that made it");
            return Err(Error::InvalidHandle);
        }
        require_or(self.process != u64::from(std::process::id()), Error::InvalidContext)?;
        Ok(ShareId(self.name))
    }
}

/// CUDA's handle opens at the start of the allocation, and HIP's at the pointer that was given.
pub fn get_mem_handle(rt: &Runtime, handle: Out<IpcHandle>, ptr: Ptr) -> Result {
    let pos = handle.check().and_then(|()| rt.locate(ptr))?;
    let start = pos.buffer.extent.addr;
    require(rt.is_exportable(ptr))?;
    let offset = if rt.abi == Abi::Cuda { 0 } else { pos.offset };
    handle.set(IpcHandle::new(MEMORY, rt.process.memory().export(start)?, offset))
}

pub fn open_mem_handle(rt: &Runtime, ptr: Out<Ptr>, handle: IpcHandle, flags: u32) -> Result {
    require(!ptr.is_null() && flags <= LAZY_PEER_ACCESS)?;
    let name = handle.name(MEMORY)?;
    let mut imports = lock(&rt.imports);
    let (buffer, is_new) = rt.process.memory().import(name)?;
    let refusal = if !is_new && !imports.contains_key(&buffer.id) {
        Error::InvalidContext
    } else if handle.offset >= buffer.extent.len {
        Error::InvalidValue
    } else if buffer.gpu != rt.current() {
        print_once("shared memory opens only on its own GPU, since no kernel reaches another's");
        Error::PeerAccessUnsupported
    } else {
        *imports.entry(buffer.id).or_default() += 1;
        return ptr.set(buffer.extent.addr.offset(handle.offset).into());
    };
    if is_new {
        rt.process.memory().free_soon(buffer.extent.addr)?;
    }
    Err(refusal)
}

pub fn close_mem_handle(rt: &Runtime, ptr: Ptr) -> Result {
    let buffer = rt.locate(ptr)?.buffer;
    // The wait is made with no lock held, since a host function may be about to open a handle.
    require(lock(&rt.imports).contains_key(&buffer.id))?;
    rt.process.streams().synchronize_gpu(buffer.gpu)?;
    let mut imports = lock(&rt.imports);
    let opened = imports.remove(&buffer.id).ok_or(Error::InvalidValue)?;
    if opened > 1 {
        imports.insert(buffer.id, opened - 1);
        return Ok(());
    }
    lock(&rt.buffer_settings).remove(&buffer.id);
    Ok(rt.process.memory().free_soon(buffer.extent.addr)?)
}

pub fn get_event_handle(rt: &Runtime, handle: Out<IpcHandle>, event: Handle) -> Result {
    require(!handle.is_null() && !event.is_null())?;
    let id = event_id(event)?;
    let error =
        if rt.abi == Abi::Cuda { Error::InvalidHandle } else { Error::InvalidConfiguration };
    require_or(is_shareable(event), error)?;
    handle.set(IpcHandle::new(EVENT, rt.process.events().export(id)?, 0))
}

pub fn open_event_handle(rt: &Runtime, event: Out<Handle>, handle: IpcHandle) -> Result {
    event.check()?;
    event.set(handle_of(rt, rt.process.events().import(handle.name(EVENT)?)?, true))
}

impl Runtime {
    /// Whether a pointer lies in a plain allocation on a GPU. The addresses of any other memory may be
    /// used again while a process that had imported it still had them.
    pub fn is_exportable(&self, ptr: Ptr) -> bool {
        self.locate(ptr).is_ok_and(|pos| {
            let start = pos.buffer.extent.addr;
            pos.buffer.kind == Kind::Device
                && !lock(&self.pools).holds(start.into())
                && !lock(&self.virtual_memory).holds(ptr)
                && !self.process.graph_memory().holds(start)
        })
    }
}
