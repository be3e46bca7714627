//! The code that is loaded.

use std::collections::BTreeMap;
use std::sync::Arc;

use evenbeat_codeobj::CodeObject;

/// Loaded code objects.
#[derive(Default)]
pub(super) struct Code {
    /// Each kernel's base and name, by the address of its descriptor.
    kernels: BTreeMap<u64, (u64, Arc<str>)>,
}

impl Code {
    pub fn add(&mut self, object: &CodeObject, base: u64) {
        for kernel in &object.kernels {
            self.kernels.insert(base + kernel.descriptor_addr, (base, kernel.info.name[..].into()));
        }
    }

    pub fn remove(&mut self, base: u64) {
        self.kernels.retain(|_, (owner, _)| *owner != base);
    }

    pub fn kernel_name(&self, descriptor: u64) -> Option<Arc<str>> {
        self.kernels.get(&descriptor).map(|(_, name)| name.clone())
    }
}
