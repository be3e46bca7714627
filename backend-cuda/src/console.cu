// Stands in for the driver's `vprintf` and `__assertfail`, whose text would cross the bus in the clear.
// These append to the console, which `core/src/console` describes.
//
// Code of any module calls them by their addresses. So they use no variable and no table, which would
// be looked for in the caller's constant memory, and what they must know is put into the PTX as text.
#include "prelude.h"

namespace evenbeat {

constexpr u64 RING_WORDS = 1 << 19, WINDOW_WORDS = 128, WORD_BYTES = 7;
// The places of words behind the ring.
constexpr u64 CREDIT = RING_WORDS, OWNERS = RING_WORDS + 16, RESERVED = RING_WORDS + 32;
// One more than the credit that a call last gave up on.
constexpr u64 STALLED = RING_WORDS + 8;
constexpr u32 QUEUES = 13;
constexpr u32 PRINTF = 0, ASSERTION = 1;
// A zero and one of these come before each argument.
constexpr u32 NUMBER = 1, STRING = 2;
constexpr u32 MOST_BYTES = 1 << 20;
// The words of other threads that a failed assertion waits for.
constexpr u32 LATER_WORDS = 64 * WINDOW_WORDS;
// How long it waits while no text leaves.
constexpr u32 ASSERTION_US = 10000000;
constexpr u32 NAP_US = 20, LONGEST_NAP_US = 1000;

using Word = volatile __attribute__((address_space(1))) u64;

EVENBEAT_FN Word *console() {
    u64 address;
    asm volatile("mov.u64 %0, EVENBEAT_CONSOLE;" : "=l"(address));
    return (Word *)address;
}

// How long `printf` waits while no text leaves.
EVENBEAT_FN u32 patience_us() {
    u32 us;
    asm volatile("mov.u32 %0, EVENBEAT_PATIENCE_US;" : "=r"(us));
    return us;
}

EVENBEAT_FN void nap(u32 us) { asm volatile("nanosleep.u32 %0;" ::"r"(1000 * us)); }

// The owner in the latest announcement before this launch. Each is a launch's number, and 16 bits below it.
// A grid that a kernel has launched has a negative number, which says nothing of its parent's.
EVENBEAT_FN u64 owner() {
    u64 launch, latest = 0;
    asm volatile("mov.u64 %0, %%gridid;" : "=l"(launch));
#pragma nounroll
    for (u32 queue = 0; queue < QUEUES; ++queue) {
        const u64 announced = console()[OWNERS + queue];
        if (announced >> 16 < launch && announced > latest) latest = announced;
    }
    return launch >> 63 ? 0 : latest & 0xffff;
}

// A message is made twice: first it is only counted, and then it is written.
struct Message {
    // The bytes so far, and in the second pass those that are left.
    u32 bytes = 0;
    bool is_writing = false;
    // The next word's place in the stream, and its bytes so far, which come in from the top.
    u64 place = 0, word = 0;

    __device__ __forceinline__ void put(u32 byte) {
        if (!is_writing) {
            bytes += bytes != MOST_BYTES;
        } else if (bytes != 0) {
            word = word >> 8 | (u64)(u8)byte << 56;
            if (--bytes % WORD_BYTES == 0) store();
        }
    }

    __device__ __forceinline__ void store() {
        while (place >= (console()[CREDIT] >> 1) + RING_WORDS) nap(LONGEST_NAP_US);
        const u32 mark = 0x80 | (u32)(place / RING_WORDS) % 2 << 6 | (u32)place / WINDOW_WORDS % 64;
        console()[place % RING_WORDS] = word >> 8 | (u64)mark << 56;
        ++place;
    }

    __device__ __forceinline__ void put_number(u64 number, u32 count) {
#pragma nounroll
        for (; count; --count, number >>= 8) put(number);
    }

    __device__ __forceinline__ void put_string(const char *text) {
#pragma nounroll
        for (u32 byte = 1; byte; ++text) put(byte = (u8)*text);
    }

    // Starts the second pass.
    __device__ __forceinline__ void reserve(u32 kind) {
        const u32 words = (bytes + WORD_BYTES - 1) / WORD_BYTES;
        word = ((owner() << 32 | bytes) << 8 | kind) << 8;
        asm volatile("atom.global.add.u64 %0, [%1], %2;"
                     : "=l"(place) : "l"(console() + RESERVED), "l"(1 + (u64)words) : "memory");
        store();
        bytes = words * WORD_BYTES;
        is_writing = true;
    }

    // A string that has changed between the passes must not change the length.
    __device__ __forceinline__ void finish() {
#pragma nounroll
        while (bytes) put(0);
    }
};

// Waits until the stream has been sent on up to a place, or as far as it goes. A fault takes the console
// with it, and the driver's own calls lose nothing to one.
EVENBEAT_FN void await_sending(u64 end, u32 most_us) {
    u64 credit = 0;
#pragma nounroll
    for (u32 waited = 0; waited < most_us;) {
        const u64 latest = console()[CREDIT], sent = latest >> 1;
        if (sent >= end || sent >= console()[RESERVED]) return;
        if (latest != credit) waited = 0;
        credit = latest;
        // Those far back look less often, since the console may lie across the bus.
        const u64 wanted = NAP_US + (end - sent) / 64;
        const u32 us = wanted < LONGEST_NAP_US ? wanted : LONGEST_NAP_US;
        nap(us);
        waited += us;
    }
    console()[STALLED] = credit + 1;
}

EVENBEAT_FN bool is_letter(u32 byte) { return (byte | 32) - 'a' < 26; }

// Each argument follows the character that takes it. Says how many there were.
EVENBEAT_FN u32 put_call(Message &message, const char *format, const char *args) {
    enum : u32 { TEXT, CONVERSION, LONG_CONVERSION };
    u32 count = 0, state = TEXT;
#pragma nounroll
    for (u32 byte; (byte = (u8)*format); ++format) {
        message.put(byte);
        if (byte == '%' || state == TEXT) {
            state = byte == '%' && state == TEXT ? CONVERSION : TEXT;
            continue;
        }
        if (byte == 'l' || byte == 'L' || byte == 'z' || byte == 'j' || byte == 't') {
            state = LONG_CONVERSION;
            continue;
        }
        if (byte == 'h' || !(byte == '*' || is_letter(byte))) continue;
        const u32 small = byte | 32;
        const bool is_float = small == 'a' || small - 'e' < 3;
        const bool is_integer = byte == '*' || byte == 'c' || byte == 'd' || byte == 'i' || byte == 'o' ||
                                byte == 'u' || small == 'x';
        const bool is_wide = !is_integer || (state == LONG_CONVERSION && byte != 'c');
        if (byte != '*') state = TEXT;
        if (!args || !(is_float || is_integer || byte == 'p' || byte == 's')) continue;
        if (is_wide) args += (u64)args % 8;
        const u64 value = is_wide ? *(const u64 *)args : *(const u32 *)args;
        args += is_wide ? 8 : 4;
        ++count;
        const bool is_string = byte == 's' && value;
        message.put_number((is_string ? STRING : NUMBER) << 8, 2);
        if (is_string) message.put_string((const char *)value);
        else message.put_number(value, 8);
    }
    return count;
}

extern "C" __device__ __attribute__((used)) int evenbeat_vprintf(const char *format, const char *args) {
    if (!format) return -1;
    Message message;
#pragma nounroll
    for (;; message.reserve(PRINTF)) {
        const u32 count = put_call(message, format, args);
        if (!message.is_writing) continue;
        message.finish();
        if (console()[STALLED] != console()[CREDIT] + 1) await_sending(message.place, patience_us());
        return count;
    }
}

extern "C" __device__ __attribute__((used)) void evenbeat_assertfail(const char *condition, const char *file,
                                                                      u32 line, const char *function, u64) {
    Message message;
#pragma nounroll
    for (;; message.reserve(ASSERTION)) {
#pragma nounroll
        for (u32 at = 0; at < 7; ++at) {
            const u32 block = at == 1 ? blockIdx.x : at == 2 ? blockIdx.y : blockIdx.z;
            const u32 thread = at == 4 ? threadIdx.x : at == 5 ? threadIdx.y : threadIdx.z;
            message.put_number(at == 0 ? line : at < 4 ? block : thread, 4);
        }
#pragma nounroll
        for (u32 at = 0; at < 3; ++at) {
            const char *text = at == 0 ? file : at == 1 ? function : condition;
            if (text) message.put_string(text);
            else message.put(0);
        }
        if (message.is_writing) break;
    }
    message.finish();
    await_sending(message.place + LATER_WORDS, ASSERTION_US);
    __builtin_trap();
}

extern "C" __device__ __attribute__((used)) void *evenbeat_console_functions[2] = {
    (void *)evenbeat_vprintf, (void *)evenbeat_assertfail};

}  // namespace evenbeat
