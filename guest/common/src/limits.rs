//! The limits that kernels run under.

use evenbeat_core::device::{Limit, Object};
use evenbeat_guest::{GpuId, lock};

use crate::runtime::Runtime;
use crate::state::Raised;
use crate::status::Result;

impl Runtime {
    /// Has a GPU's limit raised to at least this. The server keeps the highest that any process has asked
    /// for, and raises it again after a restart for as long as this one lives.
    pub fn raise_limit(&self, gpu: GpuId, limit: Limit, wanted: u64) -> Result {
        let is_it = |it: &Raised| (it.module.gpu(), it.limit) == (gpu, limit);
        if lock(&self.limits).iter().any(|it| is_it(it) && wanted <= it.value) {
            return Ok(());
        }
        let (module, _) = self.process.modules().make(gpu, &Object::Limit(limit, wanted))?;
        let mut limits = lock(&self.limits);
        limits.retain(|it| !is_it(it) || it.value > wanted);
        limits.push(Raised { limit, value: wanted, module });
        Ok(())
    }
}
