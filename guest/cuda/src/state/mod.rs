//! The state that only CUDA keeps. Nothing here is an exported call.

pub mod code;
pub mod contexts;
pub mod function;

use std::collections::{BTreeMap, HashMap};

use evenbeat_guest::StreamId;

/// `CUlaunchAttributeValue`.
pub type Value = [u32; 16];

/// The attributes of each stream. All are hints, which are kept for the program to read back.
pub type StreamHints = HashMap<StreamId, BTreeMap<u32, Value>>;
