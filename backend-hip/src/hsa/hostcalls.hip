// Answers, on the GPU, the calls that ROCm's device library makes on its host for `printf`, `assert`
// and `malloc`. So the bus shows no call. Text goes to the console, which `core/src/console` describes.
//
// A wave pops a packet from a free stack, fills it, pushes it on a ready stack, and waits for the
// packet's ready flag to clear. It needs no header, so that hipRTC can compile it as it is.

namespace evenbeat {

using u32 = unsigned;
using u64 = unsigned long long;

#define EVENBEAT_FN static __attribute__((device, always_inline)) inline
#define EVENBEAT_KERNEL extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 256))) void

// The device library's. A packet's payload has eight words for each of 64 lanes.
struct Header {
    u64 next, lanes;
    u32 service, is_ready;
};
constexpr u32 LANE_WORDS = 8, PAYLOAD_WORDS = 64 * LANE_WORDS;
constexpr u32 PRINTF = 2, DEVICE_MEMORY = 3;

struct Buffer {
    // The device library reads these. An entry of a stack is an index, and above it a count of reuses.
    Header *headers;
    u64 *payloads, *doorbell;
    u64 free_stack, ready_stack, index_mask;

    // The rest is ours. These packets have left the ready stack, and are not answered yet.
    u64 taken;
    // The heap is a row of blocks. Each one's first page has twice its length here, plus one if it is in use.
    u32 *blocks;
    u64 heap;
    u32 pages;
    // The block that the search for room has come to, and the pages that it has passed.
    u32 at, searched;
    // The first taken packet is answered once the console has sent this many words on.
    u64 awaited;
};

// `malloc` takes a block of up to 3 KiB from a slab, which it finds by rounding the address down.
constexpr u64 PAGE_BYTES = 4096, SLAB_BYTES = 2 << 20;
// A run is short whatever is asked, so that runs do not pile up in their queue.
constexpr u32 STEPS = 64;

// Takes one step of the search, and says whether that has ended. The address is zero if there is no room.
EVENBEAT_FN bool allocate(Buffer &buffer, u64 bytes, u64 &address) {
    u32 *const blocks = buffer.blocks;
    const u32 pages = buffer.pages, at = buffer.at, length = blocks[at] / 2, end = at + length;
    // The first lap may begin amid free blocks, which only the second joins.
    if (bytes == 0 || bytes > pages * PAGE_BYTES || buffer.searched >= 2 * pages) return true;
    if (blocks[at] % 2 == 0) {
        if (end < pages && blocks[end] % 2 == 0) {
            blocks[at] += blocks[end];
            return false;
        }
        const u32 wanted = (bytes + PAGE_BYTES - 1) / PAGE_BYTES;
        const u32 start = bytes == SLAB_BYTES ? (at + wanted - 1) & -wanted : at;
        if (start + wanted <= end) {
            blocks[at] = 2 * (start - at);
            blocks[start] = 2 * wanted + 1;
            if (start + wanted < end) blocks[start + wanted] = 2 * (end - start - wanted);
            buffer.at = start;
            address = buffer.heap + start * PAGE_BYTES;
            return true;
        }
    }
    buffer.searched += length;
    buffer.at = end < pages ? end : 0;
    return false;
}

// A lane gives an address to free, or zero and a size. Says whether it has its answer.
EVENBEAT_FN bool answer_for_memory(Buffer &buffer, u64 *words) {
    u64 address = 0;
    if (words[0] != 0) {
        const u64 page = (words[0] - buffer.heap) / PAGE_BYTES;
        if (page >= buffer.pages) __builtin_trap();
        buffer.blocks[page] &= ~1u;
    } else if (allocate(buffer, words[1], address)) {
        buffer.searched = 0;
    } else {
        return false;
    }
    words[0] = address;
    return true;
}

constexpr u64 RING_WORDS = 1 << 19, WINDOW_WORDS = 128, PROMPT_WORDS = 8192, WORD_BYTES = 7;
constexpr u64 CREDIT = RING_WORDS, RESERVED = RING_WORDS + 32, HIP_PRINTF = 2, HEAD_BYTES = 5;
// The first word of a lane has these flags, the count of its other words, and its call's number.
constexpr u64 IS_FIRST = 1, IS_LAST = 2, COUNT_SHIFT = 5, NUMBER_SHIFT = 8;

// Appends a lane's packet to the console, and says whether there was room.
EVENBEAT_FN bool answer_for_text(Buffer &buffer, u64 *words, u64 *console) {
    const u64 credit = __atomic_load_n(console + CREDIT, __ATOMIC_RELAXED), start = console[RESERVED];
    const u64 len = 8 + 8 * (words[0] >> COUNT_SHIFT & 7);
    const u64 end = start + (HEAD_BYTES + len + WORD_BYTES - 1) / WORD_BYTES;
    if (end > credit / 2 + RING_WORDS) return false;
    // A call's number is its first place, and beneath that the bit that means stderr.
    if (words[0] & IS_FIRST) words[0] = (words[0] & 0xfe) | (2 * start + (words[1] & 1)) << NUMBER_SHIFT;
    __atomic_store_n(console + RESERVED, end, __ATOMIC_RELAXED);
    u64 word = HIP_PRINTF | len << 8;
    for (u64 place = start, at = 0, filled = HEAD_BYTES; place < end; ++place, word = filled = 0) {
        for (; filled < WORD_BYTES && at < len; ++filled, ++at) word |= (words[at / 8] >> at % 8 * 8 & 0xff) << filled * 8;
        const u64 mark = 0x80 | place / RING_WORDS % 2 << 6 | place / WINDOW_WORDS % 64;
        __atomic_store_n(console + place % RING_WORDS, word | mark << 56, __ATOMIC_RELAXED);
    }
    if (words[0] & IS_LAST) {
        // A failed assertion prints to stderr, and its fault takes the console with it.
        if (end <= PROMPT_WORDS || !credit || words[0] >> NUMBER_SHIFT & 1) buffer.awaited = end;
        words[0] = 0;
    }
    return true;
}

// One thread. With no console, text is dropped.
EVENBEAT_KERNEL evenbeat_answer_hostcalls(Buffer *buffer, u64 *console) {
    for (u32 step = 0; step < STEPS; ++step) {
        if (!buffer->taken) buffer->taken = __atomic_exchange_n(&buffer->ready_stack, 0, __ATOMIC_ACQUIRE);
        if (!buffer->taken) return;
        const u64 index = buffer->taken & buffer->index_mask;
        Header &header = buffer->headers[index];
        u64 *const payload = buffer->payloads + index * PAYLOAD_WORDS;
        u64 lanes = header.lanes;
        if (header.service == PRINTF) {
            for (; lanes && step < STEPS; lanes &= lanes - 1, ++step) {
                u64 *const words = payload + __builtin_ctzll(lanes) * LANE_WORDS;
                if (!console) words[0] = 0;
                else if (!answer_for_text(*buffer, words, console)) break;
            }
        } else if (header.service != DEVICE_MEMORY) {
            __builtin_trap();
        } else if (answer_for_memory(*buffer, payload + __builtin_ctzll(lanes) * LANE_WORDS)) {
            lanes &= lanes - 1;
        }
        header.lanes = lanes;
        if (lanes) continue;
        if (console && __atomic_load_n(console + CREDIT, __ATOMIC_RELAXED) / 2 < buffer->awaited) return;
        buffer->taken = header.next;
        __atomic_store_n(&header.is_ready, 0, __ATOMIC_RELEASE);
    }
}

// One block of 256 threads. The buffer begins the words that are cleared, and the doorbell is among them.
EVENBEAT_KERNEL evenbeat_prepare_hostcalls(Buffer *buffer, u64 cleared_words, u64 *doorbell,
                                           Header *headers, u64 *payloads, u64 packets, u64 index_mask,
                                           u32 *blocks, u64 heap, u64 heap_bytes) {
    const u32 thread = __builtin_amdgcn_workitem_id_x();
    // Entry zero ends a stack.
    for (u64 index = 1 + thread; index <= packets; index += 256) headers[index] = {index - 1, 0, 0, 0};
    constexpr u64 OWN_WORDS = sizeof(Buffer) / sizeof(u64);
    for (u64 *word = (u64 *)buffer + OWN_WORDS + thread; word < (u64 *)buffer + cleared_words; word += 256)
        // It is an ordinary signal with no mailbox, so ringing it raises no interrupt.
        *word = word == doorbell;
    if (thread != 0) return;
    const u32 pages = heap_bytes / PAGE_BYTES;
    *buffer = {headers, payloads, doorbell, packets, 0, index_mask, 0, blocks, heap, pages, 0, 0, 0};
    blocks[0] = 2 * pages;
}

}  // namespace evenbeat
