// Scenes in which processes give each other memory and events. A process and the partner that it starts
// talk through a socket.

#include <sys/socket.h>

static int partner = 100;

static pid_t start_partner(const char* scene) {
    int ends[2];
    HOLDS(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 && dup2(ends[1], 100) == 100);
    pid_t child = start(scene);
    close(100), close(ends[1]);
    partner = ends[0];
    return child;
}

template <class T> static void tell(const T& value) {
    HOLDS(write(partner, &value, sizeof value) == sizeof value);
}

template <class T = int> static T hear() {
    T value;
    HOLDS(recv(partner, &value, sizeof value, MSG_WAITALL) == sizeof value);
    return value;
}

static void give(int* data) {
    hipIpcMemHandle_t handle;
    OK(hipIpcGetMemHandle(&handle, data));
    tell(handle);
}

static int* take(hipIpcMemHandle_t handle = hear<hipIpcMemHandle_t>()) {
    void* data;
    OK(hipIpcOpenMemHandle(&data, handle, hipIpcMemLazyEnablePeerAccess));
    return static_cast<int*>(data);
}

static hipEvent_t shareable_event() {
    hipEvent_t event;
    OK(hipEventCreateWithFlags(&event, hipEventInterprocess | hipEventDisableTiming));
    return event;
}

static void give(hipEvent_t event) {
    hipIpcEventHandle_t handle;
    OK(hipIpcGetEventHandle(&handle, event));
    tell(handle);
}

static hipEvent_t take_event() {
    hipEvent_t event;
    OK(hipIpcOpenEventHandle(&event, hear<hipIpcEventHandle_t>()));
    return event;
}

static size_t free_bytes() {
    size_t left, all;
    OK(hipMemGetInfo(&left, &all));
    return left;
}

static void adds_to_what_it_is_given() {
    auto handle = hear<hipIpcMemHandle_t>();
    int* data = take(handle);
    HOLDS(take(handle) == data && hipFree(data) == hipErrorInvalidValue);
    OK(hipIpcCloseMemHandle(data));
    for (int round = 0; round < 20; round++) {
        HOLDS(hear() == value_at(data));
        add_one<<<1, 1>>>(data);
        OK(hipDeviceSynchronize());
        tell(0);
    }
    OK(hipIpcCloseMemHandle(data));
    HOLDS(hipIpcCloseMemHandle(data) == hipErrorInvalidValue);
}

// A copy that has returned is there for the other process, though this one has not waited for the GPU.
static void shares_memory() {
    pid_t child = start_partner("adds_to_what_it_is_given");
    std::vector<int> values(1 << 14);
    int* data = on_gpu(values);
    give(data);
    for (int round = 0; round < 20; round++) {
        values[0] = 10 * round;
        OK(hipMemcpy(data, values.data(), values.size() * sizeof(int), hipMemcpyHostToDevice));
        OK(hipStreamSynchronize(nullptr));
        tell(values[0]), hear();
        HOLDS(value_at(data) == values[0] + 1);
    }
    HOLDS(status_of(child) == 0);
}

static void gives_and_goes() {
    int* data;
    OK(hipMalloc(&data, 8 << 20));
    put<<<1, 1>>>(data, 77);
    OK(hipDeviceSynchronize());
    give(data);
    int how = hear();
    if (how == 0) OK(hipFree(data));
    if (how == 1) raise(SIGKILL);
}

static void shares_beyond_the_exporters_end() {
    size_t before = free_bytes();
    for (int how = 0; how < 3; how++) {
        pid_t child = start_partner("gives_and_goes");
        auto handle = hear<hipIpcMemHandle_t>();
        int* data = take(handle);
        tell(how);
        HOLDS(status_of(child) == (how == 1 ? SIGKILL : 0));
        run("works");
        HOLDS(value_at(data) == 77 && free_bytes() <= before - (8 << 20));
        OK(hipIpcCloseMemHandle(data));
        while (free_bytes() != before) usleep(1000);
        void* again;
        if (how == 2) HOLDS(hipIpcOpenMemHandle(&again, handle, 1) == hipErrorInvalidHandle);
    }
}

static void records_behind_a_gate() {
    int* words = on_gpu<int>({0, 0, 0});
    hipEvent_t event = shareable_event();
    give(words), hear();
    poll_gate<<<1, 1>>>(words);
    put<<<1, 1>>>(words + 2, 5);
    OK(hipEventRecord(event, nullptr));
    give(event);
    if (hear()) raise(SIGKILL);
    OK(hipEventSynchronize(event));
    HOLDS(value_at(words + 2, new_stream()) == 7);
}

// Has a stream wait for an event that the partner has recorded behind a polling kernel.
static void await_partner(bool is_killed) {
    pid_t child = start_partner("records_behind_a_gate");
    int* words = take();
    work(), tell(0);
    hipEvent_t event = take_event();
    hipStream_t waiter = new_stream(), opener = new_stream();
    HOLDS(hipEventQuery(event) == hipErrorNotReady);
    OK(hipStreamWaitEvent(waiter, event, 0));
    add_one<<<1, 1, 0, waiter>>>(words + 2);
    while (!value_at(words + 1, opener)) {}
    HOLDS(value_at(words + 2, opener) == 0 && hipStreamQuery(waiter) == hipErrorNotReady);
    if (is_killed) {
        tell(1);
        HOLDS(hipStreamSynchronize(waiter) == hipErrorLaunchFailure);
        return;
    }
    add_one<<<1, 1, 0, waiter>>>(words + 2);
    OK(hipEventRecord(event, waiter));
    tell(0);
    put<<<1, 1, 0, opener>>>(words, 1);
    HOLDS(status_of(child) == 0);
    OK(hipEventQuery(event));
    OK(hipEventDestroy(event));
}

static void shares_what_a_fault_takes() {
    pid_t child = start_partner("gives_and_goes");
    int *data = take(), value;
    tell(2);
    HOLDS(status_of(child) == 0);
    run("faults");
    HOLDS(hipMemcpy(&value, data, sizeof value, hipMemcpyDeviceToHost) == hipErrorLaunchFailure);
}

static void shares_nothing_else() {
    hipIpcMemHandle_t handle = {};
    hipIpcEventHandle_t other;
    hipEvent_t event;
    void *opened, *managed, *pooled;
    OK(hipMallocManaged(&managed, 8));
    OK(hipMallocAsync(&pooled, 8, nullptr));
    OK(hipEventCreateWithFlags(&event, hipEventDisableTiming));
    HOLDS(hipIpcOpenMemHandle(&opened, handle, 1) == hipErrorInvalidValue);
    HOLDS(hipIpcGetEventHandle(&other, event) != hipSuccess);
    for (void* bad : {managed, pooled, (void*)&handle})
        HOLDS(hipIpcGetMemHandle(&handle, bad) == hipErrorInvalidValue);
    int* own = on_gpu<int>({1});
    OK(hipIpcGetMemHandle(&handle, own));
    HOLDS(hipIpcOpenMemHandle(&opened, handle, 1) == hipErrorInvalidContext);
    HOLDS(hipIpcCloseMemHandle(own) == hipErrorInvalidValue);
}

static void forks_and_imports() {
    int* parents = on_gpu<int>({11});
    hipIpcMemHandle_t handle;
    OK(hipIpcGetMemHandle(&handle, parents));
    pid_t child = fork();
    if (child == 0) put<<<1, 1>>>(take(handle), 99), _exit(hipDeviceSynchronize());
    HOLDS(status_of(child) == 0 && value_at(parents) == 99);
}
