// Threads and their kernels write shared memory at random, and a plain array says what each must see.
//
// Each byte belongs to one thread, so the program has no race, though neighbours in a word differ.

// Some bytes of a buffer, equally spaced, and what is added to three times each.
struct Change {
    unsigned char* first;
    int count, stride;
    unsigned char addend;

    __host__ __device__ void apply(int i) const { first[i * stride] = first[i * stride] * 3 + addend; }
};

// It may wait for a flag before the change, and raise one after it.
__global__ void change_bytes(Change change, int* awaited, int* raised, int value) {
    while (awaited && __atomic_load_n(awaited, __ATOMIC_ACQUIRE) != value) {}
    for (int i = threadIdx.x; i < change.count; i += blockDim.x) change.apply(i);
    __threadfence_system();
    __syncthreads();
    if (raised && threadIdx.x == 0) __atomic_store_n(raised, value, __ATOMIC_RELEASE);
}

struct RandomBuffer {
    Host<unsigned char> bytes;
    std::vector<unsigned char> expected;
    // The flags of all threads lie here, in the midst of the data.
    int flags;

    RandomBuffer(Memory kind, int len, int flags) : bytes(kind, len), expected(len), flags(flags) {}
};

struct RandomThread {
    static const int THREADS = 3, FLAG_BYTES = 8 * THREADS;

    std::vector<std::unique_ptr<RandomBuffer>>& buffers;
    int own;
    std::mt19937 random;
    int wrong = 0, turn = 0;

    int below(int end) { return random() % end; }

    // Bytes of this thread's on one side of the flags. The reference takes the change at once.
    Change next_change() {
        RandomBuffer& buffer = *buffers[below(buffers.size())];
        int start = 0, end = buffer.flags;
        if (below(2)) start = buffer.flags + FLAG_BYTES, end = buffer.expected.size();
        start += below(end - start + 1);
        start += (own + THREADS - start % THREADS) % THREADS;
        int stride = THREADS * (below(2) ? 1 : 1 + below(300));
        int count = start < end ? 1 + below((end - 1 - start) / stride + 1) : 0;
        Change change{buffer.expected.data() + start, count, stride, (unsigned char)below(256)};
        for (int i = 0; i < count; i++) change.apply(i);
        change.first = buffer.bytes + start;
        return change;
    }

    void change_on_host(Change change) {
        for (int i = 0; i < change.count; i++) change.apply(i);
    }

    int* flag(int which) {
        RandomBuffer& buffer = *buffers[below(buffers.size())];
        return (int*)(buffer.bytes + buffer.flags) + 2 * own + which;
    }

    void step(hipStream_t stream, hipEvent_t event, int* on_gpu) {
        int *awaited = below(3) ? nullptr : flag(0), *raised = below(2) ? nullptr : flag(1);
        Change before = next_change(), by_kernel = next_change();
        if (!awaited) change_on_host(before);
        change_bytes<<<1, 64, 0, stream>>>(by_kernel, awaited, raised, ++turn);
        if (awaited) {
            usleep(below(30'000));
            change_on_host(before);
            __atomic_store_n(awaited, turn, __ATOMIC_RELEASE);
        }
        if (raised) return await_value(raised, turn);
        if (below(2)) change_bytes<<<1, 64, 0, stream>>>(next_change(), nullptr, nullptr, 0);
        int word;
        switch (below(5)) {
        case 0:
            OK(hipEventRecord(event, stream));
            scale_add<<<1, 1, 0, stream>>>(on_gpu, 1, 1, 1);
            OK(hipEventSynchronize(event));
            break;
        case 1:
            while (hipStreamQuery(stream) == hipErrorNotReady) usleep(200);
            break;
        case 2: OK(hipMemcpyWithStream(&word, on_gpu, 4, hipMemcpyDeviceToHost, stream)); break;
        case 3: {
            auto change = [](hipStream_t, hipError_t, void* data) {
                auto* self = static_cast<RandomThread*>(data);
                self->check();
                self->change_on_host(self->next_change());
            };
            OK(hipStreamAddCallback(stream, change, this, 0));
        } // Falls through.
        default: OK(hipStreamSynchronize(stream));
        }
    }

    void check() {
        for (auto& buffer : buffers) {
            for (int at = own; at < int(buffer->expected.size()); at += THREADS) {
                bool is_flag = at >= buffer->flags && at < buffer->flags + FLAG_BYTES;
                wrong += !is_flag && ((volatile unsigned char*)buffer->bytes.data)[at] != buffer->expected[at];
            }
        }
    }
};

static int wrong_bytes_with(int seed) {
    std::mt19937 random(seed);
    std::vector<std::unique_ptr<RandomBuffer>> buffers;
    for (int count = 1 + random() % 3; count > 0; count--) {
        int len = 64 + random() % (200 << random() % 10);
        int flags = random() % (len - RandomThread::FLAG_BYTES) / 8 * 8;
        buffers.emplace_back(new RandomBuffer(ALL_MEMORY[random() % 4], len, flags));
    }
    Gpu word({0});
    std::atomic<int> wrong{0};
    std::vector<std::thread> threads;
    for (int own = 0; own < RandomThread::THREADS; own++) {
        threads.emplace_back([&, own, seed = random()] {
            RandomThread self{buffers, own, std::mt19937(seed)};
            Stream stream(hipStreamNonBlocking);
            hipEvent_t event;
            OK(hipEventCreateWithFlags(&event, hipEventDisableTiming));
            for (int step = 0; step < 12; step++) self.step(stream, event, word.data), self.check();
            OK(hipEventDestroy(event));
            wrong += self.wrong;
        });
    }
    for (std::thread& thread : threads) thread.join();
    OK(hipDeviceSynchronize());
    return wrong;
}

// SEEDS says how many to run.
GPU_CASE(random_writes_match_plain_shared_memory) {
    const char* seeds = std::getenv("SEEDS");
    for (int seed = 0; seed < (seeds ? std::atoi(seeds) : 8) && !failures; seed++) {
        std::printf("seed %d\n", seed);
        IS(wrong_bytes_with(seed), 0);
    }
}
