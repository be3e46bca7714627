//! HIP's names for the calls that it has in common with CUDA, and for its own forms of those on arrays
//! and textures.
//!
//! Each line of the table exports one. See [`bind`] for the two forms of a line.

use evenbeat_guest_common::entry::per_thread;
use evenbeat_guest_common::ffi::{Handle, Out, Ptr};
use evenbeat_guest_common::graph::{self, capture, instance, node, user_object};
use evenbeat_guest_common::ipc::IpcHandle;
use evenbeat_guest_common::status::Status;
use evenbeat_guest_common::strided::{End, Said, row};
use evenbeat_guest_common::texture::Use;
use evenbeat_guest_common::{
    advice, array, bind, devices, event, ipc, memory, pool, stream, stream_value, texture,
    virtual_memory,
};

use super::array::{self as own_array, Way};
use super::{texture as object, texture_reference as reference};
use crate::entry::{api, local};

/// Exports each call. One that is marked also gets a [per-thread form](super::per_thread), with
/// that suffix.
macro_rules! calls {
    ($rt:ident; $($(#[$suffix:literal])? $name:ident $args:tt $(= $path:path)? $(=> $body:expr)?;)*) => {$(
        calls!(@ $rt, $name $args $(= $path)? $(=> $body)?);
        $(calls!(@ $suffix, $name $args);)?
    )*};
    (@ $suffix:literal, $name:ident($($arg:ident),*)) => {
        const _: () = {
            #[unsafe(export_name = concat!(stringify!($name), $suffix))]
            extern "C" fn per_thread_form($($arg: u64),*) -> Status {
                per_thread(|| $name($($arg),*))
            }
        };
    };
    (@ $rt:ident, $name:ident($($arg:ident),*) $($rest:tt)*) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: u64),*) -> Status {
            api(|$rt| bind!($rt, $name($($arg),*) $($rest)*))
        }
    };
}

calls! {
    rt;
    hipDeviceGet(device, ordinal) = devices::get;
    hipDeviceGetName(name, room, device) = devices::get_name;
    hipDeviceGetUuid(out, device) = devices::get_uuid;
    hipDeviceTotalMem(bytes, device) = devices::total_memory;
    hipDeviceGetPCIBusId(id, room, device) = devices::get_pci_bus_id;
    hipDeviceGetByPCIBusId(device, id) = devices::get_by_pci_bus_id;
    hipDeviceCanAccessPeer(can, device, peer) = devices::can_access_peer;

    hipArrayCreate(out, shape) = array::create_plane;
    hipArray3DCreate(out, shape) = array::create;
    hipMallocArray(out, channels, width, height, flags)
        => own_array::allocate(rt, out, channels, [width, height, 0], flags);
    hipArrayGetDescriptor(shape, handle) = array::get_plane_shape;
    hipArray3DGetDescriptor(shape, handle) = array::get_shape;
    hipArrayDestroy(handle) = array::destroy;
    hipFreeArray(handle) = array::destroy;
    hipMemcpyHtoA(to, at, from, len)
        => row(rt, End::in_array(to, [at, 0]), End::dense(from, Said::Anywhere), len, None);
    hipMemcpyHtoAAsync(to, at, from, len, on)
        => row(rt, End::in_array(to, [at, 0]), End::dense(from, Said::Anywhere), len, Some(on));
    hipMemcpyDtoA(to, at, from, len)
        => row(rt, End::in_array(to, [at, 0]), End::dense(from, Said::OnGpu), len, None);
    hipMemcpyAtoH(to, from, at, len)
        => row(rt, End::dense(to, Said::Anywhere), End::in_array(from, [at, 0]), len, None);
    hipMemcpyAtoHAsync(to, from, at, len, on)
        => row(rt, End::dense(to, Said::Anywhere), End::in_array(from, [at, 0]), len, Some(on));
    hipMemcpyAtoD(to, from, at, len)
        => row(rt, End::dense(to, Said::OnGpu), End::in_array(from, [at, 0]), len, None);
    hipMemcpyAtoA(to, at, from, from_at, len)
        => row(rt, End::in_array(to, [at, 0]), End::in_array(from, [from_at, 0]), len, None);
    hipMemcpyToArray(to, x, y, from, len, kind)
        => own_array::copy_run(rt, Way::In, (to, [x, y]), (from, len), kind);
    #["_spt"] hipMemcpyFromArray(to, from, x, y, len, kind)
        => own_array::copy_run(rt, Way::Out, (from, [x, y]), (to, len), kind);
    #["_spt"] hipMemcpy2DToArray(to, x, y, from, pitch, w, h, kind)
        => own_array::copy_2d(rt, Way::In, (to, [x, y]), (from, pitch), [w, h], kind, None);
    #["_spt"] hipMemcpy2DToArrayAsync(to, x, y, from, pitch, w, h, kind, on)
        => own_array::copy_2d(rt, Way::In, (to, [x, y]), (from, pitch), [w, h], kind, Some(on));
    #["_spt"] hipMemcpy2DFromArray(to, pitch, from, x, y, w, h, kind)
        => own_array::copy_2d(rt, Way::Out, (from, [x, y]), (to, pitch), [w, h], kind, None);
    #["_spt"] hipMemcpy2DFromArrayAsync(to, pitch, from, x, y, w, h, kind, on)
        => own_array::copy_2d(rt, Way::Out, (from, [x, y]), (to, pitch), [w, h], kind, Some(on));
    hipMemcpy2DArrayToArray(to, x, y, from, from_x, from_y, w, h, kind)
        => own_array::copy_between(rt, [(to, [x, y]), (from, [from_x, from_y])], [w, h], kind);

    hipCreateTextureObject(out, resource, sampler, view) = object::create;
    hipTexObjectCreate(out, resource, sampler, view) = object::create_as_driver;
    hipDestroyTextureObject(handle) => texture::destroy(rt, handle, Use::Texture);
    hipTexObjectDestroy(handle) => texture::destroy(rt, handle, Use::Texture);
    hipGetTextureObjectResourceDesc(out, handle) = object::get_resource;
    hipGetTextureObjectTextureDesc(out, handle) = object::get_sampler;
    hipGetTextureObjectResourceViewDesc(out, handle) = texture::get_view;
    hipTexObjectGetResourceDesc(out, handle) => texture::get_resource(rt, out, handle, Use::Texture);
    hipTexObjectGetTextureDesc(out, handle) = texture::get_sampler;
    hipTexObjectGetResourceViewDesc(out, handle) = texture::get_view;
    hipDeviceGetTexture1DLinearMaxWidth(out, channels, device) = object::most_linear_width;

    hipModuleGetTexRef(out, module, name) = reference::of_module;
    hipGetTextureReference(out, symbol) = reference::of_symbol;
    hipGetTextureAlignmentOffset(out, at) = reference::get_offset;
    hipBindTexture(offset, at, ptr, channels, len)
        => reference::bind_linear(rt, offset, at, (ptr, len), reference::named(channels)?);
    hipBindTexture2D(offset, at, ptr, channels, w, h, pitch)
        => reference::bind_pitched(rt, offset, at, (ptr, [w, h, pitch]), reference::named(channels)?);
    hipBindTextureToArray(at, array, channels)
        => reference::bind_array(rt, at, array, reference::named(channels)?);
    hipUnbindTexture(at) = reference::unbind;
    hipTexRefSetAddress(offset, at, ptr, len) => reference::bind_linear(rt, offset, at, (ptr, len), None);
    hipTexRefSetAddress2D(at, shape, ptr, pitch) = reference::set_address_2d;
    hipTexRefGetAddress(out, at) => reference::get_start(rt, out, at, false);
    hipTexRefSetArray(at, array, flags) = reference::set_array;
    hipTexRefGetArray(out, at) => reference::get_start(rt, out, at, true);
    hipTexRefSetAddressMode(at, axis, mode) = reference::set_address_mode;
    hipTexRefGetAddressMode(mode, at, axis) = reference::get_address_mode;
    hipTexRefSetFilterMode(at, filter) = reference::set_filter;
    hipTexRefGetFilterMode(filter, at) = reference::get_filter;
    hipTexRefSetFlags(at, flags) = reference::set_flags;
    hipTexRefGetFlags(flags, at) = reference::get_flags;
    hipTexRefSetFormat(at, code, count) = reference::set_format;
    hipTexRefGetFormat(code, count, at) = reference::get_format;

    hipEventCreate(event) => event::create_with_flags(rt, event, 0);
    #["_spt"] hipEventRecord(event, stream) => event::record_with_flags(rt, event, stream, 0);
    hipEventCreateWithFlags(event, flags) = event::create_with_flags;
    hipEventDestroy(event) = event::destroy;
    hipEventRecordWithFlags(event, stream, flags) = event::record_with_flags;
    hipEventSynchronize(event) = event::synchronize;
    hipEventQuery(event) = event::query;
    hipEventElapsedTime(ms, start, stop) = event::elapsed_time;
    #["_spt"] hipStreamWaitEvent(stream, event, flags) = event::stream_wait_event;

    hipStreamCreate(stream) => stream::create_with_priority(rt, stream, 0, 0);
    hipStreamCreateWithFlags(stream, flags) => stream::create_with_priority(rt, stream, flags, 0);
    hipStreamCreateWithPriority(stream, flags, priority) = stream::create_with_priority;
    hipStreamDestroy(stream) = stream::destroy;
    hipDeviceGetStreamPriorityRange(lowest, highest) = stream::device_get_stream_priority_range;
    #["_spt"] hipStreamGetFlags(stream, flags) = stream::get_flags;
    #["_spt"] hipStreamGetPriority(stream, priority) = stream::get_priority;
    hipStreamGetDevice(stream, device) = stream::get_device;
    hipStreamGetId(stream, id) = stream::get_id;
    #["_spt"] hipStreamSynchronize(stream) = stream::synchronize;
    #["_spt"] hipStreamQuery(stream) = stream::query;
    #["_spt"] hipStreamAddCallback(stream, callback, data, flags) = stream::add_callback;
    #["_spt"] hipLaunchHostFunc(stream, function, data) = stream::launch_host_func;

    hipStreamWriteValue32(stream, ptr, value, flags) = stream_value::write_value32;
    hipStreamWriteValue64(stream, ptr, value, flags) = stream_value::write_value64;
    hipStreamWaitValue32(stream, ptr, value, test, mask) = stream_value::wait_value32;
    hipStreamWaitValue64(stream, ptr, value, test, mask) = stream_value::wait_value64;

    hipMallocAsync(ptr, len, stream) = pool::malloc_async;
    hipMallocFromPoolAsync(ptr, len, pool, stream) = pool::malloc_from_pool_async;
    hipFreeAsync(ptr, stream) = pool::free_async;
    hipMemPoolCreate(pool, properties) = pool::create;
    hipMemPoolDestroy(pool) = pool::destroy;
    hipMemPoolTrimTo(pool, keep) = pool::trim_to;
    hipDeviceGetDefaultMemPool(pool, device) = pool::device_get_default_mem_pool;
    hipDeviceGetMemPool(pool, device) = pool::device_get_mem_pool;
    hipDeviceSetMemPool(device, pool) = pool::device_set_mem_pool;
    hipMemPoolSetAttribute(pool, attribute, value) = pool::set_attribute;
    hipMemPoolGetAttribute(pool, attribute, value) = pool::get_attribute;
    hipMemPoolSetAccess(pool, accesses, count) = pool::set_access;
    hipMemPoolGetAccess(flags, pool, location) = pool::get_access;

    hipMemGetAllocationGranularity(granule, properties, option)
        = virtual_memory::get_allocation_granularity;
    hipMemAddressReserve(ptr, len, alignment, hint, flags) = virtual_memory::address_reserve;
    hipMemAddressFree(ptr, len) = virtual_memory::address_free;
    hipMemCreate(handle, len, properties, flags) = virtual_memory::create;
    hipMemRelease(handle) = virtual_memory::release;
    hipMemRetainAllocationHandle(handle, ptr) = virtual_memory::retain_allocation_handle;
    hipMemGetAllocationPropertiesFromHandle(out, handle)
        = virtual_memory::get_allocation_properties_from_handle;
    hipMemMap(ptr, len, offset, handle, flags) = virtual_memory::map;
    hipMemUnmap(ptr, len) = virtual_memory::unmap;
    hipMemSetAccess(ptr, len, accesses, count) = virtual_memory::set_access;
    hipMemGetAccess(flags, location, ptr) = virtual_memory::get_access;

    hipMemAdvise(ptr, len, advice, device) = advice::advise;
    hipMemPrefetchAsync(ptr, len, device, stream) = advice::prefetch_async;
    hipStreamAttachMemAsync(stream, ptr, len, flags) = advice::stream_attach_mem_async;
    hipMemRangeGetAttribute(value, size, attribute, ptr, len) = advice::range_get_attribute;
    hipMemRangeGetAttributes(values, sizes, attributes, count, ptr, len)
        = advice::range_get_attributes;

    hipMalloc(ptr, len) = memory::malloc;
    hipMallocPitch(ptr, pitch, width, height) = memory::malloc_pitch;
    hipMallocManaged(ptr, len, flags) = memory::malloc_managed;
    hipHostMalloc(ptr, len, flags) = memory::host_malloc;
    hipHostAlloc(ptr, len, flags) = memory::host_malloc;
    hipMallocHost(ptr, len) => memory::host_malloc(rt, ptr, len, 0);
    hipMemAllocHost(ptr, len) => memory::host_malloc(rt, ptr, len, 0);
    hipHostFree(ptr) = memory::free;
    hipFreeHost(ptr) = memory::free;
    hipFree(ptr) = memory::free;
    hipHostRegister(ptr, len, flags) = memory::host_register;
    hipHostUnregister(ptr) = memory::host_unregister;
    hipHostGetDevicePointer(on_gpu, ptr, flags) = memory::host_get_device_pointer;
    hipHostGetFlags(flags, ptr) = memory::host_get_flags;
    hipMemGetInfo(free, total) = memory::get_info;

    hipIpcGetMemHandle(handle, ptr) = ipc::get_mem_handle;
    hipIpcCloseMemHandle(ptr) = ipc::close_mem_handle;
    hipIpcGetEventHandle(handle, event) = ipc::get_event_handle;

    hipGraphCreate(graph, flags) = graph::create;
    hipGraphDestroy(graph) = graph::destroy;
    hipGraphDestroyNode(node) = graph::destroy_node;
    hipGraphClone(copy, graph) = graph::clone;
    hipGraphNodeFindInClone(found, original, copy) = graph::node_find_in_clone;
    hipGraphAddDependencies(graph, from, to, count) = graph::add_dependencies;
    hipGraphRemoveDependencies(graph, from, to, count) = graph::remove_dependencies;
    hipGraphGetEdges(graph, from, to, count) = graph::get_edges;
    hipGraphGetNodes(graph, nodes, count) = graph::get_nodes;
    hipGraphGetRootNodes(graph, nodes, count) = graph::get_root_nodes;
    hipGraphNodeGetDependencies(node, nodes, count) = graph::node_get_dependencies;
    hipGraphNodeGetDependentNodes(node, nodes, count) = graph::node_get_dependent_nodes;
    hipGraphNodeGetType(node, kind) = graph::node_get_type;
    hipGraphDebugDotPrint(graph, path) = graph::debug_dot_print;

    #["_spt"] hipStreamBeginCapture(stream, mode) = capture::begin_capture;
    hipStreamBeginCaptureToGraph(stream, graph, after, edge_data, count, mode)
        = capture::begin_capture_to_graph;
    #["_spt"] hipStreamEndCapture(stream, graph) = capture::end_capture;
    #["_spt"] hipStreamIsCapturing(stream, status)
        => capture::get_status(rt, stream, status, Out::NULL);
    #["_spt"] hipStreamGetCaptureInfo(stream, status, id) = capture::get_status;
    #["_spt"] hipStreamGetCaptureInfo_v2(stream, status, id, graph, frontier, count)
        = capture::get_capture_info;
    hipStreamUpdateCaptureDependencies(stream, nodes, count, alone)
        = capture::update_capture_dependencies;

    hipGraphInstantiate(instance, graph, bad_node, log, room) = instance::instantiate;
    hipGraphInstantiateWithFlags(instance, graph, flags) = instance::instantiate_with_flags;
    hipGraphExecGetFlags(instance, flags) = instance::get_flags;
    hipGraphExecDestroy(instance) = instance::destroy;
    #["_spt"] hipGraphLaunch(instance, stream) = instance::launch;
    hipGraphUpload(instance, stream) = instance::upload;
    hipGraphExecUpdate(instance, graph, bad_node, result) = instance::update;
    hipGraphNodeSetEnabled(instance, node, enabled) = instance::node_set_enabled;
    hipGraphNodeGetEnabled(instance, node, enabled) = instance::node_get_enabled;

    hipGraphMemAllocNodeGetParams(node, params) = graph::memory::mem_alloc_node_get_params;
    hipGraphMemFreeNodeGetParams(node, ptr) = graph::memory::mem_free_node_get_params;
    hipDeviceGetGraphMemAttribute(device, attribute, value)
        = graph::memory::device_get_graph_mem_attribute;
    hipDeviceSetGraphMemAttribute(device, attribute, value)
        = graph::memory::device_set_graph_mem_attribute;
    hipDeviceGraphMemTrim(device) = graph::memory::device_graph_mem_trim;

    hipUserObjectCreate(out, data, destroy, count, flags) = user_object::create;
    hipUserObjectRetain(handle, count) = user_object::retain;
    hipUserObjectRelease(handle, count) = user_object::release;
    hipGraphRetainUserObject(graph, handle, count, flags) = user_object::graph_retain_user_object;
    hipGraphReleaseUserObject(graph, handle, count) = user_object::graph_release_user_object;

    hipGraphHostNodeGetParams(node, params) = node::host_node_get_params;
    hipGraphChildGraphNodeGetGraph(node, graph) = node::child_graph_node_get_graph;
    hipGraphEventRecordNodeGetEvent(node, event) = node::event_record_node_get_event;
    hipGraphEventWaitNodeGetEvent(node, event) = node::event_wait_node_get_event;
}

#[unsafe(no_mangle)]
extern "C" fn hipThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> Status {
    local(|| capture::exchange_mode(mode))
}

#[unsafe(no_mangle)]
extern "C" fn hipIpcOpenMemHandle(ptr: Out<Ptr>, handle: IpcHandle, flags: u32) -> Status {
    api(|rt| ipc::open_mem_handle(rt, ptr, handle, flags))
}

#[unsafe(no_mangle)]
extern "C" fn hipIpcOpenEventHandle(event: Out<Handle>, handle: IpcHandle) -> Status {
    api(|rt| ipc::open_event_handle(rt, event, handle))
}
