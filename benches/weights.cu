// For `start.py`: uploads 4 GB as tensors of 16 MB, no two pieces alike, and prints once the GPU has summed them.
#include <cstdio>
#include <numeric>
#include <vector>

using Word = unsigned long long;

__global__ void add_up(const Word *words, size_t count, Word *sum) {
    Word own = 0;
    for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x)
        own += words[at];
    atomicAdd(sum, own);
}

int main() {
    const size_t each = 2'000'000, count = 250 * each;
    std::vector<Word> tensor(each);
    Word *words, sum = 0;
    if (cudaMalloc(&words, (count + 1) * sizeof(Word))) return 1;
    for (size_t at = 0; at < count; at += each) {
        std::iota(tensor.begin(), tensor.end(), at);
        cudaMemcpy(words + at, tensor.data(), each * sizeof(Word), cudaMemcpyHostToDevice);
    }
    cudaMemset(words + count, 0, sizeof sum);
    add_up<<<100, 256>>>(words, count, words + count);
    cudaMemcpy(&sum, words + count, sizeof sum, cudaMemcpyDeviceToHost);
    if (sum != count / 2 * (count - 1)) return 1;
    printf("%llu\n", sum);
}
