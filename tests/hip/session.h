// What holds only in a session, or needs the simulator or a process of its own.

#include <dlfcn.h>
#include <hip/hip_cooperative_groups.h>
#include <sys/wait.h>
#include <unistd.h>

SESSION_CASE(a_long_copy_outlasts_the_staging_rings) {
    // Over 256 records each way on the default schedule, and too large to be copied aside.
    const Ints values = counting(5 << 20);
    HOLDS(Gpu(values).read() == values);
}

SESSION_CASE(a_held_stream_starves_no_other) {
    Gpu held(Ints(1000)), other({1});
    Stream free(hipStreamNonBlocking);
    int* pinned;
    OK(hipHostMalloc(&pinned, held.bytes()));
    std::fill_n(pinned, held.count, 7);
    Gate gate(nullptr);
    for (int i = 0; i < 300; i++)
        OK(hipMemcpyAsync(held.data, pinned, held.bytes(), hipMemcpyDefault));
    append(other.data, 1, 2, free);
    IS(other.read(free)[0], 12);
    IS(held.read(free)[0], 0);
    gate.open();
    IS(held.read()[0], 7);
}

extern "C" hipError_t hipStreamQuery_spt(hipStream_t);

SESSION_CASE(per_thread_calls_have_their_own_default) {
    Gate gate(hipStreamPerThread);
    IS(hipStreamQuery_spt(nullptr), hipErrorNotReady);
    std::thread([] {
        IS(hipStreamQuery_spt(nullptr), hipSuccess);
        IS(hipStreamQuery(nullptr), hipErrorNotReady);
    }).join();
}

SESSION_CASE(streams_wait_for_values) {
    Gpu word({0, 0}), value({1});
    Stream waiter(hipStreamNonBlocking), writer(hipStreamNonBlocking);
    OK(hipStreamWaitValue64(waiter, word.data, 3ULL << 32, hipStreamWaitValueGte, ~0ULL));
    append(value.data, 1, 3, waiter);
    OK(hipStreamWriteValue32(writer, word.data + 1, 2, 0));
    append(value.data, 1, 2, writer);
    OK(hipStreamSynchronize(writer));
    IS(hipStreamQuery(waiter), hipErrorNotReady);
    OK(hipStreamWriteValue64(writer, word.data, 3ULL << 32, 0));
    IS(value.read(waiter)[0], 123);
}

__global__ void await_flag(int* flag, int value) {
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) != value) {}
}

SESSION_CASE(a_query_sends_the_hosts_writes_to_a_running_kernel) {
    Stream stream;
    hipEvent_t event;
    int *flag, round = 0;
    OK(hipEventCreate(&event));
    OK(hipHostMalloc(&flag, 4, hipHostMallocMapped));
    auto polled = [&](auto query) {
        await_flag<<<1, 1, 0, stream>>>(flag, ++round);
        OK(hipEventRecord(event, stream));
        *flag = round;
        for (int i = 0; i < 20000 && query() == hipErrorNotReady; i++) usleep(1000);
        return query();
    };
    IS(polled([&] { return hipStreamQuery(stream); }), hipSuccess);
    IS(polled([&] { return hipEventQuery(event); }), hipSuccess);
    OK(hipHostFree(flag));
}

SESSION_CASE(only_memory_that_kernels_reach_costs_the_gpu) {
    size_t before, after, total;
    int* pinned;
    OK(hipMemGetInfo(&before, &total));
    OK(hipHostMalloc(&pinned, 1 << 16));
    scale_add<<<1, 1>>>(nullptr, 0, 0, 0);
    OK(hipMemGetInfo(&after, &total));
    IS(before - after, 0);
    append(pinned, 1, 1);
    OK(hipMemGetInfo(&after, &total));
    HOLDS(before - after >= 2 << 16);
    OK(hipHostFree(pinned));
    OK(hipMemGetInfo(&after, &total));
    IS(before - after, 0);
}

// Looks at what earlier calls have left on the stack, as a kernel's argument with unset members would.
__attribute__((noinline)) static int leftovers_near(uintptr_t inverted) {
    volatile uintptr_t words[4096];
    asm volatile("" : : "r"(words) : "memory");
    int count = 0;
    for (auto& word : words) count += ~word >> 26 == inverted >> 26, word = 0;
    return count;
}

SESSION_CASE(a_launch_leaves_no_address_of_pinned_memory_on_the_stack) {
    static void* volatile pinned;
    static volatile uintptr_t inverted;
    scale_add<<<1, 1>>>(nullptr, 0, 0, 0);
    OK(hipHostMalloc((void**)&pinned, 8 << 20));
    inverted = ~uintptr_t(pinned);
    HOLDS(leftovers_near(inverted) > 0);
    scale_add<<<1, 1>>>(nullptr, 0, 0, 0);
    IS(leftovers_near(inverted), 0);
}

SESSION_CASE(a_full_arena_takes_memory_back) {
    size_t free, total;
    void *first, *second;
    OK(hipMemGetInfo(&free, &total));
    OK(hipMallocAsync(&first, free / 4 * 3, nullptr));
    IS(hipMalloc(&second, free / 2), hipErrorOutOfMemory);
    OK(hipFreeAsync(first, nullptr));
    IS(hipFreeAsync(first, nullptr), hipErrorInvalidValue);
    IS(hipMalloc(&second, free / 2), hipSuccess);
    OK(hipDeviceReset());
    OK(hipMemGetInfo(&total, nullptr));
    HOLDS(total == free);
    IS(hipMemcpy(&total, second, 4, hipMemcpyDefault), hipErrorInvalidValue);
}

SESSION_CASE(another_stream_gets_a_freed_block_only_after_the_free) {
    Stream freer(hipStreamNonBlocking), other(hipStreamNonBlocking);
    void *freed, *early, *late;
    hipEvent_t event;
    OK(hipEventCreate(&event));
    Gate gate(freer);
    OK(hipMallocAsync(&freed, 4096, freer));
    OK(hipFreeAsync(freed, freer));
    OK(hipEventRecord(event, freer));
    OK(hipMallocAsync(&early, 4096, other));
    OK(hipStreamWaitEvent(other, event, 0));
    OK(hipMallocAsync(&late, 4096, other));
    HOLDS(early != freed && late == freed);
}

SESSION_CASE(a_copy_within_the_gpu_waits_only_if_asked_to) {
    Gpu pair({1, 2});
    Stream stream;
    auto copy = [&] { OK(hipMemcpy(pair.data, pair.data + 1, 4, hipMemcpyDeviceToDevice)); };
    {
        Gate gate(stream);
        copy();
    }
    bool wait = true;
    // Debian's library lacks this call, so the program cannot be linked to it.
    auto set = (hipError_t(*)(bool*, int, void*))dlsym(RTLD_DEFAULT, "hipPointerSetAttribute");
    OK(set(&wait, HIP_POINTER_ATTRIBUTE_SYNC_MEMOPS, pair.data));
    IS(after_waiting(stream, copy), 42);
}

SESSION_CASE(a_strided_pageable_source_is_consumed_at_once) {
    Gpu values(Ints(2));
    Ints host = {1, 2, 3, 4};
    OK(hipMemset(values.data, 0, values.bytes()));
    OK(hipMemcpy2DAsync(values.data, 4, host.data(), 8, 4, 2, hipMemcpyHostToDevice, nullptr));
    host.assign(4, 0);
    HOLDS(values.read() == Ints({1, 3}));
}

SESSION_CASE(advice_is_read_back) {
    char* managed;
    int value = 0;
    OK(hipMallocManaged(&managed, 8192));
    OK(hipMemAdvise(managed, 4096, hipMemAdviseSetReadMostly, 0));
    OK(hipMemPrefetchAsync(managed, 8192, hipCpuDeviceId));
    OK(hipMemRangeGetAttribute(&value, 4, hipMemRangeAttributeReadMostly, managed, 4096));
    IS(value, 1);
    OK(hipMemRangeGetAttribute(&value, 4, hipMemRangeAttributeReadMostly, managed, 8192));
    IS(value, 0);
    OK(hipMemRangeGetAttribute(&value, 4, hipMemRangeAttributeLastPrefetchLocation, managed, 8192));
    IS(value, hipCpuDeviceId);
    IS(hipMemAdvise(Gpu({1}).data, 4, hipMemAdviseSetReadMostly, 0), hipErrorInvalidValue);
    IS(hipMemAdvise(managed, 8193, hipMemAdviseSetReadMostly, 0), hipErrorInvalidValue);
    OK(hipFree(managed));
}

SESSION_CASE(virtual_memory_keeps_its_bytes) {
    hipMemAllocationProp properties = {};
    properties.type = hipMemAllocationTypePinned;
    properties.location.type = hipMemLocationTypeDevice;
    hipMemAccessDesc access = {properties.location, hipMemAccessFlagsProtReadWrite};
    hipMemGenericAllocationHandle_t handle;
    size_t granule;
    char* range;
    int value = 0;
    OK(hipMemGetAllocationGranularity(&granule, &properties, hipMemAllocationGranularityMinimum));
    OK(hipMemAddressReserve((void**)&range, 2 * granule, 1 << 20, nullptr, 0));
    IS(size_t(range) % (1 << 20), 0);
    OK(hipMemCreate(&handle, granule, &properties, 0));
    OK(hipMemMap(range, granule, 0, handle, 0));
    OK(hipMemSetAccess(range, granule, &access, 1));
    OK(hipMemsetD32(range, 7, 1));
    IS(hipMemMap(range + granule, granule, 0, handle, 0), hipErrorNotSupported);
    OK(hipMemUnmap(range, granule));
    OK(hipMemMap(range + granule, granule, 0, handle, 0));
    OK(hipMemSetAccess(range + granule, granule, &access, 1));
    OK(hipMemRelease(handle));
    OK(hipMemcpyDtoH(&value, range + granule, 4));
    IS(value, 7);
    IS(hipMemAddressFree(range, 2 * granule), hipErrorInvalidValue);
    OK(hipMemUnmap(range + granule, granule));
    IS(hipMemAddressFree(range, 2 * granule), hipSuccess);
}

SESSION_CASE(reserved_addresses_take_memory_only_where_it_is_mapped) {
    hipMemAllocationProp properties = {};
    properties.type = hipMemAllocationTypePinned;
    properties.location.type = hipMemLocationTypeDevice;
    hipMemAccessDesc access = {properties.location, hipMemAccessFlagsProtReadWrite};
    const size_t part = 20 << 20, whole = size_t(200) << 30;
    hipMemGenericAllocationHandle_t handles[4], too_much;
    size_t all, left;
    char *range, *other;
    OK(hipMemGetInfo(&left, &all));
    OK(hipMemAddressReserve((void**)&range, whole, 0, nullptr, 0));
    OK(hipMemAddressReserve((void**)&other, whole, 0, nullptr, 0));
    IS(hipMemCreate(&too_much, all, &properties, 0), hipErrorOutOfMemory);
    char* far = range + whole - 4 * part;
    for (int i = 0; i < 4; i++) {
        OK(hipMemCreate(&handles[i], part, &properties, 0));
        OK(hipMemMap(far + i * part, part, 0, handles[i], 0));
    }
    OK(hipMemSetAccess(far, 4 * part, &access, 1));
    auto across = [&](int i) { return (int*)(far + i * part) - 2; };
    auto read = [&](int* at, size_t count) {
        Ints values(count);
        OK(hipMemcpyDtoH(values.data(), at, 4 * count));
        return values;
    };
    for (int i = 1; i < 4; i++) OK(hipMemcpyHtoD(across(i), counting(4).data(), 16));
    // Two handles change places, and a third goes to other addresses once its own have been freed.
    OK(hipMemUnmap(far + part, 2 * part));
    IS(hipMemsetD32(across(1), 0, 4), hipErrorInvalidValue);
    OK(hipMemMap(far + part, part, 0, handles[2], 0));
    OK(hipMemMap(far + 2 * part, part, 0, handles[1], 0));
    OK(hipMemSetAccess(far + part, 2 * part, &access, 1));
    HOLDS(read(across(2), 4) == counting(4) && read(across(3), 4) == counting(4));
    OK(hipMemsetD32(far + 3 * part, 9, 1));
    IS(hipFree(far), hipErrorInvalidValue);
    OK(hipMemUnmap(far, 4 * part));
    OK(hipMemAddressFree(range, whole));
    OK(hipMemMap(other, part, 0, handles[3], 0));
    OK(hipMemSetAccess(other, part, &access, 1));
    HOLDS(read((int*)other, 2) == Ints({9, 3}));
    OK(hipMemUnmap(other, part));
    for (auto handle : handles) OK(hipMemRelease(handle));
    OK(hipMemAddressFree(other, whole));
}

__global__ void rotate_blocks(int* values) {
    int next = values[(blockIdx.x + 1) % gridDim.x];
    cooperative_groups::this_grid().sync();
    values[blockIdx.x] = next;
}

SESSION_CASE(cooperative_launch) {
    Gpu values(counting(4));
    void* arguments[] = {&values.data};
    OK(hipLaunchCooperativeKernel((void*)rotate_blocks, 4, 64, arguments, 0, nullptr));
    HOLDS(values.read() == Ints({1, 2, 3, 0}));
    IS(hipLaunchCooperativeKernel((void*)rotate_blocks, 1 << 20, 64, arguments, 0, nullptr),
       hipErrorCooperativeLaunchTooLarge);
}

SESSION_CASE(modules) {
    hipModule_t module, from_memory;
    hipFunction_t function, same;
    IS(hipModuleLoad(&module, "/no/such/file"), hipErrorFileNotFound);
    IS(hipModuleLoadData(&module, "this is no code object"), hipErrorInvalidImage);
    OK(hipModuleLoad(&module, std::getenv("MODULE")));
    IS(hipModuleGetFunction(&function, module, "absent"), hipErrorNotFound);
    OK(hipModuleGetFunction(&function, module, "stamp"));
    OK(hipModuleGetFunction(&same, module, "stamp"));
    HOLDS(function == same && std::strcmp(hipKernelNameRef(function), "stamp") == 0);

    Gpu values(Ints(8));
    struct {
        int* out;
        int addend;
    } packed = {values.data, 1};
    size_t size = sizeof packed;
    void* each[] = {&packed.out, &packed.addend};
    void* extra[] = {HIP_LAUNCH_PARAM_BUFFER_POINTER, &packed, HIP_LAUNCH_PARAM_BUFFER_SIZE, &size,
                     HIP_LAUNCH_PARAM_END};
    OK(hipModuleLaunchKernel(function, 2, 1, 1, 4, 1, 1, 0, nullptr, each, nullptr));
    HOLDS(values.read() == Ints(8, 41));
    IS(hipModuleLaunchKernel(function, 2, 1, 1, 4, 1, 1, 0, nullptr, each, extra),
       hipErrorInvalidValue);

    // These sizes are in threads, and leave the last block short.
    void* base;
    hipEvent_t start, stop;
    float ms = 0;
    OK(hipModuleGetGlobal(&base, &size, module, "base"));
    OK(hipMemsetD32(base, 50, 1));
    OK(hipEventCreate(&start));
    OK(hipEventCreate(&stop));
    OK(hipExtModuleLaunchKernel(function, 6, 1, 1, 4, 1, 1, 0, nullptr, nullptr, extra, start,
                                stop));
    OK(hipModuleUnload(module));
    HOLDS(values.read() == Ints({51, 51, 51, 51, 51, 51, 41, 41}));
    OK(hipEventElapsedTime(&ms, start, stop));
    HOLDS(ms > 0);
    IS(hipModuleLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, each, nullptr),
       hipErrorInvalidHandle);
    IS(hipModuleUnload(module), hipErrorNotFound);

    // Each load has variables of its own. This build of the kernel takes no short block.
    std::vector<char> image(1 << 20);
    std::FILE* file = std::fopen(std::getenv("WHOLE_BLOCKS"), "rb");
    image.resize(std::fread(image.data(), 1, image.size(), file));
    std::fclose(file);
    OK(hipModuleLoadData(&from_memory, image.data()));
    OK(hipModuleGetFunction(&function, from_memory, "stamp"));
    OK(hipModuleLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, nullptr, each, nullptr));
    IS(values.read()[0], 41);
    IS(hipExtModuleLaunchKernel(function, 6, 1, 1, 4, 1, 1, 0, nullptr, each, nullptr),
       hipErrorInvalidValue);
}

SESSION_CASE(a_fault_is_never_lost) {
    void* memory;
    static std::atomic<hipError_t> told;
    auto tell = [](hipStream_t, hipError_t error, void*) { told = error; };
    // The gate outlives the case, since its destructor expects a GPU that works.
    Gate* gate = new Gate(nullptr);
    scale_add<<<1, 1>>>(reinterpret_cast<int*>(64), 1, 1, 1);
    OK(hipStreamAddCallback(nullptr, tell, nullptr, 0));
    gate->open();
    IS(hipDeviceSynchronize(), hipErrorIllegalAddress);
    for (int i = 0; i < 10000 && !told; i++) usleep(1000);
    IS(told.load(), hipErrorIllegalAddress);
    IS(hipMalloc(&memory, 1), hipErrorIllegalAddress);
    IS(hipGetLastError(), hipErrorIllegalAddress);
    IS(hipGetLastError(), hipErrorIllegalAddress);
}

SESSION_CASE(an_exported_event_orders_host_memory_too) {
    Gpu value({4});
    Stream first(hipStreamNonBlocking), second(hipStreamNonBlocking);
    hipEvent_t event;
    hipIpcEventHandle_t handle;
    int* pinned;
    OK(hipEventCreateWithFlags(&event, hipEventInterprocess | hipEventDisableTiming));
    OK(hipIpcGetEventHandle(&handle, event));
    OK(hipHostMalloc(&pinned, 4));
    {
        Gate gate(first);
        OK(hipMemcpyAsync(pinned, value.data, 4, hipMemcpyDeviceToHost, first));
        OK(hipEventRecord(event, first));
        OK(hipStreamWaitEvent(second, event, 0));
        append(pinned, 1, 2, second);
    }
    IS(*pinned, 42);
}

SESSION_CASE(a_forked_child_attaches_anew) {
    Gpu parents({1});
    managed_count = 20;
    Gate gate(nullptr);
    append(parents.data, 1, 2);
    for (bool uses_gpu : {false, true}) {
        pid_t child = fork();
        if (child == 0 && uses_gpu) {
            Gpu own({3});
            append(own.data, 1, 4);
            count_up<<<1, 1>>>();
            IS(own.read()[0], 34);
            IS(managed_count, 21);
            IS(hipMemset(parents.data, 0, 4), hipErrorInvalidValue);
        }
        // This runs the destructors that wait for all work, of which the parent's is none.
        if (child == 0) std::exit(failures != 0);
        int status = -1;
        waitpid(child, &status, 0);
        IS(status, 0);
    }
    gate.open();
    IS(parents.read()[0], 12);
    IS(managed_count, 20);
}

SESSION_CASE(exit_waits_for_work) {
    auto late = [](hipStream_t, hipError_t, void*) { std::puts("the last work ran"); };
    scale_add<<<1, 1>>>(nullptr, 0, 0, 0);
    OK(hipStreamAddCallback(nullptr, late, nullptr, 0));
}

// The test kills the client once this has said that it waits.
SESSION_CASE(a_dead_client_ends_a_wait) {
    Gpu word({0});
    OK(hipStreamWaitValue32(nullptr, word.data, 1, hipStreamWaitValueEq, ~0U));
    std::puts("waiting");
    IS(hipDeviceSynchronize(), hipErrorUnknown);
    std::exit(0);
}

__device__ __noinline__ int descend(int depth) {
    volatile int pad[16] = {depth};
    return depth == 0 ? 0 : descend(depth - 1) + pad[0];
}

__global__ void recurse(int* depth) { *depth = descend(*depth); }

SESSION_CASE(stacks_and_heaps_grow_as_far_as_they_can) {
    // Debian's HIP lacks these.
    const auto STACK = hipLimit_t(0);
    auto hipDeviceSetLimit = (hipError_t (*)(hipLimit_t, size_t))dlsym(RTLD_DEFAULT, "hipDeviceSetLimit");
    size_t bytes = 0;
    OK(hipDeviceSetLimit(STACK, 32 << 10));
    IS(hipDeviceSetLimit(STACK, 1 << 20), hipErrorInvalidValue);
    OK(hipDeviceGetLimit(&bytes, STACK));
    IS(bytes, 32 << 10);
    Gpu depth({100});
    recurse<<<1, 1>>>(depth.data);
    IS(depth.read()[0], 5050);
    OK(hipDeviceSetLimit(hipLimitMallocHeapSize, 64 << 20));
    IS(hipDeviceSetLimit(hipLimitMallocHeapSize, 1ull << 40), hipErrorOutOfMemory);
    OK(hipDeviceGetLimit(&bytes, hipLimitMallocHeapSize));
    IS(bytes, 64 << 20);
}
