// Copies and fills of strided regions, at any alignment.
namespace evenbeat {

constexpr u32 COPY_THREADS = 256;
// A copy to or from a slot stands in for a copy engine, which needs no room on a compute unit. Its
// blocks are one warp, to fit the gap that one block of the program's leaves.
constexpr u32 SLOT_COPY_THREADS = 32;

#ifdef __NVPTX__
// That takes few registers too: with 2,048 threads on a unit, each has 32.
#define EVENBEAT_SLOT_COPY_BOUNDS __attribute__((launch_bounds(64, 32)))
#else
#define EVENBEAT_SLOT_COPY_BOUNDS __launch_bounds__(SLOT_COPY_THREADS)
#endif

// The rows to visit. The grid is cut into teams of threads, and a team takes a row at a time.
struct Walk {
    u64 width, height;
    u64 first_row, rows;
    // The columns at which the first row starts and the last row stops.
    u64 start, stop;
    u32 team, teams;
};

struct Side {
    u8 *base;
    u64 row_pitch, layer_pitch;
};

// Part of a row, and this thread's place in the team that works on it.
struct Run {
    u64 layer, row, column, len;
    u32 member, team;
};

struct CopyArgs {
    Walk walk;
    Side from, to;
};

struct CopyInArgs {
    CopyArgs copy;
    TagAt ready;
};

struct CopyOutArgs {
    CopyArgs copy;
    TagAt done;
    Scratch *scratch;
    u8 *padding;
    u32 padding_bytes, blocks;
};

struct FillArgs {
    Walk walk;
    Side to;
    // The pattern twice over, so that a shift rotates it.
    u64 pattern;
};

template <u32 THREADS, class Visit> EVENBEAT_FN void for_each_run(const Walk &walk, Visit visit) {
    u32 thread = blockIdx.x * THREADS + threadIdx.x;
    u32 team = thread / walk.team;
    if (team >= walk.teams) return;
    for (u64 i = team; i < walk.rows; i += walk.teams) {
        u64 row = walk.first_row + i;
        u64 layer = row < walk.height ? 0 : row / walk.height;
        u64 start = i == 0 ? walk.start : 0;
        u64 stop = i == walk.rows - 1 ? walk.stop : walk.width;
        u32 member = thread - team * walk.team;
        visit(Run{layer, row - layer * walk.height, start, stop - start, member, walk.team});
    }
}

EVENBEAT_FN u8 *locate(const Side &side, const Run &run) {
    return side.base + run.layer * side.layer_pitch + run.row * side.row_pitch + run.column;
}

// Writes a run as whole quads, with single bytes at its ragged ends. `byte` and `quad` give what
// belongs at an offset.
template <class Byte, class Whole>
EVENBEAT_FN void write_run(u8 *to, const Run &run, Byte byte, Whole quad) {
    u64 head = -(u64)to % 16;
    if (head > run.len) head = run.len;
    u64 body = (run.len - head) / 16 * 16;
#pragma nounroll
    for (u64 at = head + run.member * 16ull; at < head + body; at += run.team * 16ull) {
        *(Quad *)(to + at) = quad(at);
    }
#pragma nounroll
    for (u32 i = run.member; i < (u32)(run.len - body); i += run.team) {
        u64 at = i < head ? i : i + body;
        to[at] = byte(at);
    }
}

EVENBEAT_FN Quad load_unaligned(const u8 *from) {
    if ((u64)from % 16 == 0) return *(const Quad *)from;
    if ((u64)from % 4 == 0) {
        const u32 *words = (const u32 *)from;
        return Quad{words[0], words[1], words[2], words[3]};
    }
    Quad quad = 0;
#pragma unroll
    for (u32 i = 0; i < 16; i++) quad[i / 4] |= (u32)from[i] << i % 4 * 8;
    return quad;
}

template <u32 THREADS> EVENBEAT_FN void copy(const CopyArgs &args) {
    for_each_run<THREADS>(args.walk, [&](const Run &run) {
        const u8 *from = locate(args.from, run);
        write_run(
            locate(args.to, run), run, [&](u64 at) { return from[at]; },
            [&](u64 at) { return load_unaligned(from + at); });
    });
}

extern "C" __global__ void __launch_bounds__(COPY_THREADS) evenbeat_copy(CopyArgs args) {
    copy<COPY_THREADS>(args);
}

extern "C" __global__ void EVENBEAT_SLOT_COPY_BOUNDS evenbeat_copy_in(CopyInArgs args) {
    // Every thread checks, since a trap does not stop other waves at once.
    if (load_acquire(args.ready.word) != args.ready.tag) __builtin_trap();
    copy<SLOT_COPY_THREADS>(args.copy);
}

extern "C" __global__ void EVENBEAT_SLOT_COPY_BOUNDS evenbeat_copy_out(CopyOutArgs args) {
    copy<SLOT_COPY_THREADS>(args.copy);
    if (blockIdx.x == 0 && threadIdx.x < args.padding_bytes) args.padding[threadIdx.x] = 0;
    finish_writes();
    __syncthreads();
    if (threadIdx.x == 0 && finishes_last(args.scratch, args.blocks)) {
        store_release(args.done.word, args.done.tag);
    }
}

extern "C" __global__ void __launch_bounds__(COPY_THREADS) evenbeat_fill(FillArgs args) {
    auto word = [&](u64 at) { return (u32)(args.pattern >> at % 4 * 8); };
    for_each_run<COPY_THREADS>(args.walk, [&](const Run &run) {
        write_run(locate(args.to, run), run, word, [&](u64 at) { return (Quad)word(at); });
    });
}

} // namespace evenbeat
