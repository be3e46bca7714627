//! An entry in the lists of exported functions that `cuGetProcAddress` searches.

/// An exported function.
pub struct Symbol {
    /// It ends in `_v2` or the like if it is a later version of a call.
    pub name: &'static str,
    /// The first CUDA whose headers give the call this version.
    pub since: u32,
    pub function: *const (),
    /// Its form for programs whose default stream is each thread's own.
    pub per_thread_form: Option<*const ()>,
}

// SAFETY: the pointers are to functions.
unsafe impl Sync for Symbol {}

impl Symbol {
    /// One that has no form for per-thread default streams.
    pub const fn plain(name: &'static str, since: u32, function: *const ()) -> Self {
        Self { name, since, function, per_thread_form: None }
    }

    /// The name of its call, without a version.
    pub fn call(&self) -> &'static str {
        self.name.split('_').next().unwrap_or_default()
    }
}
