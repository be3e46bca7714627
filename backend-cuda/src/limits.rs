//! The limits that kernels run under. The caller has made its context current.

use evenbeat_core::device::{DeviceError, Limit, Made};
use evenbeat_core::failure::LoadFault;

use crate::api::{Api, call, get};
use crate::module::Loader;

/// A limit never falls, since another process may need it as it is.
pub fn raise(api: &Api, limit: Limit, wanted: u64) -> Result<Made, DeviceError> {
    let api = Loader(api);
    let number = match limit {
        Limit::Stack => 0,
        Limit::Heap => 2,
        Limit::PendingLaunches => 4,
    };
    // SAFETY: the calls take only numbers and a pointer to a result.
    let raised = unsafe {
        if wanted <= get!(api, cuCtxGetLimit(number))? {
            return Ok(Made::Limit);
        }
        // The driver takes the heap only at its first use, and would then refuse that launch.
        let free = get!(api, cuMemGetInfo_v2(&mut 0))?;
        if limit == Limit::Heap {
            limit.within(wanted, free)?;
        }
        call!(api, cuCtxSetLimit(number, wanted as usize))
    };
    raised.map(|()| Made::Limit).map_err(|error| match error {
        DeviceError::NotLoaded(kind @ LoadFault::InvalidValue, why) if limit == Limit::Heap => {
            let rule = "the heap cannot grow once any process of the session has used it";
            DeviceError::NotLoaded(kind, format!("{why}: {rule}"))
        }
        other => other,
    })
}
