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
    u32 found;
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

struct AnnounceArgs {
    u64 *word;
    u64 owner;
};

extern "C" __global__ void evenbeat_announce(AnnounceArgs args) {
    u64 launch = 0;
#ifdef __NVPTX__
    asm volatile("mov.u64 %0, %%gridid;" : "=l"(launch));
#endif
    store_release(args.word, launch << 16 | args.owner);
}

// Every thread calls this after its last write, and before a barrier. On AMD a barrier need not
// wait for stores, and a later fence waits only for those of its own wave.
EVENBEAT_FN void finish_writes() {
#if defined(__GFX9__)
    asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#elif !defined(__NVPTX__)
    fence();
#endif
}

// Counts a block as finished. One thread calls this, after the barrier that follows the block's
// writes. The caller that is told true sees the writes of every block.
EVENBEAT_FN bool finishes_last(Scratch *scratch, u32 blocks) {
    fence();
    if (atomicAdd(&scratch->finished, 1u) != blocks - 1) return false;
    fence();
    scratch->finished = 0;
    return true;
}

} // namespace evenbeat
