//! The kernels and variables that are compiled into the program, as its constructors register them.
//!
//! A forked child inherits this, and loads what it needs into its own attachment.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::Mutex;

use evenbeat_guest_common::ffi::{Handle, In, Ptr};
use evenbeat_guest_common::status::Result;

use super::image::Image;

/// Code that is sent as it is registered in a session that does not preload, since it could not load
/// beside a kernel that waits for it. A module that would go past this, and every later one, is sent at its first use.
const EAGER_BYTES: usize = 8 << 20;

pub static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    binaries: BTreeMap::new(),
    kernels: Symbols(BTreeMap::new()),
    variables: Symbols(BTreeMap::new()),
    eager_bytes: EAGER_BYTES,
    last_binary: 0,
});

pub struct Registry {
    pub binaries: BTreeMap<Handle, Binary>,
    /// By the address of the host's stub.
    pub kernels: Symbols,
    /// By the address of the variable that stands for it on the host.
    pub variables: Symbols,
    /// What is left of [`EAGER_BYTES`].
    pub eager_bytes: usize,
    pub last_binary: u64,
}

#[derive(Clone)]
pub struct Binary {
    pub image: Image,
    pub managed: Vec<Managed>,
}

/// Names by address and binary. The loader gives a symbol that several libraries define one
/// address, which stands for the oldest of their binaries.
pub struct Symbols(BTreeMap<(Ptr, Handle), CString>);

/// A `__managed__` variable. Code on both sides reaches it through a pointer.
#[derive(Clone)]
pub struct Managed {
    /// The host's pointer.
    pub slot: Ptr,
    /// The GPU's pointer.
    pub name: String,
    pub len: u64,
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

    pub fn managed(&self) -> impl Iterator<Item = &Managed> {
        self.binaries.values().flat_map(|binary| &binary.managed)
    }
}

impl Symbols {
    pub fn get(&self, at: Ptr) -> Option<(Handle, &CString)> {
        let (&(found, binary), name) = self.0.range((at, Handle::NULL)..).next()?;
        (found == at).then_some((binary, name))
    }

    pub fn find(&self, at: Ptr) -> Option<(Handle, String)> {
        self.get(at).map(|(binary, name)| (binary, name.to_string_lossy().into_owned()))
    }

    pub fn add(&mut self, at: Ptr, binary: Handle, name: &In<u8>) -> Result {
        self.0.insert((at, binary), name.text()?.into());
        Ok(())
    }

    pub fn forget(&mut self, binary: Handle) {
        self.0.retain(|&(_, owner), _| owner != binary);
    }
}

impl Managed {
    pub fn get(&self) -> Ptr {
        // SAFETY: the slot is a variable of the program's, until its binary is unregistered.
        unsafe { self.slot.raw::<Ptr>().read() }
    }
}
