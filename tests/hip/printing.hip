// Kernels that print. It builds for both vendors, and says the same natively.
//
//   printing formats | counts [paused] | order | flood LINES | assertion | trap | stray [LINES] | beside COMMAND
//            | rounds NUMBER | deep | download | reader

#include <hip/hip_runtime.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <unistd.h>

#ifdef __NVCC__
#define TRAP "trap;"
#else
#define TRAP "s_trap 2"
#endif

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

__global__ void trap() { asm volatile(TRAP); }

__global__ void stray(int* nowhere, int lines) {
    for (int line = 0; line < lines; line++) printf("a line among many, number %d\n", line);
    printf("last words\n");
    *nowhere = 1;
}

// NVIDIA's driver holds the first launch of this until the GPU is empty, to give each thread more stack.
__global__ void deep(int at) {
    volatile int words[2048];
    words[at] = at;
    printf("deep %d\n", words[at]);
}

// HIP's returns the characters, and CUDA's the arguments.
__global__ void counts(int* returned) {
    returned[0] = printf("%5d|%-3s|%g|%%|%#x|%s\n", -7, "word", 0.25, 255, "a string that is longer than what one packet holds");
    returned[1] = printf("%.1f\n", 9.96);
}

__global__ void hold(volatile int* gate) {
    while (!*gate) {}
    printf("held\n");
}

// Relays a command's output, while a kernel that can print is on the GPU. No module loads beside that, so the
// command first loads its own, says so, and waits for its input.
void beside(const char* command) {
    int *gate, open = 0, input[2];
    hipStream_t holder, opener;
    if (hipMalloc(&gate, sizeof open) || hipMemcpy(gate, &open, sizeof open, hipMemcpyHostToDevice)) std::exit(1);
    if (hipStreamCreate(&holder) || hipStreamCreate(&opener) || pipe(input) || dup2(input[0], 0)) std::exit(1);
    FILE* output = popen(command, "r");
    char line[200];
    if (!std::fgets(line, sizeof line, output)) std::exit(1);
    hold<<<1, 1, 0, holder>>>(gate);
    if (write(input[1], "\n", 1) != 1) std::exit(1);
    while (std::fgets(line, sizeof line, output)) std::printf("inner: %s", line);
    open = 1;
    if (pclose(output) || hipMemcpyAsync(gate, &open, sizeof open, hipMemcpyHostToDevice, opener)) std::exit(1);
    if (hipDeviceSynchronize()) std::exit(1);
}

// Says a number 200 times, from two streams and from a graph.
void rounds(int number) {
    hipStream_t streams[2];
    hipGraph_t graph;
    hipGraphExec_t instance;
    if (hipStreamCreate(streams) || hipStreamCreate(streams + 1)) std::exit(1);
    if (hipStreamBeginCapture(streams[0], hipStreamCaptureModeGlobal)) std::exit(1);
    for (int node = 0; node < 3; node++) say<<<1, 1, 0, streams[0]>>>(number);
    if (hipStreamEndCapture(streams[0], &graph) || hipGraphInstantiate(&instance, graph, nullptr, nullptr, 0)) std::exit(1);
    for (int round = 0; round < 40; round++) {
        for (hipStream_t stream : streams) say<<<1, 1, 0, stream>>>(number);
        if (hipGraphLaunch(instance, streams[round % 2])) std::exit(1);
    }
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

int main(int count, char** arguments) {
    std::string what = arguments[1];
    if (what == "formats") formats<<<1, 1>>>(5, nullptr);
    if (what == "flood") flood<<<4, 96>>>(std::atoi(arguments[2]));
    if (what == "assertion") insist<<<1, 1>>>(500);
    if (what == "stray") stray<<<1, 1>>>((int*)16, count > 2 ? std::atoi(arguments[2]) : 0);
    if (what == "deep") say<<<1, 1>>>(0), deep<<<1, 1>>>(7);
    if (what == "trap") trap<<<1, 1>>>();
    if (what == "beside") beside(arguments[2]);
    if (what == "rounds") rounds(std::atoi(arguments[2]));
    if (what == "counts") {
        int returned[2], *on_gpu;
        hipFuncAttributes attributes;
        if (hipMalloc(&on_gpu, sizeof returned) || hipFuncGetAttributes(&attributes, (const void*)counts)) return 1;
        if (count > 2) std::puts("loaded"), std::fflush(stdout), std::getchar();
        counts<<<1, 1>>>(on_gpu);
        if (hipMemcpy(returned, on_gpu, sizeof returned, hipMemcpyDeviceToHost)) return 1;
        std::printf("returned %d %d\n", returned[0], returned[1]);
    }
    if (what == "download" || what == "reader") download(what == "reader");
    for (int round = 0; what == "order" && round < 40; round++) {
        if (round == 20) flood<<<4, 96>>>(1500);
        say<<<1, 1>>>(round);
        if (hipStreamSynchronize(nullptr) == hipSuccess) std::printf("host %d\n", round);
    }
    std::printf("status %d\n", hipDeviceSynchronize());
}
