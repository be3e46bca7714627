// Every check prints what it found, so that a run can be compared with one on NVIDIA's own driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <numeric>
#include <string>
#include <vector>

static std::map<std::string, void (*)()> cases;
static int failures;

#define CASE(name)                                                \
    static void name();                                           \
    static const bool name##_listed = (cases[#name] = name, true); \
    static void name()

static void report(const char* what, long long found, long long wanted, bool quiet) {
    failures += found != wanted;
    if (found != wanted) std::printf("%s: %lld, WRONG: wanted %lld\n", what, found, wanted);
    else if (!quiet) std::printf("%s: %lld\n", what, found);
}

#define OK(call) report(#call, call, 0, true)
#define IS(value, wanted) report(#value, (long long)(value), (long long)(wanted), false)
#define HOLDS(condition) IS(bool(condition), true)

using Ints = std::vector<int>;

static Ints counting(size_t count) {
    Ints values(count);
    std::iota(values.begin(), values.end(), 0);
    return values;
}

static int* upload(const Ints& values) {
    int* data = nullptr;
    OK(cudaMalloc(&data, values.size() * 4));
    OK(cudaMemcpy(data, values.data(), values.size() * 4, cudaMemcpyHostToDevice));
    return data;
}

static Ints download(const void* data, size_t count) {
    Ints values(count);
    OK(cudaMemcpy(values.data(), data, count * 4, cudaMemcpyDeviceToHost));
    return values;
}

// Runs the cases that are named, or lists them all.
int main(int count, char** names) {
    std::setvbuf(stdout, nullptr, _IOLBF, 0);
    for (auto& each : cases)
        if (count == 1) std::puts(each.first.c_str());
    for (int at = 1; at < count; at++) cases.at(names[at])();
    return failures != 0;
}
