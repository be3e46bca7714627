// Tags, and how the blocks of one launch agree which of them publishes one.
namespace evenbeat {

struct TagAt {
    u64 *word;
    u64 tag;
};

// All zeros between launches.
struct Scratch {
    u32 finished;
    u32 hash[4];
};

struct ProgressArgs {
    TagAt done;
    u64 *stamp;
};

extern "C" __global__ void evenbeat_no_op() {}

extern "C" __global__ void evenbeat_progress(ProgressArgs args) {
    if (args.stamp) {
        u64 now = timer();
        *args.stamp = now ? now : 1;
    }
    store_release(args.done.word, args.done.tag);
}

// Counts a block as finished. One thread calls this, after a barrier that follows the block's
// writes. The caller that is told true sees the writes of every block.
EVENBEAT_FN bool finishes_last(Scratch *scratch, u32 blocks) {
    fence();
    if (atomicAdd(&scratch->finished, 1u) != blocks - 1) return false;
    fence();
    scratch->finished = 0;
    return true;
}

} // namespace evenbeat
