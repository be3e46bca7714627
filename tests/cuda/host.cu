// Cases that need no kernel to run, and so hold on the stand-in as on a GPU.

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "check.h"

__device__ int table[4];
extern "C" __global__ void take(char first, short second, long long third) {
    table[first] = second + third;
}

CASE(start_up) {
    int count = 0, version = 0, units = 0;
    cudaDeviceProp properties;
    OK(cudaGetDeviceCount(&count));
    IS(count, 1);
    OK(cudaDriverGetVersion(&version));
    HOLDS(version >= 12050);
    OK(cudaGetDeviceProperties(&properties, 0));
    OK(cudaDeviceGetAttribute(&units, cudaDevAttrMultiProcessorCount, 0));
    IS(properties.major, 9);
    HOLDS(units == properties.multiProcessorCount && std::strstr(properties.name, "NVIDIA"));
    IS(cudaSetDevice(1), cudaErrorInvalidDevice);
}

CASE(contexts) {
    CUcontext own, current;
    CUdeviceptr memory;
    unsigned flags;
    int active = 1;
    IS(cuCtxGetCurrent(&current), CUDA_ERROR_NOT_INITIALIZED);
    OK(cuInit(0));
    IS(cuMemAlloc(&memory, 4), CUDA_ERROR_INVALID_CONTEXT);
    IS(cuStreamSynchronize(nullptr), CUDA_ERROR_INVALID_CONTEXT);
    OK(cuCtxCreate(&own, nullptr, 0, 0));
    OK(cuMemAlloc(&memory, 4));
    OK(cuDevicePrimaryCtxGetState(0, &flags, &active));
    IS(active, 0);
    OK(cuCtxDestroy(own));
    OK(cuCtxGetCurrent(&current));
    HOLDS(current == nullptr);

    int* before = upload({1});
    OK(cuDevicePrimaryCtxGetState(0, &flags, &active));
    IS(active, 1);
    OK(cudaDeviceReset());
    cudaPointerAttributes attributes;
    OK(cudaPointerGetAttributes(&attributes, before));
    IS(attributes.type, cudaMemoryTypeUnregistered);
    IS(download(upload({7}), 1)[0], 7);
}

CASE(each_context_has_its_own_variables) {
    auto exchange = [](int value) {
        int before = -1;
        OK(cudaMemcpyFromSymbol(&before, table, 4));
        OK(cudaMemcpyToSymbol(table, &value, 4));
        return before;
    };
    IS(exchange(1), 0);
    for (int round = 0; round < 2; round++) {
        CUcontext own;
        OK(cuCtxCreate(&own, nullptr, 0, 0));
        IS(exchange(2), 0);
        IS(exchange(3), 2);
        OK(cuCtxDestroy(own));
    }
    IS(exchange(4), 1);
}

CASE(a_context_does_not_wait_for_another_unless_a_copy_joins_them) {
    CUcontext held, free, found;
    CUdeviceptr theirs, ours, spare;
    CUstream stream;
    volatile int* flag;
    OK(cuInit(0));
    OK(cuCtxCreate(&free, nullptr, 0, 0));
    OK(cuMemAlloc(&ours, 1 << 20));
    OK(cuMemAlloc(&spare, 4));
    size_t total;
    OK(cuDeviceTotalMem(&total, 0));
    OK(cuStreamCreate(&stream, 0));
    OK(cuCtxCreate(&held, nullptr, 0, 0));
    OK(cuMemAlloc(&theirs, 4));
    OK(cuMemAllocHost((void**)&flag, 4));
    *flag = 0;
    OK(cuStreamGetCtx(stream, &found));
    HOLDS(found == free);
    for (CUstream each : {CU_STREAM_PER_THREAD, CU_STREAM_LEGACY})
        OK(cuStreamWaitValue32(each, CUdeviceptr(flag), 1, CU_STREAM_WAIT_VALUE_EQ));
    OK(cuMemsetD32Async(theirs, 5, 1, nullptr));

    OK(cuCtxSetCurrent(free));
    for (CUstream each : {stream, CU_STREAM_PER_THREAD, CU_STREAM_LEGACY}) OK(cuMemsetD32Async(ours, 7, 1, each));
    OK(cuCtxSynchronize());
    IS(download((void*)ours, 1)[0], 7);
    OK(cuMemFree(spare));
    IS(cuMemAlloc(&spare, total - 4096), CUDA_ERROR_OUT_OF_MEMORY);
    CUgraph graph;
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    IS(cuCtxSynchronize(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    IS(cuStreamEndCapture(stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    OK(cuMemcpyPeer(ours, free, theirs, held, 4));
    IS(cuStreamQuery(nullptr), CUDA_ERROR_NOT_READY);
    *flag = 1;
    IS(download((void*)ours, 1)[0], 5);
    OK(cuCtxDestroy(free));
    OK(cuCtxDestroy(held));
}

CASE(the_compiler_gets_its_options_and_fills_their_outputs) {
    const char* ptx = ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry nothing() { ret; }";
    char log[999] = "", errors[] = "unset";
    CUjit_option names[] = {CU_JIT_WALL_TIME, CU_JIT_THREADS_PER_BLOCK, CU_JIT_LOG_VERBOSE,
                            CU_JIT_INFO_LOG_BUFFER, CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES,
                            CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void* values[] = {(void*)-1, (void*)128, (void*)1, log, (void*)sizeof log, errors, (void*)sizeof errors};
    CUmodule module;
    OK(cudaFree(nullptr));
    OK(cuModuleLoadDataEx(&module, ptx, 7, names, values));
    HOLDS(*(float*)&values[0] >= 0 && size_t(values[1]) >= 128 && size_t(values[4]) < sizeof log && !*errors);
    std::fprintf(stderr, "%s\n", log);
}

CASE(a_context_may_ask_that_copies_wait) {
    CUcontext own;
    CUdeviceptr memory;
    std::atomic<bool> has_run{false};
    OK(cuInit(0));
    OK(cuCtxCreate(&own, nullptr, CU_CTX_SYNC_MEMOPS, 0));
    OK(cuMemAlloc(&memory, 8));
    OK(cuLaunchHostFunc(nullptr, [](void* flag) { usleep(50'000), *(std::atomic<bool>*)flag = true; }, &has_run));
    OK(cuMemcpyDtoD(memory, memory + 4, 4));
    HOLDS(has_run);
    OK(cuCtxDestroy(own));
}

CASE(no_copy_writes_memory_that_is_registered_as_read_only) {
    int *values = upload({3}), *host = (int*)aligned_alloc(4096, 4096);
    *host = 4;
    OK(cudaHostRegister(host, 4096, cudaHostRegisterReadOnly));
    HOLDS(cudaMemcpy(host, values, 4, cudaMemcpyDeviceToHost) != cudaSuccess && *host == 4);
    OK(cudaHostUnregister(host));
    OK(cudaMemcpy(host, values, 4, cudaMemcpyDeviceToHost));
    IS(*host, 3);
}

CASE(allocation) {
    void *gpu, *pinned, *managed, *huge;
    cudaPointerAttributes attributes;
    auto type = [&](void* pointer) {
        OK(cudaPointerGetAttributes(&attributes, pointer));
        return attributes.type;
    };
    OK(cudaMalloc(&gpu, 1000));
    OK(cudaMallocHost(&pinned, 1000));
    OK(cudaMallocManaged(&managed, 1000));
    IS(type(gpu), cudaMemoryTypeDevice);
    IS(type(pinned), cudaMemoryTypeHost);
    IS(type(managed), cudaMemoryTypeManaged);
    IS(type(&huge), cudaMemoryTypeUnregistered);
    IS(cudaMalloc(&huge, 1ul << 45), cudaErrorMemoryAllocation);
    IS(cudaFree(pinned), cudaErrorInvalidValue);
    IS(cudaFreeHost(gpu), cudaErrorInvalidValue);
    OK(cudaFree(gpu));
    OK(cudaFree(managed));
    OK(cudaFreeHost(pinned));
    OK(cudaMallocAsync(&gpu, 4096, nullptr));
    OK(cudaMemsetAsync(gpu, 1, 4096));
    IS(download(gpu, 1024)[1023], 0x01010101);
    OK(cudaFreeAsync(gpu, nullptr));
}

CASE(copies) {
    Ints values = counting(100'000), corner(4);
    int *first = upload(values), *second = upload(Ints(values.size()));
    OK(cudaMemcpy(second, first, values.size() * 4, cudaMemcpyDefault));
    HOLDS(download(second, values.size()) == values);
    OK(cudaMemset2D(second + 1, 400, 0, 4, 2));
    OK(cudaMemcpy2D(corner.data(), 8, second, 400, 8, 2, cudaMemcpyDeviceToHost));
    HOLDS(corner == Ints({0, 0, 100, 0}));
    OK(cudaMemcpyToSymbol(table, values.data() + 5, 16));
    OK(cudaMemcpyFromSymbol(corner.data(), table, 16));
    HOLDS(corner == Ints({5, 6, 7, 8}));
    IS(cudaMemcpy(first + 1, values.data(), values.size() * 4, cudaMemcpyDefault), cudaErrorInvalidValue);
}

CASE(streams_and_events) {
    static std::atomic<bool> opened;
    cudaStream_t first, second;
    cudaEvent_t start, stop;
    int *gpu = upload({0}), *pinned;
    float ms = -1;
    OK(cudaMallocHost(&pinned, 4));
    for (auto stream : {&first, &second}) OK(cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking));
    for (auto event : {&start, &stop}) OK(cudaEventCreate(event));
    OK(cudaMemset(gpu, 0, 4));
    OK(cudaDeviceSynchronize());
    OK(cudaLaunchHostFunc(first, [](void*) { while (!opened) std::this_thread::yield(); }, nullptr));
    OK(cudaMemsetAsync(gpu, 2, 4, first));
    OK(cudaEventRecord(start, first));
    OK(cudaStreamWaitEvent(second, start));
    OK(cudaMemcpyAsync(pinned, gpu, 4, cudaMemcpyDefault, second));
    OK(cudaEventRecord(stop, second));
    IS(cudaStreamQuery(second), cudaErrorNotReady);
    IS(cudaStreamQuery(cudaStreamPerThread), cudaSuccess);
    OK(cudaStreamDestroy(first));
    opened = true;
    OK(cudaEventSynchronize(stop));
    OK(cudaEventElapsedTime(&ms, start, stop));
    HOLDS(ms >= 0 && *pinned == 0x02020202);
}

CASE(capture) {
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    int* gpu = upload({0, 0});
    size_t nodes = 0;
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cudaMemcpyAsync(gpu + 1, gpu, 4, cudaMemcpyDefault, stream));
    OK(cudaMemsetAsync(gpu, 1, 1, stream));
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphGetNodes(graph, nullptr, &nodes));
    IS(nodes, 2);
    OK(cudaGraphInstantiate(&instance, graph));
    for (int launches : {1, 2}) {
        OK(cudaGraphLaunch(instance, stream));
        HOLDS(download(gpu, 2) == Ints({1, launches - 1}));
    }
}

CASE(launches) {
    cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
    cudaLaunchConfig_t config = {dim3(32), dim3(64), 60'000, nullptr, &cluster, 1};
    auto launch = [&](unsigned blocks) {
        cluster.val.clusterDim = {blocks, 1, 1};
        return cudaLaunchKernelEx(&config, take, 1, 0x0302, 0x0b0a090807060504);
    };
    IS(launch(2), cudaErrorInvalidValue);
    OK(cudaFuncSetAttribute(take, cudaFuncAttributeMaxDynamicSharedMemorySize, 60'000));
    IS(launch(3), cudaErrorInvalidClusterSize);
    IS(launch(16), cudaErrorInvalidClusterSize);
    OK(cudaFuncSetAttribute(take, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    IS(launch(16), cudaSuccess);
    OK(cudaDeviceSynchronize());
}

CASE(calls_are_found_by_version_and_default_stream) {
    CUdriverProcAddressQueryResult outcome;
    auto find = [&](const char* name, int version, int flags = 0) {
        void* function = &outcome;
        OK(cuGetProcAddress(name, &function, version, flags, &outcome));
        return function;
    };
    auto symbol = [](const char* name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); };
    HOLDS(find("cuCtxGetDevice", 12090) == symbol("cuCtxGetDevice"));
    HOLDS(find("cuCtxGetDevice", 13000) == symbol("cuCtxGetDevice_v2"));
    HOLDS(find("cuMemcpyHtoD", 13000, 2) == symbol("cuMemcpyHtoD_v2_ptds"));
    HOLDS(find("cuStreamQuery", 13000, 1) == symbol("cuStreamQuery"));
    HOLDS(!find("cuLibraryLoadData", 11080) && outcome == CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
    HOLDS(!find("cuNothing", 13000) && outcome == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
}

// As a data loader's worker is.
CASE(a_forked_child_leaves_its_parent_alone) {
    int *gpu = upload({5}), status = 1;
    if (fork() == 0) std::exit(0);
    wait(&status);
    IS(status, 0);
    IS(download(gpu, 1)[0], 5);
}
