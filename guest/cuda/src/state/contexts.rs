//! Contexts. All of a GPU's contexts share its memory, and each has streams of its own.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use evenbeat_guest::{Buffer, lock};
use evenbeat_guest_common::ffi::{Handle, Ptr};

use crate::current_context::primary;

pub struct Contexts {
    /// For each GPU, the ID of its primary context, or zero while that is not active.
    pub primary_ids: Vec<AtomicU64>,
    pub retained: Mutex<Vec<u64>>,
    pub live: Mutex<HashMap<Handle, Context>>,
    pub last_id: AtomicU64,
    pub cache_preference: AtomicU32,
}

#[derive(Default)]
pub struct Context {
    pub id: u64,
    /// Those of a primary context are its GPU's, since they can be set before it is active.
    pub flags: u32,
    pub limits: BTreeMap<usize, u64>,
    /// What goes with it, unless it is primary: allocations with their buffers' numbers.
    pub allocations: HashMap<Ptr, u64>,
    pub storage: Storage,
}

impl Contexts {
    pub fn new(gpus: usize) -> Self {
        Self {
            primary_ids: (0..gpus).map(|_| AtomicU64::new(0)).collect(),
            retained: Mutex::new(vec![0; gpus]),
            live: Mutex::default(),
            last_id: AtomicU64::new(0),
            cache_preference: AtomicU32::new(0),
        }
    }

    /// The context that an allocation goes with.
    pub fn owner(&self, ptr: Ptr, buffer: &Buffer) -> Handle {
        let live = lock(&self.live);
        let found = live.iter().find(|(_, it)| it.allocations.get(&ptr) == Some(&buffer.id));
        found.map_or(primary(buffer.gpu), |(&handle, _)| handle)
    }

    /// Gives its ID.
    pub fn open(&self, handle: Handle, flags: u32) -> u64 {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        lock(&self.live).insert(handle, Context { id, flags, ..Context::default() });
        id
    }
}

/// What NVIDIA's libraries keep in a context, through an [undocumented](crate::undocumented) table:
/// for each key, a value and its destructor.
#[derive(Default)]
pub struct Storage(pub BTreeMap<Ptr, (Ptr, Destructor)>);

pub type Destructor = Option<extern "C" fn(Handle, Ptr, Ptr)>;

impl Storage {
    pub fn destroy(self, context: Handle) {
        for (key, (value, destructor)) in self.0 {
            destructor.inspect(|destroy| destroy(context, key, value));
        }
    }
}
