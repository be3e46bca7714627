//! Links a client's inputs into a cubin. The caller has made its context current.

use std::ffi::{CStr, CString};
use std::{ptr, slice};

use evenbeat_core::device::{DeviceError, JitOptions, LinkInput, is_numeric_option};
use evenbeat_core::failure::LoadFault;

use crate::api::{Api, Handle, call};
use crate::module::{JIT_ERROR_LOG_BUFFER, JIT_ERROR_LOG_BUFFER_SIZE_BYTES, Loader};

pub const JIT_INFO_LOG_BUFFER: u32 = 3;
pub const JIT_INFO_LOG_BUFFER_SIZE_BYTES: u32 = 4;
pub const LOG_BYTES: usize = 16 << 10;

/// Gives the cubin, and the linker's log.
pub fn link(
    api: &Api,
    options: &JitOptions,
    inputs: &[LinkInput],
) -> Result<(Vec<u8>, String), DeviceError> {
    let api = &Loader(api);
    let mut info = vec![0u8; LOG_BYTES];
    let mut errors = vec![0u8; LOG_BYTES];
    let (mut names, mut values) = split(options)?;
    names.extend([JIT_INFO_LOG_BUFFER, JIT_INFO_LOG_BUFFER_SIZE_BYTES]);
    values.extend([info.as_mut_ptr().expose_provenance(), LOG_BYTES - 1]);
    names.extend([JIT_ERROR_LOG_BUFFER, JIT_ERROR_LOG_BUFFER_SIZE_BYTES]);
    values.extend([errors.as_mut_ptr().expose_provenance(), LOG_BYTES - 1]);
    let mut state = Handle::default();
    let count = names.len() as u32;
    // SAFETY: the options and the logs outlive the link, and the logs are as long as stated.
    let cubin = unsafe {
        call!(
            api,
            cuLinkCreate_v2(count, names.as_mut_ptr(), values.as_mut_ptr(), &raw mut state)
        )?;
        let cubin = add_and_complete(api, state, inputs);
        (api.cuLinkDestroy)(state);
        cubin
    };
    let text = |log| CStr::from_bytes_until_nul(log).unwrap_or_default().to_string_lossy();
    match cubin {
        Ok(cubin) => Ok((cubin, text(&info).into_owned())),
        Err(DeviceError::NotLoaded(kind, why)) => {
            // For one undefined symbol, the driver gives either of these.
            let is_linkers = kind == LoadFault::Other && errors[0] != 0;
            let kind = if is_linkers { LoadFault::InvalidSource } else { kind };
            Err(DeviceError::NotLoaded(kind, format!("{why}: {}", text(&errors).trim_end())))
        }
        Err(other) => Err(other),
    }
}

/// # Safety
///
/// The link has been created, and not destroyed.
unsafe fn add_and_complete(
    api: &Loader,
    state: Handle,
    inputs: &[LinkInput],
) -> Result<Vec<u8>, DeviceError> {
    for LinkInput { kind, name, bytes, options } in inputs {
        // The driver reads text up to a zero, whatever length it is told.
        let mut data = [bytes, &[0][..]].concat();
        let name = CString::new(name.as_str()).unwrap_or_default();
        let (mut names, mut values) = split(options)?;
        let count = names.len() as u32;
        let (data, names, values) = (data.as_mut_ptr(), names.as_mut_ptr(), values.as_mut_ptr());
        // SAFETY: each is as long as stated, and the driver keeps none of them.
        unsafe {
            call!(
                api,
                cuLinkAddData_v2(
                    state,
                    *kind,
                    data,
                    bytes.len(),
                    name.as_ptr(),
                    count,
                    names,
                    values
                )
            )?;
        }
    }
    let mut start = ptr::null();
    let mut len = 0;
    // SAFETY: the driver gives bytes that last until the link is destroyed.
    unsafe {
        call!(api, cuLinkComplete(state, &raw mut start, &raw mut len))?;
        Ok(if start.is_null() { Vec::new() } else { slice::from_raw_parts(start, len).to_vec() })
    }
}

/// The driver would take the value of any other option for a pointer in this process.
pub fn split(options: &JitOptions) -> Result<(Vec<u32>, Vec<usize>), DeviceError> {
    match options.iter().find(|(name, _)| !is_numeric_option(*name)) {
        Some((name, _)) => Err(DeviceError::Refused(format!("option {name} takes no number"))),
        None => Ok(options.iter().map(|&(name, value)| (name, value as usize)).unzip()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_cannot_give_the_driver_a_pointer() {
        assert_eq!(split(&vec![(7, 3)]), Ok((vec![7], vec![3])));
        for name in [2, JIT_INFO_LOG_BUFFER, JIT_ERROR_LOG_BUFFER, 17, 18, 25, 27, 35] {
            assert!(split(&vec![(7, 3), (name, 64)]).is_err(), "{name}");
        }
    }
}
