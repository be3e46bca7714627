//! ROCm 7's launches that take a structure, with a list of attributes.

use evenbeat_guest_common::arguments::Params;
use evenbeat_guest_common::entry::refuse;
use evenbeat_guest_common::ffi::{Dim3, Handle, In, Ptr, require_or};
use evenbeat_guest_common::status::{Error, Result, Status};

use super::launch::{Configuration, Extra};
use crate::entry::api;

/// `hipLaunchConfig_t` and `HIP_LAUNCH_CONFIG`, which differ in the type of one size.
#[repr(C)]
struct Config<Size> {
    blocks: Dim3,
    block: Dim3,
    shared: Size,
    stream: Handle,
    attributes: In<Attribute>,
    count: u32,
}

/// `hipLaunchAttribute`.
#[repr(C, align(8))]
struct Attribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

#[unsafe(no_mangle)]
extern "C" fn hipLaunchKernelExC(config: In<Config<u64>>, stub: Ptr, params: Params) -> Status {
    api(|rt| {
        require_or(!stub.is_null(), Error::InvalidDeviceFunction)?;
        let (configuration, cooperative) =
            config.get().or(Err(Error::InvalidConfiguration))?.read()?;
        let function = configuration.function(rt, stub)?;
        configuration.with(&function, &params, &In::NULL)?.cooperative(cooperative).run(rt)
    })
}

#[unsafe(no_mangle)]
extern "C" fn hipDrvLaunchKernelEx(
    config: In<Config<u32>>,
    function: Handle,
    params: Params,
    extra: Extra,
) -> Status {
    api(|rt| {
        rt.check_launched(function);
        let function = rt.function(function)?;
        let (configuration, cooperative) = config.get()?.read()?;
        configuration.with(&function, &params, &extra)?.cooperative(cooperative).run(rt)
    })
}

impl<Size: Copy + Into<u64>> Config<Size> {
    /// Also says whether the launch is cooperative.
    fn read(&self) -> Result<(Configuration, bool)> {
        const COOPERATIVE: u32 = 2;
        const CLUSTER: u32 = 4;
        /// An entry to pass over, a window of the cache, a priority, and domains of memory.
        const HINTS: [u32; 5] = [0, 1, 8, 9, 10];
        let &Self { blocks, block, shared, stream, count, .. } = self;
        let attributes = if count == 0 { &[] } else { self.attributes.array(count as usize)? };
        let mut cooperative = false;
        for Attribute { id, value, .. } in attributes {
            match *id {
                COOPERATIVE => cooperative = value[0] != 0,
                CLUSTER if value[..3] == [1; 3] => {}
                CLUSTER => return Err(refuse("a launch in clusters")),
                _ => require_or(HINTS.contains(id), Error::InvalidValue)?,
            }
        }
        Ok((Configuration { blocks, block, shared: shared.into(), stream }, cooperative))
    }
}
