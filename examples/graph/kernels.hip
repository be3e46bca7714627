// BFS, SSSP and PageRank on a directed graph in compressed sparse rows: the arcs that leave node
// `n` are `offsets[n]` up to `offsets[n + 1]`, and arc `a` goes to `heads[a]` and has the length
// `weights[a]`. Nodes count from zero, and there are fewer than 2^31.
//
// Every kernel strides over its work, so any one-dimensional grid will do. The host numbers the
// rounds from zero and launches them in order on one stream.
//
// A search keeps its frontier on the GPU, so that the host need not wait for each round:
//
//     launch X_start
//     repeat
//         launch X_round for the next 64 rounds
//         read `frontiers`
//     until frontiers[round % 3].size is 0, where `round` is the next to launch
//
// A round after the end does nothing. PageRank is rounds 0 to N, for N steps of the iteration.

// graph.hip includes this after HIP's headers. The code in built/ is made without them:
//     kernels/build.sh examples/graph/kernels.hip examples/graph/built
#ifndef __global__
#include "prelude.h"
#endif

typedef unsigned int u32;
typedef unsigned long long u64;

// The level and the distance of a node that the source does not reach.
constexpr u32 NO_LEVEL = ~0u;
constexpr u64 NO_DISTANCE = ~0ull;

constexpr double DAMPING = 0.85;

// There are three, 16 bytes each. Round `r` reads number `r % 3`, fills the next and empties the
// one after, so no block ever waits for another.
struct Frontier {
    u32 size;
    u32 padding;
    u64 nearest; // SSSP only: the least distance in it.
};

static __device__ inline u32 first_item() { return blockIdx.x * blockDim.x + threadIdx.x; }
static __device__ inline u32 item_stride() { return gridDim.x * blockDim.x; }

// The half of a double buffer that a round reads. It writes the other.
template <typename T> static __device__ inline T *half_for(T *both, u32 nodes, u32 round) {
    return both + (round % 2 ? nodes : 0);
}

static __device__ inline void clear(Frontier &frontier) {
    frontier.size = 0;
    frontier.nearest = NO_DISTANCE;
}

static __device__ inline void start_at(u32 source, u32 *queues, Frontier *frontiers) {
    queues[0] = source;
    frontiers[0].size = 1;
    frontiers[0].nearest = 0;
    clear(frontiers[1]);
}

// levels: one per node; ends as the fewest arcs from the source. queues: two per node.
extern "C" __global__ void bfs_start(u32 *levels, u32 *queues, Frontier *frontiers, u32 nodes,
                                     u32 source) {
    for (u32 node = first_item(); node < nodes; node += item_stride())
        levels[node] = node == source ? 0 : NO_LEVEL;
    if (first_item() == 0) start_at(source, queues, frontiers);
}

extern "C" __global__ void bfs_round(const u32 *offsets, const u32 *heads, u32 *levels, u32 *queues,
                                     Frontier *frontiers, u32 nodes, u32 round) {
    const u32 size = frontiers[round % 3].size;
    const u32 *queue = half_for(queues, nodes, round);
    u32 *next_queue = half_for(queues, nodes, round + 1);
    Frontier &next = frontiers[(round + 1) % 3];
    if (first_item() == 0) clear(frontiers[(round + 2) % 3]);

    for (u32 item = first_item(); item < size; item += item_stride()) {
        const u32 node = queue[item];
        for (u32 arc = offsets[node], end = offsets[node + 1]; arc < end; arc++) {
            const u32 head = heads[arc];
            if (atomicCAS(&levels[head], NO_LEVEL, round + 1) == NO_LEVEL)
                next_queue[atomicAdd(&next.size, 1u)] = head;
        }
    }
}

// distances: one per node; ends as the length of the shortest path from the source.
// queued_for: one per node; the last round whose queue took it. queues: two per node.
extern "C" __global__ void sssp_start(u64 *distances, u32 *queued_for, u32 *queues,
                                      Frontier *frontiers, u32 nodes, u32 source) {
    for (u32 node = first_item(); node < nodes; node += item_stride()) {
        distances[node] = node == source ? 0 : NO_DISTANCE;
        queued_for[node] = 0;
    }
    if (first_item() == 0) start_at(source, queues, frontiers);
}

// A node more than `window` beyond the nearest in the frontier waits for a later round: its
// distance is likely to fall again, and all that followed from it would be done twice. Any window
// below 2^63 gives the right answer. 32 mean arc lengths suit a road network.
extern "C" __global__ void sssp_round(const u32 *offsets, const u32 *heads, const u32 *weights,
                                      u64 *distances, u32 *queued_for, u32 *queues,
                                      Frontier *frontiers, u64 window, u32 nodes, u32 round) {
    const u32 size = frontiers[round % 3].size;
    const u64 horizon = frontiers[round % 3].nearest + window;
    const u32 *queue = half_for(queues, nodes, round);
    u32 *next_queue = half_for(queues, nodes, round + 1);
    Frontier &next = frontiers[(round + 1) % 3];
    if (first_item() == 0) clear(frontiers[(round + 2) % 3]);

    u64 nearest = NO_DISTANCE;
    const auto enqueue = [&](u32 node, u64 distance) {
        if (distance < nearest) nearest = distance;
        if (atomicExch(&queued_for[node], round + 1) != round + 1)
            next_queue[atomicAdd(&next.size, 1u)] = node;
    };
    for (u32 item = first_item(); item < size; item += item_stride()) {
        const u32 node = queue[item];
        // Whoever lowers this meanwhile also queues the node again.
        const u64 distance = __atomic_load_n(&distances[node], __ATOMIC_RELAXED);
        if (distance > horizon) {
            enqueue(node, distance);
            continue;
        }
        for (u32 arc = offsets[node], end = offsets[node + 1]; arc < end; arc++) {
            const u32 head = heads[arc];
            const u64 through = distance + weights[arc];
            if (through < atomicMin(&distances[head], through)) enqueue(head, through);
        }
    }
    if (nearest != NO_DISTANCE) atomicMin(&next.nearest, nearest);
}

// For a search that several GPUs share, between two rounds when this one's frontier is empty. Each
// distance becomes the least of those offered, `copies` per node. A node that comes nearer and has
// arcs on this GPU joins the frontier of `round`, which is the next to launch.
extern "C" __global__ void sssp_adopt(const u32 *offsets, u64 *distances, const u64 *offered,
                                      u32 *queues, Frontier *frontiers, u32 copies, u32 nodes,
                                      u32 round) {
    Frontier &frontier = frontiers[round % 3];
    for (u32 node = first_item(); node < nodes; node += item_stride()) {
        u64 least = distances[node];
        for (u64 copy = 0; copy < copies; copy++)
            if (offered[copy * nodes + node] < least) least = offered[copy * nodes + node];
        if (least == distances[node]) continue;
        distances[node] = least;
        if (offsets[node] == offsets[node + 1]) continue;
        half_for(queues, nodes, round)[atomicAdd(&frontier.size, 1u)] = node;
        atomicMin(&frontier.nearest, least);
    }
}

// Round 0 gives each node the same rank, and each later one is a step of the power iteration.
// Every arc counts once, whatever its length, and a node with no way out gives to all alike.
//
// in_offsets, tails: the rows of the reversed graph. ranks: one per node; they sum to 1.
// shares: two per node; what it gives to each of its arcs.
// stranded: three, cleared by the host and used in turn as frontiers are; the rank of the nodes
// with no way out. It is in fixed point so that the order of the additions cannot change the sum.
extern "C" __global__ void pagerank_round(const u32 *offsets, const u32 *in_offsets,
                                          const u32 *tails, double *ranks, double *shares,
                                          u64 *stranded, u32 nodes, u32 round) {
    constexpr double ONE = 1ull << 62;
    const double *share = half_for(shares, nodes, round);
    double *next_share = half_for(shares, nodes, round + 1);
    if (first_item() == 0) stranded[(round + 2) % 3] = 0;

    const double spread = round == 0 ? 1 : 1 - DAMPING + DAMPING * (stranded[round % 3] / ONE);
    u64 kept = 0;
    for (u32 node = first_item(); node < nodes; node += item_stride()) {
        double given = 0;
        if (round > 0)
            for (u32 arc = in_offsets[node], end = in_offsets[node + 1]; arc < end; arc++)
                given += share[tails[arc]];
        const double rank = spread / nodes + DAMPING * given;
        const u32 degree = offsets[node + 1] - offsets[node];
        ranks[node] = rank;
        if (degree > 0)
            next_share[node] = rank / degree;
        else
            kept += static_cast<u64>(rank * ONE);
    }
    if (kept > 0) atomicAdd(&stranded[(round + 1) % 3], kept);
}
