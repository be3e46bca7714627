// CUDA's work for `run.py`: reads the name of a step from each line, and prints its seconds. Its argument is
// a file from `arguments.py`.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <random>
#include <string>
#include <vector>

using Clock = std::chrono::steady_clock;

__global__ void count(unsigned *word) { ++*word; }

static void require(bool holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "%s failed: %s\n", what, cudaGetErrorString(cudaGetLastError()));
    exit(1);
}

static double since(Clock::time_point start) {
    return std::chrono::duration<double>(Clock::now() - start).count();
}

static unsigned launched;

static void read_count(unsigned *word) {
    unsigned seen = 0;
    cudaMemcpy(&seen, word, sizeof seen, cudaMemcpyDeviceToHost);
    require(seen == launched, "counting");
}

// The time of each launch of a run so long that the one wait at its end adds little.
static double long_run(unsigned *word) {
    auto start = Clock::now();
    unsigned before = launched;
    for (; since(start) < 0.3; launched++) count<<<1, 1>>>(word);
    read_count(word);
    return since(start) / (launched - before);
}

struct Recorded {
    cudaKernel_t kernel;
    std::vector<char> arguments;
};

// Each kernel that `arguments.py` names becomes one that takes as many bytes, and counts.
static std::vector<Recorded> read_launches(const char *path) {
    std::vector<Recorded> all;
    std::vector<size_t> numbers;
    std::string ptx = ".version 8.1\n.target sm_70\n.address_size 64\n", digits;
    std::ifstream file(path);
    for (size_t number, known = 0; file >> number >> digits; numbers.push_back(number)) {
        all.emplace_back();
        for (size_t at = 0; at < digits.size(); at += 2)
            all.back().arguments.push_back(std::stoi(digits.substr(at, 2), nullptr, 16));
        if (number < known) continue;
        ptx += ".visible .entry k" + std::to_string(known++) + "(.param .u64 word, .param .align 8 .b8 rest[" +
               std::to_string(digits.size() / 2) +
               "]) { .reg .u64 at; ld.param.u64 at, [word]; red.global.add.u32 [at], 1; ret; }\n";
    }
    cudaLibrary_t library;
    require(!all.empty() && !cudaLibraryLoadData(&library, ptx.c_str(), 0, 0, 0, 0, 0, 0), "loading");
    for (size_t at = 0; at < all.size(); at++) {
        std::string name = "k" + std::to_string(numbers[at]);
        require(!cudaLibraryGetKernel(&all[at].kernel, library, name.c_str()), "finding a kernel");
    }
    return all;
}

// The same with the arguments of real models.
static double model_run(unsigned *word, const char *path) {
    static std::vector<Recorded> all = read_launches(path);
    auto start = Clock::now();
    unsigned before = launched;
    for (; since(start) < 0.3; launched += all.size()) {
        for (Recorded &launch : all) {
            void *arguments[] = {&word, launch.arguments.data()};
            cudaLaunchKernel((const void *)launch.kernel, 1, 1, arguments, 0, 0);
        }
    }
    read_count(word);
    return since(start) / (launched - before);
}

// The median time of each launch of a short run: until it is enqueued, or until all are over.
static double launches(unsigned *word, unsigned run, bool until_over) {
    std::vector<double> times;
    for (auto first = Clock::now(); since(first) < 0.2;) {
        auto start = Clock::now();
        for (unsigned i = 0; i < run; i++) count<<<1, 1>>>(word);
        double enqueued = since(start);
        launched += run;
        read_count(word);
        times.push_back((until_over ? since(start) : enqueued) / run);
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

// Of 256 MiB of pageable memory. The bytes are random, since a peer may compress them.
static double copy(unsigned *word, void *there, bool up) {
    static std::vector<uint64_t> data, back;
    if (data.empty()) {
        data.resize(32 << 20);
        std::generate(data.begin(), data.end(), std::mt19937_64());
    }
    back.assign(data.size(), 1);
    auto start = Clock::now();
    cudaMemcpy(there, data.data(), data.size() * 8, cudaMemcpyHostToDevice);
    cudaMemcpy(back.data(), word, 4, cudaMemcpyDeviceToHost);
    double upload = since(start);
    if (up) return upload;
    start = Clock::now();
    cudaMemcpy(back.data(), there, data.size() * 8, cudaMemcpyDeviceToHost);
    double download = since(start);
    require(back == data, "copying");
    return download;
}

int main(int, char **argv) {
    unsigned *word;
    void *there;
    require(!cudaMalloc(&word, 4) && !cudaMemset(word, 0, 4) && !cudaMalloc(&there, 256 << 20),
            "allocating");
    for (std::string name; std::getline(std::cin, name);) {
        double seconds = name == "upload"         ? copy(word, there, true)
                         : name == "download"     ? copy(word, there, false)
                         : name == "launch-read"  ? launches(word, 1, true)
                         : name == "launch-alone" ? launches(word, 500, false)
                         : name == "launch-run"   ? long_run(word)
                         : name == "launch-model" ? model_run(word, argv[1])
                                                  : -1;
        require(seconds > 0 && !cudaGetLastError(), name.c_str());
        std::cout << seconds << std::endl;
    }
}
