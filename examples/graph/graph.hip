// BFS and SSSP from node 1, and PageRank, on the GPU, each checked against the CPU.
//
//     hipcc --offload-arch=gfx90a graph.hip -o graph
//     ./graph FILE.gr
//     ./graph --grid NODES
//
// Exits with 1 if a result is wrong or the GPU fails, and with 2 on bad input.

#include <hip/hip_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <queue>

#include "input.h"
#include "kernels.hip"

constexpr u32 SOURCE = 0;
constexpr u32 BLOCK_THREADS = 256;
constexpr u32 BLOCKS_PER_UNIT = 4;
// Asking whether a search has ended costs a round trip, and an empty round costs almost nothing.
constexpr u32 ROUNDS_PER_CHECK = 64;
constexpr u32 WINDOW_ARCS = 32;
constexpr u32 PAGERANK_STEPS = 20;
constexpr double RANK_TOLERANCE = 1e-9;

#define CHECK(call) check(call, #call)

static void check(hipError_t status, const char *call) {
    if (status != hipSuccess)
        throw std::runtime_error(std::string(call) + ": " + hipGetErrorName(status));
}

// Compressed sparse rows, as kernels.hip describes them.
struct Graph {
    u32 nodes;
    std::vector<u32> offsets, heads, weights;

    Graph(const ArcList &list, bool reversed)
        : nodes(list.nodes), offsets(nodes + 1), heads(list.arcs.size()), weights(heads.size()) {
        for (const Arc &arc : list.arcs) offsets[(reversed ? arc.head : arc.tail) + 1]++;
        std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
        std::vector<u32> filled(offsets);
        for (const Arc &arc : list.arcs) {
            const u32 place = filled[reversed ? arc.head : arc.tail]++;
            heads[place] = reversed ? arc.tail : arc.head;
            weights[place] = arc.weight;
        }
    }
};

template <typename T> class Buffer {
  public:
    explicit Buffer(size_t count) : count(count) {
        if (count > 0) CHECK(hipMalloc(&data, bytes()));
    }
    explicit Buffer(const std::vector<T> &values) : Buffer(values.size()) {
        if (count > 0) CHECK(hipMemcpy(data, values.data(), bytes(), hipMemcpyHostToDevice));
    }
    Buffer(const Buffer &) = delete;
    ~Buffer() { (void)hipFree(data); }

    std::vector<T> read() const {
        std::vector<T> values(count);
        CHECK(hipMemcpy(values.data(), data, bytes(), hipMemcpyDeviceToHost));
        return values;
    }

    T *data = nullptr;

  private:
    size_t bytes() const { return count * sizeof(T); }
    size_t count;
};

class Gpu {
  public:
    explicit Gpu(const Graph &graph)
        : nodes(graph.nodes), blocks(blocks_for(nodes)), offsets(graph.offsets), heads(graph.heads),
          queues(size_t{2} * nodes), frontiers(3) {}

    std::vector<u32> bfs() {
        Buffer<u32> levels(nodes);
        bfs_start<<<blocks, BLOCK_THREADS>>>(levels.data, queues.data, frontiers.data, nodes,
                                             SOURCE);
        search([&](u32 round) {
            bfs_round<<<blocks, BLOCK_THREADS>>>(offsets.data, heads.data, levels.data, queues.data,
                                                 frontiers.data, nodes, round);
        });
        return levels.read();
    }

    std::vector<u64> sssp(const std::vector<u32> &lengths) {
        const u64 total = std::accumulate(lengths.begin(), lengths.end(), u64{0});
        const u64 window = WINDOW_ARCS * (total / std::max<size_t>(lengths.size(), 1) + 1);
        Buffer<u32> weights(lengths), queued_for(nodes);
        Buffer<u64> distances(nodes);
        sssp_start<<<blocks, BLOCK_THREADS>>>(distances.data, queued_for.data, queues.data,
                                              frontiers.data, nodes, SOURCE);
        search([&](u32 round) {
            sssp_round<<<blocks, BLOCK_THREADS>>>(offsets.data, heads.data, weights.data,
                                                  distances.data, queued_for.data, queues.data,
                                                  frontiers.data, window, nodes, round);
        });
        return distances.read();
    }

    std::vector<double> pagerank(const Graph &reversed) {
        Buffer<u32> in_offsets(reversed.offsets), tails(reversed.heads);
        Buffer<double> ranks(nodes), shares(size_t{2} * nodes);
        Buffer<u64> stranded(std::vector<u64>(3));
        for (u32 round = 0; round <= PAGERANK_STEPS; round++)
            pagerank_round<<<blocks, BLOCK_THREADS>>>(offsets.data, in_offsets.data, tails.data,
                                                      ranks.data, shares.data, stranded.data, nodes,
                                                      round);
        CHECK(hipGetLastError());
        return ranks.read();
    }

  private:
    static u32 blocks_for(u32 nodes) {
        int units = 0;
        CHECK(hipDeviceGetAttribute(&units, hipDeviceAttributeMultiprocessorCount, 0));
        return std::min((nodes - 1) / BLOCK_THREADS + 1, BLOCKS_PER_UNIT * units);
    }

    template <typename Launch> void search(Launch launch) {
        u32 round = 0;
        do {
            for (u32 i = 0; i < ROUNDS_PER_CHECK; i++) launch(round++);
            CHECK(hipGetLastError());
        } while (frontiers.read()[round % 3].size > 0);
    }

    u32 nodes, blocks;
    Buffer<u32> offsets, heads, queues;
    Buffer<Frontier> frontiers;
};

static std::vector<u32> cpu_bfs(const Graph &graph) {
    std::vector<u32> levels(graph.nodes, NO_LEVEL), found{SOURCE};
    levels[SOURCE] = 0;
    for (size_t i = 0; i < found.size(); i++) {
        const u32 node = found[i];
        for (u32 arc = graph.offsets[node]; arc < graph.offsets[node + 1]; arc++) {
            const u32 head = graph.heads[arc];
            if (levels[head] != NO_LEVEL) continue;
            levels[head] = levels[node] + 1;
            found.push_back(head);
        }
    }
    return levels;
}

static std::vector<u64> cpu_sssp(const Graph &graph) {
    using Path = std::pair<u64, u32>;
    std::priority_queue<Path, std::vector<Path>, std::greater<Path>> paths;
    std::vector<u64> distances(graph.nodes, NO_DISTANCE);
    distances[SOURCE] = 0;
    paths.emplace(0, SOURCE);
    while (!paths.empty()) {
        const u64 distance = paths.top().first;
        const u32 node = paths.top().second;
        paths.pop();
        if (distance > distances[node]) continue;
        for (u32 arc = graph.offsets[node]; arc < graph.offsets[node + 1]; arc++) {
            const u32 head = graph.heads[arc];
            const u64 through = distance + graph.weights[arc];
            if (through >= distances[head]) continue;
            distances[head] = through;
            paths.emplace(through, head);
        }
    }
    return distances;
}

static std::vector<double> cpu_pagerank(const Graph &graph) {
    std::vector<double> ranks(graph.nodes, 1.0 / graph.nodes);
    for (u32 step = 0; step < PAGERANK_STEPS; step++) {
        std::vector<double> given(graph.nodes);
        long double stranded = 0;
        for (u32 node = 0; node < graph.nodes; node++) {
            const u32 first = graph.offsets[node], end = graph.offsets[node + 1];
            if (first == end) stranded += ranks[node];
            for (u32 arc = first; arc < end; arc++)
                given[graph.heads[arc]] += ranks[node] / (end - first);
        }
        const double spread = (1 - DAMPING + DAMPING * stranded) / graph.nodes;
        for (u32 node = 0; node < graph.nodes; node++) ranks[node] = spread + DAMPING * given[node];
    }
    return ranks;
}

// Ends a result's line with the verdict.
template <typename T, typename Same>
static bool compare(const std::vector<T> &gpu, const std::vector<T> &cpu, Same same) {
    const size_t node = std::mismatch(gpu.begin(), gpu.end(), cpu.begin(), same).first - gpu.begin();
    if (node == gpu.size())
        std::printf("; matches the CPU\n");
    else
        std::printf("; DIFFERS from the CPU at node %zu\n", node + 1);
    return node == gpu.size();
}

template <typename T>
static bool report_search(const char *name, const std::vector<T> &gpu, const std::vector<T> &cpu,
                          T unreached) {
    size_t reached = 0, farthest = SOURCE;
    for (size_t node = 0; node < gpu.size(); node++) {
        if (gpu[node] == unreached) continue;
        reached++;
        if (gpu[node] > gpu[farthest]) farthest = node;
    }
    std::printf("%s: %zu reached from node %u, the farthest is node %zu at %llu", name, reached,
                SOURCE + 1, farthest + 1, u64{gpu[farthest]});
    return compare(gpu, cpu, std::equal_to<T>());
}

static bool report_ranks(const std::vector<double> &gpu, const std::vector<double> &cpu) {
    const size_t top = std::max_element(gpu.begin(), gpu.end()) - gpu.begin();
    std::printf("pagerank: after %u steps the highest is node %zu at %.6g", PAGERANK_STEPS, top + 1,
                gpu[top]);
    return compare(gpu, cpu,
                   [](double a, double b) { return std::fabs(a - b) <= RANK_TOLERANCE * b; });
}

static bool solve(const ArcList &list) {
    std::printf("graph: %u nodes, %zu arcs\n", list.nodes, list.arcs.size());
    const Graph graph(list, false);
    Gpu gpu(graph);
    const bool bfs = report_search("bfs", gpu.bfs(), cpu_bfs(graph), NO_LEVEL);
    const bool sssp = report_search("sssp", gpu.sssp(graph.weights), cpu_sssp(graph), NO_DISTANCE);
    const bool ranks = report_ranks(gpu.pagerank(Graph(list, true)), cpu_pagerank(graph));
    return bfs && sssp && ranks;
}

static ArcList input(const std::vector<std::string> &args) {
    if (args.size() == 2 && args[0] == "--grid")
        return road_grid(parse_number(args[1], "NODES", 1, MOST_GRID_NODES));
    if (args.size() == 1 && args[0][0] != '-') return read_dimacs(args[0]);
    throw std::runtime_error("usage: graph FILE.gr | graph --grid NODES");
}

int main(int argc, char **argv) {
    int status = 2;
    try {
        const ArcList list = input({argv + 1, argv + argc});
        status = 1;
        if (solve(list)) status = 0;
    } catch (const std::bad_alloc &) {
        std::fprintf(stderr, "graph: the graph does not fit in this machine's memory\n");
    } catch (const std::exception &error) {
        std::fprintf(stderr, "graph: %s\n", error.what());
    }
    return status;
}
