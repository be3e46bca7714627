//! The instruction sets of gfx90a and gfx942.
//!
//! `decode` turns an instruction's bytes into an `Inst`, once, and that form is quick to execute.
//! `scalar`, `vector` and `access` hold each kind of instruction and what it does to a [`Wave`].
//! They know nothing of encodings, apart from the opcode numbers in their tables.

mod access;
mod decode;
mod float;
mod inst;
mod lanes;
mod operand;
mod scalar;
mod trace;
mod vector;
mod wave;

pub use self::access::Buffer;
pub use self::decode::{Decoded, Description, describe};
pub use self::lanes::Lanes;
pub use self::trace::{AddressSpace, TraceEvent};
pub use self::wave::{Context, Flow, GridBarrier, Usage, Wave, Workspace};
