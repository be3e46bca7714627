//! The program's own objects, which last for as long as it or any graph has a reference.

use std::sync::Arc;

use evenbeat_guest::{Work, lock};

use super::handle::graph_id;
use crate::ffi::{Class, Handle, HostFunction, Out, Ptr, require};
use crate::runtime::Runtime;
use crate::state::graphs::{Entry, Object, References};
use crate::status::{Error, Result};

const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

impl Runtime {
    /// `None` for one that has been destroyed, which AMD's runtime does not take for an error.
    fn object(&self, handle: Handle, count: u32) -> Result<Option<Arc<Object>>> {
        require(
            handle.number(Class::UserObject).is_some() && count > 0 && i32::try_from(count).is_ok(),
        )?;
        let found = lock(&self.graphs).user_objects.get(&handle).map(|entry| entry.object.clone());
        Ok(found.and_then(|object| object.upgrade()))
    }

    /// Changes the number of the program's references, unless it has too few to give up. The caller
    /// holds one more, so this never runs the destructor.
    fn count_references(&self, object: &Arc<Object>, change: i64) {
        if let Some(entry) = lock(&self.graphs).user_objects.get_mut(&object.handle) {
            let held = entry.references.take().map_or(0, |held| held.count);
            let count = held.checked_add_signed(change).unwrap_or(held);
            entry.references = (count > 0).then(|| References { object: object.clone(), count });
        }
    }
}

pub fn create(
    rt: &'static Runtime,
    out: Out<Handle>,
    data: Ptr,
    destroy: HostFunction,
    count: u32,
    flags: u32,
) -> Result {
    let destroy = out.check().and(destroy.ok_or(Error::InvalidValue))?;
    require(flags == NO_DESTRUCTOR_SYNC && count > 0 && i32::try_from(count).is_ok())?;
    let handle = rt.new_handle(Class::UserObject);
    let object = Arc::new(Object { handle, destroy, data, state: &rt.graphs });
    let entry = Entry {
        object: Arc::downgrade(&object),
        references: Some(References { object, count: count.into() }),
    };
    lock(&rt.graphs).user_objects.insert(handle, entry);
    out.set(handle)
}

pub fn retain(rt: &Runtime, handle: Handle, count: u32) -> Result {
    rt.object(handle, count)
        .map(|object| object.map_or((), |object| rt.count_references(&object, count.into())))
}

pub fn release(rt: &Runtime, handle: Handle, count: u32) -> Result {
    rt.object(handle, count)
        .map(|object| object.map_or((), |object| rt.count_references(&object, -i64::from(count))))
}

pub fn graph_retain_user_object(
    rt: &Runtime,
    graph: Handle,
    handle: Handle,
    count: u32,
    flags: u32,
) -> Result {
    let object =
        require(flags <= MOVE).and(rt.object(handle, count))?.ok_or(Error::InvalidValue)?;
    count_in_graph(rt, graph, &object, count.into())?;
    rt.count_references(&object, if flags == MOVE { -i64::from(count) } else { 0 });
    Ok(())
}

pub fn graph_release_user_object(
    rt: &Runtime,
    graph: Handle,
    handle: Handle,
    count: u32,
) -> Result {
    let object = graph_id(graph).and(rt.object(handle, count))?;
    object.map_or(Ok(()), |object| count_in_graph(rt, graph, &object, -i64::from(count)))
}

/// Changes the number of a graph's references. The caller holds one more, so this never runs the
/// destructor.
fn count_in_graph(rt: &Runtime, graph: Handle, object: &Arc<Object>, change: i64) -> Result {
    let mut graphs = rt.process.graphs();
    let kept = graphs.kept(graph_id(graph)?)?;
    let held = |work: &Work| {
        Some(work.note_as::<References>().filter(|it| Arc::ptr_eq(&it.object, object))?.count)
    };
    let count = kept.iter().filter_map(held).sum::<u64>().saturating_add_signed(change);
    kept.retain(|work| held(work).is_none());
    kept.extend(
        (count > 0).then(|| Work::keep(Arc::new(References { object: object.clone(), count }))),
    );
    Ok(())
}
