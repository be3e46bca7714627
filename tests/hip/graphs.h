// Graphs and stream capture.

#include <dlfcn.h>

// A call that is newer than the headers and the library that this is built with.
template <typename... Args> static hipError_t newer(const char* name, Args... args) {
    std::string symbol = BY_VENDOR(name, "cuda" + std::string(name + 3));
    return reinterpret_cast<hipError_t (*)(Args...)>(dlsym(RTLD_DEFAULT, symbol.c_str()))(args...);
}

struct Graph {
    hipGraph_t handle = nullptr;

    Graph() { OK(hipGraphCreate(&handle, 0)); }
    explicit Graph(hipStream_t captured) { OK(hipStreamEndCapture(captured, &handle)); }
    Graph(const Graph&) = delete;
    ~Graph() { OK(hipGraphDestroy(handle)); }
    operator hipGraph_t() const { return handle; }

    std::vector<hipGraphNode_t> nodes() const {
        size_t count = 0;
        OK(hipGraphGetNodes(handle, nullptr, &count));
        std::vector<hipGraphNode_t> all(count);
        OK(hipGraphGetNodes(handle, all.data(), &count));
        return all;
    }

    // A node that does what `append` does.
    hipGraphNode_t append(Gpu& gpu, int digit, std::vector<hipGraphNode_t> after = {}) {
        int count = gpu.count, factor = 10;
        void* args[] = {&gpu.data, &count, &factor, &digit};
        hipKernelNodeParams params{};
        params.func = (void*)scale_add, params.kernelParams = args;
        params.gridDim = dim3(1), params.blockDim = dim3(64);
        hipGraphNode_t node;
        OK(hipGraphAddKernelNode(&node, handle, after.data(), after.size(), &params));
        return node;
    }
};

struct Instance {
    hipGraphExec_t handle;

    explicit Instance(hipGraph_t graph) {
        OK(hipGraphInstantiate(&handle, graph, nullptr, nullptr, 0));
    }
    Instance(const Instance&) = delete;
    ~Instance() { OK(hipGraphExecDestroy(handle)); }
    operator hipGraphExec_t() const { return handle; }
};

CASE(a_graph_runs_its_nodes_in_the_order_of_its_edges) {
    Gpu gpu({0, 0});
    Stream stream;
    Graph graph, child;
    child.append(gpu, 3, {child.append(gpu, 2)});
    hipGraphNode_t last = graph.append(gpu, 4), first = graph.append(gpu, 1), nested, fill;
    OK(hipGraphAddChildGraphNode(&nested, graph, &first, 1, child));
    hipMemsetParams zeros{};
    zeros.dst = gpu.data, zeros.elementSize = 4, zeros.width = zeros.height = 1;
    OK(hipGraphAddMemsetNode(&fill, graph, nullptr, 0, &zeros));
    hipGraphNode_t from[] = {nested, fill}, to[] = {last, first};
    OK(hipGraphAddDependencies(graph, from, to, 2));
    IS(hipGraphAddDependencies(graph, from, to, 1), hipErrorInvalidValue);
    size_t roots = 0, edges = 0;
    OK(hipGraphGetRootNodes(graph, nullptr, &roots));
    OK(hipGraphGetEdges(graph, nullptr, nullptr, &edges));
    IS(roots * 10 + edges, 13);
    Instance instance(graph);
    for (int i = 0; i < 2; i++) OK(hipGraphLaunch(instance, stream));
    HOLDS(gpu.read(stream) == Ints({1234, 12341234}));
}

SESSION_CASE(a_graph_copies_pageable_memory_in_its_own_order) {
    Gpu gpu({0});
    Stream stream;
    Graph graph;
    int host = 0, result = 0;
    hipGraphNode_t call, up, down;
    hipHostNodeParams raise{[](void* data) { ++*static_cast<int*>(data); }, &host};
    OK(hipGraphAddHostNode(&call, graph, nullptr, 0, &raise));
    OK(hipGraphAddMemcpyNode1D(&up, graph, &call, 1, gpu.data, &host, 4, hipMemcpyHostToDevice));
    hipGraphNode_t kernel = graph.append(gpu, 7, {up});
    auto copy_down = [&](size_t len) {
        auto way = hipMemcpyDeviceToHost;
        return hipGraphAddMemcpyNode1D(&down, graph, &kernel, 1, &result, gpu.data, len, way);
    };
    IS(copy_down(5), hipErrorInvalidValue);
    OK(copy_down(4));
    Instance instance(graph);
    {
        Gate gate(stream);
        for (int i = 0; i < 3; i++) OK(hipGraphLaunch(instance, stream));
        IS(host, 0);
    }
    IS(result, 37);
    OK(hipGraphLaunch(instance, stream));
    OK(hipMemcpyAsync(gpu.data, &result, 4, hipMemcpyHostToDevice, stream));
    IS(gpu.read(stream)[0], 47);
    OK(hipGraphAddDependencies(graph, &down, &call, 1));
    hipGraphExec_t cyclic;
    IS(hipGraphInstantiate(&cyclic, graph, nullptr, nullptr, 0), hipErrorInvalidValue);
    OK(hipGraphDestroyNode(down));
    IS(hipGraphDestroyNode(down), hipErrorInvalidValue);
}

__global__ void meet(int* own, int* other) {
    atomicAdd(own, 1);
    while (!atomicAdd(other, 0)) {}
}

// Adds a kernel that ends only once the one for the other word has begun.
static void add_meeting(Graph& graph, Gpu& words, int own, std::vector<hipGraphNode_t> after = {}) {
    int *mine = words.data + own, *other = words.data + 1 - own;
    void* args[] = {&mine, &other};
    hipKernelNodeParams params{};
    params.func = (void*)meet, params.kernelParams = args;
    params.gridDim = params.blockDim = dim3(1);
    hipGraphNode_t node;
    OK(hipGraphAddKernelNode(&node, graph, after.data(), after.size(), &params));
}

SESSION_CASE(branches_poll_for_each_other_past_a_host_function) {
    Gpu words({0, 0}), digits({0});
    Stream stream;
    Graph graph;
    hipGraphNode_t first = graph.append(digits, 1), call;
    hipHostNodeParams nothing{[](void*) {}, nullptr};
    OK(hipGraphAddHostNode(&call, graph, &first, 1, &nothing));
    add_meeting(graph, words, 0, {call});
    add_meeting(graph, words, 1);
    Instance instance(graph);
    OK(hipGraphLaunch(instance, stream));
    HOLDS(words.read(stream) == Ints({1, 1}));
}

struct Ballast {
    char bytes[4000];
};

__global__ void take_ballast(Ballast) {}

SESSION_CASE(branches_poll_for_each_other_with_no_room_to_cache_them) {
    Gpu words({0, 0}), digits({0});
    Stream stream;
    Graph graph;
    add_meeting(graph, words, 0);
    add_meeting(graph, words, 1, {graph.append(digits, 2, {graph.append(digits, 1)})});
    OK(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
    for (int i = 0; i < 256; i++) take_ballast<<<1, 1, 0, stream>>>({});
    Graph heavy(stream);
    // Of the 256 MiB, each heavy instance takes just over 1 MiB, and any other over 32 KiB.
    std::vector<std::unique_ptr<Instance>> instances;
    for (int i = 0; i < 300; i++) instances.push_back(std::make_unique<Instance>(i < 256 ? heavy : graph));
    OK(hipGraphLaunch(*instances.back(), stream));
    HOLDS(words.read(stream) == Ints({1, 1}) && digits.read(stream) == Ints({12}));
    // With more branches than streams, each still runs once.
    Graph wide;
    hipGraphNode_t root = wide.append(digits, 3);
    for (int branch = 0; branch < 5; branch++) add_meeting(wide, words, 0, {root});
    Instance last(wide);
    OK(hipGraphLaunch(last, stream));
    HOLDS(words.read(stream) == Ints({6, 1}));
}

// As llama.cpp does: it keeps the pointers that it was given, and changes an argument through them.
SESSION_CASE(a_captured_kernel_is_changed_through_its_own_parameters) {
    Gpu left({0}), right({0});
    Stream stream, side;
    hipEvent_t fork, join;
    for (hipEvent_t* event : {&fork, &join}) OK(hipEventCreate(event));
    OK(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
    append(left.data, 1, 1, stream);
    OK(hipEventRecord(fork, stream));
    OK(hipStreamWaitEvent(side, fork, 0));
    OK(hipMemcpyAsync(right.data, left.data, 4, hipMemcpyDeviceToDevice, side));
    OK(hipEventRecord(join, side));
    OK(hipStreamWaitEvent(stream, join, 0));
    append(right.data, 1, 9, stream);
    Graph graph(stream);
    IS(graph.nodes().size(), 3);
    IS(left.read()[0], 0);
    Instance instance(graph);
    hipKernelNodeParams params;
    OK(hipGraphKernelNodeGetParams(graph.nodes()[0], &params));
    HOLDS(params.func == (void*)scale_add && *static_cast<int*>(params.kernelParams[3]) == 1);
    for (int digit : {2, 3}) {
        OK(hipGraphLaunch(instance, stream));
        params.kernelParams[3] = &digit;
        OK(hipGraphKernelNodeSetParams(graph.nodes()[0], &params));
        hipGraphNode_t bad;
        hipGraphExecUpdateResult result;
        OK(hipGraphExecUpdate(instance, graph, &bad, &result));
    }
    OK(hipGraphLaunch(instance, stream));
    IS(right.read(stream)[0], 1239);
    OK(newer("hipGraphNodeSetEnabled", instance.handle, graph.nodes()[0], 0u));
    OK(hipGraphLaunch(instance, stream));
    IS(right.read(stream)[0], 1239);
}

SESSION_CASE(a_capture_refuses_what_cannot_be_a_node) {
    Gpu gpu({0});
    Stream stream, side;
    hipEvent_t event;
    OK(hipEventCreate(&event));
    auto spoils = [&](auto call, hipError_t error, hipError_t at_the_end) {
        hipGraph_t graph;
        OK(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
        OK(hipEventRecord(event, stream));
        IS(call(), error);
        IS(hipStreamEndCapture(stream, &graph), at_the_end);
    };
    auto spoilt = hipErrorStreamCaptureInvalidated;
    spoils([&] { return hipStreamSynchronize(stream); }, hipErrorStreamCaptureUnsupported, spoilt);
    spoils([&] { return hipMemset(gpu.data, 1, 4); }, hipErrorStreamCaptureImplicit, spoilt);
    spoils([&] { return hipEventQuery(event); }, hipErrorCapturedEvent, spoilt);
    auto unjoined = [&] {
        OK(hipStreamWaitEvent(side, event, 0));
        return hipMemsetAsync(gpu.data, 1, 4, side);
    };
    spoils(unjoined, hipSuccess, hipErrorStreamCaptureUnjoined);
    IS(gpu.read(side)[0], 0);
}

SESSION_CASE(graph_memory_and_user_objects_outlive_their_graph) {
    Gpu out({0});
    Stream stream;
    int* memory;
    std::atomic<int> destroyed{0};
    void* object;
    void (*destroy)(void*) = [](void* count) { ++*static_cast<std::atomic<int>*>(count); };
    OK(newer("hipUserObjectCreate", &object, &destroyed, destroy, 2u, 1u));
    OK(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
    OK(hipMallocAsync((void**)&memory, 4, stream));
    OK(hipMemsetD32Async(memory, 5, 1, stream));
    {
        Stream held;
        Gate gate(held);
        {
            Graph graph(stream);
            OK(newer("hipGraphRetainUserObject", graph.handle, object, 2u, 1u));
            Instance instance(graph);
            OK(hipGraphLaunch(instance, held));
            IS(hipGraphLaunch(instance, held), hipErrorInvalidValue);
            OK(hipFreeAsync(memory, held));
            OK(hipGraphLaunch(instance, held));
        }
        IS(destroyed, 0);
    }
    IS(destroyed, 1);
    OK(hipMemcpy(out.data, memory, 4, hipMemcpyDeviceToDevice));
    IS(out.read()[0], 5);
    OK(hipFree(memory));
    size_t reserved = 1;
    OK(newer("hipDeviceGetGraphMemAttribute", 0, 2, &reserved));
    IS(reserved, 0);
}

// Run with two GPUs.
SESSION_CASE(two_gpus) {
    int count = 0, can = 1, *managed;
    OK(hipGetDeviceCount(&count));
    OK(hipDeviceCanAccessPeer(&can, 0, 1));
    IS(count * 10 + can, 20);
    OK(hipMallocManaged(&managed, 4));
    Gpu here(counting(100000));
    Stream first;
    hipEvent_t done;
    OK(hipEventCreate(&done));
    Graph graph;
    graph.append(here, 8);
    OK(hipSetDevice(1));
    Gpu there(Ints(100000));
    Stream second;
    IS(hipEventRecord(done, second), hipErrorInvalidHandle);
    {
        Gate gate(first);
        append(here.data, here.count, 1, first);
        append(managed, 1, 1, first);
        OK(hipEventRecord(done, first));
        OK(hipStreamWaitEvent(second, done, 0));
        OK(hipMemcpyPeerAsync(there.data, 1, here.data, 0, here.bytes(), second));
        append(there.data, there.count, 2, second);
        append(managed, 1, 2, second);
        OK(hipGraphLaunch(Instance(graph), second));
    }
    IS(there.read()[99999], 9999912);
    IS(*managed, 12);
    IS(here.read()[3], 318);
    OK(hipFree(managed));
}
