// The kernels of the audit's victims. Each does an amount of work that depends on a secret, and
// each is launched as one block. Every argument has eight bytes. To rebuild:
//     kernels/build.sh cli/audit/src/victims/kernels.hip cli/audit/src/victims/built
#include "prelude.h"

using evenbeat::u32;
using evenbeat::u64;

// A layer of rectified units that skips the inputs that are zero. `weights` has a row for each
// input, and then one of biases.
extern "C" __global__ void sparse_layer(const int *in, u64 inputs, const int *weights, int *out,
                                        u64 outputs, u64 shift) {
    for (u32 unit = threadIdx.x; unit < outputs; unit += blockDim.x) {
        int sum = weights[inputs * outputs + unit];
        for (u32 i = 0; i < inputs; i++) {
            if (in[i] != 0) sum += in[i] * weights[i * outputs + unit];
        }
        out[unit] = sum > 0 ? sum >> shift : 0;
    }
}

// One level of a breadth-first search, with a thread for each node. The arcs of node `n` lead to
// `heads[offsets[n]]` and on, up to those of the next.
extern "C" __global__ void search_level(const u32 *offsets, const u32 *heads, u32 *levels,
                                        u64 level) {
    const u32 node = threadIdx.x;
    if (levels[node] != level) return;
    for (u32 arc = offsets[node]; arc < offsets[node + 1]; arc++) {
        atomicMin(&levels[heads[arc]], level + 1);
    }
}

constexpr u32 WIDTH = 64, LONGEST_REPLY = 8, VOCABULARY = 256, END_TOKENS = 56;

struct Reply {
    u32 ended, length, tokens[LONGEST_REPLY];
    u32 confident, state[WIDTH];
};

// One layer of the generator, with a thread for each unit. A token's later layers are skipped once
// one of them is confident.
extern "C" __global__ void token_layer(Reply *reply, const u32 *weights) {
    if (reply->ended || reply->confident) return;
    u32 sum = 0;
    for (u32 i = 0; i < WIDTH; i++) sum += reply->state[i] * weights[i * WIDTH + threadIdx.x];
    __syncthreads();
    reply->state[threadIdx.x] = sum ^ sum >> 15;
    if (threadIdx.x == 0) reply->confident = sum >> 30 == 0;
}

// Appends the token that the state gives, and feeds it back. One thread runs this.
extern "C" __global__ void token_pick(Reply *reply) {
    if (reply->ended) return;
    const u32 token = reply->state[1] % VOCABULARY;
    reply->tokens[reply->length++] = token;
    reply->state[0] += token;
    reply->confident = 0;
    reply->ended = token < END_TOKENS || reply->length == LONGEST_REPLY;
}

// The same work for either secret. The audit plants a delay where it sees that this is not zero.
extern "C" __global__ void echo(u64 secret, u32 *out) { *out = secret; }
