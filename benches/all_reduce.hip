// All-reduce's speed, as a share of the rate of plain copies between the same GPUs in the same run.
//     all_reduce [MEBIBYTES]
// tests/collectives/on-gpu.sh builds and runs it.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "../tests/collectives/nccl.h"

#define OK(call) (int(call) == 0 ? void() : (std::printf("%s failed\n", #call), std::exit(1)))

struct Rank {
    float *values, *received;
    hipStream_t stream;
};

// The median of three times.
template <class Work> static double seconds(int gpus, Work work) {
    double times[3];
    for (double& time : times) {
        auto start = std::chrono::steady_clock::now();
        work();
        for (int gpu = 0; gpu < gpus; gpu++) OK(hipSetDevice(gpu)), OK(hipDeviceSynchronize());
        time = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    std::sort(times, times + 3);
    return times[1];
}

int main(int count, char** arguments) {
    size_t bytes = size_t(count > 1 ? std::atoi(arguments[1]) : 256) << 20;
    int gpus;
    OK(hipGetDeviceCount(&gpus));
    if (gpus < 2) return std::puts("this needs two GPUs or more"), 1;
    std::vector<ncclComm_t> comms(gpus);
    std::vector<Rank> ranks(gpus);
    OK(ncclCommInitAll(comms.data(), gpus, nullptr));
    for (int gpu = 0; gpu < gpus; gpu++) {
        OK(hipSetDevice(gpu));
        OK(hipMalloc(&ranks[gpu].values, bytes));
        OK(hipMalloc(&ranks[gpu].received, bytes));
        OK(hipMemset(ranks[gpu].values, 0, bytes));
        OK(hipStreamCreateWithFlags(&ranks[gpu].stream, hipStreamNonBlocking));
        OK(hipDeviceSynchronize());
    }

    // The lane gives each pair of GPUs an equal share, and an all-reduce sends this much over each.
    size_t between = 2 * bytes / gpus;
    auto send = [&](int from, int to) {
        OK(hipMemcpyPeerAsync(ranks[to].received, to, ranks[from].values, from, between, ranks[from].stream));
    };
    double copy = seconds(gpus, [&] { send(0, 1); });
    double exchange = seconds(gpus, [&] { send(0, 1), send(1, 0); });
    std::printf("copy between two of %d GPUs: %.0f MB/s, and %.0f MB/s each way at once\n", gpus,
                between / copy / 1e6, between / exchange / 1e6);

    for (size_t size : {size_t(4), bytes / 16, bytes}) {
        double time = seconds(gpus, [&] {
            OK(ncclGroupStart());
            for (int gpu = 0; gpu < gpus; gpu++) {
                float* values = ranks[gpu].values;
                OK(ncclAllReduce(values, values, size / 4, ncclFloat32, ncclSum, comms[gpu], ranks[gpu].stream));
            }
            OK(ncclGroupEnd());
        });
        double scale = 100.0 * size / bytes / time;
        std::printf("all-reduce of %zu bytes: %.2f ms, %.0f%% and %.0f%% of those rates\n", size, 1e3 * time,
                    copy * scale, exchange * scale);
    }
}
