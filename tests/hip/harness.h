// What the cases of calls.hip share. Every check prints what it found, so that two runtimes can be
// compared line by line, and a wrong one makes the program fail.

#include <hip/hip_ext.h>
#include <hip/hip_runtime.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

struct Case {
    std::string name;
    void (*run)();
    bool portable;
};

static std::vector<Case> cases;
static std::atomic<int> failures;

#define DEFINE_CASE(name, portable)                                                     \
    static void name();                                                                 \
    static const bool name##_listed = (cases.push_back({#name, name, portable}), true); \
    static void name()

// Holds under AMD's runtime too.
#define CASE(name) DEFINE_CASE(name, true)
// Holds only in a session.
#define SESSION_CASE(name) DEFINE_CASE(name, false)

// Holds on a real GPU too, but asks too much of the one that is simulated under AMD's runtime.
#define GPU_CASE(name) DEFINE_CASE(name, BY_VENDOR(false, true))

// These cases are also built with nvcc, where some answers differ and some questions cannot be put.
#ifdef __NVCC__
#define BY_VENDOR(amd, nvidia) (nvidia)
#define AMD_ONLY(...)
#else
#define BY_VENDOR(amd, nvidia) (amd)
#define AMD_ONLY(...) __VA_ARGS__
#endif

static void report(const char* what, long long found, long long wanted, bool quiet) {
    if (found != wanted) {
        failures++;
        std::printf("%s: %lld, WRONG: wanted %lld\n", what, found, wanted);
    } else if (!quiet) {
        std::printf("%s: %lld\n", what, found);
    }
}

#define OK(call) report(#call, call, hipSuccess, true)
#define IS(value, wanted) report(#value, (long long)(value), (long long)(wanted), false)
#define HOLDS(condition) IS(bool(condition), true)

using Ints = std::vector<int>;

static Ints counting(size_t count, int first = 0) {
    Ints values(count);
    std::iota(values.begin(), values.end(), first);
    return values;
}

// Integers on the GPU.
struct Gpu {
    int* data = nullptr;
    size_t count;

    explicit Gpu(const Ints& values) : count(values.size()) {
        OK(hipMalloc(&data, bytes()));
        OK(hipMemcpy(data, values.data(), bytes(), hipMemcpyHostToDevice));
    }
    Gpu(const Gpu&) = delete;
    ~Gpu() { OK(hipFree(data)); }

    size_t bytes() const { return count * sizeof(int); }

    Ints read(hipStream_t stream = nullptr) const {
        Ints values(count);
        OK(hipMemcpyWithStream(values.data(), data, bytes(), hipMemcpyDeviceToHost, stream));
        return values;
    }
};

struct Stream {
    hipStream_t handle;

    explicit Stream(unsigned flags = hipStreamDefault) {
        OK(hipStreamCreateWithFlags(&handle, flags));
    }
    Stream(const Stream&) = delete;
    ~Stream() { OK(hipStreamDestroy(handle)); }
    operator hipStream_t() const { return handle; }
};

// Holds a stream until it is opened, so that order is tested with no race against the clock.
struct Gate {
    std::atomic<bool> opened{false}, passed{false};

    explicit Gate(hipStream_t stream) {
        auto hold = [](hipStream_t, hipError_t, void* data) {
            auto gate = static_cast<Gate*>(data);
            while (!gate->opened) std::this_thread::sleep_for(std::chrono::milliseconds(1));
            gate->passed = true;
        };
        OK(hipStreamAddCallback(stream, hold, this, 0));
    }
    ~Gate() {
        open();
        OK(hipDeviceSynchronize());
    }

    void open() { opened = true; }

    // For a call that must block: a call that wrongly did not would find the gate not yet passed.
    std::thread open_soon() {
        return std::thread([this] {
            std::this_thread::sleep_for(std::chrono::milliseconds(100));
            open();
        });
    }
};

__global__ void scale_add(int* values, int count, int factor, int addend) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) values[i] = values[i] * factor + addend;
}

// Appends a decimal digit to each value, which leaves a record of the order of launches.
static void append(int* values, int count, int digit, hipStream_t stream = nullptr) {
    scale_add<<<(count + 63) / 64, 64, 0, stream>>>(values, count, 10, digit);
    OK(hipGetLastError());
}
