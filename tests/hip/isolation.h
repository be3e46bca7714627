// The order of writes, where that takes holding kernels or threads still.

#ifndef LARGE_CHANGE_BYTES
#define LARGE_CHANGE_BYTES (3 << 20)
#endif

GPU_CASE(a_kernel_sees_no_flag_in_the_midst_of_a_large_change) {
    const int count = LARGE_CHANGE_BYTES / 4;
    Gpu stale({0});
    Host<int> started(Memory::Mapped, 1), words(Memory::Mapped, count);
    int round = 0;
    for (int flag : {count / 7, count - count / 7}) {
        count_stale<<<1, 1024>>>(words, count, flag, ++round, started, stale.data);
        await_value(started, round);
        for (int i = 0; i < count; i++)
            if (i != flag) words[i] = round;
        __atomic_store_n(words + flag, round, __ATOMIC_RELEASE);
        OK(hipDeviceSynchronize());
    }
    IS(stale.read()[0], 0);
}

__global__ void spin_until(int* flag, int value) {
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) != value) {}
}

// The change comes too late for both kernels, so the one that ends the other must not wait for it.
SESSION_CASE(a_large_change_does_not_hold_up_an_earlier_launch) {
    Gpu flag({0});
    Stream polling(hipStreamNonBlocking), raising(hipStreamNonBlocking);
    char* much;
    OK(hipMallocManaged(&much, 256 << 20));
    for (int round = 1; round <= 3; round++) {
        spin_until<<<1, 1, 0, polling>>>(flag.data, round);
        for (int i = 0; i < 5; i++) raise_flag<<<1, 1, 0, raising>>>(flag.data, i < 4 ? 0 : round);
        std::memset(much, round, 5 << 18);
        OK(hipDeviceSynchronize());
    }
    IS(flag.read()[0], 3);
}

struct Refill {
    int* words;
    int count;
};

// The second kernel is enqueued as the change is sent, but cannot be running.
GPU_CASE(a_host_function_makes_a_large_change_between_kernels) {
    const int count = 1 << 19;
    Host<int> words(Memory::Mapped, count);
    Stream stream(hipStreamNonBlocking);
    Refill refill{words, count};
    append(words, 1, 1, stream);
    auto add_four = [](hipStream_t, hipError_t, void* it) {
        for (int i = 0; i < ((Refill*)it)->count; i++) ((Refill*)it)->words[i] += 4;
    };
    OK(hipStreamAddCallback(stream, add_four, &refill, 0));
    append(words + count - 1, 1, 7, stream);
    OK(hipStreamSynchronize(stream));
    IS(words[0] * 1000 + words[1] * 100 + words[count - 1], 5447);
}

// The lines lie far apart, so that a scan takes longer than the kernel does to write them.
const int BUSY_THREADS = 1024, LINES_EACH = 4, PITCH = 256;

__host__ __device__ int* counter_of(int* words, int thread, int index) {
    return words + (thread * LINES_EACH + index) * 1237 % (BUSY_THREADS * LINES_EACH) * PITCH;
}

// Never pauses, and each counter of a thread is never behind its next.
__global__ void count_in_lines(int* words, int* stop) {
    for (int n = 1; !__atomic_load_n(stop, __ATOMIC_ACQUIRE); n++) {
        for (int i = 0; i < LINES_EACH; i++)
            __atomic_store_n(counter_of(words, blockIdx.x * blockDim.x + threadIdx.x, i), n, __ATOMIC_RELEASE);
    }
}

GPU_CASE(a_kernel_that_never_rests_from_many_lines_keeps_its_order) {
    Host<int> words(Memory::Mapped, BUSY_THREADS * LINES_EACH * PITCH), stop(Memory::Mapped, 1);
    auto read = [&](int thread, int i) { return __atomic_load_n(counter_of(words, thread, i), __ATOMIC_ACQUIRE); };
    count_in_lines<<<BUSY_THREADS / 256, 256>>>(words, stop);
    while (read(0, LINES_EACH - 1) == 0) std::this_thread::yield();
    int behind = 0;
    for (int thread = 0; thread < BUSY_THREADS; thread++) {
        for (int i = LINES_EACH - 1, later = 0; i >= 0; i--) {
            int earlier = read(thread, i);
            behind += earlier < later, later = earlier;
        }
    }
    __atomic_store_n(stop.data, 1, __ATOMIC_RELEASE);
    OK(hipDeviceSynchronize());
    IS(behind, 0);
}

// No page can be protected from such a thread, and no signal holds it.
GPU_CASE(a_thread_that_naps_and_blocks_signals_sees_no_flag_before_its_data) {
    const int count = 1 << 18, flag = count / 5, rounds = 3;
    Host<int> words(Memory::Registered, count);
    std::atomic<int> stale{0}, checked{0}, cut_short{0};
    std::thread reader([&] {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, nullptr);
        for (int round = 1; round <= rounds; checked = round++) {
            while (__atomic_load_n(words + flag, __ATOMIC_ACQUIRE) != round) cut_short += usleep(20) != 0;
            for (int i = count - 1; i >= 0; i--) stale += ((volatile int*)words.data)[i] != round;
        }
    });
    for (int round = 1; round <= rounds; round++) {
        fill_around<<<count / 256, 256>>>(words, count, flag, round);
        raise_flag<<<1, 1>>>(words + flag, round);
        OK(hipDeviceSynchronize());
        while (checked != round) std::this_thread::yield();
    }
    reader.join();
    IS(stale + cut_short, 0);
}
