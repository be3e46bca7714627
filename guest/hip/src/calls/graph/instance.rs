//! The way to instantiate a graph that has HIP's own arguments.

use evenbeat_guest_common::ffi::{Handle, Out};
use evenbeat_guest_common::graph::instance;
use evenbeat_guest_common::status::{Error, Status};

use crate::entry::api;

/// `hipGraphInstantiateParams`.
#[repr(C)]
struct Params {
    bad_node: Handle,
    flags: u64,
    result: u32,
    upload_stream: Handle,
}

#[unsafe(no_mangle)]
extern "C" fn hipGraphInstantiateWithParams(
    instance: Out<Handle>,
    graph: Handle,
    params: Option<&mut Params>,
) -> Status {
    api(|rt| {
        let params = params.ok_or(Error::InvalidValue)?;
        let made = instance::instantiate_and_upload(
            rt,
            instance,
            graph,
            params.flags,
            params.upload_stream,
        );
        params.bad_node = Handle::NULL;
        params.result = made.is_err().into();
        made
    })
}
