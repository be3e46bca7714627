// Collectives as programs meet them, on a session's first three GPUs. It runs the cases that are named,
// or all, each in processes of its own. tests/cuda/build-hip.sh builds it for NVIDIA's GPUs too.

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#include "nccl.h"

constexpr int RANKS = 3;
// Several pieces, and shares that differ.
constexpr int COUNT = 50021;

#define CHECK(condition)                                                           \
    do {                                                                           \
        if (!(condition)) {                                                        \
            std::printf("line %d: %s is false\n", __LINE__, #condition);           \
            std::exit(1);                                                          \
        }                                                                          \
    } while (0)
#define OK(call) CHECK(int(call) == 0)

template <class T> struct Buffer {
    T* data;
    size_t count;

    Buffer(size_t count, std::function<T(int)> value) : count(count) {
        std::vector<T> values(count);
        for (size_t i = 0; i < count; i++) values[i] = value(i);
        OK(hipMalloc(&data, count * sizeof(T)));
        OK(hipMemcpy(data, values.data(), count * sizeof(T), hipMemcpyHostToDevice));
    }
    explicit Buffer(size_t count, T value = 0) : Buffer(count, [=](int) { return value; }) {}

    bool holds(std::function<T(int)> value, hipStream_t stream) const {
        std::vector<T> values(count);
        OK(hipMemcpyAsync(values.data(), data, count * sizeof(T), hipMemcpyDeviceToHost, stream));
        OK(hipStreamSynchronize(stream));
        for (size_t i = 0; i < count; i++)
            if (values[i] != value(i)) return false;
        return true;
    }
    bool is_all(T value, hipStream_t stream) const {
        return holds([=](int) { return value; }, stream);
    }
};
using Ints = Buffer<int>;

struct Rank {
    int rank;
    ncclComm_t comm;
    hipStream_t stream;
};

static hipStream_t new_stream() {
    hipStream_t stream;
    OK(hipStreamCreate(&stream));
    return stream;
}

// Runs a function in so many children, and checks that each succeeds or kills itself.
static void in_processes(int count, std::function<void(int)> run) {
    for (int index = 0; index < count; index++) {
        if (fork() == 0) run(index), std::exit(0);
    }
    for (int status; wait(&status) > 0;)
        CHECK(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
}

static void on_each_rank(std::function<void(Rank)> run) {
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    in_processes(RANKS, [&](int rank) {
        OK(hipSetDevice(rank));
        Rank own{rank, nullptr, new_stream()};
        OK(ncclCommInitRank(&own.comm, RANKS, id, rank));
        run(own);
    });
}

__global__ void scale_add(int* values, int factor, int addend) {
    values[threadIdx.x] = values[threadIdx.x] * factor + addend;
}

static int input(int rank, int i) { return 7 * i - 1000 * rank; }
static int sum(int i) { return input(0, i) + input(1, i) + input(2, i); }

static void each_collective() {
    on_each_rank([](Rank own) {
        int rank = own.rank;
        auto [_, comm, stream] = own;
        Ints from(RANKS * COUNT, [=](int i) { return input(rank, i); }), one(COUNT), all(RANKS * COUNT);
        auto of_each = [](int start) { return [=](int i) { return input(i / COUNT, start + i % COUNT); }; };

        OK(ncclAllReduce(from.data, one.data, COUNT, ncclInt32, ncclSum, comm, stream));
        CHECK(one.holds(sum, stream));
        OK(ncclReduce(from.data, rank == 1 ? one.data : nullptr, COUNT, ncclInt32, ncclMin, 1, comm, stream));
        CHECK(one.holds([=](int i) { return rank == 1 ? input(2, i) : sum(i); }, stream));
        OK(ncclReduceScatter(from.data, one.data, COUNT, ncclInt32, ncclAvg, comm, stream));
        CHECK(one.holds([=](int i) { return input(1, rank * COUNT + i); }, stream));
        OK(ncclBroadcast(from.data, all.data, RANKS * COUNT, ncclInt32, 2, comm, stream));
        CHECK(all.holds([](int i) { return input(2, i); }, stream));
        OK(ncclAllGather(from.data, all.data, COUNT, ncclInt32, comm, stream));
        CHECK(all.holds(of_each(0), stream));
        OK(ncclAlltoAll(from.data, all.data, COUNT, ncclInt32, comm, stream));
        CHECK(all.holds(of_each(rank * COUNT), stream));
        OK(ncclGather(from.data + 1, all.data, COUNT, ncclInt32, 0, comm, stream));
        CHECK(all.holds(of_each(rank == 0 ? 1 : rank * COUNT), stream));
        OK(ncclScatter(from.data, one.data, COUNT, ncclInt32, 1, comm, stream));
        CHECK(one.holds([=](int i) { return input(1, rank * COUNT + i); }, stream));

        // Round a ring, which would deadlock outside a group. The two halves are in different streams.
        int next = (rank + 1) % RANKS, last = (rank + RANKS - 1) % RANKS;
        OK(ncclGroupStart());
        OK(ncclSend(from.data, COUNT, ncclInt32, next, comm, new_stream()));
        OK(ncclRecv(one.data, COUNT, ncclInt32, last, comm, stream));
        OK(ncclGroupEnd());
        CHECK(one.holds([=](int i) { return input(last, i); }, stream));
#ifndef __NVCC__
        // Each rank gets as many elements from every other as its own number.
        size_t own_number = rank, sent[] = {0, 1, 2}, starts[] = {0, 10, 20};
        size_t received[] = {own_number, own_number, own_number}, places[] = {0, own_number, 2 * own_number};
        Ints few(RANKS * rank + 1);
        OK(ncclAllToAllv(from.data, sent, starts, few.data, received, places, ncclInt32, comm, stream));
        CHECK(few.holds([=](int i) { return i < RANKS * rank ? input(i / rank, 10 * rank + i % rank) : 0; }, stream));
#endif
        OK(ncclCommDestroy(comm));
    });
}

template <class T>
static bool reduces(Rank own, ncclDataType_t type, ncclRedOp_t op, std::vector<T> inputs, T wanted) {
    Buffer<T> values(77, inputs[own.rank]);
    OK(ncclAllReduce(values.data, values.data, values.count, type, op, own.comm, own.stream));
    return values.is_all(wanted, own.stream);
}

static void types_and_operators() {
    on_each_rank([](Rank own) {
        CHECK(reduces<int8_t>(own, ncclInt8, ncclMax, {-3, 2, -100}, 2));
        CHECK(reduces<int64_t>(own, ncclInt64, ncclProd, {1 << 20, -(1 << 20), 3}, -(3ll << 40)));
        CHECK(reduces<double>(own, ncclFloat64, ncclSum, {1e15, 0.25, -1}, 1e15 - 0.75));
        // Each of these is 1 + 2 + 4, but for the average of 1, 1 and 4.
        CHECK(reduces<uint16_t>(own, ncclFloat16, ncclSum, {0x3c00, 0x4000, 0x4400}, 0x4700));
        CHECK(reduces<uint16_t>(own, ncclBfloat16, ncclAvg, {0x3f80, 0x3f80, 0x4080}, 0x4000));
        CHECK(reduces<uint8_t>(own, ncclFloat8e4m3, ncclSum, {0x38, 0x40, 0x48}, 0x4e));
        CHECK(reduces<uint8_t>(own, ncclFloat8e5m2, ncclSum, {0x3c, 0x40, 0x44}, 0x47));

        // Each rank has a factor of its own, and one has it on its GPU.
        float factor = own.rank + 0.5f;
        Buffer<float> on_gpu(1, factor);
        ncclRedOp_t scaled;
        OK(ncclRedOpCreatePreMulSum(&scaled, own.rank == 1 ? on_gpu.data : &factor, ncclFloat32,
                                    own.rank == 1 ? ncclScalarDevice : ncclScalarHostImmediate, own.comm));
        factor = 0;
        CHECK(reduces<float>(own, ncclFloat32, scaled, {2, 20, 200}, 531));
        OK(ncclRedOpDestroy(scaled, own.comm));

        int *managed, *pinned;
        OK(hipMallocManaged(&managed, 400));
        OK(hipHostMalloc(&pinned, 400));
        for (int i = 0; i < 100; i++) pinned[i] = input(own.rank, i);
        OK(ncclAllReduce(pinned, managed, 100, ncclInt32, ncclSum, own.comm, own.stream));
        OK(hipStreamSynchronize(own.stream));
        for (int i = 0; i < 100; i++) CHECK(managed[i] == sum(i));
    });
}

static hipGraphExec_t end_capture(hipStream_t stream) {
    hipGraph_t graph;
    hipGraphExec_t instance;
    OK(hipStreamEndCapture(stream, &graph));
    OK(hipGraphInstantiate(&instance, graph, nullptr, nullptr, 0));
    return instance;
}

static void stream_order_and_graphs() {
    on_each_rank([](Rank own) {
        Ints values(64, 1);
        auto step = [&] {
            scale_add<<<1, 64, 0, own.stream>>>(values.data, 1, own.rank);
            OK(ncclAllReduce(values.data, values.data, 64, ncclInt32, ncclSum, own.comm, own.stream));
            scale_add<<<1, 64, 0, own.stream>>>(values.data, 2, 0);
        };
        step();
        // A rank's captured calls match the plain ones of another.
        hipGraphExec_t instance = nullptr;
        if (own.rank > 0) {
            OK(hipStreamBeginCapture(own.stream, hipStreamCaptureModeGlobal));
            step();
            instance = end_capture(own.stream);
        }
        int wanted = 12;
        for (int round = 0; round < 4; round++, wanted = 6 * wanted + 6) {
            if (instance) OK(hipGraphLaunch(instance, own.stream));
            else step();
        }
        CHECK(values.is_all(wanted, own.stream));
    });
}

static void all_ranks_in_one_thread() {
    in_processes(1, [](int) {
        ncclComm_t comms[RANKS];
        int devices[] = {2, 0, 1};
        OK(ncclCommInitAll(comms, RANKS, devices));
        std::vector<Ints> values;
        std::vector<hipStream_t> streams;
        for (int rank = 0; rank < RANKS; rank++) {
            OK(hipSetDevice(devices[rank]));
            values.emplace_back(COUNT, [=](int i) { return input(rank, i); });
            streams.push_back(new_stream());
        }
        auto reduce_in = [&](std::vector<hipStream_t> in) {
            OK(ncclGroupStart());
            for (int rank = 0; rank < RANKS; rank++)
                OK(ncclAllReduce(values[rank].data, values[rank].data, COUNT, ncclInt32, ncclSum, comms[rank], in[rank]));
            OK(ncclGroupEnd());
        };
        // Null is the default stream of the rank's GPU, whichever is current.
        reduce_in({nullptr, nullptr, nullptr});
        for (int rank = 0; rank < RANKS; rank++) CHECK(values[rank].holds(sum, streams[rank]));

        // One graph for all three.
        auto follow = [&](int later, int earlier) {
            hipEvent_t event;
            OK(hipSetDevice(devices[earlier]));
            OK(hipEventCreate(&event));
            OK(hipEventRecord(event, streams[earlier]));
            OK(hipStreamWaitEvent(streams[later], event, 0));
        };
        OK(hipStreamBeginCapture(streams[1], hipStreamCaptureModeGlobal));
        follow(0, 1), follow(2, 1);
        reduce_in(streams);
        follow(1, 0), follow(1, 2);
        hipGraphExec_t instance = end_capture(streams[1]);
        for (int round = 0; round < 2; round++) OK(hipGraphLaunch(instance, streams[1]));
        OK(hipStreamSynchronize(streams[1]));
        for (int rank = 0; rank < RANKS; rank++) {
            CHECK(values[rank].holds([](int i) { return 9 * sum(i); }, streams[rank]));
            OK(ncclCommDestroy(comms[rank]));
        }
    });
}

static void splits() {
    on_each_rank([](Rank own) {
        Rank part = own;
        OK(ncclCommSplit(own.comm, own.rank == 1 ? -1 : 5, -own.rank, &part.comm, nullptr));
        CHECK((part.comm == nullptr) == (own.rank == 1));
        if (part.comm) {
            OK(ncclCommUserRank(part.comm, &part.rank));
            CHECK(part.rank == (own.rank == 0));
            ncclCommProperties_t found;
            OK(ncclCommQueryProperties(part.comm, &found));
            CHECK(found.rank == part.rank && found.nRanks == 2 && found.cudaDev == own.rank);
            CHECK(!found.deviceApiSupport && !found.multimemSupport);
            CHECK(reduces<int>(part, ncclInt32, ncclSum, {10, 3}, 13));
        }
        int count;
        OK(ncclCommSplit(own.comm, own.rank / 2, 0, &part.comm, nullptr));
        OK(ncclCommCount(part.comm, &count));
        CHECK(count == 2 - own.rank / 2);
        CHECK(reduces<int>({own.rank, part.comm, own.stream}, ncclInt32, ncclSum, {1, 2, 4}, 3 + own.rank / 2));
    });
}

// Each rank waits for its send before it receives, as NCCL's buffers allow.
static void sends_are_buffered() {
    on_each_rank([](Rank own) {
        int next = (own.rank + 1) % RANKS, last = (own.rank + RANKS - 1) % RANKS;
        Ints values(64, own.rank);
        OK(ncclSend(values.data, 64, ncclInt32, next, own.comm, own.stream));
        scale_add<<<1, 64, 0, own.stream>>>(values.data, 0, -1);
        CHECK(values.is_all(-1, own.stream));
        OK(ncclRecv(values.data, 64, ncclInt32, last, own.comm, own.stream));
        CHECK(values.is_all(last, own.stream));
        OK(ncclCommDestroy(own.comm));
    });
}

// One rank has two communicators on parallel branches. The others finish with one before they use the other.
static void branches_of_a_graph_wait_for_their_own_ranks() {
    on_each_rank([](Rank own) {
        Rank both[] = {own, {own.rank, nullptr, new_stream()}};
        OK(ncclCommSplit(own.comm, 0, 0, &both[1].comm, nullptr));
        Ints values[] = {Ints(64, 1), Ints(64, 2)};
        hipEvent_t event;
        OK(hipEventCreate(&event));
        auto follow = [&](int later) {
            OK(hipEventRecord(event, both[1 - later].stream));
            OK(hipStreamWaitEvent(both[later].stream, event, 0));
        };
        if (own.rank == 0) {
            OK(hipStreamBeginCapture(own.stream, hipStreamCaptureModeGlobal));
            follow(1);
        }
        for (int side : {0, 0, 1, 1}) {
            auto [_, comm, stream] = both[side];
            OK(ncclAllReduce(values[side].data, values[side].data, 64, ncclInt32, ncclSum, comm, stream));
            scale_add<<<1, 64, 0, stream>>>(values[side].data, 1, 1);
            if (own.rank > 0) OK(hipStreamSynchronize(stream));
        }
        if (own.rank == 0) {
            follow(0);
            OK(hipGraphLaunch(end_capture(own.stream), own.stream));
        }
        CHECK(values[0].is_all(13, own.stream) && values[1].is_all(22, own.stream));
    });
}

static ncclResult_t await_change(ncclComm_t comm, ncclResult_t from) {
    ncclResult_t state;
    do {
        usleep(1000);
        OK(ncclCommGetAsyncError(comm, &state));
    } while (state == from);
    return state;
}

static void a_dead_rank_ends_the_waits_of_the_others() {
    on_each_rank([](Rank own) {
        Ints values(COUNT);
        if (own.rank == 1) raise(SIGKILL);
        if (ncclAllReduce(values.data, values.data, COUNT, ncclInt32, ncclSum, own.comm, own.stream) == 0)
            CHECK(hipStreamSynchronize(own.stream) != hipSuccess);
        CHECK(await_change(own.comm, ncclSuccess) == ncclRemoteError);
        CHECK(std::strstr(ncclGetLastError(own.comm), "rank 1 has ended"));
    });
}

static void the_survivors_may_shrink_and_go_on() {
    on_each_rank([](Rank own) {
        if (own.rank == 1) raise(SIGKILL);
        Ints values(COUNT);
        ncclAllReduce(values.data, values.data, COUNT, ncclInt32, ncclSum, own.comm, own.stream);
        CHECK(await_change(own.comm, ncclSuccess) == ncclRemoteError);
        int dead = 1, abort_first = 1;
        Rank rest = own;
        OK(ncclCommShrink(own.comm, &dead, 1, &rest.comm, nullptr, abort_first));
        OK(ncclCommDestroy(own.comm));
        CHECK(reduces<int>(rest, ncclInt32, ncclSum, {1, 2, 4}, 5));
    });
}

static void a_cycle_through_two_communicators_is_named() {
    in_processes(1, [](int) {
        ncclComm_t comms[2][2];
        for (auto& pair : comms) OK(ncclCommInitAll(pair, 2, nullptr));
        for (int rank : {0, 1}) {
            OK(hipSetDevice(rank));
            Ints values(1);
            for (int which : {rank, 1 - rank})
                ncclAllReduce(values.data, values.data, 1, ncclInt32, ncclSum, comms[which][rank], nullptr);
        }
        CHECK(await_change(comms[0][0], ncclSuccess) == ncclInvalidUsage);
        CHECK(std::strstr(ncclGetLastError(nullptr), "ranks wait for each other"));
        for (auto& pair : comms)
            for (ncclComm_t comm : pair) OK(ncclCommAbort(comm));
        OK(hipDeviceSynchronize());
    });
}

static bool fails_with(ncclResult_t found, ncclResult_t code, const char* words) {
    return found == code && std::strstr(ncclGetLastError(nullptr), words);
}

static void mistakes_are_named() {
    in_processes(1, [](int) {
        ncclComm_t comms[2];
        int twice[] = {1, 1};
        CHECK(fails_with(ncclCommInitAll(comms, 2, twice), ncclInvalidUsage, "on the same GPU"));
        ncclUniqueId id{};
        CHECK(fails_with(ncclCommInitRank(comms, 2, id, 0), ncclInvalidUsage, "not from this session"));
        OK(ncclGetUniqueId(&id));
        CHECK(fails_with(ncclCommInitRank(comms, 65, id, 0), ncclInvalidArgument, "from 1 to 64"));

        ncclConfig_t config;
        config.blocking = 0;
        CHECK(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config) == ncclInProgress);
        Ints first(100);
        OK(hipSetDevice(1));
        OK(ncclCommInitRank(&comms[1], 2, id, 1));
        OK(await_change(comms[0], ncclInProgress));
        Ints second(100);

        auto reduce = [&](int rank, int* data, size_t count, hipStream_t stream = nullptr) {
            return ncclAllReduce(data, data, count, ncclInt32, ncclSum, comms[rank], stream);
        };
        CHECK(fails_with(reduce(0, second.data, 100), ncclInvalidArgument, "GPU can reach"));
        CHECK(fails_with(reduce(0, first.data, 101), ncclInvalidArgument, "not in one buffer"));
        CHECK(fails_with(reduce(0, first.data, 100, new_stream()), ncclInvalidArgument, "another GPU"));
        CHECK(fails_with(ncclSend(first.data, 1, ncclInt32, 2, comms[0], nullptr), ncclInvalidArgument, "range"));
        CHECK(fails_with(ncclCommWindowRegister(comms[0], first.data, 400, nullptr, 0), ncclInvalidUsage,
                         "ncclCommWindowRegister: this call is not supported"));
        OK(ncclGroupStart());
        for (int call = 0; call <= 16384; call++) OK(reduce(0, first.data, 1));
        CHECK(fails_with(ncclGroupEnd(), ncclInvalidArgument, "16384 calls"));

        OK(ncclGroupStart());
        OK(reduce(0, first.data, 100));
        OK(reduce(1, second.data, 99));
        OK(ncclGroupEnd());
        CHECK(fails_with(await_change(comms[0], ncclSuccess), ncclInvalidUsage,
                         "rank 1 calls an all-reduce of 396 bytes"));
        for (ncclComm_t comm : comms) OK(ncclCommAbort(comm));
        OK(hipDeviceSynchronize());
        CHECK(fails_with(reduce(0, first.data, 1), ncclInvalidArgument, "no such communicator"));
    });
}

int main(int count, char** names) {
#define NAMED(run) {#run, run}
    std::pair<const char*, void (*)()> cases[] = {
        NAMED(each_collective),
        NAMED(types_and_operators),
        NAMED(stream_order_and_graphs),
        NAMED(all_ranks_in_one_thread),
        NAMED(splits),
        NAMED(sends_are_buffered),
        NAMED(branches_of_a_graph_wait_for_their_own_ranks),
        NAMED(a_cycle_through_two_communicators_is_named),
        NAMED(a_dead_rank_ends_the_waits_of_the_others),
        NAMED(the_survivors_may_shrink_and_go_on),
        NAMED(mistakes_are_named),
    };
    std::setvbuf(stdout, nullptr, _IONBF, 0);
    for (auto [name, run] : cases) {
        bool is_wanted = count == 1;
        for (int i = 1; i < count; i++) is_wanted |= !std::strcmp(names[i], name);
        if (is_wanted) run(), std::printf("%s: ok\n", name);
    }
}
