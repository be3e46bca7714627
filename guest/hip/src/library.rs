//! Which of AMD's libraries this one stands for, and the exports that are about the library itself.

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicU8, Ordering};

use evenbeat_guest_common::face::Abi;
use evenbeat_guest_common::ffi::{In, Out, Ptr, require};
use evenbeat_guest_common::status::Status;

use crate::entry::local;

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

/// The last minor release whose exports this library has.
fn release() -> i32 {
    match abi() {
        Abi::V5 => 50_700_000,
        Abi::V6 => 60_400_000,
        _ => 70_100_000,
    }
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

#[unsafe(no_mangle)]
extern "C" fn hipRuntimeGetVersion(version: Out<i32>) -> Status {
    local(|| version.set(release()))
}

#[unsafe(no_mangle)]
extern "C" fn hipDriverGetVersion(version: Out<i32>) -> Status {
    hipRuntimeGetVersion(version)
}

#[unsafe(no_mangle)]
extern "C" fn hipGetProcAddress(
    name: In<u8>,
    function: Out<Ptr>,
    version: i32,
    _flags: u64,
    missing: Out<u32>,
) -> Status {
    local(|| {
        let mut name = name.name()?;
        if version >= 600 && ["hipGetDeviceProperties", "hipChooseDevice"].contains(&&*name) {
            name += "R0600";
        }
        let found = CString::new(name).ok().and_then(|name| look_up(own_path()?, &name));
        function.set(found.unwrap_or_default())?;
        missing.offer(found.is_none().into());
        require(found.is_some())
    })
}

/// Marks this library, so that a server never takes it for AMD's.
#[unsafe(no_mangle)]
extern "C" fn evenbeat_drop_in() {}

/// Older versions of clang call this and its inverse for `_Float16` on the host.
#[unsafe(no_mangle)]
extern "C" fn __gnu_h2f_ieee(half: u16) -> f32 {
    let exponent = i32::from(half >> 10 & 0x1f);
    let fraction = f32::from(half & 0x3ff);
    let magnitude = match exponent {
        0 => fraction * power_of_two(-24),
        31 if fraction == 0.0 => f32::INFINITY,
        31 => f32::NAN,
        _ => (1024.0 + fraction) * power_of_two(exponent - 25),
    };
    if half >> 15 == 0 { magnitude } else { -magnitude }
}

#[unsafe(no_mangle)]
extern "C" fn __gnu_f2h_ieee(float: f32) -> u16 {
    let exponent = ((float.to_bits() >> 23 & 0xff) as i32 - 127).max(-14);
    let magnitude = match exponent {
        _ if float.is_nan() => 0x7e00,
        16.. => 0x7c00,
        // A fraction that rounds up to 2,048 carries into the exponent, as it should.
        _ => {
            let steps = (float.abs() * power_of_two(10 - exponent)).round_ties_even();
            (((exponent + 14) as u16) << 10) + steps as u16
        }
    };
    u16::from(float.is_sign_negative()) << 15 | magnitude
}

fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127) as u32) << 23)
}

fn own_path() -> Option<&'static CStr> {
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

    #[test]
    fn halves_convert_both_ways() {
        for half in (0..=u16::MAX).filter(|half| half & 0x7fff <= 0x7c00) {
            assert_eq!(__gnu_f2h_ieee(__gnu_h2f_ieee(half)), half);
        }
        let floats = [1.0, -2.0, 2049.0, 2051.0, 65519.0, 65520.0, 6e-8, 2e-8, f32::NAN];
        let halves = [0x3c00, 0xc000, 0x6800, 0x6802, 0x7bff, 0x7c00, 1, 0, 0x7e00];
        assert_eq!(floats.map(|float| __gnu_f2h_ieee(float)), halves);
    }
}
