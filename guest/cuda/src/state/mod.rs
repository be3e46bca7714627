//! The state that only CUDA keeps. Nothing here is an exported call.

pub mod code;
pub mod contexts;
pub mod function;

use std::collections::{BTreeMap, HashMap};

use evenbeat_core::device::{JitOptions, LinkInput};
use evenbeat_guest::StreamId;

use crate::jit::Outputs;

/// `CUlaunchAttributeValue`.
pub type Value = [u32; 16];

/// The attributes of each stream. All are hints, which are kept for the program to read back.
pub type StreamHints = HashMap<StreamId, BTreeMap<u32, Value>>;

/// A link that the program has begun.
#[derive(Default)]
pub struct Link {
    pub options: JitOptions,
    pub outputs: Outputs,
    pub inputs: Vec<LinkInput>,
    /// What completing it gave.
    pub cubin: Vec<u8>,
}
