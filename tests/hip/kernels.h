// Devices, launches, variables and occupancy.

struct Mixed {
    char small;
    double wide;
    int* out;
    short last;
};

__global__ void take_mixed(char first, Mixed mixed, long long large) {
    mixed.out[0] = first;
    mixed.out[1] = mixed.small;
    mixed.out[2] = int(mixed.wide);
    mixed.out[3] = mixed.last;
    mixed.out[4] = int(large >> 32);
}

__global__ void number_threads(int* out) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int i = block * blockDim.x * blockDim.y * blockDim.z + thread;
    out[i] = i;
}

__global__ void __launch_bounds__(128) reverse(int* values) {
    extern __shared__ int staged[];
    staged[threadIdx.x] = values[threadIdx.x];
    __syncthreads();
    values[threadIdx.x] = staged[blockDim.x - 1 - threadIdx.x];
}

__device__ int table[4] = {1, 2, 3, 4};
__constant__ int weight;

__global__ void weigh_table() { table[threadIdx.x] *= weight; }

CASE(devices) {
    int count = 0, value = -1;
    IS(hipGetDeviceCount(&count), hipSuccess);
    IS(count, 1);
    IS(hipSetDevice(0), hipSuccess);
    IS(hipSetDevice(1), hipErrorInvalidDevice);
    IS(hipGetDevice(nullptr), hipErrorInvalidValue);
    IS(hipDeviceEnablePeerAccess(0, 0), BY_VENDOR(hipErrorInvalidDevice, cudaErrorPeerAccessUnsupported));
    OK(hipDeviceCanAccessPeer(&value, 0, 0));
    IS(value, 0);

    hipDeviceProp_t properties;
    IS(hipGetDeviceProperties(&properties, 1), hipErrorInvalidDevice);
    OK(hipGetDeviceProperties(&properties, 0));
#ifdef __NVCC__
    OK(hipDeviceGetAttribute(&value, hipDeviceAttributeMultiprocessorCount, 0));
    HOLDS(value == properties.multiProcessorCount && properties.warpSize == 32);
#else
    IS(std::strncmp(properties.gcnArchName, "gfx9", 4), 0);
    IS(properties.major, 9);
    IS(properties.warpSize, 64);
    IS(properties.sharedMemPerBlock, 65536);
    IS(properties.canMapHostMemory, 1);
    HOLDS(properties.arch.hasDoubles && properties.arch.has3dGrid &&
          !properties.arch.hasFunnelShift);
    auto attribute = [&](hipDeviceAttribute_t which) {
        OK(hipDeviceGetAttribute(&value, which, 0));
        return value;
    };
#define AGREES(which, field) \
    HOLDS(attribute(hipDeviceAttribute##which) == (long long)properties.field)
    AGREES(MultiprocessorCount, multiProcessorCount);
    AGREES(MaxThreadsPerBlock, maxThreadsPerBlock);
    AGREES(MaxThreadsPerMultiProcessor, maxThreadsPerMultiProcessor);
    AGREES(MaxBlockDimZ, maxThreadsDim[2]);
    AGREES(MaxGridDimY, maxGridSize[1]);
    AGREES(MaxSharedMemoryPerBlock, sharedMemPerBlock);
    AGREES(MaxSharedMemoryPerMultiprocessor, maxSharedMemoryPerMultiProcessor);
    AGREES(MaxRegistersPerBlock, regsPerBlock);
    AGREES(MaxPitch, memPitch);
    AGREES(ClockRate, clockRate);
    AGREES(MemoryClockRate, memoryClockRate);
    AGREES(MemoryBusWidth, memoryBusWidth);
    AGREES(L2CacheSize, l2CacheSize);
    AGREES(WarpSize, warpSize);
    AGREES(ComputeCapabilityMinor, minor);
    AGREES(CooperativeLaunch, cooperativeLaunch);
    AGREES(ManagedMemory, managedMemory);
    AGREES(ConcurrentManagedAccess, concurrentManagedAccess);
    AGREES(TexturePitchAlignment, texturePitchAlignment);
#endif
    IS(hipDeviceGetAttribute(&value, hipDeviceAttribute_t(5000), 0), hipErrorInvalidValue);

    char id[16];
    OK(hipDeviceGetPCIBusId(id, sizeof id, 0));
    IS(hipDeviceGetByPCIBusId(&value, id), hipSuccess);
    IS(hipDeviceGetPCIBusId(id, 4, 0), hipErrorInvalidValue);

    hipCtx_t context, popped;
    OK(hipCtxCreate(&context, 0, 0));
    OK(hipCtxPopCurrent(&popped));
    HOLDS(popped == context);
    AMD_ONLY(IS(hipCtxPopCurrent(&popped), hipErrorInvalidContext);)
    IS(hipCtxDestroy(context), hipSuccess);
    IS(std::strcmp(hipGetErrorName(hipErrorNotReady), BY_VENDOR("hipErrorNotReady", "cudaErrorNotReady")), 0);
}

CASE(launches) {
    Gpu mixed(Ints(5));
    take_mixed<<<1, 1>>>(1, Mixed{2, 3.5, mixed.data, 4}, 5LL << 32);
    HOLDS(mixed.read() == counting(5, 1));

    Gpu numbered(Ints(2 * 3 * 2 * 4 * 5 * 3));
    number_threads<<<dim3(2, 3, 2), dim3(4, 5, 3)>>>(numbered.data);
    HOLDS(numbered.read() == counting(numbered.count));

    Gpu reversed(counting(128));
    void* arguments[] = {&reversed.data};
    OK(hipLaunchKernel((void*)reverse, 1, 128, arguments, reversed.bytes(), nullptr));
    IS(reversed.read()[0], 127);

    hipEvent_t start, stop;
    float ms = -1;
    OK(hipEventCreate(&start));
    OK(hipEventCreate(&stop));
    OK(hipExtLaunchKernel((void*)reverse, 1, 128, arguments, reversed.bytes(), nullptr, start, stop,
                          0));
    OK(hipEventSynchronize(stop));
    OK(hipEventElapsedTime(&ms, start, stop));
    HOLDS(ms > 0 && reversed.read() == counting(128));
}

CASE(launch_errors_are_kept) {
    Gpu values({1});
    scale_add<<<0, 1>>>(values.data, 1, 0, 0);
    auto empty_grid = BY_VENDOR(hipErrorInvalidConfiguration, hipErrorInvalidValue);
    IS(hipPeekAtLastError(), empty_grid);
    IS(hipGetLastError(), empty_grid);
    IS(hipGetLastError(), hipSuccess);
    scale_add<<<1, 2048>>>(values.data, 1, 0, 0);
    // The code for this differs between versions of ROCm.
    HOLDS(hipGetLastError() != hipSuccess);
    scale_add<<<1, 1, 1 << 20>>>(values.data, 1, 0, 0);
    IS(hipGetLastError(), hipErrorInvalidValue);
    reverse<<<1, 256, 1024>>>(values.data);
    IS(hipGetLastError(), BY_VENDOR(hipErrorLaunchFailure, hipErrorInvalidValue));
    IS(hipLaunchKernel((void*)report, 1, 1, nullptr, 0, nullptr),
       BY_VENDOR(hipErrorInvalidDeviceFunction, hipErrorInvalidHandle));
    IS(hipLaunchKernel((void*)scale_add, 1, 1, nullptr, 0, nullptr), hipErrorInvalidValue);
    IS(values.read()[0], 1);
}

// NVIDIA's GPUs take this grid.
#ifndef __NVCC__
CASE(grid_times_block_does_not_wrap) {
    Gpu values({1});
    // In 32 bits this would be 1,024 threads.
    scale_add<<<(1 << 22) + 1, 1024>>>(values.data, 1, 0, 0);
    IS(hipGetLastError(), hipErrorInvalidConfiguration);
    IS(values.read()[0], 1);
}
#endif

CASE(variables) {
    Ints values(4);
    int three = 3, *address = nullptr;
    size_t size = 0;
    OK(hipMemcpyToSymbol(HIP_SYMBOL(weight), &three, 4));
    OK(hipMemcpyToSymbolAsync(HIP_SYMBOL(table), &three, 4, 4, hipMemcpyHostToDevice, nullptr));
    weigh_table<<<1, 4>>>();
    OK(hipMemcpyFromSymbol(values.data(), HIP_SYMBOL(table), 16));
    HOLDS(values == Ints({3, 9, 9, 12}));
    OK(hipGetSymbolSize(&size, HIP_SYMBOL(table)));
    IS(size, 16);
    OK(hipGetSymbolAddress((void**)&address, HIP_SYMBOL(table)));
    OK(hipMemcpy(values.data(), address + 3, 4, hipMemcpyDefault));
    IS(values[0], 12);
    IS(hipMemcpyToSymbol(HIP_SYMBOL(table), &three, 4, 13), hipErrorInvalidValue);
    IS(hipMemcpyToSymbol(HIP_SYMBOL(table), &three, 4, 0, hipMemcpyDeviceToHost),
       hipErrorInvalidMemcpyDirection);
    IS(hipGetSymbolSize(&size, (const void*)&three), hipErrorInvalidSymbol);
}

CASE(occupancy) {
    hipFuncAttributes attributes;
    int blocks = 0, threads = 0;
    OK(hipFuncGetAttributes(&attributes, (void*)reverse));
    IS(attributes.maxThreadsPerBlock, 128);
    IS(attributes.maxDynamicSharedSizeBytes, BY_VENDOR(65536, 49152));
    OK(hipOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, scale_add, 256, 0));
    IS(blocks, 8);
    OK(hipOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, scale_add, 256, 20000));
    IS(blocks, BY_VENDOR(3, 8));
    IS(hipOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, scale_add, 0, 0),
       hipErrorInvalidValue);
    OK(hipOccupancyMaxPotentialBlockSize(&blocks, &threads, scale_add, 0, 512));
    IS(threads, 512);
    int units = 0;
    OK(hipDeviceGetAttribute(&units, hipDeviceAttributeMultiprocessorCount, 0));
    IS(blocks / units, 4);
}
