// Host memory has one address on both sides, however a kernel comes by it.

#include <fcntl.h>
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum class Memory { Pinned, Mapped, Managed, Registered };

static const Memory ALL_MEMORY[] = {Memory::Pinned, Memory::Mapped, Memory::Managed, Memory::Registered};

// Zeroed memory that the host and kernels both touch. If it is registered, both its ends lie within pages.
template <class T> struct Host {
    Memory kind;
    T* data = nullptr;
    std::vector<long> own;

    Host(Memory kind, size_t count) : kind(kind) {
        size_t bytes = count * sizeof(T);
        if (kind == Memory::Managed) OK(hipMallocManaged(&data, bytes));
        if (kind == Memory::Pinned) OK(hipHostMalloc(&data, bytes));
        if (kind == Memory::Mapped) OK(hipHostMalloc(&data, bytes, hipHostMallocMapped));
        if (kind == Memory::Registered) {
            own.resize(bytes / sizeof(long) + 2);
            data = reinterpret_cast<T*>(&own[1]);
            OK(hipHostRegister(data, bytes, hipHostRegisterMapped));
        }
        std::memset(static_cast<void*>(data), 0, bytes);
    }
    Host(const Host&) = delete;
    ~Host() {
        if (kind == Memory::Registered) OK(hipHostUnregister(data));
        else OK(kind == Memory::Managed ? hipFree(data) : hipHostFree(data));
    }
    operator T*() const { return data; }
};

__global__ void store_number(unsigned long* to, unsigned long number) { *to = number; }
__global__ void store_pointer(int** to, int* pointer) { *to = pointer + 1; }
__global__ void add_through(int** table, size_t index, int addend) { *table[index] += addend; }
__global__ void add_through_two(int*** table, int addend) { ***table += addend; }
__global__ void fill_between(int* begin, int* end, int value) {
    for (int* at = begin; at < end; at++) *at = value;
}
__global__ void set_last(int* end, int value) { end[-1] = value; }

GPU_CASE(arguments_arrive_as_they_were_given) {
    for (Memory kind : ALL_MEMORY) {
        Host<int> host(kind, 1024);
        Host<unsigned long> number(Memory::Managed, 1);
        Host<int*> pointer(Memory::Managed, 1);
        store_number<<<1, 1>>>(number, (unsigned long)host.data);
        store_pointer<<<1, 1>>>(pointer, host);
        OK(hipDeviceSynchronize());
        HOLDS(number[0] == (unsigned long)host.data && pointer[0] == host + 1);
    }
}

GPU_CASE(the_end_of_a_range_is_its_own_though_another_starts_there) {
    int* both = static_cast<int*>(std::aligned_alloc(4096, 8192));
    std::fill_n(both, 2048, 0);
    OK(hipHostRegister(both, 4096, 0));
    OK(hipHostRegister(both + 1024, 4096, 0));
    append(both + 1024, 1, 3);
    fill_between<<<1, 1>>>(both, both + 1024, 7);
    OK(hipDeviceSynchronize());
    HOLDS(std::count(both, both + 2048, 7) == 1024 && both[1024] == 3);
    OK(hipHostUnregister(both));
    OK(hipHostUnregister(both + 1024));
    std::free(both);

    for (Memory kind : ALL_MEMORY) {
        Host<int> host(kind, 4096);
        set_last<<<1, 1>>>(host + 4096, 5);
        OK(hipDeviceSynchronize());
        IS(host[4095], 5);
    }
}

GPU_CASE(a_pointer_reaches_a_kernel_through_memory) {
    for (Memory kind : {Memory::Pinned, Memory::Registered}) {
        // In a small upload, and in the midst of one that is too large to be set aside.
        for (size_t count : {size_t(1), size_t(600'000)}) {
            Host<int> host(kind, 3);
            std::vector<int*> table(count);
            Gpu on_gpu(Ints(2 * count));
            *(table[count / 2] = host + 2) = 30;
            OK(hipMemcpy(on_gpu.data, table.data(), on_gpu.bytes(), hipMemcpyHostToDevice));
            add_through<<<1, 1>>>((int**)on_gpu.data, count / 2, 1);
            OK(hipDeviceSynchronize());
            IS(host[2], 31);
        }
        // By way of managed memory and then of another buffer, each too large for a pool.
        Host<int> last(kind, 1'100'000);
        Host<int*> middle(kind, 550'000);
        Host<int**> first(Memory::Managed, 1);
        last[7] = 40, middle[9] = last + 7, first[0] = middle + 9;
        add_through_two<<<1, 1>>>(first, 2);
        OK(hipDeviceSynchronize());
        IS(last[7], 42);
    }
}

GPU_CASE(many_small_buffers_come_and_go) {
    std::vector<std::unique_ptr<Host<int>>> all(300);
    int right = 0;
    for (int round = 1; round <= 2; round++) {
        for (size_t i = 0; i < all.size(); i++) {
            if (round == 1 || i % 37 == 0) all[i].reset(new Host<int>(ALL_MEMORY[i % 4], 1 + i));
            all[i]->data[i] = i;
            append(all[i]->data + i, 1, round);
        }
        OK(hipDeviceSynchronize());
        for (size_t i = 0; i < all.size(); i++) right += all[i]->data[i] == int(i) * 10 + round;
    }
    IS(right, 600);
    OK(hipDeviceReset());
    for (auto& each : all) each.release();
}

GPU_CASE(system_calls_use_memory_that_kernels_have) {
    const int count = 1 << 16;
    for (Memory kind : ALL_MEMORY) {
        Host<int> host(kind, count);
        append(host, count, 1);
        OK(hipDeviceSynchronize());
        int ends[2], numbers[2] = {5, 6};
        IS(pipe(ends), 0);
        IS(write(ends[1], numbers, 8), 8);
        IS(read(ends[0], host + count / 2, 8), 8);
        append(host + count / 2, 3, 7);
        OK(hipDeviceSynchronize());
        HOLDS(Ints(host + count / 2, host + count / 2 + 4) == Ints({57, 67, 17, 1}));
        close(ends[0]), close(ends[1]);
    }
}

GPU_CASE(registered_memory_may_be_freed_without_a_word) {
    Host<int> other(Memory::Managed, 1);
    for (size_t bytes : {size_t(4096), size_t(1 << 20)}) {
        int* own = (int*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        OK(hipHostRegister(own, bytes, hipHostRegisterMapped));
        append(own, 1, 4);
        OK(hipDeviceSynchronize());
        IS(own[0], 4);
        munmap(own, bytes);
        append(other, 1, 1);
        OK(hipDeviceSynchronize());
        OK(hipHostUnregister(own));
    }
    IS(other[0], 11);
}

GPU_CASE(registered_memory_may_be_shared_with_another_mapping) {
    const size_t count = 1 << 16;
    int file = memfd_create("shared", 0);
    IS(ftruncate(file, count * 4), 0);
    auto map = [&] { return (int*)mmap(nullptr, count * 4, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0); };
    int *registered = map(), *other = map();
    OK(hipHostRegister(registered, count * 4, hipHostRegisterMapped));
    for (int digit : {1, 2}) {
        other[count / 2] += 5;
        append(registered, count, digit);
        OK(hipDeviceSynchronize());
    }
    IS(other[count / 2], 562);
    OK(hipHostUnregister(registered));
}

// A child that writes each round's number to its word, as MPI's ranks write to each other.
struct Peer {
    int go[2], done[2];
    Peer(int* words, int stride) {
        IS(pipe(go) + pipe(done), 0);
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
        if (fork()) return;
        close(go[1]);
        for (int round; read(go[0], &round, 4) == 4; write(done[1], &round, 4)) {
            iovec from{&round, 4}, to{words + stride * round, 4};
            process_vm_writev(getppid(), &from, 1, &to, 1, 0);
        }
        _exit(0);
    }
    ~Peer() { close(go[1]); }
    void write_round(int round) { write(go[1], &round, 4), read(done[0], &round, 4); }
};

GPU_CASE(another_process_may_write_memory_that_kernels_have) {
    Host<int> host(Memory::Mapped, 1 << 16);
    Peer peer(host + 9999, 0);
    int right = 0;
    for (int round = 1; round <= 6; round++) {
        peer.write_round(round);
        append(host + 9999, 1, 7);
        OK(hipDeviceSynchronize());
        right += host[9999] == round * 10 + 7;
    }
    IS(right, 6);
}

// So much memory is not searched at each launch. The last launch is followed by no call.
GPU_CASE(each_launch_has_what_another_process_has_just_written_to_much_memory) {
    const int rounds = 100, stride = 4096;
    int *host, right = 0;
    OK(hipMallocManaged(&host, 40 << 20));
    Peer peer(host, stride);
    for (int round = 1; round <= rounds; round++) {
        peer.write_round(round);
        append(host + stride * round, 1, 7);
    }
    while (__atomic_load_n(host + stride * rounds, __ATOMIC_ACQUIRE) == rounds) usleep(1000);
    OK(hipDeviceSynchronize());
    for (int round = 1; round <= rounds; round++) right += host[stride * round] == round * 10 + 7;
    IS(right, rounds);
    OK(hipFree(host));
}

__global__ void add_at(unsigned long disguised) { *(int*)~disguised += 1; }

SESSION_CASE(a_pointer_that_was_never_seen_faults) {
    Host<int> host(Memory::Pinned, 1234);
    std::printf("at %p\n", host.data);
    add_at<<<1, 1>>>(~(unsigned long)host.data);
    IS(hipDeviceSynchronize(), hipErrorIllegalAddress);
    std::_Exit(failures != 0);
}

SESSION_CASE(every_gpu_has_host_memory_at_one_address) {
    for (Memory kind : ALL_MEMORY) {
        Host<int> host(kind, 2);
        Host<int*> table(Memory::Managed, 2);
        table[0] = host;
        for (int gpu : {1, 0}) {
            OK(hipSetDevice(gpu));
            add_through<<<1, 1>>>(table, 0, 1 + gpu);
            store_pointer<<<1, 1>>>(table + 1, host);
            OK(hipDeviceSynchronize());
            HOLDS(std::exchange(table[1], nullptr) == host + 1);
        }
        IS(host[0], 3);
    }
}

// Two processes cannot both have GPU memory at one address.
SESSION_CASE(registered_memory_that_the_gpu_cannot_follow) {
    int* own = (int*)mmap((void*)0x5100'0000'0000, 8192, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    OK(hipHostRegister(own, 4096, 0));
    append(own, 1, 1);
    OK(hipDeviceSynchronize());
    IS(own[0], 1);
    if (!std::getenv("IS_SECOND")) {
        std::string again = "IS_SECOND=1 /proc/" + std::to_string(getpid()) + "/exe ";
        IS(std::system((again + "registered_memory_that_the_gpu_cannot_follow").c_str()), 0);
        append(own, 1, 2);
        OK(hipDeviceSynchronize());
        IS(own[0], 12);
        return;
    }
    Host<unsigned long> number(Memory::Managed, 1);
    Gpu table(Ints(2));
    int* for_kernels;
    OK(hipHostGetDevicePointer((void**)&for_kernels, own + 1, 0));
    OK(hipMemcpy(table.data, &for_kernels, 8, hipMemcpyHostToDevice));
    add_through<<<1, 1>>>((int**)table.data, 0, 6);
    store_number<<<1, 1>>>(number, (unsigned long)own);
    IS(hipGetLastError(), hipErrorInvalidValue);
    IS(hipMemcpy(table.data, &own, 8, hipMemcpyHostToDevice), hipErrorInvalidValue);
    fill_between<<<1, 1>>>(own + 1022, own + 1024, 7);
    OK(hipDeviceSynchronize());
    HOLDS(for_kernels != own + 1 && number[0] == 0);
    IS(own[1] * 10 + own[1023], 67);
    OK(hipHostRegister(own + 1024, 4096, 0));
    fill_between<<<1, 1>>>(own, own + 1024, 8);
    IS(hipGetLastError(), hipErrorInvalidValue);
}
