// Arrays, textures, links and limits. The cases hold natively too, and must print the same there. Those
// whose names start with `host` need no kernel to run.

#include "check.h"

using Floats = std::vector<float>;

static const cudaChannelFormatDesc FLOAT = cudaCreateChannelDesc<float>();

static Floats ramp(size_t count) {
    Floats values(count);
    std::iota(values.begin(), values.end(), 0.f);
    return values;
}

static cudaMemcpy3DParms whole(cudaArray_t array, void* host, size_t element, bool is_up) {
    cudaMemcpy3DParms copy = {};
    OK(cudaArrayGetInfo(nullptr, &copy.extent, nullptr, array));
    auto& [width, height, depth] = copy.extent;
    height += !height, depth += !depth;
    (is_up ? copy.dstArray : copy.srcArray) = array;
    (is_up ? copy.srcPtr : copy.dstPtr) = {host, width * element, width, height};
    copy.kind = is_up ? cudaMemcpyHostToDevice : cudaMemcpyDeviceToHost;
    return copy;
}

static void fill(cudaArray_t array, Floats values) {
    auto copy = whole(array, values.data(), 4, true);
    OK(cudaMemcpy3D(&copy));
}

static cudaArray_t ramp_array(cudaExtent size, unsigned flags = 0) {
    cudaArray_t array;
    OK(cudaMalloc3DArray(&array, &FLOAT, size, flags));
    fill(array, ramp(size.width * (size.height + !size.height) * (size.depth + !size.depth)));
    return array;
}

static cudaResourceDesc resource_of(cudaArray_t array) {
    cudaResourceDesc resource = {cudaResourceTypeArray};
    resource.res.array.array = array;
    return resource;
}

static cudaTextureObject_t texture_of(cudaResourceDesc resource, cudaTextureDesc sampler = {}) {
    cudaTextureObject_t texture = 0;
    OK(cudaCreateTextureObject(&texture, &resource, &sampler, nullptr));
    return texture;
}

enum Fetch { ROW, PLANE, VOLUME, LAYERED_ROW, LAYERED_PLANE, CUBE, LINEAR, LEVEL, GATHER };

__global__ void fetch(Fetch how, cudaTextureObject_t from, float x, float y, float z, int* out) {
    float value;
    switch (how) {
    case ROW: value = tex1D<float>(from, x); break;
    case PLANE: value = tex2D<float>(from, x, y); break;
    case VOLUME: value = tex3D<float>(from, x, y, z); break;
    case LAYERED_ROW: value = tex1DLayered<float>(from, x, z); break;
    case LAYERED_PLANE: value = tex2DLayered<float>(from, x, y, z); break;
    case CUBE: value = texCubemap<float>(from, x, y, z); break;
    case LINEAR: value = tex1Dfetch<float>(from, x); break;
    case LEVEL: value = tex2DLod<float>(from, x, y, z); break;
    case GATHER: value = tex2Dgather<float4>(from, x, y).y; break;
    }
    *out = value * 10;
}

// Ten times the texture's value.
static int fetched(Fetch how, cudaTextureObject_t from, float x, float y = 0, float z = 0) {
    static int* out = upload(Ints(1));
    fetch<<<1, 1>>>(how, from, x, y, z, out);
    return download(out, 1)[0];
}

CASE(host_copies_of_every_shape_and_size_of_element_come_back) {
    struct { cudaExtent size; unsigned flags; } shapes[] = {
        {{33, 0, 0}, 0}, {{33, 5, 0}, 0}, {{9, 5, 3}, 0}, {{33, 0, 3}, cudaArrayLayered},
        {{9, 5, 3}, cudaArrayLayered}, {{4, 4, 6}, cudaArrayCubemap}};
    cudaChannelFormatDesc formats[] = {cudaCreateChannelDesc<char>(), cudaCreateChannelDesc<short>(), FLOAT,
                                       cudaCreateChannelDesc<ushort4>(), cudaCreateChannelDesc<int4>()};
    for (auto [size, flags] : shapes) {
        for (int power = 0; power < 5; power++) {
            cudaArray_t array;
            OK(cudaMalloc3DArray(&array, &formats[power], size, flags));
            std::vector<char> sent(size.width * (size.height + !size.height) * (size.depth + !size.depth) << power);
            std::vector<char> back(sent.size());
            for (size_t at = 0; at < sent.size(); at++) sent[at] = at % 251;
            auto up = whole(array, sent.data(), 1 << power, true), down = whole(array, back.data(), 1 << power, false);
            OK(cudaMemcpy3D(&up));
            OK(cudaMemcpy3D(&down));
            HOLDS(sent == back);
            OK(cudaFreeArray(array));
        }
    }
}

CASE(host_copies_keep_to_their_part_of_an_array) {
    cudaArray_t array = ramp_array({8, 4, 0}), other = ramp_array({2, 2, 0});
    Floats part(4);
    OK(cudaMemcpy2DArrayToArray(array, 4, 2, other, 0, 0, 8, 1));
    OK(cudaMemcpy2DFromArray(part.data(), 8, array, 8, 2, 8, 2, cudaMemcpyDeviceToHost));
    HOLDS(part == Floats({1, 19, 26, 27}));
    IS(cudaMemcpy2DFromArray(part.data(), 8, array, 28, 2, 8, 2, cudaMemcpyDeviceToHost), cudaErrorInvalidValue);
}

CASE(host_textures_are_described_and_made_again) {
    cudaArray_t array = ramp_array({8, 4, 0});
    cudaTextureDesc sampler = {{cudaAddressModeMirror}, cudaFilterModeLinear}, sampled;
    sampler.normalizedCoords = 1;
    for (int round = 0; round < 50; round++) {
        cudaTextureObject_t texture = texture_of(resource_of(array), sampler);
        cudaResourceDesc resource;
        OK(cudaGetTextureObjectResourceDesc(&resource, texture));
        OK(cudaGetTextureObjectTextureDesc(&sampled, texture));
        OK(resource.res.array.array != array || sampled.addressMode[0] != cudaAddressModeMirror);
        OK(cudaDestroyTextureObject(texture));
    }
    IS(sampled.filterMode + sampled.normalizedCoords, 2);
}

CASE(textures_of_every_geometry) {
    auto over = [](cudaExtent size, unsigned flags = 0) { return texture_of(resource_of(ramp_array(size, flags))); };
    IS(fetched(ROW, over({8, 0, 0}), 5.5), 50);
    IS(fetched(ROW, over({32768, 0, 0}), 32766.5), 327660);
    IS(fetched(PLANE, over({8, 4, 0}), 5.5, 2.5), 210);
    IS(fetched(VOLUME, over({8, 4, 3}), 5.5, 2.5, 1.5), 530);
    IS(fetched(LAYERED_ROW, over({8, 0, 3}, cudaArrayLayered), 5.5, 0, 2), 210);
    IS(fetched(LAYERED_PLANE, over({8, 4, 3}, cudaArrayLayered), 5.5, 2.5, 2), 850);
    IS(fetched(CUBE, over({1, 1, 6}, cudaArrayCubemap), 0, -1, 0), 30);
    IS(fetched(GATHER, over({8, 4, 0}, cudaArrayTextureGather), 2, 2), 180);
}

CASE(textures_filter_and_follow_their_array) {
    cudaArray_t array = ramp_array({8, 4, 0});
    cudaTextureDesc sampler = {{cudaAddressModeClamp, cudaAddressModeBorder}, cudaFilterModeLinear};
    sampler.borderColor[0] = 7;
    cudaTextureObject_t texture = texture_of(resource_of(array), sampler);
    IS(fetched(PLANE, texture, 2, 1), 55);
    IS(fetched(PLANE, texture, 2, 9), 70);
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    int* zeros = upload(Ints(8));
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    OK(cudaMemcpy2DToArrayAsync(array, 0, 1, zeros, 32, 32, 1, cudaMemcpyDeviceToDevice, stream));
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphInstantiate(&instance, graph));
    OK(cudaGraphLaunch(instance, stream));
    IS(fetched(PLANE, texture, 2, 1), 7);
}

CASE(textures_over_linear_memory) {
    float* data;
    size_t pitch;
    OK(cudaMalloc(&data, 4));
    for (int round = 0; round < 2; round++) {
        OK(cudaMallocPitch(&data, &pitch, 32, 4));
        OK(cudaMemcpy2D(data, pitch, ramp(32).data(), 32, 32, 4, cudaMemcpyHostToDevice));
        cudaResourceDesc resource = {cudaResourceTypePitch2D};
        resource.res.pitch2D = {data, FLOAT, 8, 4, pitch};
        IS(fetched(PLANE, texture_of(resource), 5.5, 2.5), 210);
        resource = {cudaResourceTypeLinear};
        resource.res.linear = {data, FLOAT, 32};
        IS(fetched(LINEAR, texture_of(resource), 7), 70);
        OK(cudaMalloc(&data, 4));
    }
}

CASE(textures_with_levels_of_detail) {
    cudaResourceDesc resource = {cudaResourceTypeMipmappedArray};
    OK(cudaMallocMipmappedArray(&resource.res.mipmap.mipmap, &FLOAT, {8, 4, 0}, 9));
    cudaArray_t level;
    for (int at = 0; at < 4; at++) {
        OK(cudaGetMipmappedArrayLevel(&level, resource.res.mipmap.mipmap, at));
        fill(level, Floats(32, at));
    }
    IS(cudaGetMipmappedArrayLevel(&level, resource.res.mipmap.mipmap, 4), cudaErrorInvalidValue);
    cudaGetLastError();
    cudaTextureDesc sampler = {};
    sampler.normalizedCoords = 1, sampler.mipmapFilterMode = cudaFilterModeLinear, sampler.maxMipmapLevelClamp = 3;
    IS(fetched(LEVEL, texture_of(resource, sampler), .5, .5, 2.5), 25);
    OK(cudaFreeMipmappedArray(resource.res.mipmap.mipmap));
}

__global__ void negate(cudaSurfaceObject_t on) {
    surf2Dwrite(-surf2Dread<float>(on, 4 * threadIdx.x, threadIdx.y), on, 4 * threadIdx.x, threadIdx.y);
}

CASE(surfaces_are_seen_by_copies_and_textures) {
    cudaArray_t array = ramp_array({8, 4, 0}, cudaArraySurfaceLoadStore);
    cudaResourceDesc resource = resource_of(array);
    cudaSurfaceObject_t surface;
    OK(cudaCreateSurfaceObject(&surface, &resource));
    negate<<<1, dim3(8, 3)>>>(surface);
    Floats column(2);
    OK(cudaMemcpy2DFromArray(column.data(), 4, array, 4, 2, 4, 2, cudaMemcpyDeviceToHost));
    HOLDS(column == Floats({-17, 25}));
    IS(fetched(PLANE, texture_of(resource), 5.5, 1.5), -130);
    OK(cudaDestroySurfaceObject(surface));
}

CASE(links) {
    const std::string head = ".version 8.0\n.target sm_90\n.address_size 64\n";
    std::string pieces[] = {head + R"(.extern .global .u32 answer;
        .visible .entry read(.param .u64 out) {
            .reg .b32 value; .reg .b64 to;
            ld.param.u64 to, [out]; ld.global.u32 value, [answer]; st.u32 [to], value; ret;
        })", head + ".visible .global .u32 answer = 42;"};
    int* out = upload(Ints(1));
    for (int count : {1, 2}) {
        char log[999] = "";
        CUjit_option names[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_MAX_REGISTERS};
        void *values[] = {log, (void*)sizeof log, (void*)32}, *cubin, *arguments[] = {&out};
        CUlinkState link;
        size_t size;
        OK(cuLinkCreate(3, names, values, &link));
        for (int at = 0; at < count; at++)
            OK(cuLinkAddData(link, CU_JIT_INPUT_PTX, pieces[at].data(), pieces[at].size() + 1, "piece", 0, 0, 0));
        IS(cuLinkComplete(link, &cubin, &size), count == 1 ? CUDA_ERROR_INVALID_SOURCE : CUDA_SUCCESS);
        IS(std::strstr(log, "Undefined reference to 'answer'") != nullptr, count == 1);
        if (count == 2) {
            CUmodule module;
            CUfunction read;
            HOLDS(std::memcmp(cubin, "\177ELF", 4) == 0);
            OK(cuModuleLoadData(&module, cubin));
            OK(cuModuleGetFunction(&read, module, "read"));
            OK(cuLaunchKernel(read, 1, 1, 1, 1, 1, 1, 0, nullptr, arguments, nullptr));
        }
        OK(cuLinkDestroy(link));
    }
    IS(download(out, 1)[0], 42);
}

__device__ __noinline__ int descend(int depth) {
    volatile int frame[16];
    for (auto& word : frame) word = depth;
    int below = depth > 0 ? descend(depth - 1) : 0;
    return below + frame[below & 15];
}

__global__ void use_stack_and_heap(int depth, int* out) {
    out[0] = descend(depth);
    void* block = malloc(16 << 20);
    out[1] = block != nullptr;
    free(block);
}

// It must come before any other use of the heap in its session.
CASE(larger_stack_and_heap) {
    IS(cudaDeviceSetLimit(cudaLimitStackSize, 1 << 20), cudaErrorInvalidValue);
    cudaGetLastError();
    OK(cudaDeviceSetLimit(cudaLimitStackSize, 4096));
    OK(cudaDeviceSetLimit(cudaLimitMallocHeapSize, 64 << 20));
    int* out = upload(Ints(2));
    use_stack_and_heap<<<1, 1>>>(30, out);
    HOLDS(download(out, 2) == Ints({465, 1}));
}

CASE(host_virtual_memory_reserves_more_than_the_gpu_has) {
    OK(cudaFree(nullptr));
    CUmemAllocationProp properties = {CU_MEM_ALLOCATION_TYPE_PINNED, {}, {CU_MEM_LOCATION_TYPE_DEVICE}};
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const size_t part = 20 << 20, all = size_t(200) << 30;
    CUmemGenericAllocationHandle handles[3];
    CUdeviceptr range;
    OK(cuMemAddressReserve(&range, all, 0, 0, 0));
    for (int at = 0; at < 3; at++) {
        OK(cuMemCreate(&handles[at], part, &properties, 0));
        OK(cuMemMap(range + at * part, part, 0, handles[at], 0));
    }
    OK(cuMemSetAccess(range, 3 * part, &access, 1));
    OK(cuMemsetD32(range + part - 4, 7, part / 4 + 2));
    OK(cuCtxSynchronize());
    OK(cuMemUnmap(range + part, part));
    OK(cuMemMap(range + all - part, part, 0, handles[1], 0));
    OK(cuMemSetAccess(range + all - part, part, &access, 1));
    for (size_t at : {part - 4, 2 * part, all - 4}) IS(download((void*)(range + at), 1)[0], 7);

    unsigned flags;
    access.flags = CU_MEM_ACCESS_FLAGS_PROT_READ;
    OK(cuMemSetAccess(range, part, &access, 1));
    OK(cuPointerGetAttribute(&flags, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, range));
    IS(flags, CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READ);
    IS(cuMemsetD32(range + part - 4, 8, 1), CUDA_ERROR_INVALID_VALUE);
    IS(download((void*)(range + part - 4), 1)[0], 7);
    // Twice, so that what the first guard worked in has gone.
    for (auto next : {CU_MEM_ACCESS_FLAGS_PROT_READWRITE, CU_MEM_ACCESS_FLAGS_PROT_READ, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}) {
        access.flags = next;
        OK(cuMemSetAccess(range, part, &access, 1));
    }
    OK(cuMemsetD32(range + part - 4, 8, 1));
    IS(download((void*)(range + part - 4), 1)[0], 8);

    // Unmapping returns while a stream waits for the program.
    int* flag;
    OK(cuMemAllocHost((void**)&flag, 4));
    *flag = 0;
    OK(cuStreamWaitValue32(nullptr, CUdeviceptr(flag), 1, CU_STREAM_WAIT_VALUE_EQ));
    OK(cuMemUnmap(range, part));
    *(volatile int*)flag = 1;
    OK(cuCtxSynchronize());
}

__global__ void dependant() {}

CASE(host_dependent_launches_end_in_a_stream_and_in_a_graph) {
    cudaLaunchAttribute early = {cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config = {dim3(1), dim3(1), 0, nullptr, &early, 1};
    cudaGraph_t graph;
    cudaGraphExec_t instance;
    OK(cudaStreamCreate(&config.stream));
    for (int launch = 0; launch < 3; launch++) OK(cudaLaunchKernelEx(&config, dependant));
    OK(cudaStreamBeginCapture(config.stream, cudaStreamCaptureModeGlobal));
    for (int launch = 0; launch < 3; launch++) OK(cudaLaunchKernelEx(&config, dependant));
    OK(cudaStreamEndCapture(config.stream, &graph));
    OK(cudaGraphInstantiate(&instance, graph));
    for (int launch = 0; launch < 3; launch++) OK(cudaGraphLaunch(instance, config.stream));
    IS(cudaStreamSynchronize(config.stream), cudaSuccess);
}
