//! The executable and the libraries that the process has open.

use std::collections::HashSet;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Those that have been seen.
#[derive(Default)]
pub(crate) struct Objects {
    /// The loader's count of the objects that it has ever opened.
    opened: u64,
    names: HashSet<PathBuf>,
}

/// One pass over the loader's list.
struct Pass {
    known: u64,
    opened: u64,
    names: Vec<PathBuf>,
}

impl Objects {
    /// The paths of those that have been opened since the last call. It costs little if none has.
    pub(crate) fn take_new(&mut self) -> Vec<PathBuf> {
        let mut pass = Pass { known: self.opened, opened: self.opened, names: Vec::new() };
        // SAFETY: `visit` is given the pass, which outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut pass).cast()) };
        self.opened = pass.opened;
        // The loader has no name for the executable.
        let path = |name: PathBuf| match name.as_os_str().is_empty() {
            true => std::env::current_exe().ok(),
            false => std::path::absolute(name).ok(),
        };
        pass.names.into_iter().filter(|it| self.names.insert(it.clone())).filter_map(path).collect()
    }
}

unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, pass: *mut c_void) -> c_int {
    // SAFETY: the loader passes an object's description, and what `take_new` gave it.
    let (object, pass) = unsafe { (&*object, &mut *pass.cast::<Pass>()) };
    pass.opened = object.dlpi_adds;
    if pass.opened != pass.known && !object.dlpi_name.is_null() {
        // SAFETY: the name is a string that lasts until this returns.
        let name = unsafe { CStr::from_ptr(object.dlpi_name) };
        pass.names.push(Path::new(OsStr::from_bytes(name.to_bytes())).into());
    }
    (pass.opened == pass.known).into()
}
