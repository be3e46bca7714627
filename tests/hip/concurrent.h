// Memory that the host and a running kernel use at the same time.

struct Mailbox {
    int words[3000];
    int turn;
};

static void await_value(int* word, int value) {
    auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(2);
    while (__atomic_load_n(word, __ATOMIC_ACQUIRE) != value) {
        // An ordinary exit would wait for the kernel.
        if (std::chrono::steady_clock::now() > deadline) std::abort();
        std::this_thread::yield();
    }
}

// The turns cross from one byte of the word into the next.
__global__ void answer(Mailbox* box, int first, int last) {
    for (int turn = first; turn < last; turn += 2) {
        while (__atomic_load_n(&box->turn, __ATOMIC_ACQUIRE) != turn) {}
        for (int& word : box->words) word = word * 3 + 1;
        __atomic_store_n(&box->turn, turn + 1, __ATOMIC_RELEASE);
    }
}

SESSION_CASE(host_and_kernel_take_turns_without_a_call) {
    int concurrent = 0, atomics = 1;
    OK(hipDeviceGetAttribute(&concurrent, hipDeviceAttributeConcurrentManagedAccess, 0));
    OK(hipDeviceGetAttribute(&atomics, hipDeviceAttributeHostNativeAtomicSupported, 0));
    HOLDS(concurrent && !atomics);
    Mailbox *managed, *pinned;
    OK(hipMallocManaged(&managed, sizeof *managed));
    OK(hipHostMalloc(&pinned, sizeof *pinned));
    for (Mailbox* box : {managed, pinned}) {
        answer<<<1, 1>>>(box, 253, 259);
        for (int turn = 253; turn < 259; turn += 2) {
            std::iota(box->words, box->words + 3000, turn);
            __atomic_store_n(&box->turn, turn, __ATOMIC_RELEASE);
            await_value(&box->turn, turn + 1);
            int right = 0;
            for (int i = 0; i < 3000; i++) right += box->words[i] == (turn + i) * 3 + 1;
            IS(right, 3000);
        }
    }
    OK(hipFree(managed));
    OK(hipHostFree(pinned));
}

// More lines than a pull has room for at first, from a kernel that has ended.
SESSION_CASE(a_flag_arrives_after_the_data_in_another_buffer) {
    const int count = 200'000;
    int *flag, *values;
    OK(hipMallocManaged(&flag, 4));
    OK(hipMallocManaged(&values, count * 4));
    append(values, count, 7);
    append(flag, 1, 1);
    await_value(flag, 1);
    IS(std::count(values, values + count, 7), count);
    values[1] = 8;
    append(values, 2, 9);
    OK(hipDeviceSynchronize());
    HOLDS(Ints(values, values + 3) == Ints({79, 89, 7}));
}

// Counts in each odd byte until told to stop, so that a stale byte from the host would lose counts.
__global__ void count_in_odd_bytes(volatile unsigned char* bytes, int len, int* state) {
    int rounds = 0;
    for (; __atomic_load_n(&state[1], __ATOMIC_ACQUIRE) == 0; rounds++) {
        for (int i = 1; i < len; i += 2) bytes[i] = bytes[i] + 1;
        __atomic_store_n(&state[0], 1, __ATOMIC_RELEASE);
    }
    state[2] = rounds;
}

SESSION_CASE(no_write_is_lost_between_the_other_sides) {
    const int len = 1200;
    std::vector<unsigned char> own(len + 3);
    unsigned char* bytes = own.data() + 3;
    int* state;
    OK(hipHostRegister(bytes, len, hipHostRegisterMapped));
    OK(hipMallocManaged(&state, 12));
    for (bool arena_is_full : {false, true}) {
        std::fill_n(bytes, len, 0);
        std::fill_n(state, 3, 0);
        count_in_odd_bytes<<<1, 1>>>(bytes, len, state);
        void* ballast;
        for (size_t size = 1ul << 40; arena_is_full && size; size /= 2) {
            while (hipMalloc(&ballast, size) == hipSuccess) {}
        }
        await_value(&state[0], 1);
        for (int i = 0; i < len; i += 2) bytes[i] = 0x5a;
        __atomic_store_n(&state[1], 1, __ATOMIC_RELEASE);
        OK(hipDeviceSynchronize());
        int right = 0;
        for (int i = 0; i < len; i++) right += bytes[i] == (i % 2 ? state[2] % 256 : 0x5a);
        IS(right, len);
    }
    OK(hipHostUnregister(bytes));
}

__global__ void add_many(int* word, int count) {
    for (int i = 0; i < count; i++) atomicAdd(word, 1);
}

// Each way for the two changes to meet: as the host's is sent, and as the GPU's arrives.
static void both_add(bool host_is_first) {
    Host<int> word(Memory::Managed, 1);
    add_many<<<1, 1>>>(word, 0);
    OK(hipDeviceSynchronize());
    add_many<<<1, 1>>>(word, 1000);
    if (!host_is_first) {
        std::thread adder([&] {
            for (int i = 0; i < 1000; i++) __atomic_fetch_add(word.data, 1, __ATOMIC_RELAXED), usleep(100);
        });
        while (hipStreamQuery(nullptr) == hipErrorNotReady) {}
        adder.join();
    }
    for (int i = 0; i < 1000 * host_is_first; i++) __atomic_fetch_add(word.data, 1, __ATOMIC_RELAXED);
    hipError_t outcome = hipDeviceSynchronize();
    HOLDS(outcome == hipErrorLaunchFailure || (outcome == hipSuccess && word[0] == 2000));
    std::_Exit(failures != 0);
}

SESSION_CASE(both_sides_add_before_the_wait) { both_add(true); }
SESSION_CASE(both_sides_add_during_the_wait) { both_add(false); }

// Waits on a stream of its own, again and again.
struct Waiter {
    std::atomic<bool> stops{false};
    std::thread thread{[this] {
        Stream stream(hipStreamNonBlocking);
        while (!stops) {
            scale_add<<<1, 1, 0, stream>>>(nullptr, 0, 0, 0);
            OK(hipStreamSynchronize(stream));
        }
    }};
    ~Waiter() { stops = true, thread.join(); }
};

__global__ void fill_around(int* words, int count, int flag, int value) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count && i != flag) words[i] = value;
}

__global__ void raise_flag(int* flag, int value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }

GPU_CASE(the_host_sees_no_flag_before_its_data) {
    const int count = 1 << 16;
    int stale = 0;
    for (Memory kind : ALL_MEMORY) {
        Host<int> words(kind, count);
        Stream stream(hipStreamNonBlocking);
        int round = 0;
        for (int flag : {0, count / 3, count - 1}) {
            for (bool another_waits : {false, true}) {
                std::unique_ptr<Waiter> waiter(another_waits ? new Waiter : nullptr);
                fill_around<<<count / 256, 256, 0, stream>>>(words, count, flag, ++round);
                raise_flag<<<1, 1, 0, stream>>>(words + flag, round);
                while (*(volatile int*)&words[flag] != round) {}
                for (int i = 0; i < count; i++) stale += ((volatile int*)words.data)[(count - i * 7) & (count - 1)] != round;
            }
        }
    }
    IS(stale, 0);
}

// The child uses no GPU. It polls through its own mapping, and so needs no call and no pipe.
GPU_CASE(another_process_sees_no_flag_before_its_data) {
    const int count = 1 << 18, flag = count / 3, rounds = 6;
    auto words = (int*)mmap(nullptr, (count + 2048) * 4, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int *checked = words + count + 1024, *stale = checked + 1, *on_gpu;
    if (!fork()) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        prctl(PR_SET_PTRACER, getppid());
        for (int round = 1; round <= rounds; round++) {
            __atomic_store_n(checked, round, __ATOMIC_RELEASE);
            while (__atomic_load_n(words + flag, __ATOMIC_ACQUIRE) != round) {}
            for (int i = count - 1; i >= 0; i--) *stale += ((volatile int*)words)[i] != round;
        }
        __atomic_store_n(checked, rounds + 1, __ATOMIC_RELEASE);
        _exit(0);
    }
    OK(hipHostRegister(words, count * 4, hipHostRegisterMapped));
    OK(hipHostGetDevicePointer((void**)&on_gpu, words, 0));
    for (int round = 1; round <= rounds; round++) {
        await_value(checked, round);
        fill_around<<<count / 256, 256>>>(on_gpu, count, flag, round);
        raise_flag<<<1, 1>>>(on_gpu + flag, round);
        OK(hipDeviceSynchronize());
    }
    await_value(checked, rounds + 1);
    IS(*stale, 0);
    OK(hipHostUnregister(words));
}

// Without CAP_SYS_PTRACE, /proc shows no mapping of a process that cannot dump core.
SESSION_CASE(a_sharer_that_cannot_be_found_is_an_error) {
    __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
    __user_cap_data_struct none[2] = {};
    IS(syscall(SYS_capset, &header, none), 0);
    const int count = 4096;
    auto words = (int*)mmap(nullptr, count * 4, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int* on_gpu;
    if (!fork()) {
        prctl(PR_SET_DUMPABLE, 0);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        __atomic_store_n(words, 1, __ATOMIC_RELEASE);
        pause();
    }
    await_value(words, 1);
    OK(hipHostRegister(words, count * 4, hipHostRegisterMapped));
    OK(hipHostGetDevicePointer((void**)&on_gpu, words, 0));
    append(on_gpu + count / 2, 64, 7);
    OK(hipDeviceSynchronize());
    append(on_gpu, 64, 7);
    IS(hipDeviceSynchronize(), hipErrorLaunchFailure);
    std::_Exit(failures != 0);
}

__global__ void count_stale(int* words, int count, int flag, int value, int* started, int* stale) {
    __atomic_store_n(started, value, __ATOMIC_RELEASE);
    while (__atomic_load_n(words + flag, __ATOMIC_ACQUIRE) != value) {}
    for (int i = count - 1 - threadIdx.x; i >= 0; i -= blockDim.x) {
        if (((volatile int*)words)[i] != value) atomicAdd(stale, 1);
    }
}

GPU_CASE(a_kernel_sees_no_flag_before_its_data) {
    const int count = 1 << 16;
    Gpu stale({0});
    Host<int> started(Memory::Mapped, 1);
    int round = 0;
    for (Memory kind : ALL_MEMORY) {
        Host<int> words(kind, count);
        Stream stream(hipStreamNonBlocking);
        Waiter waiter;
        for (int flag : {0, count / 3, count - 1}) {
            count_stale<<<1, 64, 0, stream>>>(words, count, flag, ++round, started, stale.data);
            await_value(started, round);
            for (int i = 0; i < count; i++)
                if (i != flag) words[i] = round;
            __atomic_store_n(words + flag, round, __ATOMIC_RELEASE);
            OK(hipStreamSynchronize(stream));
        }
    }
    IS(stale.read()[0], 0);
}

// Never pauses, and each counter is never behind those after it.
__global__ void count_in_order(int* first, int* second, int* stop) {
    for (int n = 1; !__atomic_load_n(stop, __ATOMIC_ACQUIRE); n++) {
        __atomic_store_n(first, n, __ATOMIC_RELEASE);
        __atomic_store_n(second, n, __ATOMIC_RELEASE);
    }
}

__global__ void watch_order(int* first, int* second, int* seen, int* behind) {
    for (int last = 0, changes = 0; changes < 8;) {
        int later = __atomic_load_n(second, __ATOMIC_ACQUIRE);
        *behind += __atomic_load_n(first, __ATOMIC_ACQUIRE) < later;
        changes += later != last, last = later;
    }
    __atomic_store_n(seen, 1, __ATOMIC_RELEASE);
}

GPU_CASE(counters_that_never_rest_keep_their_order) {
    for (int way : {1, -1}) {
        Host<int> words(Memory::Mapped, 20'001);
        int *middle = words + 10'000, *first = middle - way * 9000, *second = middle + way * 9000;
        int behind = 0;
        count_in_order<<<1, 1>>>(first, second, middle);
        for (int last = 0, changes = 0; changes < 8;) {
            int later = __atomic_load_n(second, __ATOMIC_ACQUIRE);
            behind += __atomic_load_n(first, __ATOMIC_ACQUIRE) < later;
            changes += later != last, last = later;
        }
        __atomic_store_n(middle, 1, __ATOMIC_RELEASE);
        OK(hipDeviceSynchronize());

        *first = *second = *middle = 0;
        watch_order<<<1, 1>>>(first, second, middle, middle + 1);
        // Counting each turn would use up an `int` in a second or two, perhaps before the kernel starts.
        for (long turns = 0; !__atomic_load_n(middle, __ATOMIC_ACQUIRE); turns++) {
            __atomic_store_n(first, int(turns / 256), __ATOMIC_RELEASE);
            __atomic_store_n(second, int(turns / 256), __ATOMIC_RELEASE);
        }
        OK(hipDeviceSynchronize());
        IS(behind + middle[1], 0);
    }
}

static sigjmp_buf after_fault;

GPU_CASE(the_programs_own_faults_stay_its_own) {
    struct sigaction action = {};
    action.sa_handler = [](int) { siglongjmp(after_fault, 1); };
    sigaction(SIGSEGV, &action, nullptr);
    Host<int> words(Memory::Managed, 3000);
    volatile int faults = 0;
    for (volatile int round = 1; round <= 2; round++) {
        append(words, 3000, round);
        await_value(words + 1500, round == 1 ? 1 : 12);
        OK(hipDeviceSynchronize());
        mprotect(words.data + 1024, 4096, PROT_NONE);
        if (sigsetjmp(after_fault, 1)) faults++;
        else *(volatile int*)(words + 1024) = 0;
        mprotect(words.data + 1024, 4096, PROT_READ | PROT_WRITE);
    }
    IS(faults, 2);
    signal(SIGSEGV, SIG_DFL);
}

__global__ void all_await(int* started, int* flag) {
    if (threadIdx.x == 0) atomicAdd(started, 1);
    while (threadIdx.x == 0 && !__atomic_load_n(flag, __ATOMIC_ACQUIRE)) {}
    __syncthreads();
}

GPU_CASE(a_kernel_that_fills_the_gpu_hears_from_the_host) {
    int units, each, one = 1;
    OK(hipDeviceGetAttribute(&units, hipDeviceAttributeMultiprocessorCount, 0));
    OK(hipOccupancyMaxActiveBlocksPerMultiprocessor(&each, all_await, 1024, 0));
    Host<int> words(Memory::Mapped, 4);
    Gpu flag({0});
    Stream kernels(hipStreamNonBlocking), copies(hipStreamNonBlocking);
    all_await<<<units * each, 1024, 0, kernels>>>(words, words + 2);
    await_value(words, units * each);
    __atomic_store_n(words + 2, 1, __ATOMIC_RELEASE);
    OK(hipStreamSynchronize(kernels));
    all_await<<<units * each, 1024, 0, kernels>>>(words, flag.data);
    await_value(words, 2 * units * each);
    OK(hipMemcpyAsync(flag.data, &one, 4, hipMemcpyHostToDevice, copies));
    IS(hipStreamSynchronize(kernels), hipSuccess);
}

// Fills the GPU with polling blocks of a size, `times` over, and does what needs no compute unit.
static void pass_a_polling_grid(int threads, int times) {
    const int count = 1 << 16;
    // The way to fail is to hang.
    alarm(200);
    int units, each;
    OK(hipDeviceGetAttribute(&units, hipDeviceAttributeMultiprocessorCount, 0));
    OK(hipOccupancyMaxActiveBlocksPerMultiprocessor(&each, all_await, threads, 0));
    Host<int> words(Memory::Mapped, 4), sent(Memory::Pinned, count), back(Memory::Pinned, count);
    Gpu values{Ints(count)};
    Stream polling(hipStreamNonBlocking), other(hipStreamNonBlocking);
    std::iota(sent.data, sent.data + count, threads);
    std::fill_n(words.data, 4, 0);
    // This kernel is still running when the grid starts, and has a copy behind it. On an H200 that
    // copy does not get in beside blocks of 64 threads, which docs/host-memory.md lists.
    all_await<<<1, 1, 0, other>>>(words, words + 1);
    if (threads > 64) OK(hipMemcpyAsync(back, values.data, values.bytes(), hipMemcpyDeviceToHost, other));
    await_value(words, 1);
    if (times > 1) {
        __atomic_store_n(words + 1, 1, __ATOMIC_RELEASE);
        OK(hipStreamSynchronize(other));
    }
    all_await<<<units * each * times, threads, 0, polling>>>(words + 2, words + 3);
    // A local GPU has no room for the last block until the first kernel has ended.
    while (__atomic_load_n(words + 2, __ATOMIC_ACQUIRE) < units * each - 1) std::this_thread::yield();
    __atomic_store_n(words + 1, 1, __ATOMIC_RELEASE);
    OK(hipStreamSynchronize(other));

    hipEvent_t copied;
    OK(hipEventCreate(&copied));
    OK(hipMemcpyAsync(values.data, sent, values.bytes(), hipMemcpyHostToDevice, other));
    OK(hipMemcpyAsync(back, values.data, values.bytes(), hipMemcpyDeviceToHost, other));
    OK(hipEventRecord(copied, other));
    OK(hipEventSynchronize(copied));
    HOLDS(std::equal(back.data, back.data + count, sent.data));
    __atomic_store_n(words + 3, 1, __ATOMIC_RELEASE);
    OK(hipDeviceSynchronize());
    OK(hipEventDestroy(copied));
}

GPU_CASE(copies_and_waits_pass_a_grid_that_fills_the_gpu) {
    for (int threads : {64, 128, 1024}) pass_a_polling_grid(threads, 1);
}

GPU_CASE(copies_pass_a_grid_that_fills_the_gpu_twice_over) {
    pass_a_polling_grid(1024, 2);
}

// With no host memory in use, only the spare units make room.
GPU_CASE(a_large_copy_passes_a_grid_that_fills_the_gpu) {
    alarm(200);
    const Ints ones(1 << 16, 1);
    int units, each;
    OK(hipDeviceGetAttribute(&units, hipDeviceAttributeMultiprocessorCount, 0));
    for (int threads : {64, 1024}) {
        OK(hipOccupancyMaxActiveBlocksPerMultiprocessor(&each, all_await, threads, 0));
        Gpu started({0}), flags{Ints(ones.size())};
        Stream polling(hipStreamNonBlocking), copies(hipStreamNonBlocking);
        OK(hipDeviceSynchronize());
        all_await<<<units * each, threads, 0, polling>>>(started.data, flags.data + ones.size() - 1);
        while (started.read(copies)[0] < units * each) {}
        HOLDS(flags.read(copies) == Ints(ones.size()));
        OK(hipMemcpyAsync(flags.data, ones.data(), flags.bytes(), hipMemcpyHostToDevice, copies));
        IS(hipStreamSynchronize(polling), hipSuccess);
        OK(hipStreamSynchronize(copies));
    }
}

GPU_CASE(a_launch_is_not_held_by_a_download_that_it_does_not_follow) {
    Host<int> results(Memory::Pinned, 1), other(Memory::Pinned, 1);
    Gpu flag({0}), started({0});
    Stream first(hipStreamNonBlocking), second(hipStreamNonBlocking);
    all_await<<<1, 1, 0, first>>>(started.data, flag.data);
    OK(hipMemcpyAsync(results, flag.data, 4, hipMemcpyDeviceToHost, first));
    append(other, 1, 2, second);
    append(flag.data, 1, 3, second);
    append(results, 1, 4, first);
    OK(hipDeviceSynchronize());
    IS(results[0] * 10 + other[0], 342);
}

// Each launch finds the buffer half written.
GPU_CASE(a_buffer_that_is_written_during_launches_arrives_whole) {
    const int count = 1 << 18;
    Host<int> words(Memory::Mapped, count);
    int right = 0;
    for (int round = 1; round <= 10; round++) {
        std::atomic<bool> is_done{false};
        std::thread writer([&] {
            for (int pass = 40; pass >= 0; pass--) {
                for (int i = 0; i < count; i += pass % 2 ? 5000 : 1) ((volatile int*)words.data)[i] = round + pass;
            }
            is_done = true;
        });
        while (!is_done) {
            scale_add<<<1, 1>>>(nullptr, 0, 0, 0);
            OK(hipDeviceSynchronize());
        }
        writer.join();
        Gpu copy{Ints(count)};
        OK(hipMemcpy(copy.data, words, copy.bytes(), hipMemcpyDefault));
        right += copy.read() == Ints(count, round);
    }
    IS(right, 10);
}
