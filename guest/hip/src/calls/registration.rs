//! The calls with which a program's constructors register the code that is compiled into it.

use evenbeat_codeobj::kpack;
use evenbeat_guest::{GpuId, in_host_function, lock};
use evenbeat_guest_common::entry::quietly;
use evenbeat_guest_common::ffi::{Class, Handle, In, Out, Ptr, require};
use evenbeat_guest_common::status::{Error, Status};
use evenbeat_guest_common::stderr::print_once;

use crate::entry::api;
use crate::runtime::{Runtime, watch_forks};
use crate::state::image::Image;
use crate::state::registry::{Binary, Managed, REGISTRY};

const WRAPPER_MAGIC: u32 = 0x4849_5046;

#[repr(C)]
struct Wrapper {
    magic: u32,
    version: u32,
    image: Ptr,
}

/// What follows that, if the code is in an archive.
#[repr(C)]
struct Numbered {
    wrapper: Wrapper,
    number: u32,
}

#[unsafe(no_mangle)]
extern "C" fn __hipRegisterFatBinary(start: In<u8>) -> Handle {
    let register = || {
        let image = match *start.cast().get()? {
            Wrapper { magic: WRAPPER_MAGIC, version: 1, image } => Image::At(image),
            Wrapper { magic: kpack::WRAPPER_MAGIC, version: 1, image } => {
                Image::Archived(image, start.cast::<Numbered>().get()?.number)
            }
            _ => {
                print_once("the program has GPU code in a wrapper of an unknown kind");
                return Err(Error::InvalidImage);
            }
        };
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
extern "C" fn __hipRegisterTexture(binary: Handle, at: Ptr, name: In<u8>) {
    __hipRegisterVar(binary, at, name);
}

#[unsafe(no_mangle)]
extern "C" fn __hipRegisterSurface(binary: Handle, at: Ptr, name: In<u8>) {
    __hipRegisterVar(binary, at, name);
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
        Runtime::get()?.move_to_managed(&variable)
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

/// Has a binary loaded as it is registered: with the rest of its file if the session preloads, and
/// otherwise if it is within the limit for that. It says nothing of an image with no code for a GPU,
/// since the program may never use it.
fn send_early(handle: Handle, image: Image) -> Option<()> {
    let rt = (lock(&REGISTRY).eager_bytes > 0).then(Runtime::get)?.ok()?;
    if rt.process.modules().preloads() {
        rt.process.modules().name_files();
        return Some(());
    }
    let code = |gpu| {
        let archives = &mut lock(&rt.modules).archives;
        // SAFETY: the image is part of the program, which is registering it.
        Some((gpu, unsafe { image.code(&rt.process.gpu(gpu).arch, archives) }.ok()?))
    };
    // Each GPU has a link of its own, so the largest code counts.
    let codes: Vec<_> = GpuId::all(rt.process.gpus().len()).filter_map(code).collect();
    let mut registry = lock(&REGISTRY);
    let left = registry.eager_bytes.checked_sub(codes.iter().map(|(_, code)| code.len()).max()?);
    registry.eager_bytes = left.unwrap_or(0);
    drop(registry);
    left?;
    let mut modules = lock(&rt.modules);
    for (gpu, code) in codes {
        let module = modules.load(&rt.process, (handle, gpu), |_| Ok(code)).ok()?.module.clone();
        modules.early.entry(gpu).or_default().push(module);
    }
    Some(())
}
