// The access that hipMemSetAccess gives holds for copies, fills and kernels.

// Three handles side by side, in a reservation of their own.
struct Mapped {
    hipMemAllocationProp properties = {};
    hipMemGenericAllocationHandle_t handles[3];
    const size_t size;
    char* range;

    explicit Mapped(size_t size = 2 << 20) : size(size) {
        properties.type = hipMemAllocationTypePinned;
        properties.location.type = hipMemLocationTypeDevice;
        OK(hipMemAddressReserve((void**)&range, 3 * size, 0, nullptr, 0));
        for (int i = 0; i < 3; i++) {
            OK(hipMemCreate(&handles[i], size, &properties, 0));
            OK(hipMemMap(part(i), size, 0, handles[i], 0));
        }
    }

    int* part(int i) const { return (int*)(range + i * size); }

    void allow(int i, hipMemAccessFlags flags) {
        hipMemAccessDesc access = {properties.location, flags};
        OK(hipMemSetAccess(part(i), size, &access, 1));
    }

    void fill(int i, int value) {
        allow(i, hipMemAccessFlagsProtReadWrite);
        OK(hipMemsetD32(part(i), value, size / 4));
        OK(hipDeviceSynchronize());
    }

    int last(int i) const {
        int value = 0;
        OK(hipMemcpy(&value, part(i + 1) - 1, 4, hipMemcpyDeviceToHost));
        return value;
    }

    void free() {
        OK(hipMemUnmap(range, 3 * size));
        for (auto handle : handles) OK(hipMemRelease(handle));
        OK(hipMemAddressFree(range, 3 * size));
    }
};

__global__ void copy_word(int* to, const int* from) { *to = *from; }

// Later ones are plain allocations, as all are on ROCm.
static void use_up_small_reservations() {
    for (int i = 0; i < 200; i++) {
        void* range;
        OK(hipMemAddressReserve(&range, BY_VENDOR(4096, 2 << 20), 0, nullptr, 0));
    }
}

SESSION_CASE(a_program_that_keeps_to_its_access_gets_its_results) {
    Gpu other(Ints(1));
    for (bool is_plain : {false, true}) {
        if (is_plain) use_up_small_reservations();
        Mapped memory;
        memory.fill(0, 1), memory.fill(1, 2);
        memory.allow(1, hipMemAccessFlagsProtRead);
        copy_word<<<1, 1>>>(memory.part(1) - 1, memory.part(1));
        IS(memory.last(0) * 10 + memory.last(1), 22);
        IS(hipMemset(memory.part(1) - 1, 0, 8), hipErrorInvalidValue);
        IS(hipMemcpy(memory.part(1), other.data, 4, hipMemcpyDeviceToDevice), hipErrorInvalidValue);
        IS(hipMemcpy(other.data, memory.part(2), 4, hipMemcpyDeviceToDevice), hipErrorInvalidValue);
        (void)hipGetLastError();

        // Its bytes outlast a time with no access, and one with no mapping.
        memory.allow(1, hipMemAccessFlagsProtNone);
        append(memory.part(1) - 1, 1, 3);
        OK(hipDeviceSynchronize());
        OK(hipMemUnmap(memory.part(0), memory.size));
        append(other.data, 1, 0);
        OK(hipMemMap(memory.part(0), memory.size, 0, memory.handles[0], 0));
        memory.allow(0, hipMemAccessFlagsProtRead);
        memory.allow(1, hipMemAccessFlagsProtReadWrite);
        append(memory.part(2) - 1, 1, 4);
        IS(memory.last(0) * 100 + memory.last(1), 2324);
        memory.free();
    }
}

SESSION_CASE(most_of_the_gpu_may_be_read_only) {
    Gpu other(Ints(1));
    size_t left, all;
    OK(hipMemGetInfo(&left, &all));
    Mapped memory(left / 4 >> 21 << 21);
    for (int i = 0; i < 3; i++) memory.fill(i, i + 1);
    for (int i = 0; i < 3; i++) memory.allow(i, hipMemAccessFlagsProtRead);
    copy_word<<<1, 1>>>(other.data, memory.part(3) - 1);
    IS(other.read()[0], 3);
    memory.free();
}

// The words in ACCESS say how.
SESSION_CASE(a_kernel_that_exceeds_its_access_faults) {
    auto is = [](const char* word) { return std::strstr(std::getenv("ACCESS"), word) != nullptr; };
    Gpu other(Ints(1, 0));
    if (is("plain")) use_up_small_reservations();
    Mapped memory;
    if (!is("alone")) memory.fill(0, 1);
    if (!is("never")) memory.fill(1, 2);
    if (is("read-only")) memory.allow(1, hipMemAccessFlagsProtRead);
    if (is("closed")) memory.allow(1, hipMemAccessFlagsProtNone);
    if (is("unmapped")) OK(hipMemUnmap(memory.part(1), memory.size));
    int* word = memory.part(1) + 3 * 4096 + 37;
    std::printf("at %p\n", word - 37);
    Stream& stream = *new Stream;
    if (is("graph")) OK(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
    if (is("reads")) copy_word<<<1, 1, 0, stream>>>(other.data, word);
    else copy_word<<<1, 1, 0, stream>>>(word, other.data);
    if (is("graph")) {
        hipGraph_t graph;
        hipGraphExec_t instance;
        OK(hipStreamEndCapture(stream, &graph));
        OK(hipGraphInstantiate(&instance, graph, nullptr, nullptr, 0));
        OK(hipGraphLaunch(instance, stream));
    }
    hipError_t error;
    if (is("event")) {
        hipEvent_t event;
        OK(hipEventCreateWithFlags(&event, hipEventDisableTiming));
        OK(hipEventRecord(event, stream));
        while ((error = hipEventQuery(event)) == hipErrorNotReady) std::this_thread::yield();
    } else {
        error = hipStreamSynchronize(stream);
    }
    IS(error, hipErrorIllegalAddress);
    std::_Exit(failures != 0);
}

SESSION_CASE(unmapped_handles_that_share_their_pages_take_no_more_memory) {
    Gpu other(Ints(1));
    append(other.data, 1, 0);
    Mapped memory;
    size_t before, after, all;
    for (int i = 0; i < 3; i++) memory.fill(i, i + 1);
    OK(hipMemUnmap(memory.part(1), memory.size));
    OK(hipMemGetInfo(&before, &all));
    copy_word<<<1, 1>>>(other.data, memory.part(2));
    IS(other.read()[0], 3);
    OK(hipMemGetInfo(&after, &all));
    HOLDS(after + memory.size / 2 > before);
    // Alone, they leave with their page, and come back.
    OK(hipMemUnmap(memory.part(0), memory.size));
    OK(hipMemUnmap(memory.part(2), memory.size));
    append(other.data, 1, 0);
    OK(hipMemGetInfo(&after, &all));
    HOLDS(after > before);
    for (int i = 0; i < 3; i++) {
        OK(hipMemMap(memory.part(i), memory.size, 0, memory.handles[i], 0));
        memory.allow(i, hipMemAccessFlagsProtRead);
        IS(memory.last(i), i + 1);
    }
    memory.free();
}
