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

// More bytes than one step of the exchange takes, from a kernel that has ended.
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
