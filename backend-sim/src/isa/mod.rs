//! The instruction sets of CDNA 2 to 4, and of RDNA 3 and 4.
//!
//! `decode` turns an instruction's bytes into an `Inst`, once, and that form is quick to execute.
//! `scalar`, `vector`, `conversion`, `matrix`, `access` and `image` hold each kind of instruction and what it
//! does to a [`Wave`]. They know nothing of encodings, apart from the opcode numbers in their tables.

mod access;
mod conversion;
mod decode;
mod element;
mod float;
mod image;
mod inst;
mod lanes;
mod matrix;
mod minifloat;
mod operand;
mod scalar;
mod trace;
mod vector;
mod wave;

pub use self::access::{Buffer, PRIVATE_BYTES};
pub use self::decode::{Decoded, Description, describe};
pub use self::lanes::Lanes;
pub use self::operand::TRAP_REGISTERS;
pub use self::trace::{AddressSpace, TraceEvent};
pub use self::wave::{Context, Flow, GridBarrier, Usage, Wave, Workspace};
