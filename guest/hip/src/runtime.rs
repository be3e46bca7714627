//! The shared runtime, with the state that only HIP keeps.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Mutex;

use evenbeat_guest::{GpuId, lock};
use evenbeat_guest_common::abi::VendorHooks;
use evenbeat_guest_common::hold_across_forks;
use evenbeat_guest_common::runtime::Runtime as Shared;
use evenbeat_guest_common::status::Result;

use crate::state::modules::Modules;
use crate::state::registry::{REGISTRY, Registry};
use crate::version;

static HOOKS: VendorHooks = VendorHooks {
    abi: version::abi,
    null_stream: || Ok(None),
    syncs_memops: || false,
    array_rows: crate::calls::array::rows,
};

pub struct Runtime {
    shared: &'static Shared,
    pub modules: Mutex<Modules>,
    /// What the program has set each limit of a GPU to.
    pub limits: Mutex<HashMap<(GpuId, u32), u64>>,
}

impl Runtime {
    /// Attaches at the first call, and at the first call in a forked child.
    pub fn get() -> Result<&'static Self> {
        watch_forks();
        Shared::get(&HOOKS).map(Self::of)
    }

    pub fn attached() -> Option<&'static Self> {
        Shared::attached().map(Self::of)
    }

    /// Modules stay, and so do `__managed__` variables.
    pub fn reset(&self, gpu: GpuId) -> Result {
        self.shared.reset(gpu, |ptr| lock(&REGISTRY).is_managed(ptr))
    }

    fn of(shared: &'static Shared) -> &'static Self {
        shared.extension(|| Self { shared, modules: Mutex::default(), limits: Mutex::default() })
    }
}

impl Deref for Runtime {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        self.shared
    }
}

/// Lets a forked child keep what the program has registered.
pub fn watch_forks() {
    hold_across_forks!(REGISTRY: Registry);
}
