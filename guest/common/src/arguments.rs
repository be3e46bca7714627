//! A kernel's arguments, as a program gives them and as it reads them back.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering};

use evenbeat_core::device::KernelInfo;
use evenbeat_core::limits::ARGUMENT_BYTES;
use evenbeat_guest::{Args, Kernel};

use crate::ffi::{In, Ptr, require};
use crate::status::Result;
use crate::stderr::print_once;

/// A pointer to each argument.
pub type Params = In<In<u8>>;

/// A copy of a node's arguments, and a pointer to each. Programs write to both, and go on using
/// them after they have changed the node, so they stay where they are for as long as they are large
/// enough.
#[derive(Default)]
pub struct Arguments {
    bytes: Vec<AtomicU8>,
    pointers: Vec<AtomicUsize>,
}

impl Arguments {
    pub fn fill(&mut self, kernel: &Kernel, args: &[u8]) -> Ptr {
        let params = &kernel.info().params;
        self.bytes.resize_with(self.bytes.len().max(args.len()), AtomicU8::default);
        self.pointers.resize_with(self.pointers.len().max(params.len()), AtomicUsize::default);
        self.bytes.iter().zip(args).for_each(|(to, &byte)| to.store(byte, Ordering::Relaxed));
        for (pointer, param) in self.pointers.iter().zip(params) {
            pointer
                .store(Ptr::of(self.bytes.as_ptr()).0 + param.offset as usize, Ordering::Relaxed);
        }
        if params.is_empty() { Ptr::NULL } else { Ptr::of(self.pointers.as_ptr()) }
    }
}

pub fn mention_printf(kernel: &Kernel) {
    if kernel.info().loses_text {
        print_once(
            "a kernel's printf or assert is built in a way that is not supported, as with \
             -mprintf-kind=buffered: such a call fails, and prints nothing",
        );
    }
}

/// Lays out a kernel's arguments, from `params` or from one buffer of some length with them all. The
/// bytes between them are zeros, not what the program had there. So is one that ends past that length.
pub fn pack(
    kernel: &KernelInfo,
    params: &Params,
    buffer: Option<(&In<u8>, usize)>,
) -> Result<Args> {
    require(params.is_null() || buffer.is_none())?;
    require(kernel.argument_bytes() <= ARGUMENT_BYTES)?;
    let mut args = Args::zeroed(kernel.argument_bytes());
    for (index, param) in kernel.params.iter().enumerate() {
        let start = param.offset as usize;
        let len = param.size as usize;
        args[start..start + len].copy_from_slice(match buffer {
            Some((_, given)) if start + len > given => {
                print_once("a launch's buffer of arguments is shorter than its kernel's: the rest are zeros");
                continue;
            }
            Some((buffer, _)) => &buffer.array(start + len)?[start..],
            None => params.array(index + 1)?[index].array(len)?,
        });
    }
    Ok(args)
}
