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
use crate::state::code::{GpuContext, LibraryState};

impl Runtime {
    /// Copies a module's other variables aside.
    pub fn keep_first_values(&self, module: &Module) -> Result<Vec<(Extent, DeviceAddr)>> {
        let modules = self.process.modules();
        let stream = self.device(module.gpu()).own_stream;
        let mut kept = Vec::new();
        for name in modules.global_names(module)? {
            let variable = modules.global(module, &name)?;
            if !modules.is_managed(module, &name)? && !is_constant(&name, Some(variable.len)) {
                let copy = self.allocate(module.gpu(), variable.len, 0)?;
                self.process.pages().copy(stream, copy, variable)?;
                kept.push((variable, copy));
            }
        }
        Ok(kept)
    }

    /// Copies them back, if they are those of a context that has ended.
    pub fn restore_first_values(&self, state: &mut LibraryState, context: Handle) -> Result {
        let owned = state.instances.keys().find(|it| it.1 == context);
        let Some(&(gpu, _)) = owned.filter(|_| !state.first_values.is_empty()) else {
            return Ok(());
        };
        for &(variable, addr) in &state.first_values {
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
        let other = state.instances.keys().find(|&&it| it.0 == context.0 && it != context);
        let Some(&other) = other.filter(|_| !state.first_values.is_empty()) else { return Ok(()) };
        if self.gpu_of(other.1).is_ok() {
            return Err(Unsupported::SecondManagedModule.into());
        }
        let instance = state.instances.remove(&other);
        state.instances.extend(instance.map(|instance| (context, instance)));
        Ok(())
    }
}
