//! Binds our table of functions to `hip-sys`, which is generated from HIP's headers. The crate
//! does not compile if a signature or a layout of ours differs from theirs.

/// Says that C passes this type as it passes `Theirs`.
pub trait Is<Theirs> {}

/// The function of this name in `hip-sys`, with our types. Theirs has Rust enums, which cannot
/// hold a newer runtime's codes.
macro_rules! bind {
    ($name:ident($($arg:ident: $type:ty),*) -> $result:ty) => {{
        #[allow(non_camel_case_types, clippy::type_complexity)]
        unsafe fn retype<R, $($arg),*>(
            theirs: unsafe extern "C" fn($($arg),*) -> R,
        ) -> unsafe extern "C" fn($($type),*) -> $result
        where
            $result: crate::linked::Is<R>,
            $($type: crate::linked::Is<$arg>,)*
        {
            // SAFETY: the bounds make both the same C function.
            unsafe { std::mem::transmute_copy(&theirs) }
        }
        retype(hip_sys::hiprt::$name)
    }};
}
pub(crate) use bind;

impl<A: Is<B>, B> Is<*mut B> for *mut A {}
impl<A: Is<B>, B> Is<*const B> for *const A {}
