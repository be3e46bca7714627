//! The arguments that a C caller passes.
//!
//! Only the caller makes a value of these pointer types, and the interface has it promise that
//! each is null or valid for the call. That is what makes their methods safe.

use std::ffi::{CStr, c_char};
use std::{ptr, slice};

use evenbeat_core::device::DeviceAddr;

use crate::status::{Error, Result};

/// A pointer to memory of either side, which is never followed without being looked up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Ptr(pub usize);

impl Ptr {
    pub const NULL: Self = Self(0);

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    /// Its address, unless it is null.
    pub fn addr(self) -> Result<DeviceAddr> {
        if self.is_null() { Err(Error::InvalidValue) } else { Ok(DeviceAddr(self.0 as u64)) }
    }

    pub fn raw<T>(self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.0)
    }

    pub fn of<T>(pointer: *const T) -> Self {
        Self(pointer.expose_provenance())
    }
}

impl From<DeviceAddr> for Ptr {
    fn from(addr: DeviceAddr) -> Self {
        Self(addr.0 as usize)
    }
}

/// A stream, event, module or the like. It is a number that is looked up, so a stale or wild one
/// is an error and no crash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Handle(pub u64);

/// What a handle names. It is kept in the handle's low byte, clear of the small numbers that the
/// vendors give meanings to.
#[derive(Clone, Copy)]
pub enum Class {
    Stream = 0x10,
    Event = 0x20,
    Module = 0x30,
    Function = 0x40,
    FatBinary = 0x50,
    Pool = 0x60,
    Backing = 0x70,
    Context = 0x80,
    Graph = 0x90,
    Node = 0xa0,
    Instance = 0xb0,
    UserObject = 0xc0,
    Communicator = 0xcc,
    Library = 0xd0,
    Kernel = 0xe0,
    Device = 0xf0,
    Link = 0x18,
}

impl Handle {
    pub const NULL: Self = Self(0);

    pub const fn new(class: Class, number: u64) -> Self {
        Self(number << 8 | class as u64)
    }

    pub fn number(self, class: Class) -> Option<u64> {
        (self.0 & 0xff == class as u64).then_some(self.0 >> 8)
    }

    pub fn is_null(self) -> bool {
        self == Self::NULL
    }
}

/// Where a result goes.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub const NULL: Self = Self(ptr::null_mut());

    /// For a pointer in a structure that the caller has passed, or to a result of the library's
    /// own.
    pub fn at(ptr: Ptr) -> Self {
        Self(ptr.raw())
    }

    pub fn ptr(&self) -> Ptr {
        Ptr::of(self.0)
    }

    /// An element that the caller has set too.
    pub fn get_at(&self, index: usize) -> Result<T> {
        self.check()?;
        // SAFETY: see the module's comment.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Fails if it is null.
    pub fn check(&self) -> Result {
        require(!self.is_null())
    }

    /// Fails if it is null.
    pub fn set(&self, value: T) -> Result {
        self.set_at(0, value)
    }

    /// Sets a result, unless the caller has passed null to say that it does not want it.
    pub fn set_optional(&self, value: T) {
        let _ = self.set(value);
    }

    /// Sets an element of an array that the call's other arguments say is long enough.
    pub fn set_at(&self, index: usize, value: T) -> Result {
        self.check()?;
        // SAFETY: see the module's comment.
        unsafe { self.0.add(index).write_unaligned(value) };
        Ok(())
    }
}

impl Out<()> {
    /// A `void*` as the type that the call's other arguments say it has.
    pub fn cast<T>(&self) -> Out<T> {
        Out(self.0.cast())
    }
}

impl Out<u8> {
    /// Writes as much of a text as fits in `room` bytes, with a terminator.
    pub fn set_text(&self, text: &str, room: usize) -> Result {
        require(room > 0)?;
        let bytes = text.bytes().take(room - 1).chain([0]);
        bytes.enumerate().try_for_each(|(index, byte)| self.set_at(index, byte))
    }
}

/// A value, or an array of them, that the call reads.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    pub const NULL: Self = Self(ptr::null());

    /// For a pointer in a structure that the caller has passed, or one that is handed back to it.
    pub fn at(ptr: Ptr) -> Self {
        Self(ptr.raw())
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Fails if it is null.
    pub fn get(&self) -> Result<&T> {
        // SAFETY: see the module's comment.
        unsafe { self.0.as_ref() }.ok_or(Error::InvalidValue)
    }

    /// An array that the call's other arguments say is this long. Fails if it is null.
    pub fn array(&self, len: usize) -> Result<&[T]> {
        require(!self.is_null())?;
        // SAFETY: see the module's comment.
        Ok(unsafe { slice::from_raw_parts(self.0, len) })
    }
}

impl In<u8> {
    /// A `void*` as the type that the call's other arguments say it has.
    pub fn cast<T>(&self) -> In<T> {
        In(self.0.cast())
    }

    /// What lies further on in the same structure.
    pub fn skip(&self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// A C string. Fails if it is null.
    pub fn text(&self) -> Result<&CStr> {
        require(!self.is_null())?;
        // SAFETY: see the module's comment.
        Ok(unsafe { CStr::from_ptr(self.0.cast::<c_char>()) })
    }

    /// The name of a symbol. Fails if it is null or empty.
    pub fn name(&self) -> Result<String> {
        let text = self.text()?;
        require(!text.is_empty())?;
        Ok(text.to_string_lossy().into_owned())
    }

    pub fn ptr(&self) -> Ptr {
        Ptr::of(self.0)
    }
}

/// `hipHostFn_t` and `CUhostFn`.
pub type HostFunction = Option<extern "C" fn(Ptr)>;

/// `dim3`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Dim3(pub [u32; 3]);

/// `hipExtent` and `hipPos`: bytes, rows and layers.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Size3(pub [u64; 3]);

/// `hipPitchedPtr`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pitched {
    pub ptr: Ptr,
    pub pitch: u64,
    pub width: u64,
    pub height: u64,
}

/// `hipMemLocation` and `CUmemLocation`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Location {
    pub kind: u32,
    pub device: i32,
}

impl Location {
    /// Its device's number, unless it is no device.
    pub fn device(&self) -> Result<i32> {
        require(self.kind == 1).map(|()| self.device)
    }
}

/// `hipMemAccessDesc` and `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    pub location: Location,
    pub flags: u32,
}

impl Access {
    pub const READ_WRITE: u32 = 3;
}

/// A text in an array, with at least one zero after it.
pub fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().filter(|_| at + 1 < N).unwrap_or(0))
}

/// Fails with [`Error::InvalidValue`] unless a condition holds.
pub fn require(condition: bool) -> Result {
    require_or(condition, Error::InvalidValue)
}

pub fn require_or(condition: bool, error: Error) -> Result {
    if condition { Ok(()) } else { Err(error) }
}
