// Streams and events.

CASE(stream_handles) {
    hipStream_t stream;
    unsigned flags = 0;
    int priority = 0;
    IS(hipStreamCreateWithFlags(&stream, 0xff), hipErrorInvalidValue);
    OK(hipStreamCreateWithPriority(&stream, hipStreamNonBlocking, -100));
    OK(hipStreamGetFlags(stream, &flags));
    OK(hipStreamGetPriority(stream, &priority));
    IS(flags, hipStreamNonBlocking);
    IS(priority, BY_VENDOR(-1, -5));
    int least = 0, greatest = 0;
    OK(hipDeviceGetStreamPriorityRange(&least, &greatest));
    IS(least, BY_VENDOR(1, 0));
    IS(greatest, priority);
    IS(hipStreamAddCallback(stream, nullptr, nullptr, 0), hipErrorInvalidValue);
    OK(hipStreamDestroy(stream));
    // NVIDIA's driver crashes on a stale handle.
    AMD_ONLY(IS(hipStreamDestroy(stream), hipErrorContextIsDestroyed);)
    IS(hipStreamDestroy(nullptr), hipErrorInvalidHandle);
    IS(hipStreamDestroy(hipStreamPerThread), hipErrorInvalidHandle);
}

CASE(the_null_stream_takes_turns) {
    Gpu value({0});
    Stream blocking, other;
    Gate gate(blocking);
    append(value.data, 1, 1, blocking);
    append(value.data, 1, 2);
    append(value.data, 1, 3, other);
    append(value.data, 1, 4);
    append(value.data, 1, 5, hipStreamPerThread);
    IS(hipStreamQuery(nullptr), hipErrorNotReady);
    IS(hipStreamQuery(other), hipErrorNotReady);
    IS(hipStreamQuery(hipStreamPerThread), hipErrorNotReady);
    gate.open();
    IS(value.read()[0], 12345);
}

CASE(events) {
    Gpu value({0});
    Stream first(hipStreamNonBlocking), second(hipStreamNonBlocking);
    hipEvent_t start, stop, untimed;
    float ms = 0;
    OK(hipEventCreate(&start));
    OK(hipEventCreate(&stop));
    OK(hipEventCreateWithFlags(&untimed, hipEventDisableTiming));
    IS(hipEventQuery(start), hipSuccess);
    IS(hipEventElapsedTime(&ms, start, stop), hipErrorInvalidHandle);
    IS(hipEventCreateWithFlags(&stop, hipEventInterprocess), hipErrorInvalidValue);
    IS(hipEventRecord(nullptr), hipErrorInvalidHandle);
    (void)hipGetLastError();

    Gate gate(first);
    OK(hipEventRecord(start, first));
    append(value.data, 1, 1, first);
    OK(hipEventRecord(untimed, first));
    OK(hipStreamWaitEvent(second, untimed, 0));
    append(value.data, 1, 2, second);
    OK(hipEventRecord(stop, second));
    IS(hipEventQuery(stop), hipErrorNotReady);
    IS(hipEventElapsedTime(&ms, start, stop), hipErrorNotReady);
    IS(hipEventElapsedTime(&ms, start, untimed), hipErrorInvalidHandle);
    // The wait outlives its event.
    OK(hipEventDestroy(untimed));
    gate.open();
    OK(hipEventSynchronize(stop));
    OK(hipEventElapsedTime(&ms, start, stop));
    HOLDS(ms > 0);
    IS(value.read()[0], 12);
    OK(hipEventDestroy(start));
    OK(hipEventDestroy(stop));
    AMD_ONLY(IS(hipEventDestroy(stop), hipErrorContextIsDestroyed);)
}

// Holds a stream, puts a launch and a download behind that, and gives what a wait left in memory.
template <class Wait>
static int after_waiting(hipStream_t stream, Wait wait) {
    Gpu value({4});
    int* pinned;
    OK(hipHostMalloc(&pinned, 4));
    *pinned = 0;
    Gate gate(stream);
    append(value.data, 1, 2, stream);
    OK(hipMemcpyAsync(pinned, value.data, 4, hipMemcpyDeviceToHost, stream));
    std::thread opener = gate.open_soon();
    wait();
    int found = *pinned;
    opener.join();
    OK(hipHostFree(pinned));
    return found;
}

CASE(a_wait_returns_when_work_is_done) {
    Stream stream;
    hipEvent_t event;
    OK(hipEventCreate(&event));
    auto for_stream = [&] { OK(hipStreamSynchronize(stream)); };
    auto for_null_stream = [&] { OK(hipStreamSynchronize(nullptr)); };
    auto for_event = [&] {
        OK(hipEventRecord(event, stream));
        OK(hipEventSynchronize(event));
    };
    Gpu other({0});
    auto for_upload = [&] { OK(hipMemcpy(other.data, &event, 4, hipMemcpyHostToDevice)); };
    IS(after_waiting(stream, for_stream), 42);
    IS(after_waiting(stream, for_null_stream), 42);
    IS(after_waiting(stream, for_event), 42);
    IS(after_waiting(stream, for_upload), 42);
    auto for_pageable = [&] {
        OK(hipMemcpyAsync(other.data, &event, 4, hipMemcpyDefault, stream));
    };
    // CUDA leaves open whether this waits.
    AMD_ONLY(IS(after_waiting(stream, for_pageable), 42);)
}

CASE(a_device_sync_covers_every_stream) {
    Stream blocking, free(hipStreamNonBlocking);
    auto for_device = [] { OK(hipDeviceSynchronize()); };
    IS(after_waiting(blocking, for_device), 42);
    IS(after_waiting(free, for_device), 42);
    IS(after_waiting(hipStreamPerThread, for_device), 42);
}

CASE(a_destroyed_stream_finishes_its_work) {
    hipStream_t stream;
    OK(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
    auto destroy = [&] {
        OK(hipStreamDestroy(stream));
        // Only AMD's runtime waits for the stream.
        if (BY_VENDOR(false, true)) OK(hipDeviceSynchronize());
    };
    IS(after_waiting(stream, destroy), 42);
}

#ifndef __NVCC__
CASE(a_thread_ends_after_its_own_stream) {
    Gpu value({4});
    int* pinned;
    OK(hipHostMalloc(&pinned, 4));
    *pinned = 0;
    auto dawdle = [](hipStream_t, hipError_t, void*) {
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
    };
    std::thread([&] {
        OK(hipStreamAddCallback(hipStreamPerThread, dawdle, nullptr, 0));
        append(value.data, 1, 2, hipStreamPerThread);
        OK(hipMemcpyAsync(pinned, value.data, 4, hipMemcpyDeviceToHost, hipStreamPerThread));
    }).join();
    IS(*pinned, 42);
    OK(hipHostFree(pinned));
}
#endif

// ROCm 6 dropped this.
SESSION_CASE(on_rocm_5_a_blocking_stream_is_busy_while_the_null_stream_is) {
    Stream blocking, free(hipStreamNonBlocking);
    auto wait = [&] { OK(hipStreamSynchronize(blocking)); };
    IS(after_waiting(nullptr, wait), 42);
    Gate gate(nullptr);
    IS(hipStreamQuery(blocking), hipErrorNotReady);
    IS(hipStreamQuery(free), hipSuccess);
    gate.open();
}

// Under ROCm 6.3 on the simulator, one run in some hundreds hangs in `hipFree` as other threads end.
GPU_CASE(threads_do_not_share_buffers) {
    std::atomic<int> right{0};
    std::vector<std::thread> threads;
    for (int number = 1; number <= 6; number++)
        threads.emplace_back([&right, number] {
            Gpu values(Ints(3000));
            for (int round = 0; round < 4; round++) {
                Ints host(values.count, number * 10 + round);
                OK(hipMemcpyAsync(values.data, host.data(), values.bytes(), hipMemcpyDefault,
                                  hipStreamPerThread));
                append(values.data, values.count, 9, hipStreamPerThread);
                right += values.read(hipStreamPerThread) == Ints(values.count, host[0] * 10 + 9);
            }
        });
    for (std::thread& thread : threads) thread.join();
    IS(right.load(), 24);
}
