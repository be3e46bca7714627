// Answers, on the GPU, the calls that ROCm's device library makes on its host for `printf`, `assert`
// and `malloc`. So the bus shows no call. Text goes to the console, which `core/src/console` describes.
//
// A wave pops a packet from a free stack, fills it, pushes it on a ready stack, and waits for the
// packet's ready flag to clear. Each of the program's queues has its own stacks and packets, so a packet
// tells whose kernel sent it. It needs no other header, so that hipRTC can compile it behind this one.
#ifndef EVENBEAT_FN
#include "length.h"
#endif

namespace evenbeat {

#define EVENBEAT_KERNEL extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 256))) void

// The device library's. A packet's payload has eight words for each of 64 lanes.
struct Header {
    u64 next, lanes;
    u32 service, is_ready;
};
constexpr u32 LANE_WORDS = 8, PAYLOAD_WORDS = 64 * LANE_WORDS;
constexpr u32 PRINTF = 2, DEVICE_MEMORY = 3;

// The device library reads this. An entry of a stack is an index, and above it a count of reuses.
struct Buffer {
    Header *headers;
    u64 *payloads, *doorbell;
    u64 free_stack, ready_stack, index_mask;
};
constexpr u32 QUEUES = 13;

// Packets in the order of their coming, linked by their headers.
struct List {
    u32 first, last;
};

struct Server {
    // They all have the same headers and payloads, and each has so many of those in turn.
    Buffer buffers[QUEUES];
    u32 packets;
    // These packets have left the ready stack of this queue, and are in no list yet.
    u32 queue;
    u64 taken;
    // Those that go on with a call are answered before any others, so few calls are under way at once.
    List begun, fresh;
    // The one that is being answered, and how far the console must have sent before it is released.
    u32 current;
    u64 awaited;
    // Those that wait for that. Each has its place where its lanes were.
    List held;
    Counter *counter;
    // The heap is a row of blocks. Each one's first page has twice its length here, plus one if it is in use.
    u32 *blocks;
    u64 heap;
    u32 pages;
    // The block that the search for room has come to, and the pages that it has passed.
    u32 at, searched;
};

// `malloc` takes a block of up to 3 KiB from a slab, which it finds by rounding the address down.
constexpr u64 PAGE_BYTES = 4096, SLAB_BYTES = 2 << 20;
// A run is short whatever is asked, so that runs do not pile up in their queue.
// A step is one lane, or so much work on digits.
constexpr u32 STEPS = 64, STEP_WORK = 64;

// Takes one step of the search, and says whether that has ended. The address is zero if there is no room.
EVENBEAT_FN bool allocate(Server &server, u64 bytes, u64 &address) {
    u32 *const blocks = server.blocks;
    const u32 pages = server.pages, at = server.at, length = blocks[at] / 2, end = at + length;
    // The first lap may begin amid free blocks, which only the second joins.
    if (bytes == 0 || bytes > pages * PAGE_BYTES || server.searched >= 2 * pages) return true;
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
            server.at = start;
            address = server.heap + start * PAGE_BYTES;
            return true;
        }
    }
    server.searched += length;
    server.at = end < pages ? end : 0;
    return false;
}

// A lane gives an address to free, or zero and a size. Says whether it has its answer.
EVENBEAT_FN bool answer_for_memory(Server &server, u64 *words) {
    u64 address = 0;
    if (words[0] != 0) {
        const u64 page = (words[0] - server.heap) / PAGE_BYTES;
        if (page >= server.pages) __builtin_trap();
        server.blocks[page] &= ~1u;
    } else if (allocate(server, words[1], address)) {
        server.searched = 0;
    } else {
        return false;
    }
    words[0] = address;
    return true;
}

constexpr u64 RING_WORDS = 1 << 19, WINDOW_WORDS = 128, WORD_BYTES = 7, HIP_PRINTF = 2;
constexpr u64 CREDIT = RING_WORDS, OWNERS = RING_WORDS + 16, RESERVED = RING_WORDS + 32;
// The first word of a lane has these flags, the count of its other words, and its call's number.
constexpr u64 IS_FIRST = 1, IS_LAST = 2, COUNT_SHIFT = 5, NUMBER_SHIFT = 8;

EVENBEAT_FN u64 load(const u64 *word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }

// Appends a lane's packet to the console, and says whether there was room.
EVENBEAT_FN bool answer_for_text(Server &server, u64 *words, u64 *console) {
    const u64 start = console[RESERVED], count = words[0] >> COUNT_SHIFT & 7, len = 8 + 8 * count;
    const u64 end = start + 1 + (len + WORD_BYTES - 1) / WORD_BYTES;
    if (end > load(console + CREDIT) / 2 + RING_WORDS) return false;
    Counter &counter = *server.counter;
    // A call's number is its cell, or one above any if it has none.
    if (words[0] & IS_FIRST) {
        const u32 cell = begin_call(counter);
        words[0] = (words[0] & 0xfe) | (cell ? cell : CELLS + start) << NUMBER_SHIFT;
    }
    __atomic_store_n(console + RESERVED, end, __ATOMIC_RELAXED);
    const u64 owner = load(console + OWNERS + (server.current - 1) / server.packets) & 0xffff;
    u64 word = HIP_PRINTF | len << 8 | owner << 40;
    for (u64 place = start, at = 0, filled = WORD_BYTES; place < end; ++place, word = filled = 0) {
        for (; filled < WORD_BYTES && at < len; ++filled, ++at) word |= (words[at / 8] >> at % 8 * 8 & 0xff) << filled * 8;
        const u64 mark = 0x80 | place / RING_WORDS % 2 << 6 | place / WINDOW_WORDS % 64;
        __atomic_store_n(console + place % RING_WORDS, word | mark << 56, __ATOMIC_RELAXED);
    }
    const u64 cell = words[0] >> NUMBER_SHIFT;
    for (u64 at = 1; at <= count && cell < CELLS; ++at) read_word(counter, cell, words[at]);
    if (words[0] & IS_LAST) {
        // As under HIP, a call returns once its text is out. A fault would take the console with it.
        server.awaited = end;
        words[0] = cell < CELLS ? end_call(counter, cell) : -1;
    }
    return true;
}

EVENBEAT_FN void push(List &list, Header *headers, u32 index) {
    headers[index].next = 0;
    if (list.first) headers[list.last].next = index;
    else list.first = index;
    list.last = index;
}

EVENBEAT_FN u32 pop(List &list, const Header *headers) {
    const u32 index = list.first;
    if (index) list.first = headers[index].next;
    return index;
}

EVENBEAT_FN void release(Header &header) { __atomic_store_n(&header.is_ready, 0, __ATOMIC_RELEASE); }

EVENBEAT_FN u64 *first_lane(Server &server, u32 index, u64 lanes) {
    return server.buffers[0].payloads + (u64)index * PAYLOAD_WORDS + __builtin_ctzll(lanes) * LANE_WORDS;
}

// Puts the packets that are ready into their lists, or some of them.
EVENBEAT_FN void sort(Server &server, Header *headers) {
    for (u32 step = 0, looks = 0; step < STEPS && (server.taken || looks < QUEUES);) {
        if (!server.taken) {
            server.queue = (server.queue + 1) % QUEUES;
            u64 *const stack = &server.buffers[server.queue].ready_stack;
            if (load(stack)) server.taken = __atomic_exchange_n(stack, 0, __ATOMIC_ACQUIRE);
            ++looks;
            continue;
        }
        const u32 index = server.taken & server.buffers[0].index_mask;
        const Header &header = headers[index];
        server.taken = header.next;
        const bool has_begun = header.service == PRINTF && !(*first_lane(server, index, header.lanes) & IS_FIRST);
        push(has_begun ? server.begun : server.fresh, headers, index);
        ++step;
    }
}

// One thread. With no console, text is dropped.
EVENBEAT_KERNEL evenbeat_answer_hostcalls(Server *own, u64 *console) {
    Server &server = *own;
    Header *const headers = server.buffers[0].headers;
    for (u32 step = 0; step < STEPS && server.held.first; ++step) {
        if (load(console + CREDIT) / 2 < headers[server.held.first].lanes) break;
        release(headers[pop(server.held, headers)]);
    }
    u32 &work = server.counter->work;
    work = 0;
    while (work < STEPS * STEP_WORK) {
        if (!server.current && !server.begun.first) sort(server, headers);
        if (!server.current) server.current = pop(server.begun, headers);
        if (!server.current && !server.taken) server.current = pop(server.fresh, headers);
        if (!server.current) return;
        Header &header = headers[server.current];
        u64 *const words = first_lane(server, server.current, header.lanes);
        work += STEP_WORK;
        if (header.service == DEVICE_MEMORY) {
            if (!answer_for_memory(server, words)) continue;
        } else if (header.service != PRINTF) {
            __builtin_trap();
        } else if (!console) {
            words[0] = 0;
        } else if (!answer_for_text(server, words, console)) {
            return;
        }
        if ((header.lanes &= header.lanes - 1)) continue;
        header.lanes = server.awaited;
        if (server.awaited) push(server.held, headers, server.current);
        else release(header);
        server.awaited = server.current = 0;
    }
}

// One block of 256 threads. The server begins the words that are cleared, and the doorbell and the start of the
// counter are among them.
EVENBEAT_KERNEL evenbeat_prepare_hostcalls(Server *server, u64 cleared_words, u64 *doorbell, Counter *counter,
                                           Header *headers, u64 *payloads, u64 packets, u64 index_mask,
                                           u32 *blocks, u64 heap, u64 heap_bytes) {
    static_assert(sizeof(Server) <= 0x400 && sizeof(Counter) <= 4 << 20, "as the layout has them");
    const u32 thread = __builtin_amdgcn_workitem_id_x();
    // Entry zero ends a stack.
    for (u32 at = thread; at < QUEUES * packets; at += 256) headers[at + 1] = {at % (u32)packets ? at : 0, 0, 0, 0};
    constexpr u64 OWN_WORDS = sizeof(Server) / sizeof(u64);
    for (u64 *word = (u64 *)server + OWN_WORDS + thread; word < (u64 *)server + cleared_words; word += 256)
        // It is an ordinary signal with no mailbox, so ringing it raises no interrupt.
        *word = word == doorbell;
    if (thread != 0) return;
    *server = {};
    for (u32 queue = 0; queue < QUEUES; ++queue)
        server->buffers[queue] = {headers, payloads, doorbell, (queue + 1) * packets, 0, index_mask};
    server->packets = packets;
    server->counter = counter;
    server->blocks = blocks;
    server->heap = heap;
    server->pages = heap_bytes / PAGE_BYTES;
    blocks[0] = 2 * server->pages;
}

}  // namespace evenbeat
