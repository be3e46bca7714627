// Stands in for the driver's `vprintf` and `__assertfail`, whose text would cross the bus in the clear.
// These append to the console, which `core/src/console` describes.
//
// Code of any module calls them by their addresses. So they use no variable and no table, which would
// be looked for in the caller's constant memory, and the console's address is put into the PTX as text.
#include "prelude.h"

namespace evenbeat {

constexpr u64 RING_WORDS = 1 << 19, WINDOW_WORDS = 128, WORD_BYTES = 7, PROMPT_WORDS = 8192;
// The places of two words behind the ring.
constexpr u64 CREDIT = RING_WORDS, RESERVED = RING_WORDS + 32;
constexpr u32 PRINTF = 0, ASSERTION = 1;
// A zero and one of these come before each argument.
constexpr u32 NUMBER = 1, STRING = 2;
constexpr u32 HEAD_BYTES = 5, MOST_BYTES = 1 << 20;
// The words of other threads that a failed assertion waits for.
constexpr u32 LATER_WORDS = 64 * WINDOW_WORDS;
// How long a call waits while no text leaves. With no reserved units, none may until the kernel has ended.
constexpr u32 PRINTF_NAPS = 3000, ASSERTION_NAPS = 500000, NAP_NS = 20000;

using Word = volatile __attribute__((address_space(1))) u64;

EVENBEAT_FN Word *console() {
    u64 address;
    asm volatile("mov.u64 %0, EVENBEAT_CONSOLE;" : "=l"(address));
    return (Word *)address;
}

EVENBEAT_FN void nap() { asm volatile("nanosleep.u32 %0;" ::"n"(NAP_NS)); }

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
        while (place >= (console()[CREDIT] >> 1) + RING_WORDS) nap();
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
        const u32 len = bytes, words = (len + HEAD_BYTES + WORD_BYTES - 1) / WORD_BYTES;
        asm volatile("atom.global.add.u64 %0, [%1], %2;"
                     : "=l"(place) : "l"(console() + RESERVED), "l"((u64)words) : "memory");
        bytes = words * WORD_BYTES - HEAD_BYTES;
        word = ((u64)len << 8 | kind) << 24;
        is_writing = true;
    }

    // A string that has changed between the passes must not change the length.
    __device__ __forceinline__ void finish() {
#pragma nounroll
        while (bytes) put(0);
    }
};

// Waits until the stream has been sent on up to a place, or as far as it goes.
EVENBEAT_FN void await_sending(u64 end, u32 most_naps) {
    u64 sent = 0;
#pragma nounroll
    for (u32 naps = 0; naps < most_naps; ++naps) {
        nap();
        const u64 latest = console()[CREDIT] >> 1;
        if (latest >= end || latest >= console()[RESERVED]) break;
        if (latest != sent) naps = 0;
        sent = latest;
    }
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
        if (message.place <= PROMPT_WORDS || !console()[CREDIT]) await_sending(message.place, PRINTF_NAPS);
        return count;
    }
}

// The fault takes the console with it, so it waits until its text has been read.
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
    await_sending(message.place + LATER_WORDS, ASSERTION_NAPS);
    __builtin_trap();
}

extern "C" __device__ __attribute__((used)) void *evenbeat_console_functions[2] = {
    (void *)evenbeat_vprintf, (void *)evenbeat_assertfail};

}  // namespace evenbeat
