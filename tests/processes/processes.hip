// Processes that fork, fault, poll and die beside each other. `check.sh` runs each scene in a session.
//     processes SCENE

#include <hip/hip_runtime.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

#define HOLDS(condition) \
    ((condition) ? void() : (std::fprintf(stderr, "WRONG at line %d\n", __LINE__), _exit(3)))
#define OK(call) HOLDS((call) == hipSuccess)

struct __attribute__((packed)) Packed {
    char before;
    int* place;
};

__global__ void put(int* place, int value) { *place = value; }
__global__ void put_checked(int* place, int value) {
    assert(value < 100);
    *place = value;
}
__global__ void put_packed(Packed packed) { *packed.place = 99; }
__global__ void put_through(int** table) { *table[1] = 99; }
__global__ void add_one(int* values) { values[blockIdx.x * blockDim.x + threadIdx.x]++; }
// Says in the second word that it runs, and ends once the first is set.
__global__ void poll_gate(volatile int* gate) {
    gate[1] = 1;
    __threadfence_system();
    while (!gate[0]) {}
}

#ifdef WITH_VARIABLE
__device__ int counter = 40;
__global__ void count(int* out) { *out = ++counter; }
#endif

static int* const NOWHERE = reinterpret_cast<int*>(64);
static char* self;

template <class T> static T* on_gpu(const std::vector<T>& values) {
    T* data;
    OK(hipMalloc(&data, values.size() * sizeof(T)));
    OK(hipMemcpy(data, values.data(), values.size() * sizeof(T), hipMemcpyHostToDevice));
    return data;
}

static hipStream_t new_stream() {
    hipStream_t stream;
    OK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
    return stream;
}

static int value_at(int* place, hipStream_t stream = nullptr) {
    int value;
    OK(hipMemcpyWithStream(&value, place, sizeof value, hipMemcpyDeviceToHost, stream));
    return value;
}

static pid_t start(const char* scene) {
    pid_t child = fork();
    if (child == 0) execl(self, self, scene, nullptr), _exit(4);
    return child;
}

static int status_of(pid_t child) {
    int status = -1;
    waitpid(child, &status, 0);
    return status;
}

static void run(const char* scene) { HOLDS(status_of(start(scene)) == 0); }

// Returns once `evenbeat run` has said some words.
static void await_words(const char* words) {
    for (;; usleep(20000)) {
        std::stringstream said;
        said << std::ifstream(std::getenv("SAID")).rdbuf();
        if (said.str().find(words) != std::string::npos) return;
    }
}

// Leaves no allocation behind.
static void work() {
    std::vector<int> values(1 << 14), back(values.size());
    std::iota(values.begin(), values.end(), 1);
    int* data = on_gpu(values);
    add_one<<<values.size() / 64, 64>>>(data);
    OK(hipMemcpy(back.data(), data, back.size() * sizeof(int), hipMemcpyDeviceToHost));
    for (int& value : values) value++;
    HOLDS(back == values);
    OK(hipFree(data));
}

// Returns its gate once it runs.
static int* start_polling(hipStream_t other) {
    int* gate = on_gpu<int>({0, 0});
    poll_gate<<<1, 1, 0, new_stream()>>>(gate);
    while (!value_at(gate + 1, other)) {}
    return gate;
}

static void poll_beside_a_load(void (*open)(int*, hipStream_t)) {
    hipStream_t other = new_stream();
    int* gate = start_polling(other);
    pid_t second = start("works");
    await_words("waiting to load a module");
    open(gate, other);
    OK(hipDeviceSynchronize());
    HOLDS(status_of(second) == 0);
}

// The child's work must fail, and leave the parent's memory and GPU as they were.
static void fork_and(void (*misuse)(int*)) {
    int* parents = on_gpu(std::vector<int>(1 << 14, 11)) + 100;
    pid_t child = fork();
    if (child == 0) misuse(parents), _exit(hipDeviceSynchronize() == hipSuccess);
    HOLDS(status_of(child) == 0 && value_at(parents) == 11);
    work();
}

#include "sharing.h"

static const std::map<std::string, std::function<void()>> scenes = {
    {"works", work},
    {"faults", [] { put<<<1, 1>>>(NOWHERE, 1), HOLDS(hipDeviceSynchronize() != hipSuccess); }},
    {"asserts", [] {
        put_checked<<<1, 1>>>(on_gpu<int>({0}), 500);
        HOLDS(hipDeviceSynchronize() == hipErrorAssert && hipDeviceSynchronize() == hipErrorAssert);
    }},
    {"never_looks", [] { put<<<1, 1>>>(NOWHERE, 1); }},
    {"leaves_at_once", [] { put<<<1, 1>>>(NOWHERE, 1), _exit(0); }},
    {"faults_last", [] {
        int* data = on_gpu<int>({0});
        for (int i = 0; i < 3000; i++) put<<<1, 1>>>(data, i);
        put<<<1, 1>>>(NOWHERE, 1);
    }},
    {"faults_and_fails", [] { put<<<1, 1>>>(NOWHERE, 1), std::exit(7); }},
    {"faults_and_execs", [] { put<<<1, 1>>>(NOWHERE, 1), execlp("true", "true", nullptr); }},
    {"execs_and_faults", [] { work(), execl(self, self, "never_looks", nullptr); }},
    {"only_launches", [] { put<<<1, 1>>>(on_gpu<int>({0}), 1); }},
    {"outstays", [] { await_words("reached its length"); }},
    {"leaves_a_kernel", [] { start_polling(new_stream()), _exit(0); }},
    {"is_killed", [] { start_polling(new_stream()), raise(SIGKILL); }},

    {"after_faults", [] {
        for (const char* scene : {"faults", "works", "never_looks", "works", "leaves_at_once", "works"})
            run(scene);
    }},
    {"after_a_kill", [] { HOLDS(status_of(start("is_killed")) == SIGKILL), run("works"); }},
    {"after_a_kill_beside_memory", [] {
        int* data = on_gpu<int>({5});
        HOLDS(value_at(data) == 5 && status_of(start("is_killed")) == SIGKILL);
        run("works");
    }},
    {"lost_nothing", [] { work(), run("faults"), work(); }},
    {"frees_what_it_lost", [] {
        int* data = on_gpu<int>({5});
        HOLDS(value_at(data) == 5);
        run("faults");
        OK(hipFree(data));
        work();
    }},
    {"leaves_what_it_lost", [] {
        int* data = on_gpu<int>({0});
        put_checked<<<1, 1>>>(data, 5);
        HOLDS(value_at(data) == 5);
        run("asserts");
        work();
    }},
    {"reaches_what_it_lost", [] {
        int* data = on_gpu<int>({5});
        HOLDS(value_at(data) == 5);
        run("faults");
        put_through<<<1, 1>>>(on_gpu<int*>({nullptr, data}));
        HOLDS(hipDeviceSynchronize() == hipErrorLaunchFailure);
    }},
    {"reads_host_memory_that_it_lost", [] {
        int* managed;
        OK(hipMallocManaged(&managed, sizeof *managed));
        put<<<1, 1>>>(managed, 5);
        OK(hipDeviceSynchronize());
        run("faults");
        add_one<<<1, 1>>>(managed);
        HOLDS(hipDeviceSynchronize() == hipErrorLaunchFailure && *managed == 5);
    }},
#ifdef __HIP__
    {"reads_virtual_memory_that_it_lost", [] {
        hipMemAllocationProp properties = {};
        properties.type = hipMemAllocationTypePinned;
        properties.location.type = hipMemLocationTypeDevice;
        hipMemAccessDesc access = {properties.location, hipMemAccessFlagsProtReadWrite};
        hipMemGenericAllocationHandle_t handle;
        int *data, value;
        OK(hipMemAddressReserve((void**)&data, size_t(1) << 40, 0, nullptr, 0));
        OK(hipMemCreate(&handle, 1 << 20, &properties, 0));
        OK(hipMemMap(data, 1 << 20, 0, handle, 0));
        OK(hipMemSetAccess(data, 1 << 20, &access, 1));
        put<<<1, 1>>>(data, 5);
        HOLDS(value_at(data) == 5);
        run("faults");
        HOLDS(hipMemcpy(&value, data, sizeof value, hipMemcpyDeviceToHost) == hipErrorLaunchFailure);
    }},
#endif
    {"reads_what_it_lost", [] {
        int *data = on_gpu<int>({5}), value;
        HOLDS(value_at(data) == 5);
        run("faults");
        run("works");
        HOLDS(hipMemcpy(&value, data, sizeof value, hipMemcpyDeviceToHost) == hipErrorLaunchFailure);
    }},
#ifdef WITH_VARIABLE
    {"never_used_its_variable", [] {
        run("faults");
        int* out = on_gpu<int>({0});
        count<<<1, 1>>>(out);
        HOLDS(value_at(out) == 41);
    }},
    {"lost_its_variable", [] {
        int* out = on_gpu<int>({0});
        count<<<1, 1>>>(out);
        OK(hipFree(out));
        run("faults");
        (void)hipMalloc(&out, sizeof *out);
        count<<<1, 1>>>(out);
        HOLDS(hipDeviceSynchronize() == hipErrorLaunchFailure);
    }},
#endif

    {"polls_for_a_copy", [] {
        poll_beside_a_load([](int* gate, hipStream_t stream) {
            static const int open = 1;
            OK(hipMemcpyAsync(gate, &open, sizeof open, hipMemcpyHostToDevice, stream));
        });
    }},
    {"polls_for_a_kernel", [] {
        poll_beside_a_load([](int* gate, hipStream_t stream) { put<<<1, 1, 0, stream>>>(gate, 1); });
    }},
    // With no variables the second needs no load, so it does not wait.
    {"polls_beside_the_same_code", [] {
        hipStream_t other = new_stream();
        int* gate = start_polling(other);
        HOLDS(status_of(start("works")) == 0);
        put<<<1, 1, 0, other>>>(gate, 1);
        OK(hipDeviceSynchronize());
    }},
    {"polls_for_the_host", [] {
        volatile int* gate;
        OK(hipHostMalloc((int**)&gate, 2 * sizeof(int), hipHostMallocMapped));
        gate[0] = gate[1] = 0;
        poll_gate<<<1, 1>>>(gate);
        while (!gate[1]) {}
        pid_t second = start("works");
        await_words("waiting to load a module");
        gate[0] = 1;
        OK(hipDeviceSynchronize());
        HOLDS(status_of(second) == 0);
    }},

    {"adds_to_what_it_is_given", adds_to_what_it_is_given},
    {"gives_and_goes", gives_and_goes},
    {"records_behind_a_gate", records_behind_a_gate},
    {"shares_memory", shares_memory},
    {"shares_beyond_the_exporters_end", shares_beyond_the_exporters_end},
    {"shares_an_event", [] { await_partner(false); }},
    {"shares_an_event_that_never_happens", [] { await_partner(true); }},
    {"shares_what_a_fault_takes", shares_what_a_fault_takes},
    {"shares_nothing_else", shares_nothing_else},

    {"forks_and_imports", forks_and_imports},
    {"forks_an_argument", [] { fork_and([](int* parents) { put<<<1, 1>>>(parents, 99); }); }},
    {"forks_a_structure", [] { fork_and([](int* parents) { put_packed<<<1, 1>>>({0, parents}); }); }},
    {"forks_a_table", [] {
        fork_and([](int* parents) {
            int *table[] = {nullptr, parents}, **copy = nullptr;
            (void)hipMalloc(&copy, sizeof table);
            (void)hipMemcpyAsync(copy, table, sizeof table, hipMemcpyHostToDevice, nullptr);
            put_through<<<1, 1>>>(copy);
        });
    }},
    {"forks_a_managed_table", [] {
        fork_and([](int* parents) {
            int** table;
            if (hipMallocManaged(&table, 2 * sizeof *table) != hipSuccess) return;
            table[1] = parents;
            put_through<<<1, 1>>>(table);
        });
    }},
    {"forks_twice", [] {
        fork_and([](int* parents) {
            if (pid_t child = fork()) _exit(status_of(child) != 0);
            put<<<1, 1>>>(parents, 99);
        });
    }},
    {"forks_host_memory", [] {
        int *pinned, *managed;
        OK(hipHostMalloc(&pinned, sizeof(int)));
        OK(hipMallocManaged(&managed, sizeof(int)));
        for (int* parents : {pinned, managed}) {
            put<<<1, 1>>>(parents, 11);
            OK(hipDeviceSynchronize());
            pid_t child = fork();
            if (child == 0) put<<<1, 1>>>(parents, 99), _exit(hipDeviceSynchronize() == hipSuccess);
            HOLDS(status_of(child) == 0);
            add_one<<<1, 1>>>(parents);
            OK(hipDeviceSynchronize());
            HOLDS(*parents == 12);
        }
    }},
    {"forks_and_works", [] {
        int* parents = on_gpu(std::vector<int>(1 << 14, 11));
        pid_t child = fork();
        if (child == 0) work(), std::exit(0);
        HOLDS(status_of(child) == 0 && value_at(parents) == 11);
    }},
};

int main(int, char** arguments) {
    self = arguments[0];
    scenes.at(arguments[1])();
}
