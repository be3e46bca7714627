// Cases that need an H100 or the like. They hold natively too, and must print the same there.

#include <cooperative_groups.h>

#include <random>

#include "check.h"

namespace cg = cooperative_groups;

// Each block reads the shared memory of the next in its cluster.
__global__ void read_neighbour(int* out) {
    __shared__ int own;
    auto cluster = cg::this_cluster();
    own = blockIdx.x;
    cluster.sync();
    out[blockIdx.x] = *cluster.map_shared_rank(&own, (cluster.block_rank() + 1) % cluster.num_blocks());
    cluster.sync();
}

__global__ void __cluster_dims__(2) count_cluster(int* out) { *out = cg::this_cluster().num_blocks(); }

CASE(clusters) {
    int* out = upload(Ints(8));
    cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {4, 1, 1};
    cudaLaunchConfig_t config = {dim3(8), dim3(1), 0, nullptr, &cluster, 1};
    OK(cudaLaunchKernelEx(&config, read_neighbour, out));
    HOLDS(download(out, 8) == Ints({1, 2, 3, 0, 5, 6, 7, 4}));
    count_cluster<<<4, 1>>>(out);
    IS(download(out, 1)[0], 2);
    count_cluster<<<3, 1>>>(out);
    IS(cudaGetLastError(), cudaErrorInvalidClusterSize);
}

__global__ void count_blocks(int* out) {
    atomicAdd(out, 1);
    cg::this_grid().sync();
    if (blockIdx.x == 0) out[1] = out[0];
}

CASE(a_cooperative_launch_fills_the_gpu) {
    int *out = upload({0, 0}), units, blocks;
    void* arguments[] = {&out};
    OK(cudaDeviceGetAttribute(&units, cudaDevAttrMultiProcessorCount, 0));
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, count_blocks, 1, 0));
    OK(cudaLaunchCooperativeKernel((void*)count_blocks, units * blocks, 1, arguments));
    HOLDS(download(out, 2)[1] == units * blocks);
    IS(cudaLaunchCooperativeKernel((void*)count_blocks, units * blocks + 1, 1, arguments),
       cudaErrorCooperativeLaunchTooLarge);
}

template <int VALUES> __global__ void hungry(float* out) {
    __shared__ float staged[VALUES * 37];
    float values[VALUES];
    for (int i = 0; i < VALUES; i++) values[i] = out[i * threadIdx.x];
    staged[threadIdx.x] = values[0];
    __syncthreads();
    for (int i = 0; i < VALUES; i++) out[i] = values[VALUES - 1 - i] * staged[i];
}

// It only prints, for the comparison with a native run.
CASE(occupancy) {
    for (auto kernel : {hungry<2>, hungry<40>, hungry<70>, hungry<200>}) {
        cudaFuncAttributes attributes;
        OK(cudaFuncGetAttributes(&attributes, kernel));
        OK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 150'000));
        std::printf("%d registers, %d threads:", attributes.numRegs, attributes.maxThreadsPerBlock);
        for (int threads : {1, 33, 96, 256, 640, 1024})
            for (int shared : {0, 7000, 40'000, 115'000, 160'000}) {
                int blocks = -1;
                OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared));
                std::printf(" %d", blocks);
            }
        for (int blocks : {1, 2, 3}) {
            size_t shared = 0;
            std::printf(" %d", cudaOccupancyAvailableDynamicSMemPerBlock(&shared, kernel, blocks, 64));
            std::printf(":%zu", shared);
        }
        CUfunction function;
        int grid, block;
        OK(cudaGetFuncBySymbol(&function, (void*)kernel));
        OK(cuOccupancyMaxPotentialBlockSize(&grid, &block, function, nullptr, 20'000, 0));
        std::printf(" %d\n", block);
    }
}

// The same. Its last word is a checksum of the codes and the maps.
CASE(tensor_maps) {
    std::mt19937_64 dice(1);
    auto below = [&](uint64_t limit) { return dice() % limit; };
    uint64_t sum = 0, made = 0;
    OK(cudaFree(nullptr));
    for (int round = 0; round < 100'000; round++) {
        alignas(64) CUtensorMap map = {};
        cuuint64_t sizes[5], strides[5];
        cuuint32_t sides[5], steps[5];
        int lower[3], upper[3];
        for (int i = 0; i < 5; i++) {
            sizes[i] = 1 + below(1ul << below(33)), strides[i] = 16 * below(1ul << below(37));
            sides[i] = i ? 1 + below(1 << below(9)) : 4 << below(7), steps[i] = below(4) ? 1 : 1 + below(8);
            lower[i % 3] = below(34) - 17, upper[i % 3] = below(34) - 17;
        }
        auto type = CUtensorMapDataType(below(13));
        auto interleave = CUtensorMapInterleave(below(2) * below(3));
        auto swizzle = CUtensorMapSwizzle(below(4));
        auto l2 = CUtensorMapL2promotion(below(4));
        auto fill = CUtensorMapFloatOOBfill(below(5) == 0);
        unsigned rank = 1 + below(5), pixels = 1 + below(1 << below(11));
        void* address = (void*)(16 * below(1ul << 43));
        CUresult result = round % 3
            ? cuTensorMapEncodeTiled(&map, type, rank, address, sizes, strides, sides, steps, interleave, swizzle, l2, fill)
            : cuTensorMapEncodeIm2col(&map, type, rank, address, sizes, strides, lower, upper, sides[0], pixels, steps, interleave, swizzle, l2, fill);
        made += !result;
        for (uint64_t word : map.opaque) sum = sum * 1'000'003 + (result ? result : word);
    }
    std::printf("%lu maps: %lx\n", made, sum);
}

CASE(ptx) {
    const char* good = ".version 7.0\n.target sm_75\n.address_size 64\n.global .u32 seven = 7;\n"
                       ".entry copy(.param .u64 out) { .reg .u64 p; .reg .u32 v;\n"
                       "ld.param.u64 p, [out]; ld.global.u32 v, [seven]; st.u32 [p], v; }";
    int* out = upload({0});
    size_t size = sizeof out;
    void* extra[] = {CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_BUFFER_POINTER, &out, CU_LAUNCH_PARAM_END};
    CUmodule module;
    CUfunction copy;
    OK(cuModuleLoadData(&module, good));
    IS(cuModuleGetFunction(&copy, module, "absent"), CUDA_ERROR_NOT_FOUND);
    OK(cuModuleGetFunction(&copy, module, "copy"));
    OK(cuLaunchKernel(copy, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, extra));
    IS(download(out, 1)[0], 7);

    char log[1000] = "";
    CUjit_option options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void* values[] = {log, (void*)sizeof log};
    IS(cuModuleLoadDataEx(&module, ".version 7.0\n.target sm_75\nnonsense", 2, options, values), CUDA_ERROR_INVALID_PTX);
    HOLDS(std::strstr(log, "nonsense"));
}

__device__ int calls = 10;
__global__ void count_call(int* out) { *out = ++calls; }

// Without optimisation the product is rounded before the sum.
CASE(the_compilers_options_change_a_result) {
    const char* ptx = R"(.version 8.0
        .target sm_90
        .address_size 64
        .visible .entry square_add(.param .u64 at) {
            .reg .u64 p; .reg .f32 a, b;
            ld.param.u64 p, [at]; ld.global.f32 a, [p]; ld.global.f32 b, [p+4];
            mul.f32 a, a, a; add.f32 a, a, b; st.global.f32 [p], a; ret;
        })";
    for (size_t level : {0, 4})
        for (bool is_library : {false, true}) {
            int* values = upload({0x3f800800, int(0xbf801000)});
            CUjit_option name = CU_JIT_OPTIMIZATION_LEVEL;
            void *value = (void*)level, *arguments[] = {&values};
            CUlibrary library;
            CUmodule module;
            CUfunction function;
            if (is_library) OK(cuLibraryLoadData(&library, ptx, &name, &value, 1, nullptr, nullptr, 0));
            OK(is_library ? cuLibraryGetModule(&module, library) : cuModuleLoadDataEx(&module, ptx, 1, &name, &value));
            OK(cuModuleGetFunction(&function, module, "square_add"));
            OK(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));
            IS(download(values, 1)[0], level ? 0x33800000 : 0);
        }
}

CASE(a_reset_starts_variables_again) {
    for (int round = 0; round < 2; round++) {
        int* out = upload({0});
        count_call<<<1, 1>>>(out);
        IS(download(out, 1)[0], 11);
        OK(cudaDeviceReset());
    }
}

CASE(a_fault_is_never_lost) {
    void* memory;
    count_call<<<1, 1>>>((int*)16);
    IS(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
    IS(cudaMalloc(&memory, 4), cudaErrorIllegalAddress);
}
