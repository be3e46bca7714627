//! What is kept beside the process's graphs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use evenbeat_core::graph::NodeId;
use evenbeat_guest::{Instance, StreamId, lock};

use crate::arguments::Arguments;
use crate::ffi::{Handle, Ptr};

#[derive(Default)]
pub struct GraphState {
    pub(crate) instances: HashMap<Handle, Arc<Mutex<Option<Instance>>>>,
    /// The copies of kernels' arguments that the program has pointers to.
    pub(crate) arguments: HashMap<NodeId, Arguments>,
    /// For each captured stream, the array of nodes that the program was last given.
    pub(crate) frontiers: HashMap<StreamId, Vec<Handle>>,
    pub(crate) user_objects: HashMap<Handle, Entry>,
}

pub(crate) struct Entry {
    pub(crate) object: Weak<Object>,
    /// The program's own references, while it has any.
    pub(crate) references: Option<References>,
}

/// An object of the program's. Dropping it runs the program's destructor, so no lock may be held
/// then.
pub(crate) struct Object {
    pub(crate) handle: Handle,
    pub(crate) destroy: extern "C" fn(Ptr),
    pub(crate) data: Ptr,
    pub(crate) state: &'static Mutex<GraphState>,
}

#[derive(Clone)]
pub(crate) struct References {
    pub(crate) object: Arc<Object>,
    pub(crate) count: u64,
}

impl Drop for Object {
    fn drop(&mut self) {
        (self.destroy)(self.data);
        lock(self.state).user_objects.remove(&self.handle);
    }
}
