// Finds what kernels have changed in memory that has a shadow, or digests in place of one.
namespace evenbeat {

constexpr u32 LINE_BYTES = 8 * PATCH_WORDS;
constexpr u32 TILE_BYTES = 16 << 10;
constexpr u64 DIGESTS = 1ull << 63;
constexpr u32 SNAPSHOT_LINES = 128;
constexpr u32 SNAPSHOT_PASSES = 64;

struct ScanEntry {
    u64 addr, len, shadow, first_tile;
};

// The patches follow it.
struct Summary {
    u32 count, is_snapshot;
    u64 conflict;
};

struct ScanArgs {
    const ScanEntry *table;
    const u64 *conflict;
    Summary *list;
    Scratch *scratch;
    u32 entries, tiles, capacity, updates_shadows, blocks, unused;
};

struct SnapshotArgs {
    Summary *list;
    u64 capacity;
};

// A bit for each byte that is not zero.
EVENBEAT_FN u32 nonzero_bytes(u64 word) {
    u32 mask = 0;
#pragma unroll
    for (u32 i = 0; i < 8; i++) mask |= (u32)((word >> i * 8 & 0xff) != 0) << i;
    return mask;
}

// A bit for each byte of a word that lies below an address.
EVENBEAT_FN u32 bytes_below(u64 word, u64 end) {
    return end <= word ? 0 : end - word >= 8 ? 0xff : (1u << (u32)(end - word)) - 1;
}

EVENBEAT_FN ScanEntry entry_of(const ScanArgs &args, u32 tile) {
    u32 low = 0, high = args.entries;
    while (high - low > 1) {
        u32 middle = (low + high) / 2;
        if (args.table[middle].first_tile <= tile) low = middle;
        else high = middle;
    }
    return args.table[low];
}

// Each word is read once, so the shadow takes exactly what is listed.
EVENBEAT_FN void list_line(const ScanArgs &args, const ScanEntry &entry, u64 line) {
    u64 *shadow = (u64 *)(line + (entry.shadow - entry.addr)), words[PATCH_WORDS];
    u32 masks[PATCH_WORDS], any = 0;
#pragma unroll
    for (u32 i = 0; i < PATCH_WORDS; i++) {
        u64 at = line + 8 * i;
        words[i] = *(const volatile u64 *)at;
        u32 inside = bytes_below(at, entry.addr + entry.len) & ~bytes_below(at, entry.addr);
        any |= masks[i] = nonzero_bytes(words[i] ^ shadow[i]) & inside;
    }
    if (!any) return;
    u32 index = atomicAdd(&args.scratch->found, 1u);
    if (index >= args.capacity) return;
    Patch &patch = ((Patch *)(args.list + 1))[index];
    patch.to = (u64 *)line, patch.shadow = shadow;
#pragma unroll
    for (u32 i = 0; i < PATCH_WORDS; i++) {
        patch.masks[i] = masks[i], patch.words[i] = words[i];
        if (args.updates_shadows) shadow[i] = words[i];
    }
}

// As `ScanEntry::digest` has it.
EVENBEAT_FN u64 mix(u32 low, u32 high, u64 addr) {
    u64 word = ((u64)high << 32 | low) + addr * 0x9e3779b97f4a7c15;
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
    word = (word ^ word >> 32) * 0xd6e8feb86659fd93;
    return word ^ word >> 32;
}

// The whole block calls it. `halves` are zeros before and after.
EVENBEAT_FN void check_digest(const ScanArgs &args, u64 *known, u64 start, u64 end, u32 *halves) {
    u64 digest = 0;
#pragma unroll
    for (u32 i = 0; i < TILE_BYTES / 16 / COPY_THREADS; i++) {
        u64 at = start + (i * COPY_THREADS + threadIdx.x) * 16;
        if (at >= end) continue;
        Quad quad = *(const Quad *)at;
        digest ^= mix(quad.x, quad.y, at) ^ mix(quad.z, quad.w, at + 8);
    }
    __syncthreads();
    atomicXor(halves, (u32)digest), atomicXor(halves + 1, (u32)(digest >> 32));
    __syncthreads();
    if (threadIdx.x != 0) return;
    digest = (u64)halves[1] << 32 | halves[0];
    halves[0] = halves[1] = 0;
    if (start >= end || digest == *known) return;
    u32 index = atomicAdd(&args.scratch->found, 1u);
    if (args.updates_shadows && (index < args.capacity || args.capacity == 0)) *known = digest;
    if (index >= args.capacity) return;
    Patch &patch = ((Patch *)(args.list + 1))[index];
    patch.to = (u64 *)start, patch.shadow = known;
#pragma unroll
    for (u32 i = 0; i < PATCH_WORDS; i++) patch.masks[i] = i ? 0 : 0xff, patch.words[i] = i ? 0 : digest;
}

extern "C" __global__ void __launch_bounds__(COPY_THREADS) evenbeat_scan(ScanArgs args) {
    __shared__ u32 changed_tile, halves[2];
    if (threadIdx.x == 0) changed_tile = ~0u, halves[0] = halves[1] = 0;
    for (u32 tile = blockIdx.x; tile < args.tiles; tile += args.blocks) {
        ScanEntry entry = entry_of(args, tile);
        u64 start = entry.addr / LINE_BYTES * LINE_BYTES + (tile - entry.first_tile) * TILE_BYTES;
        u64 end = entry.len ? entry.addr + entry.len : 0;
        if (entry.shadow & DIGESTS) {
            check_digest(args, (u64 *)(entry.shadow ^ DIGESTS) + (tile - entry.first_tile), start, end, halves);
            continue;
        }
        // Most tiles are unchanged, and neighbouring threads read those fastest.
        Quad difference = 0;
#pragma unroll
        for (u32 i = 0; i < TILE_BYTES / 16 / COPY_THREADS; i++) {
            u64 at = start + (i * COPY_THREADS + threadIdx.x) * 16;
            if (at < end) difference |= *(const Quad *)at ^ *(const Quad *)(at + (entry.shadow - entry.addr));
        }
        __syncthreads();
        if (difference.x | difference.y | difference.z | difference.w) changed_tile = tile;
        __syncthreads();
        u64 line = start + threadIdx.x * LINE_BYTES;
        if (changed_tile == tile && threadIdx.x < TILE_BYTES / LINE_BYTES && line < end) {
            list_line(args, entry, line);
        }
    }
    finish_writes();
    __syncthreads();
    if (threadIdx.x == 0 && finishes_last(args.scratch, args.blocks)) {
        *args.list = Summary{atomicExch(&args.scratch->found, 0u), 0, *args.conflict};
    }
}

// Reads the listed words again and again. If a pass finds none changed, they all held those values
// at once. So did they if one changed, and a pass that leaves that one out finds no other.
extern "C" __global__ void __launch_bounds__(COPY_THREADS) evenbeat_snapshot(SnapshotArgs args) {
    __shared__ u32 changes, last_changed;
    u32 count = args.list->count, left_out = ~0u;
    if (count > args.capacity || count > SNAPSHOT_LINES) return;
    for (u32 pass = 0; pass < SNAPSHOT_PASSES; pass++) {
        if (threadIdx.x == 0) changes = 0;
        __syncthreads();
        for (u32 index = threadIdx.x; index < count * PATCH_WORDS; index += COPY_THREADS) {
            Patch &patch = ((Patch *)(args.list + 1))[index / PATCH_WORDS];
            u32 at = index % PATCH_WORDS;
            if (patch.masks[at] == 0 || index == left_out) continue;
            u64 word = load_acquire(patch.to + at);
            if (word == patch.words[at]) continue;
            patch.masks[at] |= nonzero_bytes(word ^ patch.words[at]);
            patch.shadow[at] = patch.words[at] = word;
            atomicAdd(&changes, 1u);
            last_changed = index;
        }
        __syncthreads();
        u32 found = changes;
        left_out = found == 1 && left_out == ~0u ? last_changed : ~0u;
        __syncthreads();
        if (found == 0) {
            if (threadIdx.x == 0) args.list->is_snapshot = 1;
            return;
        }
    }
}

} // namespace evenbeat
