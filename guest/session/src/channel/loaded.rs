//! What the client reports of a module that has loaded.

use std::collections::HashMap;
use std::sync::{Arc, Once, OnceLock};

use evenbeat_core::device::{ModuleId, ModuleInfo};

use crate::error::Error;

/// A load in progress. The service thread fills it in when the GPU has taken or refused the module.
pub(crate) type Loading = Arc<OnceLock<Result<Arc<Loaded>, Error>>>;

pub(crate) struct Loaded {
    pub(crate) id: ModuleId,
    pub(crate) info: ModuleInfo,
    /// The index of each kernel.
    pub(crate) by_name: HashMap<String, u32>,
    /// Runs once the module's variables have been entered in the table of buffers.
    pub(crate) noted: Once,
}

impl Loaded {
    pub(crate) fn new(id: ModuleId, info: ModuleInfo) -> Self {
        let by_name = info.kernels.iter().map(|kernel| kernel.name.clone()).zip(0..).collect();
        Self { id, info, by_name, noted: Once::new() }
    }
}
