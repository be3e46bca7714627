// Kernels that print. It builds for both vendors, and says the same natively.
//
//   printing formats | order | flood LINES | assertion | stray | download | reader

#include <hip/hip_runtime.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <string>

__global__ void formats(int number, const char* nothing) {
    printf("plain, 100%%\n");
    printf("%d %i %u %x %#X %o %c|\n", -number, number, 4000000000u, 255, 255, 8, 'q');
    printf("%hd %ld %lld %llu %llx\n", (short)-3, -(1l << 40), -(1ll << 50), ~0ull, 1ull << 63);
    printf("%d %f %d %.2e %g %8.3f|%-8.1f|\n", 1, 1.5f, 2, 12345.678, 1e-5, 3.14159, 2.5);
    printf("%5d|%-5d|%05d|%+d|% d|%*d|\n", 42, 42, 42, 42, 42, 6, 42);
    printf("%s|%10s|%-10s|%.3s|%s|%d\n", "word", "right", "left", "abcdef", "", 7);
    printf("%s %d %s\n", "12345678", 9, "a string that is longer than what one packet of a lane holds");
    printf("%p %p\n", (void*)0x1234, nothing);
}

__global__ void say(int round) { printf("kernel %d\n", round); }

__global__ void flood(int lines) {
    int thread = blockIdx.x * blockDim.x + threadIdx.x;
    for (int line = thread; line < lines; line += gridDim.x * blockDim.x)
        printf("thread %d says %d, %s\n", thread, line, thread % 3 ? "briefly" : "at a somewhat greater length");
}

__global__ void insist(int ticket) {
    printf("before it\n");
    assert(ticket < 100);
}

__global__ void stray(int* nowhere) {
    printf("last words\n");
    *nowhere = 1;
}

// One process fills its pipe and then downloads much. The other reads that only after a download of its own.
void download(bool is_reader) {
    const size_t bytes = 24 << 20;
    void *gpu, *host;
    if (hipMalloc(&gpu, bytes) || hipHostMalloc(&host, bytes)) std::exit(1);
    if (is_reader) std::getchar();
    if (!is_reader) flood<<<4, 96>>>(4000);
    if (hipMemcpyAsync(host, gpu, bytes, hipMemcpyDeviceToHost, nullptr) || hipDeviceSynchronize()) std::exit(1);
    for (int byte; is_reader && (byte = std::getchar()) != EOF;) std::putchar(byte);
}

int main(int, char** arguments) {
    std::string what = arguments[1];
    if (what == "formats") formats<<<1, 1>>>(5, nullptr);
    if (what == "flood") flood<<<4, 96>>>(std::atoi(arguments[2]));
    if (what == "assertion") insist<<<1, 1>>>(500);
    if (what == "stray") stray<<<1, 1>>>((int*)16);
    if (what == "download" || what == "reader") download(what == "reader");
    // Enough that the later ones do not wait for their text to leave.
    for (int round = 0; what == "order" && round < 40; round++) {
        if (round == 20) flood<<<4, 96>>>(1500);
        say<<<1, 1>>>(round);
        if (hipStreamSynchronize(nullptr) == hipSuccess) std::printf("host %d\n", round);
    }
    std::printf("status %d\n", hipDeviceSynchronize());
}
