//! The kernels and variables that are compiled into the program, as its constructors register them.
//!
//! A forked child inherits this, and loads what it needs into its own attachment.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ptr;
use std::sync::Mutex;

use evenbeat_core::device::Extent;
use evenbeat_guest::{GpuId, Kind, Module, in_host_function, lock};
use evenbeat_guest_common::entry::{notice, quietly};
use evenbeat_guest_common::ffi::{Class, Handle, In, Out, Ptr, require};
use evenbeat_guest_common::status::{Error, Result, Status};

use crate::entry::api;
use crate::module::image_at;
use crate::runtime::{Runtime, watch_forks};

/// Code that is sent as it is registered, while the session's opening phase lets it load unseen.
/// A module that would go past this, and every later one, is sent at its first use.
const EAGER_BYTES: usize = 8 << 20;
const WRAPPER_MAGIC: u32 = 0x4849_5046;

pub static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    binaries: BTreeMap::new(),
    kernels: Symbols(BTreeMap::new()),
    variables: Symbols(BTreeMap::new()),
    eager_bytes: EAGER_BYTES,
    last_binary: 0,
});

pub struct Registry {
    binaries: BTreeMap<Handle, Binary>,
    /// By the address of the host's stub.
    kernels: Symbols,
    /// By the address of the host's stand-in.
    variables: Symbols,
    eager_bytes: usize,
    last_binary: u64,
}

#[derive(Clone)]
struct Binary {
    image: Ptr,
    managed: Vec<Managed>,
}

/// Names by address and binary. The loader gives a symbol that several libraries define one
/// address, which stands for the oldest of their binaries.
struct Symbols(BTreeMap<(Ptr, Handle), CString>);

/// A `__managed__` variable. Code on both sides reaches it through a pointer.
#[derive(Clone)]
struct Managed {
    /// The host's pointer.
    slot: Ptr,
    /// The GPU's pointer.
    name: String,
    len: u64,
}

#[repr(C)]
struct Wrapper {
    magic: u32,
    version: u32,
    image: Ptr,
}

impl Registry {
    /// The name of the kernel with this stub. It lasts as long as the stub.
    pub fn kernel_name(&self, stub: Ptr) -> Option<Ptr> {
        self.kernels.get(stub).map(|(_, name)| Ptr::of(name.as_ptr()))
    }

    /// Whether a `__managed__` variable starts here.
    pub fn is_managed(&self, ptr: Ptr) -> bool {
        self.managed().any(|it| it.get() == ptr)
    }

    fn managed(&self) -> impl Iterator<Item = &Managed> {
        self.binaries.values().flat_map(|binary| &binary.managed)
    }
}

impl Symbols {
    fn get(&self, at: Ptr) -> Option<(Handle, &CString)> {
        let (&(found, binary), name) = self.0.range((at, Handle::NULL)..).next()?;
        (found == at).then_some((binary, name))
    }

    fn find(&self, at: Ptr) -> Option<(Handle, String)> {
        self.get(at).map(|(binary, name)| (binary, name.to_string_lossy().into_owned()))
    }

    fn add(&mut self, at: Ptr, binary: Handle, name: &In<u8>) -> Result {
        self.0.insert((at, binary), name.text()?.into());
        Ok(())
    }

    fn forget(&mut self, binary: Handle) {
        self.0.retain(|&(_, owner), _| owner != binary);
    }
}

impl Managed {
    fn get(&self) -> Ptr {
        // SAFETY: the slot is a variable of the program's, until its binary is unregistered.
        unsafe { self.slot.raw::<Ptr>().read() }
    }

    /// Moves the variable into managed memory of this process, unless it is there.
    fn settle(&self, rt: &Runtime) -> Result<Ptr> {
        if rt.place(self.get()).is_err() {
            let new =
                Ptr::from(rt.process.host_memory().allocate_managed(GpuId(0), self.len, 0)?);
            // SAFETY: both hold `len` bytes, and the slot is as in `get`.
            unsafe {
                ptr::copy(self.get().raw::<u8>(), new.raw(), self.len as usize);
                self.slot.raw::<Ptr>().write(new);
            }
        }
        Ok(self.get())
    }
}

impl Runtime {
    /// The binary, loaded module and name of the kernel with this stub.
    pub fn registered_kernel(&self, gpu: GpuId, stub: Ptr) -> Result<(Handle, Module, String)> {
        let found = lock(&REGISTRY).kernels.find(stub);
        let (binary, name) = found.ok_or(Error::InvalidDeviceFunction)?;
        Ok((binary, self.ready_module(gpu, binary)?, name))
    }

    /// Where the variable with this stand-in lies on the current GPU.
    pub fn variable(&self, symbol: Ptr) -> Result<Extent> {
        let found = lock(&REGISTRY).variables.find(symbol);
        let Some((binary, name)) = found else {
            // The program names a `__managed__` variable by where it is.
            let managed = self.place(symbol).ok().filter(|it| it.buffer.kind == Kind::Managed);
            let registered = managed.filter(|_| lock(&REGISTRY).is_managed(symbol));
            return registered.map(|place| place.buffer.extent).ok_or(Error::InvalidSymbol);
        };
        let found = self
            .process
            .modules()
            .global(&self.ready_module(self.current(), binary)?, &name)
            .map_err(Error::from);
        found.map_err(|error| if error == Error::NotFound { Error::InvalidSymbol } else { error })
    }

    /// A binary's module, sent if need be, with its `__managed__` variables in place.
    fn ready_module(&self, gpu: GpuId, handle: Handle) -> Result<Module> {
        let binary = lock(&REGISTRY).binaries.get(&handle).cloned().ok_or(Error::InvalidImage)?;
        let mut modules = lock(&self.modules);
        let loaded = modules.load(self, (handle, gpu), || {
            // SAFETY: the image is part of the program until its binary is unregistered.
            unsafe { image_at(binary.image) }
        })?;
        for variable in &binary.managed {
            if !loaded.managed.contains_key(&variable.name) {
                let addr = variable.settle(self)?.addr()?;
                loaded.point(self, &variable.name, Extent { addr, len: variable.len })?;
            }
        }
        Ok(loaded.module.clone())
    }
}

#[unsafe(no_mangle)]
extern "C" fn __hipRegisterFatBinary(wrapper: In<Wrapper>) -> Handle {
    let register = || {
        let &Wrapper { magic, version, image } = wrapper.get()?;
        if (magic, version) != (WRAPPER_MAGIC, 1) {
            notice("the program has GPU code in a wrapper of an unknown kind");
            return Err(Error::InvalidImage);
        }
        watch_forks();
        let mut registry = lock(&REGISTRY);
        registry.last_binary += 1;
        let handle = Handle::new(Class::FatBinary, registry.last_binary);
        registry.binaries.insert(handle, Binary { image, managed: Vec::new() });
        drop(registry);
        // Whatever fails here fails again at the first use, where there is an error to give.
        let _ = send_early(handle, image);
        Ok(handle)
    };
    quietly(register).unwrap_or_default()
}

/// As in AMD's runtime this waits for all work, so that a program's exit does too.
#[unsafe(no_mangle)]
extern "C" fn __hipUnregisterFatBinary(binary: Handle) {
    quietly(|| {
        let runtime = Runtime::attached().filter(|_| !in_host_function());
        let finished = runtime.map(|rt| rt.process.streams().synchronize_all());
        let mut registry = lock(&REGISTRY);
        registry.binaries.remove(&binary);
        registry.kernels.forget(binary);
        registry.variables.forget(binary);
        drop(registry);
        if let Some(rt) = Runtime::attached() {
            lock(&rt.modules).forget(binary);
        }
        Ok(finished.transpose()?)
    });
}

#[unsafe(no_mangle)]
extern "C" fn __hipRegisterFunction(binary: Handle, stub: Ptr, _function: Ptr, name: In<u8>) {
    quietly(|| lock(&REGISTRY).kernels.add(stub, binary, &name));
}

#[unsafe(no_mangle)]
extern "C" fn __hipRegisterVar(binary: Handle, at: Ptr, name: In<u8>) {
    quietly(|| lock(&REGISTRY).variables.add(at, binary, &name));
}

#[unsafe(no_mangle)]
extern "C" fn __hipRegisterManagedVar(
    binary: Handle,
    slot: Ptr,
    initial: Ptr,
    name: In<u8>,
    len: u64,
) {
    quietly(|| {
        require(!slot.is_null() && !initial.is_null())?;
        let variable = Managed { slot, name: name.name()?, len };
        let mut registry = lock(&REGISTRY);
        // One that an older binary defines too keeps its value.
        if registry.managed().all(|it| it.slot != slot) {
            // With no session it stays where its initial value is, and host code still works.
            // SAFETY: the program passes the address of its pointer.
            unsafe { slot.raw::<Ptr>().write(initial) };
        }
        registry
            .binaries
            .get_mut(&binary)
            .ok_or(Error::InvalidImage)?
            .managed
            .push(variable.clone());
        drop(registry);
        variable.settle(Runtime::get()?)
    });
}

#[unsafe(no_mangle)]
extern "C" fn hipGetSymbolAddress(ptr: Out<Ptr>, symbol: Ptr) -> Status {
    api(|rt| ptr.check().and_then(|()| ptr.set(rt.variable(symbol)?.addr.into())))
}

#[unsafe(no_mangle)]
extern "C" fn hipGetSymbolSize(len: Out<u64>, symbol: Ptr) -> Status {
    api(|rt| len.check().and_then(|()| len.set(rt.variable(symbol)?.len)))
}

/// Says nothing of an image with no code for a GPU: the program may never use it.
fn send_early(handle: Handle, image: Ptr) -> Option<()> {
    let rt = (lock(&REGISTRY).eager_bytes > 0).then(Runtime::get)?.ok()?;
    // SAFETY: the image is part of the program, which is running its constructors.
    let image = unsafe { image_at(image) }.ok()?;
    // Each GPU has a link of its own, so the largest code counts.
    let codes: Vec<_> = GpuId::all(rt.process.gpus().len())
        .filter_map(|gpu| Some((gpu, rt.process.modules().select(gpu, image).ok()?)))
        .collect();
    let mut registry = lock(&REGISTRY);
    let left = registry.eager_bytes.checked_sub(codes.iter().map(|(_, code)| code.len()).max()?);
    registry.eager_bytes = left.unwrap_or(0);
    drop(registry);
    left?;
    let mut modules = lock(&rt.modules);
    for (gpu, code) in &codes {
        let module = modules.load(rt, (handle, *gpu), || Ok(code)).ok()?.module.clone();
        modules.last_early.insert(*gpu, module);
    }
    Some(())
}
