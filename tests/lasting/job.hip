// The soak's program. Its exit status is 3 after a wrong result, and 1 after an error.
//     job check|faults|ignores|hangs SEED ROUNDS
// Each value of BUILD gives other code.

#include <hip/hip_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#define OK(call) \
    if (hipError_t error = (call)) std::printf("%s\n", hipGetErrorName(error)), std::exit(1)
#define HOLDS(condition) \
    if (!(condition)) std::printf("WRONG at line %d\n", __LINE__), std::exit(3)

using Words = std::vector<unsigned>;

// The weights are large enough to be kept, and the inputs are not.
constexpr unsigned WEIGHTS = 16384, SETS_OF_WEIGHTS = 8, INPUTS = 1024;

__device__ unsigned launches = 40;

__host__ __device__ unsigned mix(const unsigned* weights, unsigned input, unsigned index) {
    return weights[input % WEIGHTS] * (input | 1) + index * BUILD;
}

__global__ void apply(const unsigned* weights, unsigned* values) {
    unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    values[index] = mix(weights, values[index], index);
    if (index == 0) launches++;
}

__global__ void greet(unsigned seed) { printf("the kernel of %u\n", seed); }
__global__ void put(unsigned* place) { *place = 1; }
__global__ void spin(volatile unsigned* gate) {
    while (*gate != 0) {}
}

static Words draw(std::mt19937& random, unsigned count) {
    Words words(count);
    for (unsigned& word : words) word = random();
    return words;
}

static Words read(const unsigned* from, unsigned count) {
    Words words(count);
    OK(hipMemcpy(words.data(), from, 4 * count, hipMemcpyDeviceToHost));
    return words;
}

int main(int argc, char** argv) {
    if (argc != 4) return 2;
    std::string scene = argv[1];
    unsigned seed = std::stoul(argv[2]), rounds = std::stoul(argv[3]);
    std::mt19937 random(seed), of_weights(seed % SETS_OF_WEIGHTS);
    Words weights = draw(of_weights, WEIGHTS);
    unsigned *gpu_weights, *gpu_values, counted;
    OK(hipMalloc(&gpu_weights, 4 * WEIGHTS));
    OK(hipMalloc(&gpu_values, 4 * INPUTS));
    OK(hipMemcpy(gpu_weights, weights.data(), 4 * WEIGHTS, hipMemcpyHostToDevice));
    for (unsigned round = 0; round < rounds; round++) {
        Words values = draw(random, INPUTS);
        OK(hipMemcpy(gpu_values, values.data(), 4 * INPUTS, hipMemcpyHostToDevice));
        for (int twice = 0; twice < 2; twice++) {
            apply<<<INPUTS / 64, 64>>>(gpu_weights, gpu_values);
            for (unsigned at = 0; at < INPUTS; at++) values[at] = mix(weights.data(), values[at], at);
        }
        HOLDS(read(gpu_values, INPUTS) == values);
        std::puts("right");
        std::fflush(stdout);
    }
    HOLDS(read(gpu_weights, WEIGHTS) == weights);
    OK(hipMemcpyFromSymbol(&counted, launches, 4));
    HOLDS(counted == 40 + 2 * rounds);
    if (scene == "check") greet<<<1, 1>>>(seed);
    if (scene == "hangs") spin<<<1, 1>>>(gpu_weights), std::puts("hanging"), std::fflush(stdout);
    if (scene == "faults" || scene == "ignores") put<<<1, 1>>>(reinterpret_cast<unsigned*>(64));
    if (scene != "ignores") OK(hipDeviceSynchronize());
}
