//! Libraries with `__managed__` variables.
//!
//! Those are the same in every context, and only one module can have them, so it serves all. Its other
//! variables belong to one context at a time, and get their first values again when that ends.

use evenbeat_codeobj::nvidia::is_constant;
use evenbeat_core::device::{DeviceAddr, Extent};
use evenbeat_guest::{Error as Guest, Module, Unsupported, lock};
use evenbeat_guest_common::ffi::Handle;
use evenbeat_guest_common::status::Result;

use crate::runtime::Runtime;
use crate::state::code::{GpuContext, Instance, LibraryState};

impl Runtime {
    /// Copies the other variables of such a module aside, before any of its kernels has run.
    pub fn keep_first_values(
        &self,
        module: &Module,
    ) -> std::result::Result<Vec<(Extent, DeviceAddr)>, Guest> {
        let modules = self.process.modules();
        if !modules.has_managed(module)? {
            return Ok(Vec::new());
        }
        let stream = self.device(module.gpu()).own_stream;
        let mut kept = Vec::new();
        for name in modules.global_names(module)? {
            let variable = modules.global(module, &name)?;
            if !modules.is_managed(module, &name)? && !is_constant(&name, Some(variable.len)) {
                let copy = self.process.memory().allocate(module.gpu(), variable.len, 0)?;
                self.process.pages().copy(stream, copy, variable)?;
                kept.push((variable, copy));
            }
        }
        Ok(kept)
    }

    pub fn free_first_values(&self, instance: &Instance) {
        for &(_, kept) in instance.first_values() {
            // If that fails, so has the process.
            let _ = self.process.memory().free_soon(kept);
        }
    }

    /// Copies them back, if they are those of a context that has ended.
    pub fn restore_first_values(&self, state: &mut LibraryState, context: Handle) -> Result {
        let owned = state.instances.iter().find(|(it, _)| it.1 == context);
        let Some((&(gpu, _), instance)) = owned.filter(|it| !it.1.first_values().is_empty()) else {
            return Ok(());
        };
        for &(variable, addr) in instance.first_values() {
            let stream = self.device(gpu).own_stream;
            self.process.pages().copy(stream, variable.addr, Extent { addr, ..variable })?;
        }
        // The next context then has to take the module over, even one with this handle.
        let code = self.code();
        for kernel in state.kernels.values().filter_map(|kernel| code.kernels.get(kernel)) {
            lock(&kernel.functions).clear();
        }
        Ok(())
    }

    /// Gives them to a context, unless another on its GPU still has them.
    pub fn take_over(
        &self,
        state: &mut LibraryState,
        context: GpuContext,
    ) -> std::result::Result<(), Guest> {
        let is_others = |(key, it): &(&GpuContext, &Instance)| {
            key.0 == context.0 && **key != context && !it.first_values().is_empty()
        };
        // Until the host has a `__managed__` variable, each context gets a module of its own.
        let other = state.instances.iter().find(is_others).filter(|_| !state.managed.is_empty());
        let Some((&other, _)) = other else { return Ok(()) };
        if self.gpu_of(other.1).is_ok() {
            return Err(Unsupported::SecondManagedModule.into());
        }
        let instance = state.instances.remove(&other);
        state.instances.extend(instance.map(|instance| (context, instance)));
        Ok(())
    }
}
