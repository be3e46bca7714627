//! Which of AMD's libraries this one stands for.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicU8, Ordering};

use evenbeat_guest_common::abi::Abi;
use evenbeat_guest_common::ffi::Ptr;

/// The major version of HIP that the program expects. It is in the name that the loader was given.
/// With none it is 6, whose structures 7 shares.
pub fn abi() -> Abi {
    static KNOWN: AtomicU8 = AtomicU8::new(0);
    from_major(KNOWN.load(Ordering::Relaxed)).unwrap_or_else(|| {
        let path = own_path().map(CStr::to_string_lossy).unwrap_or_default();
        let abi = from_path(&path).unwrap_or(Abi::V6);
        KNOWN.store(abi as u8, Ordering::Relaxed);
        abi
    })
}

fn from_path(path: &str) -> Option<Abi> {
    let (_, version) = path.rsplit('/').next()?.split_once(".so.")?;
    from_major(version.split('.').next()?.parse().ok()?)
}

fn from_major(major: u8) -> Option<Abi> {
    [Abi::V5, Abi::V6, Abi::V7].into_iter().find(|&abi| abi as u8 == major)
}

/// A function of a library, which is loaded if need be and stays so.
pub fn look_up(library: &CStr, name: &CStr) -> Option<Ptr> {
    // SAFETY: both are C strings, and the libraries named here are safe to load.
    let symbol = unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_LAZY);
        if handle.is_null() { ptr::null_mut() } else { libc::dlsym(handle, name.as_ptr()) }
    };
    Some(Ptr::of(symbol)).filter(|symbol| !symbol.is_null())
}

/// The path that the loader opened this library by.
pub fn own_path() -> Option<&'static CStr> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success `dladdr` fills it, with a name that lasts while this library is loaded.
    unsafe {
        let found = libc::dladdr(own_path as *const _, info.as_mut_ptr()) != 0;
        found.then(|| CStr::from_ptr(info.assume_init().dli_fname))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_comes_from_the_file_name() {
        assert_eq!(from_path("/lib/libamdhip64.so.5.2.21153"), Some(Abi::V5));
        assert_eq!(from_path("wheel.libs/libamdhip64-1a2b.so.7"), Some(Abi::V7));
        assert_eq!(from_path("/a.so.5/libamdhip64.so"), None);
    }
}
