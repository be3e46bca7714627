// Allocation, copies and fills.

CASE(allocation) {
    int *gpu = nullptr, *pinned = nullptr, local = 0;
    void* start = &local;
    size_t size = 0;
    IS(hipMalloc(&start, 0), hipSuccess);
    HOLDS(start == nullptr);
    IS(hipMalloc(&start, size_t(1) << 60), hipErrorOutOfMemory);
    IS(hipMalloc(nullptr, 1), hipErrorInvalidValue);
    IS(hipFree(nullptr), hipSuccess);
    IS(hipFree(&local), hipErrorInvalidValue);

    OK(hipMalloc(&gpu, 1000));
    IS(size_t(gpu) % 256, 0);
    OK(hipMemGetAddressRange(&start, &size, gpu + 10));
    HOLDS(start == gpu && size == 1000);
    IS(hipMemGetAddressRange(&start, &size, &local), hipErrorNotFound);
    hipPointerAttribute_t attributes;
    OK(hipPointerGetAttributes(&attributes, gpu + 1));
    HOLDS(attributes.devicePointer == gpu + 1 && !attributes.hostPointer);
    AMD_ONLY(IS(attributes.isManaged, 0);)
    OK(hipFree(gpu));
    IS(hipFree(gpu), hipErrorInvalidValue);

    unsigned flags = 0;
    OK(hipHostMalloc(&pinned, 64, hipHostMallocPortable));
    OK(hipHostGetFlags(&flags, pinned));
    IS(flags, hipHostMallocPortable | BY_VENDOR(0, hipHostMallocMapped));
    OK(hipPointerGetAttributes(&attributes, pinned + 1));
    HOLDS(attributes.hostPointer == pinned + 1 && attributes.devicePointer == pinned + 1);
    OK(hipHostFree(pinned));
    AMD_ONLY(IS(hipHostMalloc(&pinned, 64, hipHostMallocCoherent | hipHostMallocNonCoherent),
       hipErrorInvalidValue);)
    IS(hipHostUnregister(&local), hipErrorHostMemoryNotRegistered);
}

CASE(copies) {
    Gpu a(counting(1000)), b(Ints(1000));
    Ints host(1000), other(1000);
    OK(hipMemcpy(b.data + 1, a.data, 999 * 4, hipMemcpyDeviceToDevice));
    OK(hipMemcpy(host.data(), b.data + 1, 999 * 4, hipMemcpyDefault));
    OK(hipMemcpy(other.data(), host.data(), 999 * 4, hipMemcpyHostToHost));
    HOLDS(Ints(other.begin(), other.end() - 1) == counting(999));

    // The source is the program's again as soon as the call returns.
    Stream stream(hipStreamNonBlocking);
    host.assign(1000, 7);
    OK(hipMemcpyAsync(a.data, host.data(), a.bytes(), hipMemcpyHostToDevice, stream));
    host.assign(1000, 8);
    HOLDS(a.read(stream) == Ints(1000, 7));
    // A plain copy is done for every stream.
    OK(hipMemcpy(a.data, host.data(), a.bytes(), hipMemcpyHostToDevice));
    // NVIDIA's driver may return before the last bytes have arrived.
    IS(BY_VENDOR(hipStreamQuery, hipStreamSynchronize)(nullptr), hipSuccess);
    HOLDS(a.read(stream) == Ints(1000, 8));

    IS(hipMemcpy(a.data + 1, host.data(), a.bytes(), hipMemcpyHostToDevice), hipErrorInvalidValue);
    IS(hipMemcpy(nullptr, a.data, 4, hipMemcpyDeviceToHost), hipErrorInvalidValue);
    IS(hipMemcpy(nullptr, nullptr, 0, hipMemcpyDeviceToHost), hipSuccess);
    IS(hipMemcpy(host.data(), other.data(), 4, hipMemcpyHostToDevice), hipErrorInvalidValue);
    IS(hipMemcpy(host.data(), a.data, 4, hipMemcpyKind(7)), hipErrorInvalidMemcpyDirection);
}

CASE(strided_copies_move_their_bytes) {
    // A box of 3 x 4 x 2 integers goes from one block to the GPU, across it, and into another.
    const Ints source = counting(8 * 6 * 4);
    Ints target(source.size(), -1), wanted = target;
    hipPitchedPtr first, second;
    OK(hipMalloc3D(&first, make_hipExtent(20, 5, 3)));
    OK(hipMalloc3D(&second, make_hipExtent(300, 7, 2)));
    auto box = [](hipPitchedPtr to, hipPos to_at, hipPitchedPtr from, hipPos from_at) {
        hipMemcpy3DParms copy = {};
        copy.dstPtr = to, copy.dstPos = to_at, copy.srcPtr = from, copy.srcPos = from_at;
        copy.extent = make_hipExtent(12, 4, 2), copy.kind = hipMemcpyDefault;
        return hipMemcpy3D(&copy);
    };
    auto block = [](const Ints& ints) { return make_hipPitchedPtr((void*)ints.data(), 32, 32, 6); };
    OK(box(first, {4, 1, 1}, block(source), {8, 2, 1}));
    OK(box(second, {0, 3, 0}, first, {4, 1, 1}));
    OK(box(block(target), {16, 0, 2}, second, {0, 3, 0}));
    for (int z = 0; z < 2; z++)
        for (int y = 0; y < 4; y++)
            for (int x = 0; x < 3; x++)
                wanted[(z + 2) * 48 + y * 8 + x + 4] = source[(z + 1) * 48 + (y + 2) * 8 + x + 2];
    HOLDS(target == wanted);
    IS(box(first, {4, 2, 2}, block(source), {0, 0, 0}), hipErrorInvalidValue);

    Ints packed(6);
    OK(hipMemcpy2DAsync(first.ptr, first.pitch, source.data(), 32, 8, 3, hipMemcpyHostToDevice,
                        nullptr));
    OK(hipMemcpy2D(packed.data(), 8, first.ptr, first.pitch, 8, 3, hipMemcpyDeviceToHost));
    HOLDS(packed == Ints({0, 1, 8, 9, 16, 17}));
    IS(hipMemcpy2D(packed.data(), 4, first.ptr, first.pitch, 8, 3, hipMemcpyDeviceToHost),
       hipErrorInvalidPitchValue);
    IS(hipMemcpy2D(second.ptr, 8, first.ptr, first.pitch, 8, 16, hipMemcpyDeviceToDevice),
       hipErrorInvalidValue);
    OK(hipFree(first.ptr));
    OK(hipFree(second.ptr));
}

CASE(fills) {
    Gpu values(Ints(8));
    OK(hipMemsetD32(values.data, 5, 8));
    OK(hipMemsetD16Async(values.data + 1, 0x0102, 2, nullptr));
    OK(hipMemset((char*)(values.data + 2) + 1, 0x103, 1));
    OK(hipMemset2D(values.data + 4, 8, 0xff, 4, 2));
    HOLDS(values.read() == Ints({5, 0x01020102, 0x305, 5, -1, 5, -1, 5}));
    OK(hipMemset3D(make_hipPitchedPtr(values.data, 8, 8, 2), 0, make_hipExtent(4, 1, 2)));
    HOLDS(values.read() == Ints({0, 0x01020102, 0x305, 5, 0, 5, -1, 5}));

    int *pinned, local;
    OK(hipHostMalloc(&pinned, 8));
    OK(hipMemsetAsync(pinned, 1, 8));
    OK(hipStreamSynchronize(nullptr));
    IS(pinned[1], 0x01010101);
    OK(hipHostFree(pinned));
    IS(hipMemset(values.data, 0, 33), hipErrorInvalidValue);
    IS(hipMemset(&local, 0, 4), hipErrorInvalidValue);
}

CASE(pinned_memory_is_read_in_stream_order) {
    Gpu from(counting(5000)), to(Ints(5000));
    Stream stream;
    int* pinned;
    OK(hipHostMalloc(&pinned, from.bytes()));
    auto mark = [](hipStream_t, hipError_t, void* data) { static_cast<int*>(data)[0] += 100; };
    Gate gate(stream);
    OK(hipMemcpyAsync(pinned, from.data, from.bytes(), hipMemcpyDeviceToHost, stream));
    OK(hipStreamAddCallback(stream, mark, pinned, 0));
    OK(hipMemcpyAsync(to.data, pinned, to.bytes(), hipMemcpyHostToDevice, stream));
    gate.open();
    Ints wanted = counting(5000);
    wanted[0] = 100;
    HOLDS(to.read(stream) == wanted);
    OK(hipHostFree(pinned));
}

struct Link {
    Link* next;
    int value;
};

__global__ void double_list(Link* link) {
    for (; link; link = link->next) link->value *= 2;
}

__managed__ int managed_count = 4;

__global__ void count_up() { managed_count++; }

CASE(managed_memory) {
    // The second link is reached only through the first.
    Link *head, *tail;
    OK(hipMallocManaged(&head, sizeof(Link)));
    OK(hipMallocManaged(&tail, sizeof(Link)));
    *head = {tail, 1}, *tail = {nullptr, 2};
    double_list<<<1, 1>>>(head);
    OK(hipDeviceSynchronize());
    IS(tail->value, 4);
    tail->value = 10;
    double_list<<<1, 1>>>(head);
    while (hipStreamQuery(nullptr) == hipErrorNotReady) std::this_thread::yield();
    IS(head->value * 100 + tail->value, 420);
    OK(hipFree(head));
    OK(hipFree(tail));
    OK(hipHostMalloc(&head, 2 * sizeof(Link), hipHostMallocNonCoherent));
    head[0] = {&head[1], 1}, head[1] = {nullptr, 3};
    double_list<<<1, 1>>>(head);
    OK(hipDeviceSynchronize());
    IS(head[1].value, 6);
    OK(hipHostFree(head));

    managed_count *= 2;
    count_up<<<1, 1>>>();
    OK(hipDeviceSynchronize());
    IS(managed_count, 9);

    // A host function sees what came before it, and what follows sees what it wrote.
    int* values;
    OK(hipMallocManaged(&values, 3000 * 4));
    std::fill_n(values, 3000, 1);
    auto append_three = [](hipStream_t, hipError_t, void* data) {
        for (int i = 0; i < 3000; i++)
            static_cast<int*>(data)[i] = static_cast<int*>(data)[i] * 10 + 3;
    };
    append(values, 3000, 2);
    OK(hipStreamAddCallback(nullptr, append_three, values, 0));
    append(values, 3000, 4);
    Gpu copy(Ints(3000));
    OK(hipMemcpy(copy.data, values, copy.bytes(), hipMemcpyDefault));
    HOLDS(Ints(values, values + 3000) == Ints(3000, 1234) && copy.read() == Ints(3000, 1234));
    OK(hipFree(values));
}

CASE(host_and_gpu_write_neighbours) {
    int* values;
    OK(hipHostMalloc(&values, 16, hipHostMallocMapped));
    std::fill_n(values, 4, 1);
    append(values + 1, 1, 2);
    values[0] = 5, values[2] = 6;
    append(values + 2, 1, 7);
    values[3] = 8;
    OK(hipDeviceSynchronize());
    HOLDS(Ints(values, values + 4) == Ints({5, 12, 67, 8}));
    OK(hipHostFree(values));
}

CASE(kernels_reach_pinned_memory) {
    Gpu source(Ints(5, 3));
    int *pinned, *on_gpu;
    OK(hipHostMalloc(&pinned, 5 * 4));
    // The kernel's first sight of the buffer comes while a download into it is under way.
    OK(hipMemcpyAsync(pinned, source.data, 5 * 4, hipMemcpyDeviceToHost));
    append(pinned + 1, 4, 1);
    OK(hipDeviceSynchronize());
    HOLDS(Ints(pinned, pinned + 5) == Ints({3, 31, 31, 31, 31}));
    take_mixed<<<1, 1>>>(1, Mixed{2, 3, pinned, 4}, 5LL << 32);
    OK(hipDeviceSynchronize());
    HOLDS(Ints(pinned, pinned + 5) == counting(5, 1));
    OK(hipHostFree(pinned));

    Ints own(100, 4);
    OK(hipHostRegister(own.data(), 400, hipHostRegisterMapped));
    OK(hipHostGetDevicePointer((void**)&on_gpu, own.data(), 0));
    append(on_gpu, 100, 5);
    OK(hipHostUnregister(own.data()));
    HOLDS(own == Ints(100, 45));
}

__global__ void double_list_at(Link** head) {
    for (Link* link = *head; link; link = link->next) link->value *= 2;
}

CASE(pinned_memory_is_reached_through_memory_by_its_device_pointer) {
    Gpu table(Ints(2));
    Link *head, *for_kernels;
    OK(hipHostMalloc(&head, sizeof(Link)));
    *head = {nullptr, 21};
    OK(hipHostGetDevicePointer((void**)&for_kernels, head, 0));
    OK(hipMemcpy(table.data, &for_kernels, 8, hipMemcpyHostToDevice));
    double_list_at<<<1, 1>>>((Link**)table.data);
    OK(hipDeviceSynchronize());
    IS(head->value, 42);
    OK(hipHostFree(head));
}

CASE(a_launch_does_not_wait_for_a_download_into_its_pinned_memory) {
    Gpu value({4});
    Stream stream;
    int* pinned;
    OK(hipHostMalloc(&pinned, 4));
    append(value.data, 1, 1);
    {
        Gate gate(stream);
        OK(hipMemcpyAsync(pinned, value.data, 4, hipMemcpyDeviceToHost, stream));
        append(pinned, 1, 2, stream);
        append(pinned, 1, 3, stream);
    }
    IS(*pinned, 4123);
    OK(hipHostFree(pinned));
}

__device__ int unnamed = 17;

__global__ void tell_address(int** address) { *address = &unnamed; }

SESSION_CASE(a_variable_is_copied_by_the_address_that_a_kernel_gave) {
    Gpu slot(Ints(2));
    int *address, value = 0;
    tell_address<<<1, 1>>>((int**)slot.data);
    OK(hipMemcpy(&address, slot.data, 8, hipMemcpyDefault));
    OK(hipMemcpy(&value, address, 4, hipMemcpyDefault));
    IS(value, 17);
}

__global__ void measure(int* length, int* begin, int* end) { *length = end - begin; }

CASE(the_end_of_pinned_memory_is_its_own) {
    const int count = 1 << 14;
    Gpu lengths(Ints(8));
    int* pinned[8];
    for (int*& each : pinned) OK(hipHostMalloc(&each, count * 4));
    for (int i = 0; i < 8; i++) measure<<<1, 1>>>(lengths.data + i, pinned[i], pinned[i] + count);
    HOLDS(lengths.read() == Ints(8, count));
    for (int* each : pinned) OK(hipHostFree(each));
}

CASE(stream_ordered_allocation) {
    Stream stream;
    hipMemPool_t pool;
    int *first, *second, result = 0;
    uint64_t used = 1, reserved = 1;
    OK(hipDeviceGetDefaultMemPool(&pool, 0));
    {
        Gate gate(stream);
        OK(hipMallocAsync((void**)&first, 4096, stream));
        OK(hipMemsetD32Async(first, 6, 1, stream));
        OK(hipFreeAsync(first, stream));
        OK(hipMallocAsync((void**)&second, 4096, stream));
        HOLDS(first == second);
    }
    OK(hipMemsetD32Async(second, 7, 1, stream));
    append(second, 1, 8, stream);
    OK(hipMemcpyWithStream(&result, second, 4, hipMemcpyDeviceToHost, stream));
    IS(result, 78);
    OK(hipMemPoolGetAttribute(pool, hipMemPoolAttrUsedMemCurrent, &used));
    IS(used, 4096);
    OK(hipFreeAsync(second, stream));
    OK(hipStreamSynchronize(stream));
    OK(hipMemPoolGetAttribute(pool, hipMemPoolAttrReservedMemCurrent, &reserved));
    IS(reserved, 0);
    IS(hipMemPoolDestroy(pool), hipErrorInvalidValue);
}
