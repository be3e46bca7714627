//! A kernel on one GPU, and what the program has set for it.

use std::ffi::CString;
use std::sync::Mutex;

use evenbeat_guest::{Kernel, lock};
use evenbeat_guest_common::ffi::Handle;

/// What a `CUfunction` names.
pub struct Function {
    pub handle: Handle,
    pub module: Handle,
    pub kernel: Kernel,
    pub name: CString,
    pub settings: Mutex<Settings>,
}

/// What the program may set. The server lets every kernel have the most that it can, so the limits
/// are kept here.
#[derive(Clone, Copy)]
pub struct Settings {
    pub most_shared_bytes: u32,
    pub cluster: [u8; 3],
    pub allows_large_clusters: bool,
    /// These two are hints, which are kept for the program to read back.
    pub carveout: i32,
    pub scheduling: i32,
}

impl Function {
    /// `plain_shared` is the shared memory that a kernel has without asking for more.
    pub fn new(handle: Handle, module: Handle, kernel: Kernel, plain_shared: u32) -> Self {
        let info = kernel.info();
        let settings = Settings {
            most_shared_bytes: plain_shared.saturating_sub(info.shared_bytes),
            cluster: info.nvidia.cluster,
            allows_large_clusters: false,
            carveout: -1,
            scheduling: 0,
        };
        let name = CString::new(info.name.as_str()).unwrap_or_default();
        Self { handle, module, kernel, name, settings: Mutex::new(settings) }
    }

    pub fn settings(&self) -> Settings {
        *lock(&self.settings)
    }
}
