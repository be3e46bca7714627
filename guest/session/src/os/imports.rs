//! Whether any of the process's code names a function of the C library.

use std::ffi::{CStr, c_int, c_void};

const DT_STRTAB: u64 = 5;
const DT_STRSZ: u64 = 10;

/// The search for one name, in the executable and the libraries so far.
#[derive(Default)]
pub(crate) struct Import {
    /// The loader's count of the objects that it had ever opened at the last look.
    opened: u64,
    is_found: bool,
}

struct Pass<'a> {
    name: &'a CStr,
    known: u64,
    import: &'a mut Import,
}

impl Import {
    /// It costs little if no library has been opened since the last call, which had the same name.
    pub(crate) fn is_made(&mut self, name: &CStr) -> bool {
        if !self.is_found {
            let mut pass = Pass { name, known: self.opened, import: self };
            // SAFETY: `visit` is given the pass, which outlives the call.
            unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut pass).cast()) };
        }
        self.is_found
    }
}

unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, pass: *mut c_void) -> c_int {
    // SAFETY: the loader passes an object's description, and what `is_made` gave it.
    let (object, pass) = unsafe { (&*object, &mut *pass.cast::<Pass<'_>>()) };
    pass.import.opened = object.dlpi_adds;
    if object.dlpi_adds == pass.known {
        return 1;
    }
    // SAFETY: the object stays loaded until this returns, and both strings are as long as stated.
    pass.import.is_found = unsafe {
        let name = pass.name.to_bytes_with_nul();
        let has = |names: &[u8], name: &[u8]| {
            !libc::memmem(names.as_ptr().cast(), names.len(), name.as_ptr().cast(), name.len())
                .is_null()
        };
        let path = CStr::from_ptr(object.dlpi_name).to_bytes();
        // The C library has the name because it defines it.
        !has(path, b"/libc.so") && symbol_names(object).is_some_and(|names| has(names, name))
    };
    pass.import.is_found.into()
}

/// # Safety
///
/// The object is loaded for as long as the result is used.
unsafe fn symbol_names(object: &libc::dl_phdr_info) -> Option<&[u8]> {
    // SAFETY: the loader has checked these tables, and has them in memory.
    unsafe {
        let headers = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
        let dynamic = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
        let entries: &[[u64; 2]] = std::slice::from_raw_parts(
            std::ptr::with_exposed_provenance((object.dlpi_addr + dynamic.p_vaddr) as usize),
            dynamic.p_memsz as usize / 16,
        );
        let value = |tag| entries.iter().find(|entry| entry[0] == tag).map(|entry| entry[1]);
        // The loader makes it absolute, unless the table is read-only.
        let start = value(DT_STRTAB)?;
        let start = if start < object.dlpi_addr { start + object.dlpi_addr } else { start };
        let start = std::ptr::with_exposed_provenance(start as usize);
        Some(std::slice::from_raw_parts(start, value(DT_STRSZ)? as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_counts_only_if_code_outside_the_c_library_names_it() {
        assert!(Import::default().is_made(c"dl_iterate_phdr"));
        assert!(!Import::default().is_made(c"process_vm_writev"));
    }
}
