// What mapped host memory adds to a launch and a wait. Run it natively or under `evenbeat run`.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

using Clock = std::chrono::steady_clock;

enum Writer { NOBODY, KERNEL, HOST };

// Adds one to `*to`, or `*from` if that is given.
__global__ void add(unsigned *to, const unsigned *from) { *to += from ? *from : 1; }

static void require(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s failed: %s\n", what, cudaGetErrorString(cudaGetLastError()));
    exit(1);
}

static double since(Clock::time_point start) {
    return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// Adds the milliseconds of some rounds. Each changes a word in another page, if there is one.
static void measure(unsigned *on_gpu, unsigned *mapped, size_t words, Writer writer,
                    std::vector<double> &times) {
    unsigned sum = 0, found;
    // The first launch finds all that the host has written so far.
    add<<<1, 1>>>(on_gpu, nullptr);
    require(!cudaMemset(on_gpu, 0, 4) && !cudaDeviceSynchronize(), "clearing");
    auto first = Clock::now();
    for (size_t round = 0; since(first) < 250; round++) {
        unsigned *word = mapped + round * 1031 * 257 % std::max(words, size_t(1));
        unsigned before = writer == NOBODY ? 0 : *word;
        auto start = Clock::now();
        if (writer == HOST) ++*word;
        add<<<1, 1>>>(writer == KERNEL ? word : on_gpu, writer == HOST ? word : nullptr);
        require(!cudaDeviceSynchronize(), "waiting");
        times.push_back(since(start));
        require(writer == NOBODY || *word == before + 1, "changing a word");
        sum += writer == KERNEL ? 0 : before + 1;
    }
    require(!cudaMemcpy(&found, on_gpu, 4, cudaMemcpyDeviceToHost) && found == sum, "summing");
}

int main() {
    const size_t sizes[] = {0, 4 << 10, 1 << 30};
    std::vector<double> times[3][3];
    unsigned *on_gpu, *mapped = nullptr;
    require(!cudaMalloc(&on_gpu, 4), "allocating");
    for (int turn = 0; turn < 3; turn++) {
        for (int size = 0; size < 3; size++) {
            if (size) require(!cudaHostAlloc(&mapped, sizes[size], cudaHostAllocMapped), "mapping");
            if (size) memset(mapped, 0, sizes[size]);
            for (int writer = NOBODY; writer <= (size ? HOST : NOBODY); writer++)
                measure(on_gpu, mapped, sizes[size] / 4, Writer(writer), times[size][writer]);
            if (size) require(!cudaFreeHost(mapped), "freeing");
        }
    }
    puts("median ms: bytes mapped, no change, a word by the kernel, a word by the host");
    for (int size = 0; size < 3; size++) {
        printf("%10zu", sizes[size]);
        for (std::vector<double> &each : times[size]) {
            std::sort(each.begin(), each.end());
            if (!each.empty()) printf(" %8.3f", each[each.size() / 2]);
        }
        puts("");
    }
}
