// An ordinary HIP program, which uploads as many bytes as it is told and says so.
#include <hip/hip_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

int main(int, char **argv) {
    std::vector<char> bytes(std::atoi(argv[1]));
    void *buffer;
    std::printf("uploading\n");
    std::fprintf(stderr, "uploading\n");
    return hipMalloc(&buffer, bytes.size()) ||
           hipMemcpy(buffer, bytes.data(), bytes.size(), hipMemcpyHostToDevice) ||
           hipDeviceSynchronize();
}
