// Arrays, textures and surfaces on AMD's GPUs. It runs every case, if the GPU has texture units.

#include "harness.h"

using Floats = std::vector<float>;

constexpr int W = 37, H = 5, D = 3;
constexpr auto UP = hipMemcpyHostToDevice, DOWN = hipMemcpyDeviceToHost;

// An array that holds these elements.
template <class T>
struct Array {
    hipArray_t handle = nullptr;
    hipExtent size;

    Array(std::vector<T> values, hipExtent size, unsigned flags = 0) : size(size) {
        hipChannelFormatDesc format = hipCreateChannelDesc<T>();
        OK(hipMalloc3DArray(&handle, &format, size, flags));
        hipMemcpy3DParms copy = whole();
        copy.srcPtr = rows(values), copy.dstArray = handle, copy.kind = UP;
        OK(hipMemcpy3D(&copy));
    }
    ~Array() { OK(hipFreeArray(handle)); }

    hipMemcpy3DParms whole() const {
        hipMemcpy3DParms copy{};
        copy.extent = {size.width, std::max<size_t>(size.height, 1), std::max<size_t>(size.depth, 1)};
        return copy;
    }
    hipPitchedPtr rows(std::vector<T>& values) const {
        return {values.data(), size.width * sizeof(T), size.width, whole().extent.height};
    }
    std::vector<T> read() const {
        hipMemcpy3DParms copy = whole();
        std::vector<T> values(copy.extent.width * copy.extent.height * copy.extent.depth);
        copy.dstPtr = rows(values), copy.srcArray = handle, copy.kind = DOWN;
        OK(hipMemcpy3D(&copy));
        return values;
    }
    hipResourceDesc resource() const {
        hipResourceDesc it{hipResourceTypeArray};
        it.res.array.array = handle;
        return it;
    }
};

struct Texture {
    hipTextureObject_t handle = nullptr;

    Texture(hipResourceDesc resource, hipTextureDesc sampler = {}) {
        OK(hipCreateTextureObject(&handle, &resource, &sampler, nullptr));
    }
    ~Texture() { OK(hipDestroyTextureObject(handle)); }
};

template <class F>
__global__ void each(F f, int* out) {
    out[threadIdx.x] = f(threadIdx.x);
}

// What a function gives in each of so many threads.
template <class F>
static Ints gives(int threads, F f) {
    Gpu out{Ints(threads)};
    each<<<1, threads>>>(f, out.data);
    return out.read();
}

#define GIVES(threads, value) gives(threads, [=] __device__(int i) { return int(value); })

static Floats floats(int count) {
    Ints values = counting(count);
    return {values.begin(), values.end()};
}

static hipTextureDesc sampler(hipTextureAddressMode mode, bool normalised, bool linear = false) {
    hipTextureDesc it{{mode, mode, mode}, linear ? hipFilterModeLinear : hipFilterModePoint};
    it.normalizedCoords = normalised;
    return it;
}

static void arrays_keep_their_bytes() {
    Array<int> plane(counting(W * H), {W, H, 0}), other(Ints(W * H), {W, H, 0});
    Ints wanted(W * H), got(W * H);
    OK(hipMemcpy2DFromArray(got.data(), 8, plane.handle, 12, 2, 8, 2, DOWN));
    HOLDS(Ints(&got[0], &got[5]) == (Ints{2 * W + 3, 2 * W + 4, 3 * W + 3, 3 * W + 4, 0}));
    OK(hipMemcpyToArray(other.handle, 4 * 30, 1, counting(90, 1).data(), 4 * 90, UP));
    std::iota(&wanted[W + 30], &wanted[W + 120], 1);
    HOLDS(other.read() == wanted);
    IS(hipMemcpyToArray(other.handle, 4, 0, got.data(), 4 * W * H, UP), hipErrorInvalidValue);
    IS(hipMemcpy2DToArray(other.handle, 4, 0, got.data(), 4 * W, 4 * W, 1, UP), hipErrorInvalidValue);

    hipArray_t array;
    hipChannelFormatDesc three{8, 8, 8, 0, hipChannelFormatKindSigned}, one = hipCreateChannelDesc<int>();
    IS(hipMallocArray(&array, &three, 4, 4), hipErrorInvalidValue);
    IS(hipMallocArray(&array, &one, 16385, 1), hipErrorInvalidValue);
    OK(hipMallocArray(&array, &one, 16384, 1));
    unsigned type = 0;
    OK(hipPointerGetAttribute(&type, HIP_POINTER_ATTRIBUTE_MEMORY_TYPE, array));
    IS(type, hipMemoryTypeArray);
    OK(hipFreeArray(array));
    IS(hipFreeArray(array), hipErrorContextIsDestroyed);
}

static void textures_have_every_geometry() {
    Array<float> row(floats(W), {W, 0, 0}), plane(floats(W * H), {W, H, 0}), volume(floats(W * H * D), {W, H, D});
    Array<float> rows(floats(W * D), {W, 0, D}, hipArrayLayered);
    Array<float> planes(floats(W * H * D), {W, H, D}, hipArrayLayered);
    Texture all[] = {row.resource(), plane.resource(), volume.resource(), rows.resource(), planes.resource()};
    auto a = all[0].handle, b = all[1].handle, c = all[2].handle, d = all[3].handle, e = all[4].handle;
    HOLDS(GIVES(W, tex1D<float>(a, i + .5f)) == counting(W));
    HOLDS(GIVES(W * H, tex2D<float>(b, i % W, i / W)) == counting(W * H));
    HOLDS(GIVES(W * H * D, tex3D<float>(c, i % W, i / W % H, i / W / H)) == counting(W * H * D));
    HOLDS(GIVES(W * D, tex1DLayered<float>(d, i % W, i / W)) == counting(W * D));
    HOLDS(GIVES(W * H * D, tex2DLayered<float>(e, i % W, i / W % H, i / W / H)) == counting(W * H * D));
}

static void textures_filter_and_fold_their_coordinates() {
    Array<float> row({10, 20, 30, 40}, {4, 0, 0}), plane({0, 16, 32, 48}, {2, 2, 0});
    auto around = [&](hipTextureAddressMode mode) {
        Texture texture(row.resource(), sampler(mode, true));
        auto it = texture.handle;
        return GIVES(8, tex1D<float>(it, (i - 1.5f) / 4));
    };
    HOLDS(around(hipAddressModeWrap) == (Ints{30, 40, 10, 20, 30, 40, 10, 20}));
    HOLDS(around(hipAddressModeMirror) == (Ints{20, 10, 10, 20, 30, 40, 40, 30}));
    HOLDS(around(hipAddressModeClamp) == (Ints{10, 10, 10, 20, 30, 40, 40, 40}));
    HOLDS(around(hipAddressModeBorder) == (Ints{0, 0, 10, 20, 30, 40, 0, 0}));
    Texture smooth(plane.resource(), sampler(hipAddressModeClamp, false, true));
    auto it = smooth.handle;
    HOLDS(GIVES(5, tex2D<float>(it, .5f + i / 4.f, 1)) == (Ints{16, 20, 24, 28, 32}));
}

static void textures_convert_their_elements() {
    hipTextureDesc fractions{};
    fractions.readMode = hipReadModeNormalizedFloat;
    Array<ushort4> colours({make_ushort4(0, 13107, 65535, 26214)}, {1, 0, 0});
    Array<short2> pairs({make_short2(-32768, 32767), make_short2(-5, 6)}, {2, 0, 0});
    Texture all[] = {{colours.resource(), fractions}, {pairs.resource(), fractions}, pairs.resource()};
    auto a = all[0].handle, b = all[1].handle, c = all[2].handle;
    HOLDS(GIVES(1, 1000 * tex1D<float4>(a, 0).y + 10 * tex1D<float4>(a, 0).w + .5f) == Ints{204});
    HOLDS(GIVES(1, 10 * tex1D<float2>(b, 0).x + tex1D<float2>(b, 0).y) == Ints{-9});
    HOLDS(GIVES(1, tex1D<short2>(c, 1).x * tex1D<short2>(c, 1).y) == Ints{-30});
}

static void textures_read_linear_memory() {
    Gpu memory(counting(192, 1));
    hipResourceDesc linear{hipResourceTypeLinear}, pitched{hipResourceTypePitch2D};
    linear.res.linear = {memory.data, hipCreateChannelDesc<int>(), 12};
    pitched.res.pitch2D = {memory.data, hipCreateChannelDesc<int>(), 3, 2, 512};
    Texture all[] = {linear, pitched};
    auto a = all[0].handle, b = all[1].handle;
    HOLDS(GIVES(5, tex1Dfetch<int>(a, i - 1)) == (Ints{0, 1, 2, 3, 0}));
    HOLDS(GIVES(4, tex2D<int>(b, i, 1)) == (Ints{129, 130, 131, 131}));

    hipResourceDesc back;
    OK(hipGetTextureObjectResourceDesc(&back, b));
    IS(back.res.pitch2D.pitchInBytes, 512);
    hipTextureDesc plain{};
    pitched.res.pitch2D.height = 3;
    IS(hipCreateTextureObject(&a, &pitched, &plain, nullptr), hipErrorInvalidValue);
    linear.res.linear.devPtr = memory.data + 1;
    IS(hipCreateTextureObject(&a, &linear, &plain, nullptr), hipErrorInvalidValue);
}

texture<float, 2, hipReadModeElementType> bound;

__global__ void read_bound(int* out) { out[threadIdx.x] = tex2D(bound, threadIdx.x, 1); }

static void a_reference_is_bound_to_one_array_after_another() {
    Array<float> wide(floats(8), {4, 2, 0}), narrow(floats(4), {2, 2, 0});
    Gpu out{Ints(3)};
    for (auto [array, wanted] : {std::pair(wide.handle, Ints{4, 5, 6}), {narrow.handle, {2, 3, 3}}}) {
        OK(hipBindTextureToArray(&bound, array, &bound.channelDesc));
        read_bound<<<1, 3>>>(out.data);
        HOLDS(out.read() == wanted);
    }
    OK(hipUnbindTexture(&bound));
}

__global__ void twice(hipSurfaceObject_t surface) {
    float value;
    surf2Dread(&value, surface, 4 * threadIdx.x, threadIdx.y);
    surf2Dwrite(2 * value, surface, 4 * threadIdx.x, threadIdx.y);
}

static void a_kernel_writes_a_surface_and_not_beyond_it() {
    Array<float> plane(floats(W * H), {W, H, 0}, hipArraySurfaceLoadStore);
    hipResourceDesc resource = plane.resource();
    hipSurfaceObject_t surface;
    OK(hipCreateSurfaceObject(&surface, &resource));
    twice<<<1, dim3(100, H + 1)>>>(surface);
    Floats wanted = floats(W * H);
    for (float& it : wanted) it *= 2;
    HOLDS(plane.read() == wanted);
    OK(hipDestroySurfaceObject(surface));
}

int main() {
    int has_images = -1;
    OK(hipDeviceGetAttribute(&has_images, hipDeviceAttributeImageSupport, 0));
    if (has_images) {
        arrays_keep_their_bytes();
        textures_have_every_geometry();
        textures_filter_and_fold_their_coordinates();
        textures_convert_their_elements();
        textures_read_linear_memory();
        a_reference_is_bound_to_one_array_after_another();
        a_kernel_writes_a_surface_and_not_beyond_it();
    } else {
        hipArray_t array;
        hipChannelFormatDesc format = hipCreateChannelDesc<int>();
        IS(hipMallocArray(&array, &format, 4, 4), hipErrorNotSupported);
    }
    return failures != 0;
}
