//! Every supported call: its symbol, its arguments, the first CUDA that has it, the suffix of its
//! form for per-thread default streams, and what it does.

use evenbeat_core::device::Format;
use evenbeat_guest::Until::{Done, Enqueued};
use evenbeat_guest_common::entry::per_thread;
use evenbeat_guest_common::ffi::{Handle, In, Out, Ptr};
use evenbeat_guest_common::fill::Fill;
use evenbeat_guest_common::graph::node::Target::{InInstance, New, Node};
use evenbeat_guest_common::graph::{self as graphs, capture, instance, node, user_object};
use evenbeat_guest_common::ipc::IpcHandle;
use evenbeat_guest_common::status::{Error, Result, Status};
use evenbeat_guest_common::strided::{End, Said, row};
use evenbeat_guest_common::texture::Use;
use evenbeat_guest_common::{
    advice, array, bind, devices, event, ipc, memory as allocation, pool, profiler,
    stream as streams, stream_value, strided, texture, virtual_memory,
};

use crate::copy::{ANY, DOWN, UP, WITHIN};
use crate::entry::{anywhere, in_context, in_session, query};
use crate::graph::{Description, kernel, note_edge_data, put, with_edge_data};
use crate::jit::NO_OPTIONS;
use crate::launch::Config;
use crate::symbol::Symbol;
use crate::undocumented::tensor_map::{self, Part, Tensor};
use crate::{
    context, copy, device, function, graph, init, launch, library, limits, link, lookup, memory,
    module, occupancy, status, stream, undocumented,
};

/// Each group is headed by the function of [`entry`](crate::entry) that its calls go through.
macro_rules! calls {
    ($($entry:ident($rt:ident) {
        $($name:ident $args:tt $since:literal $($suffix:ident)? $(= $path:path)? $(=> $body:expr)?;)*
    })*) => {
        $($(calls!(@export $entry, $rt, $name $args $(= $path)? $(=> $body)?);)*)*

        pub static SYMBOLS: &[&[Symbol]] = &[$(&[$(Symbol {
            name: stringify!($name),
            since: $since,
            function: $name as *const (),
            per_thread_form: calls!(@per_thread_form $name $args $($suffix)?),
        }),*],)* BY_VALUE];
    };
    (@export $entry:ident, $rt:ident, $name:ident($($arg:ident),*) $($rest:tt)*) => {
        #[unsafe(no_mangle)]
        #[allow(unused_variables)]
        extern "C" fn $name($($arg: u64),*) -> Status {
            $entry(|$rt| bind!($rt, $name($($arg),*) $($rest)*))
        }
    };
    (@per_thread_form $name:ident $args:tt) => { None };
    (@per_thread_form $name:ident($($arg:ident),*) $suffix:ident) => {{
        #[unsafe(export_name = concat!(stringify!($name), "_", stringify!($suffix)))]
        extern "C" fn per_thread_form($($arg: u64),*) -> Status {
            per_thread(|| $name($($arg),*))
        }
        Some(per_thread_form as *const ())
    }};
}

/// For a pointer to hints that change nothing.
fn ignoring(_: Ptr, result: Result) -> Result {
    result
}

calls! {
    anywhere(nothing) {
        cuInit(flags) 2000 => init::init(flags);
        cuDriverGetVersion(version) 2020 => init::driver_version(version);
        cuGetErrorName(code, name) 6000 => status::get_name(code, name);
        cuGetErrorString(code, text) 6000 => status::get_text(code, text);
        cuGetProcAddress(name, function, version, flags) 11030
            => lookup::find_or_fail(SYMBOLS, name, function, version, flags);
        cuGetProcAddress_v2(name, function, version, flags, outcome) 12000
            => lookup::find(SYMBOLS, name, function, version, flags, outcome);
        cuGetExportTable(table, uuid) 3000 => undocumented::tables::get(table, uuid);
        cuLogsRegisterCallback(callback, data, handle) 12090 => init::register_logger(callback, data, handle);
        cuLogsUnregisterCallback(handle) 12090 => init::unregister_logger(handle);
        cuModuleGetLoadingMode(mode) 11070 => module::get_loading_mode(mode);
        cuThreadExchangeStreamCaptureMode(mode) 10010 => capture::exchange_mode(mode);
    }

    query(rt) {
        cuProfilerInitialize() 4000 => Ok::<_, Error>(());
        cuProfilerStart() 4000 = profiler::start;
        cuProfilerStop() 4000 = profiler::stop;
        cuDeviceGet(device, ordinal) 2000 = devices::get;
        cuDeviceGetCount(count) 2000 = device::get_count;
        cuDeviceGetName(name, room, device) 2000 = devices::get_name;
        cuDeviceGetUuid(uuid, device) 9020 = devices::get_uuid;
        cuDeviceGetUuid_v2(uuid, device) 11040 = devices::get_uuid;
        cuDeviceTotalMem_v2(bytes, device) 3020 = devices::total_memory;
        cuDeviceGetAttribute(value, attribute, device) 2000 = device::get_attribute;
        cuDeviceComputeCapability(major, minor, device) 2000 = device::get_capability;
        cuDeviceGetPCIBusId(id, room, device) 4010 = devices::get_pci_bus_id;
        cuDeviceGetByPCIBusId(device, id) 4010 = devices::get_by_pci_bus_id;
        cuDeviceCanAccessPeer(can, device, peer) 4000 = devices::can_access_peer;
        cuDeviceGetP2PAttribute(value, attribute, from, to) 8000 = device::get_peer_attribute;
        cuDeviceGetExecAffinitySupport(has, kind, device) 11040 = device::has_affinity;
        cuDeviceGetTexture1DLinearMaxWidth(width, code, channels, device) 11010
            => crate::array::most_linear_width(rt, width, Format { code, channels }, device);
        cuDeviceGetDefaultMemPool(pool, device) 11020 = pool::device_get_default_mem_pool;
        cuDeviceGetMemPool(pool, device) 11020 = pool::device_get_mem_pool;
        cuDeviceSetMemPool(device, pool) 11020 = pool::device_set_mem_pool;

        cuDevicePrimaryCtxRetain(context, device) 7000 = context::retain_primary;
        cuDevicePrimaryCtxRelease(device) 7000 = context::release_primary;
        cuDevicePrimaryCtxRelease_v2(device) 11000 = context::release_primary;
        cuDevicePrimaryCtxReset(device) 7000 = context::reset_primary;
        cuDevicePrimaryCtxReset_v2(device) 11000 = context::reset_primary;
        cuDevicePrimaryCtxSetFlags(device, flags) 7000 = context::set_primary_flags;
        cuDevicePrimaryCtxSetFlags_v2(device, flags) 11000 = context::set_primary_flags;
        cuDevicePrimaryCtxGetState(device, flags, active) 7000 = context::get_primary_state;
        cuCtxCreate_v2(context, flags, device) 3020 => context::create(rt, context, In::NULL, flags, device);
        cuCtxCreate_v3(context, affinities, count, flags, device) 11040 = context::create_with_affinities;
        cuCtxCreate_v4(context, params, flags, device) 12050 = context::create;
        cuCtxDestroy_v2(context) 4000 = context::destroy;
        cuCtxPushCurrent_v2(context) 4000 = context::push;
        cuCtxPopCurrent_v2(context) 4000 = context::pop;
        cuCtxSetCurrent(context) 4000 = context::set_current;
        cuCtxGetCurrent(context) 4000 = context::get_current;
        cuCtxGetDevice(device) 2000 => context::get_device(rt, device, Handle::NULL);
        cuCtxGetDevice_v2(device, context) 13000 = context::get_device;
        cuCtxGetId(context, id) 12000 = context::get_id;
        cuCtxGetApiVersion(context, version) 3020 = context::get_api_version;
        cuCtxGetFlags(flags) 7000 = context::get_flags;
        cuCtxSetFlags(flags) 12010 = context::set_flags;
        cuCtxGetLimit(value, limit) 3010 = limits::get;
        cuCtxSetLimit(limit, value) 3010 = limits::set;
        cuCtxGetCacheConfig(preference) 3020 = context::get_cache_preference;
        cuCtxSetCacheConfig(preference) 3020 = context::set_cache_preference;
        cuCtxGetStreamPriorityRange(lowest, highest) 5050 = streams::device_get_stream_priority_range;

        cuLibraryLoadData(library, image, names, values, count) 12000
            => library::load_data(rt, library, image, (count, names, values));
        cuLibraryLoadFromFile(library, path, names, values, count) 12000
            => library::load_file(rt, library, path, (count, names, values));
        cuLibraryUnload(library) 12000 = library::unload;
        cuLibraryGetKernel(kernel, library, name) 12000 = library::get_kernel;
        cuLibraryGetKernelCount(count, library) 12040 = library::count_kernels;
        cuLibraryEnumerateKernels(kernels, room, library) 12040 = library::list_kernels;
        cuLibraryGetManaged(ptr, len, library, name) 12000 = library::get_managed;
        cuKernelGetLibrary(library, kernel) 12050 = library::get_kernel_library;
        cuKernelGetFunction(function, kernel) 12000 = function::of_kernel;
        cuKernelGetName(name, kernel) 12030 = function::get_name;
        cuKernelGetParamInfo(kernel, index, offset, size) 12040 = function::get_param_info;
        cuKernelGetAttribute(value, attribute, kernel, device) 12000 = function::get_kernel_attribute;
        cuKernelSetAttribute(attribute, value, kernel, device) 12000 = function::set_kernel_attribute;
        cuKernelSetCacheConfig(kernel, preference) 12000 = function::prefer;
        cuLinkDestroy(link) 5050 = link::destroy;
        cuModuleUnload(module) 2000 = module::unload;
        cuModuleGetFunction(function, module, name) 2000 = module::get_function;
        cuModuleGetFunctionCount(count, module) 12040 = module::count_functions;
        cuModuleEnumerateFunctions(functions, room, module) 12040 = module::list_functions;
        cuModuleGetGlobal_v2(ptr, len, module, name) 3020 = module::get_global;
        cuFuncGetAttribute(value, attribute, function) 2020 = function::get_attribute;
        cuFuncSetAttribute(function, attribute, value) 9000 = function::set_attribute;
        cuFuncSetCacheConfig(function, preference) 3000 = function::prefer;
        cuFuncSetSharedMemConfig(function, preference) 4020 = function::prefer;
        cuFuncGetModule(module, function) 11000 = function::get_module;
        cuFuncGetName(name, function) 12030 = function::get_name;
        cuFuncGetParamInfo(function, index, offset, size) 12040 = function::get_param_info;
        cuFuncIsLoaded(state, function) 12040 = function::is_loaded;
        cuFuncLoad(function) 12040 = function::load;

        cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared) 6050
            => occupancy::active_blocks(rt, blocks, function, threads, shared, 0);
        cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, threads, shared, flags) 7000
            = occupancy::active_blocks;
        cuOccupancyMaxPotentialBlockSize(blocks, threads, function, shared_for, shared, limit) 6050
            => occupancy::best_block(rt, [blocks, threads], function, shared_for, shared, limit);
        cuOccupancyMaxPotentialBlockSizeWithFlags(blocks, threads, function, shared_for, shared, limit) 7000
            => occupancy::best_block(rt, [blocks, threads], function, shared_for, shared, limit);
        cuOccupancyAvailableDynamicSMemPerBlock(bytes, function, blocks, threads) 10020
            = occupancy::available_shared;
        cuOccupancyMaxActiveClusters(clusters, function, config) 11070 = occupancy::active_clusters;
        cuOccupancyMaxPotentialClusterSize(size, function, config) 11070 = occupancy::largest_cluster;

        cuPointerGetAttribute(value, attribute, ptr) 4000 = memory::get_attribute;
        cuPointerGetAttributes(count, attributes, values, ptr) 7000 = memory::get_attributes;
        cuPointerSetAttribute(value, attribute, ptr) 6000 = memory::set_attribute;
        cuMemGetAddressRange_v2(start, len, ptr) 3020 = memory::get_range;
        cuMemHostGetFlags(flags, ptr) 2030 = allocation::host_get_flags;

        cuTensorMapEncodeTiled(
            map, data_type, rank, address, sizes, strides, sides, steps, interleave, swizzle, l2, fill
        ) 12000 => {
            let options = [interleave, swizzle, l2, fill];
            let tensor = Tensor { data_type, rank, address, sizes, strides, steps, options };
            tensor_map::encode(rt, map, tensor, Part::Tile(sides))
        };
        cuTensorMapEncodeIm2col(
            map, data_type, rank, address, sizes, strides, lower, upper, channels, pixels, steps,
            interleave, swizzle, l2, fill
        ) 12000 => {
            let options = [interleave, swizzle, l2, fill];
            let tensor = Tensor { data_type, rank, address, sizes, strides, steps, options };
            tensor_map::encode(rt, map, tensor, Part::Column([lower, upper], channels, pixels))
        };
        cuTensorMapReplaceAddress(map, address) 12000 = tensor_map::replace_address;

        cuStreamIsCapturing(stream, status) 10000 ptsz => capture::get_status(rt, stream, status, Out::NULL);
    }

    in_context(rt) {
        cuModuleLoad(module, path) 2000 = module::load_file;
        cuModuleLoadData(module, image) 2000 => module::load_data(rt, module, image, NO_OPTIONS);
        cuModuleLoadFatBinary(module, image) 2000 => module::load_data(rt, module, image, NO_OPTIONS);
        cuModuleLoadDataEx(module, image, count, names, values) 2010
            => module::load_data(rt, module, image, (count, names, values));
        cuLibraryGetModule(module, library) 12000 = library::get_module;
        cuLibraryGetGlobal(ptr, len, library, name) 12000 = library::get_global;

        cuLinkCreate(count, names, values, link) 5050 => link::create(rt, (count, names, values), link);
        cuLinkCreate_v2(count, names, values, link) 6050 => link::create(rt, (count, names, values), link);
        cuLinkAddData(link, kind, data, len, name, count, names, values) 5050
            => link::add_data(rt, link, kind, (data, len), name, (count, names, values));
        cuLinkAddData_v2(link, kind, data, len, name, count, names, values) 6050
            => link::add_data(rt, link, kind, (data, len), name, (count, names, values));
        cuLinkAddFile(link, kind, path, count, names, values) 5050
            => link::add_file(rt, link, kind, path, (count, names, values));
        cuLinkAddFile_v2(link, kind, path, count, names, values) 6050
            => link::add_file(rt, link, kind, path, (count, names, values));
        cuLinkComplete(link, cubin, len) 5050 = link::complete;

        cuArrayCreate_v2(array, shape) 3020 = array::create_plane;
        cuArray3DCreate_v2(array, shape) 3020 = array::create;
        cuArrayGetDescriptor_v2(shape, array) 3020 = array::get_plane_shape;
        cuArray3DGetDescriptor_v2(shape, array) 3020 = array::get_shape;
        cuArrayDestroy(array) 2000
            => rt.wait_for_other_contexts().and_then(|()| array::destroy(rt, array));
        cuMipmappedArrayCreate(array, shape, levels) 5000 = array::create_mipmapped;
        cuMipmappedArrayGetLevel(array, whole, level) 5000 = array::get_level;
        cuMipmappedArrayDestroy(array) 5000
            => rt.wait_for_other_contexts().and_then(|()| array::destroy_mipmapped(rt, array));
        cuTexObjectCreate(texture, resource, sampler, view) 5000 = texture::create;
        cuTexObjectDestroy(texture) 5000 => texture::destroy(rt, texture, Use::Texture);
        cuTexObjectGetResourceDesc(out, texture) 5000 => texture::get_resource(rt, out, texture, Use::Texture);
        cuTexObjectGetTextureDesc(out, texture) 5000 = texture::get_sampler;
        cuTexObjectGetResourceViewDesc(out, texture) 5000 = texture::get_view;
        cuSurfObjectCreate(surface, resource) 5000 = texture::create_surface;
        cuSurfObjectDestroy(surface) 5000 => texture::destroy(rt, surface, Use::Surface);
        cuSurfObjectGetResourceDesc(out, surface) 5000 => texture::get_resource(rt, out, surface, Use::Surface);
        cuMemcpyHtoA_v2(to, at, from, len) 3020 ptds
            => row(rt, End::in_array(to, [at, 0]), End::dense(from, Said::Anywhere), len, None);
        cuMemcpyHtoAAsync_v2(to, at, from, len, on) 3020 ptsz
            => row(rt, End::in_array(to, [at, 0]), End::dense(from, Said::Anywhere), len, Some(on));
        cuMemcpyDtoA_v2(to, at, from, len) 3020 ptds
            => row(rt, End::in_array(to, [at, 0]), End::dense(from, Said::OnGpu), len, None);
        cuMemcpyAtoH_v2(to, from, at, len) 3020 ptds
            => row(rt, End::dense(to, Said::Anywhere), End::in_array(from, [at, 0]), len, None);
        cuMemcpyAtoHAsync_v2(to, from, at, len, on) 3020 ptsz
            => row(rt, End::dense(to, Said::Anywhere), End::in_array(from, [at, 0]), len, Some(on));
        cuMemcpyAtoD_v2(to, from, at, len) 3020 ptds
            => row(rt, End::dense(to, Said::OnGpu), End::in_array(from, [at, 0]), len, None);
        cuMemcpyAtoA_v2(to, at, from, from_at, len) 3020 ptds
            => row(rt, End::in_array(to, [at, 0]), End::in_array(from, [from_at, 0]), len, None);

        cuCtxEnablePeerAccess() 4000 => Err(Error::PeerAccessUnsupported);
        cuCtxDisablePeerAccess() 4000 => Err(Error::PeerAccessNotEnabled);
        cuMemGetInfo_v2(free, total) 3020 = allocation::get_info;
        cuMemAlloc_v2(ptr, len) 3020 = memory::allocate;
        cuMemAllocPitch_v2(ptr, pitch, width, height, element) 3020 = memory::allocate_pitched;
        cuMemAllocManaged(ptr, len, flags) 6000 = memory::allocate_managed;
        cuMemAllocHost_v2(ptr, len) 3020 => memory::allocate_on_host(rt, ptr, len, 0);
        cuMemHostAlloc(ptr, len, flags) 2020 = memory::allocate_on_host;
        cuMemHostRegister_v2(ptr, len, flags) 6050 = memory::register;
        cuMemHostGetDevicePointer_v2(on_gpu, ptr, flags) 3020 = allocation::host_get_device_pointer;

        cuStreamCreate(stream, flags) 2000 => streams::create_with_priority(rt, stream, flags, 0);
        cuStreamCreateWithPriority(stream, flags, priority) 5050 = streams::create_with_priority;
        cuEventCreate(event, flags) 2000 = event::create_with_flags;

        cuIpcGetMemHandle(handle, ptr) 4010 = ipc::get_mem_handle;
        cuIpcCloseMemHandle(ptr) 4010
            => rt.wait_for_other_contexts().and_then(|()| ipc::close_mem_handle(rt, ptr));
        cuIpcGetEventHandle(handle, event) 4010 = ipc::get_event_handle;
    }

    in_session(rt) {
        cuCtxSynchronize() 2000 => context::synchronize(rt, Handle::NULL);
        cuCtxSynchronize_v2(context) 13000 = context::synchronize;

        cuMemFree_v2(ptr) 3020 => memory::free(rt, ptr, false);
        cuMemFreeHost(ptr) 2000 => memory::free(rt, ptr, true);
        cuMemHostUnregister(ptr) 4000
            => rt.wait_for_other_contexts().and_then(|()| allocation::host_unregister(rt, ptr));
        cuMemAdvise(ptr, len, advice, device) 8000 = advice::advise;
        cuMemAdvise_v2(ptr, len, advice, location) 12020 = memory::advise;
        cuMemPrefetchAsync(ptr, len, device, stream) 8000 ptsz = advice::prefetch_async;
        cuMemPrefetchAsync_v2(ptr, len, location, flags, stream) 12020 ptsz = memory::prefetch;
        cuMemRangeGetAttribute(value, size, attribute, ptr, len) 8000 = advice::range_get_attribute;
        cuMemRangeGetAttributes(values, sizes, attributes, count, ptr, len) 8000
            = advice::range_get_attributes;
        cuStreamAttachMemAsync(stream, ptr, len, flags) 6000 ptsz = advice::stream_attach_mem_async;

        cuMemAllocAsync(ptr, len, stream) 11020 ptsz = pool::malloc_async;
        cuMemAllocFromPoolAsync(ptr, len, pool, stream) 11020 ptsz = pool::malloc_from_pool_async;
        cuMemFreeAsync(ptr, stream) 11020 ptsz = pool::free_async;
        cuMemPoolCreate(pool, properties) 11020 = pool::create;
        cuMemPoolDestroy(pool) 11020 = pool::destroy;
        cuMemPoolTrimTo(pool, keep) 11020 = pool::trim_to;
        cuMemPoolSetAttribute(pool, attribute, value) 11020 = pool::set_attribute;
        cuMemPoolGetAttribute(pool, attribute, value) 11020 = pool::get_attribute;
        cuMemPoolSetAccess(pool, accesses, count) 11020 = pool::set_access;
        cuMemPoolGetAccess(flags, pool, location) 11020 = pool::get_access;
        cuMemGetAllocationGranularity(granule, properties, option) 10020
            = virtual_memory::get_allocation_granularity;
        cuMemAddressReserve(ptr, len, alignment, hint, flags) 10020
            = virtual_memory::address_reserve;
        cuMemAddressFree(ptr, len) 10020 = virtual_memory::address_free;
        cuMemCreate(handle, len, properties, flags) 10020 = virtual_memory::create;
        cuMemRelease(handle) 10020 = virtual_memory::release;
        cuMemRetainAllocationHandle(handle, ptr) 11000 = virtual_memory::retain_allocation_handle;
        cuMemGetAllocationPropertiesFromHandle(out, handle) 10020
            = virtual_memory::get_allocation_properties_from_handle;
        cuMemMap(ptr, len, offset, handle, flags) 10020 = virtual_memory::map;
        cuMemUnmap(ptr, len) 10020 = virtual_memory::unmap;
        cuMemSetAccess(ptr, len, accesses, count) 10020 = virtual_memory::set_access;
        cuMemGetAccess(flags, location, ptr) 10020 = virtual_memory::get_access;

        cuMemcpy(to, from, len) 4000 ptds => copy::linear(rt, [to, from], len, ANY, None);
        cuMemcpyAsync(to, from, len, stream) 4000 ptsz
            => copy::linear(rt, [to, from], len, ANY, Some(stream));
        cuMemcpyHtoD_v2(to, from, len) 3020 ptds => copy::linear(rt, [to, from], len, UP, None);
        cuMemcpyHtoDAsync_v2(to, from, len, stream) 3020 ptsz
            => copy::linear(rt, [to, from], len, UP, Some(stream));
        cuMemcpyDtoH_v2(to, from, len) 3020 ptds => copy::linear(rt, [to, from], len, DOWN, None);
        cuMemcpyDtoHAsync_v2(to, from, len, stream) 3020 ptsz
            => copy::linear(rt, [to, from], len, DOWN, Some(stream));
        cuMemcpyDtoD_v2(to, from, len) 3020 ptds => copy::linear(rt, [to, from], len, WITHIN, None);
        cuMemcpyDtoDAsync_v2(to, from, len, stream) 3020 ptsz
            => copy::linear(rt, [to, from], len, WITHIN, Some(stream));
        cuMemcpy2D_v2(copy) 3020 ptds => strided::driver_2d(rt, copy, Handle::NULL, Done);
        cuMemcpy2DUnaligned_v2(copy) 3020 ptds => strided::driver_2d(rt, copy, Handle::NULL, Done);
        cuMemcpy2DAsync_v2(copy, stream) 3020 ptsz => strided::driver_2d(rt, copy, stream, Enqueued);
        cuMemcpy3D_v2(copy) 3020 ptds => copy::strided(rt, copy, Handle::NULL, Done);
        cuMemcpy3DAsync_v2(copy, stream) 3020 ptsz => copy::strided(rt, copy, stream, Enqueued);
        cuMemcpy3DPeer(copy) 4000 ptds = copy::strided_between;
        cuMemcpy3DPeerAsync(copy, stream) 4000 ptsz => copy::strided(rt, copy, stream, Enqueued);
        cuMemcpyPeer(to, target, from, source, len) 4000 ptds
            => copy::between(rt, [to, from], [target, source], len, None);
        cuMemcpyPeerAsync(to, target, from, source, len, stream) 4000 ptsz
            => copy::between(rt, [to, from], [target, source], len, Some(stream));
        cuMemcpyBatchAsync_v2(to, from, lens, count, attributes, firsts, kinds, stream) 13000 ptsz
            => ignoring(firsts, copy::batch(rt, [to, from], lens, count, (attributes, kinds), stream));

        cuMemsetD8_v2(to, value, count) 3020 ptds
            => Fill::row(to, u8::to_ne_bytes(value), count).run(rt, None);
        cuMemsetD8Async(to, value, count, stream) 3020 ptsz
            => Fill::row(to, u8::to_ne_bytes(value), count).run(rt, Some(stream));
        cuMemsetD2D8_v2(to, pitch, value, count, rows) 3020 ptds
            => Fill::row(to, u8::to_ne_bytes(value), count).rows(rows, pitch).run(rt, None);
        cuMemsetD2D8Async(to, pitch, value, count, rows, on) 3020 ptsz
            => Fill::row(to, u8::to_ne_bytes(value), count).rows(rows, pitch).run(rt, Some(on));
        cuMemsetD16_v2(to, value, count) 3020 ptds
            => Fill::row(to, u16::to_ne_bytes(value), count).run(rt, None);
        cuMemsetD16Async(to, value, count, stream) 3020 ptsz
            => Fill::row(to, u16::to_ne_bytes(value), count).run(rt, Some(stream));
        cuMemsetD2D16_v2(to, pitch, value, count, rows) 3020 ptds
            => Fill::row(to, u16::to_ne_bytes(value), count).rows(rows, pitch).run(rt, None);
        cuMemsetD2D16Async(to, pitch, value, count, rows, on) 3020 ptsz
            => Fill::row(to, u16::to_ne_bytes(value), count).rows(rows, pitch).run(rt, Some(on));
        cuMemsetD32_v2(to, value, count) 3020 ptds
            => Fill::row(to, u32::to_ne_bytes(value), count).run(rt, None);
        cuMemsetD32Async(to, value, count, stream) 3020 ptsz
            => Fill::row(to, u32::to_ne_bytes(value), count).run(rt, Some(stream));
        cuMemsetD2D32_v2(to, pitch, value, count, rows) 3020 ptds
            => Fill::row(to, u32::to_ne_bytes(value), count).rows(rows, pitch).run(rt, None);
        cuMemsetD2D32Async(to, pitch, value, count, rows, on) 3020 ptsz
            => Fill::row(to, u32::to_ne_bytes(value), count).rows(rows, pitch).run(rt, Some(on));

        cuLaunchKernel(function, x, y, z, width, height, depth, shared, stream, params, extra) 4000 ptsz => {
            let config = Config::plain([x, y, z], [width, height, depth], shared, stream);
            launch::plain(rt, function, config, params, extra)
        };
        cuLaunchCooperativeKernel(function, x, y, z, width, height, depth, shared, stream, params) 9000 ptsz => {
            let config = Config::plain([x, y, z], [width, height, depth], shared, stream);
            launch::cooperative(rt, function, config, params)
        };
        cuLaunchKernelEx(config, function, params, extra) 11060 ptsz = launch::with_attributes;
        cuLaunchHostFunc(stream, function, data) 10000 ptsz = streams::launch_host_func;

        cuStreamDestroy_v2(stream) 4000 = stream::destroy;
        cuStreamSynchronize(stream) 2000 ptsz = streams::synchronize;
        cuStreamQuery(stream) 2000 ptsz = streams::query;
        cuStreamWaitEvent(stream, event, flags) 3020 ptsz = event::stream_wait_event;
        cuStreamAddCallback(stream, callback, data, flags) 5000 ptsz = streams::add_callback;
        cuStreamGetFlags(stream, flags) 5050 ptsz = streams::get_flags;
        cuStreamGetPriority(stream, priority) 5050 ptsz = streams::get_priority;
        cuStreamGetId(stream, id) 12000 ptsz = streams::get_id;
        cuStreamGetDevice(stream, device) 12080 ptsz = streams::get_device;
        cuStreamGetCtx(stream, context) 9020 ptsz => stream::get_context(rt, stream, context, Out::NULL);
        cuStreamGetCtx_v2(stream, context, green) 12050 ptsz = stream::get_context;
        cuStreamGetGreenCtx(stream, green) 12040 => stream::get_context(rt, stream, Out::NULL, green);
        cuStreamGetAttribute(stream, attribute, value) 11000 ptsz = stream::get_attribute;
        cuStreamSetAttribute(stream, attribute, value) 11000 ptsz = stream::set_attribute;
        cuStreamCopyAttributes(to, from) 11000 ptsz = stream::copy_attributes;
        cuStreamWriteValue32_v2(stream, ptr, value, flags) 11070 ptsz = stream_value::write_value32;
        cuStreamWriteValue64_v2(stream, ptr, value, flags) 11070 ptsz = stream_value::write_value64;
        cuStreamWaitValue32_v2(stream, ptr, value, test) 11070 ptsz
            => stream_value::wait_value32(rt, stream, ptr, value, test, u32::MAX);
        cuStreamWaitValue64_v2(stream, ptr, value, test) 11070 ptsz
            => stream_value::wait_value64(rt, stream, ptr, value, test, u64::MAX);

        cuEventDestroy_v2(event) 4000 = event::destroy;
        cuEventRecord(event, stream) 2000 ptsz => event::record_with_flags(rt, event, stream, 0);
        cuEventRecordWithFlags(event, stream, flags) 11010 ptsz = event::record_with_flags;
        cuEventQuery(event) 2000 = event::query;
        cuEventSynchronize(event) 2000 = event::synchronize;
        cuEventElapsedTime(ms, start, stop) 2000 = event::elapsed_time;
        cuEventElapsedTime_v2(ms, start, stop) 12080 = event::elapsed_time;

        cuStreamBeginCapture_v2(stream, mode) 10010 ptsz = capture::begin_capture;
        cuStreamBeginCaptureToGraph(stream, graph, after, data, count, mode) 12030 ptsz
            => capture::begin_capture_to_graph(rt, stream, graph, after, Ptr::NULL, count, mode)
                .map(|()| note_edge_data(rt, data, count));
        cuStreamEndCapture(stream, graph) 10000 ptsz = capture::end_capture;
        cuStreamGetCaptureInfo(stream, status, id) 10010 ptsz = capture::get_status;
        cuStreamGetCaptureInfo_v2(stream, status, id, graph, frontier, count) 11030 ptsz
            = capture::get_capture_info;
        cuStreamGetCaptureInfo_v3(stream, status, id, graph, frontier, data, count) 12030 ptsz
            => graph::get_capture_info(rt, stream, (status, id), graph, [frontier, data], count);
        cuStreamUpdateCaptureDependencies(stream, nodes, count, alone) 11030 ptsz
            = capture::update_capture_dependencies;
        cuStreamUpdateCaptureDependencies_v2(stream, nodes, data, count, alone) 12030 ptsz
            => capture::update_capture_dependencies(rt, stream, nodes, count, alone)
                .map(|()| note_edge_data(rt, data, count));

        cuGraphCreate(graph, flags) 10000 = graphs::create;
        cuGraphDestroy(graph) 10000 = graphs::destroy;
        cuGraphDestroyNode(node) 10000 = graphs::destroy_node;
        cuGraphClone(copy, graph) 10000 = graphs::clone;
        cuGraphNodeFindInClone(found, original, copy) 10000 = graphs::node_find_in_clone;
        cuGraphGetNodes(graph, nodes, count) 10000 = graphs::get_nodes;
        cuGraphGetRootNodes(graph, nodes, count) 10000 = graphs::get_root_nodes;
        cuGraphNodeGetType(node, kind) 10000 = graphs::node_get_type;
        cuGraphDebugDotPrint(graph, path) 11030 = graphs::debug_dot_print;
        cuGraphAddDependencies(graph, from, to, count) 10000 = graphs::add_dependencies;
        cuGraphAddDependencies_v2(graph, from, to, data, count) 12030
            => graphs::add_dependencies(rt, graph, from, to, count)
                .map(|()| note_edge_data(rt, data, count));
        cuGraphRemoveDependencies(graph, from, to, count) 10000 = graphs::remove_dependencies;
        cuGraphRemoveDependencies_v2(graph, from, to, data, count) 12030
            => ignoring(data, graphs::remove_dependencies(rt, graph, from, to, count));
        cuGraphGetEdges(graph, from, to, count) 10000 = graphs::get_edges;
        cuGraphGetEdges_v2(graph, from, to, data, count) 12030
            => with_edge_data(data, count, |count| graphs::get_edges(rt, graph, from, to, count));
        cuGraphNodeGetDependencies(node, nodes, count) 10000 = graphs::node_get_dependencies;
        cuGraphNodeGetDependencies_v2(node, nodes, data, count) 12030
            => with_edge_data(data, count, |count| graphs::node_get_dependencies(rt, node, nodes, count));
        cuGraphNodeGetDependentNodes(node, nodes, count) 10000 = graphs::node_get_dependent_nodes;
        cuGraphNodeGetDependentNodes_v2(node, nodes, data, count) 12030
            => with_edge_data(data, count, |count| graphs::node_get_dependent_nodes(rt, node, nodes, count));

        cuGraphAddEmptyNode(out, graph, before, count) 10000
            => put(rt, New(out, graph, before, count), Description::Empty);
        cuGraphAddNode_v2(out, graph, before, data, count, params) 12030
            => put(rt, New(out, graph, before, count), Description::Any(params))
                .map(|()| note_edge_data(rt, data, count));
        cuGraphAddKernelNode(out, graph, before, count, params) 10000
            => put(rt, New(out, graph, before, count), Description::Kernel(params, false));
        cuGraphKernelNodeSetParams(node, params) 10000
            => put(rt, Node(node), Description::Kernel(params, false));
        cuGraphExecKernelNodeSetParams(instance, node, params) 10010
            => put(rt, InInstance(instance, node), Description::Kernel(params, false));
        cuGraphAddKernelNode_v2(out, graph, before, count, params) 12000
            => put(rt, New(out, graph, before, count), Description::Kernel(params, true));
        cuGraphKernelNodeSetParams_v2(node, params) 12000
            => put(rt, Node(node), Description::Kernel(params, true));
        cuGraphExecKernelNodeSetParams_v2(instance, node, params) 12000
            => put(rt, InInstance(instance, node), Description::Kernel(params, true));
        cuGraphAddMemcpyNode(out, graph, before, count, params) 10000
            => put(rt, New(out, graph, before, count), Description::Copy(params));
        cuGraphMemcpyNodeSetParams(node, params) 10000
            => put(rt, Node(node), Description::Copy(params));
        cuGraphExecMemcpyNodeSetParams(instance, node, params) 10020
            => put(rt, InInstance(instance, node), Description::Copy(params));
        cuGraphAddMemsetNode(out, graph, before, count, params) 10000
            => put(rt, New(out, graph, before, count), Description::Fill(params));
        cuGraphMemsetNodeSetParams(node, params) 10000
            => put(rt, Node(node), Description::Fill(params));
        cuGraphExecMemsetNodeSetParams(instance, node, params) 10020
            => put(rt, InInstance(instance, node), Description::Fill(params));
        cuGraphAddHostNode(out, graph, before, count, params) 10000
            => put(rt, New(out, graph, before, count), Description::Host(params));
        cuGraphHostNodeSetParams(node, params) 10000
            => put(rt, Node(node), Description::Host(params));
        cuGraphExecHostNodeSetParams(instance, node, params) 10020
            => put(rt, InInstance(instance, node), Description::Host(params));
        cuGraphAddChildGraphNode(out, graph, before, count, child) 10000
            => put(rt, New(out, graph, before, count), Description::Child(child));
        cuGraphExecChildGraphNodeSetParams(instance, node, child) 11010
            => put(rt, InInstance(instance, node), Description::Child(child));
        cuGraphAddEventRecordNode(out, graph, before, count, event) 11010
            => put(rt, New(out, graph, before, count), Description::Record(event));
        cuGraphEventRecordNodeSetEvent(node, event) 11010
            => put(rt, Node(node), Description::Record(event));
        cuGraphExecEventRecordNodeSetEvent(instance, node, event) 11010
            => put(rt, InInstance(instance, node), Description::Record(event));
        cuGraphAddEventWaitNode(out, graph, before, count, event) 11010
            => put(rt, New(out, graph, before, count), Description::Wait(event));
        cuGraphEventWaitNodeSetEvent(node, event) 11010
            => put(rt, Node(node), Description::Wait(event));
        cuGraphExecEventWaitNodeSetEvent(instance, node, event) 11010
            => put(rt, InInstance(instance, node), Description::Wait(event));
        cuGraphAddMemAllocNode(out, graph, before, count, params) 11040
            => put(rt, New(out, graph, before, count), Description::Allocate(params));
        cuGraphAddMemFreeNode(out, graph, before, count, ptr) 11040
            => put(rt, New(out, graph, before, count), Description::Free(ptr));
        cuGraphAddNode(out, graph, before, count, params) 12020
            => put(rt, New(out, graph, before, count), Description::Any(params));
        cuGraphNodeSetParams(node, params) 12020 => put(rt, Node(node), Description::Any(params));
        cuGraphExecNodeSetParams(instance, node, params) 12020
            => put(rt, InInstance(instance, node), Description::Any(params));

        cuGraphKernelNodeGetParams(node, params) 10000 => kernel::get(rt, node, params, false);
        cuGraphKernelNodeGetParams_v2(node, params) 12000 => kernel::get(rt, node, params, true);
        cuGraphKernelNodeGetAttribute(node, attribute, value) 11000 = kernel::get_attribute;
        cuGraphKernelNodeSetAttribute(node, attribute, value) 11000 = kernel::set_attribute;
        cuGraphKernelNodeCopyAttributes(to, from) 11000 = kernel::copy_attributes;
        cuGraphMemcpyNodeGetParams(node, params) 10000 = graph::get_copy;
        cuGraphMemsetNodeGetParams(node, params) 10000 = graph::get_fill;
        cuGraphHostNodeGetParams(node, params) 10000 = node::host_node_get_params;
        cuGraphChildGraphNodeGetGraph(node, graph) 10000 = node::child_graph_node_get_graph;
        cuGraphEventRecordNodeGetEvent(node, event) 11010 = node::event_record_node_get_event;
        cuGraphEventWaitNodeGetEvent(node, event) 11010 = node::event_wait_node_get_event;
        cuGraphMemAllocNodeGetParams(node, params) 11040 = graphs::memory::mem_alloc_node_get_params;
        cuGraphMemFreeNodeGetParams(node, ptr) 11040 = graphs::memory::mem_free_node_get_params;
        cuDeviceGetGraphMemAttribute(device, attribute, value) 11040
            = graphs::memory::device_get_graph_mem_attribute;
        cuDeviceSetGraphMemAttribute(device, attribute, value) 11040
            = graphs::memory::device_set_graph_mem_attribute;
        cuDeviceGraphMemTrim(device) 11040 = graphs::memory::device_graph_mem_trim;

        cuGraphInstantiate(instance, graph, bad_node, log, room) 10000 = instance::instantiate;
        cuGraphInstantiate_v2(instance, graph, bad_node, log, room) 11000 = instance::instantiate;
        cuGraphInstantiateWithFlags(instance, graph, flags) 11040 = instance::instantiate_with_flags;
        cuGraphInstantiateWithParams(instance, graph, params) 12000 ptsz = graph::instantiate_with_params;
        cuGraphExecGetFlags(instance, flags) 12000 = instance::get_flags;
        cuGraphExecDestroy(instance) 10000 = instance::destroy;
        cuGraphLaunch(instance, stream) 10000 ptsz = instance::launch;
        cuGraphUpload(instance, stream) 11010 ptsz = instance::upload;
        cuGraphExecUpdate(instance, graph, bad_node, result) 10020 = instance::update;
        cuGraphExecUpdate_v2(instance, graph, info) 12000 = graph::update;
        cuGraphNodeSetEnabled(instance, node, enabled) 11060 = instance::node_set_enabled;
        cuGraphNodeGetEnabled(instance, node, enabled) 11060 = instance::node_get_enabled;
        cuUserObjectCreate(out, data, destroy, count, flags) 11030 = user_object::create;
        cuUserObjectRetain(object, count) 11030 = user_object::retain;
        cuUserObjectRelease(object, count) 11030 = user_object::release;
        cuGraphRetainUserObject(graph, object, count, flags) 11030 = user_object::graph_retain_user_object;
        cuGraphReleaseUserObject(graph, object, count) 11030 = user_object::graph_release_user_object;
    }
}

/// The calls that the table cannot export, since they take a structure by value.
const BY_VALUE: &[Symbol] = &[
    Symbol::plain("cuIpcOpenMemHandle", 4010, cuIpcOpenMemHandle as *const ()),
    Symbol::plain("cuIpcOpenMemHandle_v2", 11000, cuIpcOpenMemHandle_v2 as *const ()),
    Symbol::plain("cuIpcOpenEventHandle", 4010, cuIpcOpenEventHandle as *const ()),
];

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle(ptr: Out<Ptr>, handle: IpcHandle, flags: u32) -> Status {
    cuIpcOpenMemHandle_v2(ptr, handle, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle_v2(ptr: Out<Ptr>, handle: IpcHandle, flags: u32) -> Status {
    in_context(|rt| ipc::open_mem_handle(rt, ptr, handle, flags))
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenEventHandle(event: Out<Handle>, handle: IpcHandle) -> Status {
    in_context(|rt| ipc::open_event_handle(rt, event, handle))
}
