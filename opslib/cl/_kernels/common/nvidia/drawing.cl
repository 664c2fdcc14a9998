// Lets many work-groups play a chain. Each draws pieces from a counter, and before it plays one it
// waits until so many of the first pieces are done: all but those of its own step, and of the steps
// just before that it does not depend on.
//
// Those were drawn earlier, by groups that are running. The holder of the lowest unfinished piece
// therefore never waits, and the chain ends however few groups are resident.

// The counters have a cache line each. They are zero before a launch, and again after it.
#define DRAWN counters
#define DONE (counters + 32)
#define IS_LEADER (get_local_id(0) == 0)
#define IS_SHARED (get_num_groups(0) > 1)

// Two ordinary groups are to fit a compute unit. Only a chain with wgmma heeds this; see `hopper.cl`.
#if GROUP <= 256
#define ENTER asm volatile("//head .maxnreg 128")
#else
#define ENTER
#endif

static inline uint draw(__global uint *counters, __local uint *slot) {
    if (IS_LEADER) *slot = atomic_inc(DRAWN);
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    return *slot;
}
#define FIRST_PIECE (IS_SHARED ? draw(counters, &drawn) : (MEET, 0))

// Seconds of waiting could only be a fault, and then the kernel fails rather than hang the device.
// Only the last load acquires, since that empties an L1 cache which another group may be using.
static inline void await_count(__global uint *counter, uint count) {
    asm volatile(
        "{ .reg .pred over; .reg .u32 seen; .reg .u64 start, now; mov.u64 start, %%clock64;"
        "AGAIN: ld.relaxed.gpu.global.u32 seen, [%0]; setp.ge.u32 over, seen, %1; @over bra SEEN;"
        "mov.u64 now, %%clock64; sub.u64 now, now, start;"
        "setp.gt.s64 over, now, 0x400000000; @!over bra AGAIN; trap;"
        "SEEN: ld.acquire.gpu.global.u32 seen, [%0]; }"
        :: "l"((ulong)counter), "r"(count) : "memory");
}

// Before it waits, a piece starts to bring its share of the step's weights into L2.
#if HAS_BULK_COPIES
#define FETCH_WEIGHTS if (get_local_id(0) - 32 < BYTE(entry[1], 2)) { \
    __local const ulong *fetch = entry + BYTE(entry[1], 1) - 2 * (get_local_id(0) - 31); \
    const uint bytes = fetch[1], each = (bytes / 16 / (LOW(entry[0]) - first) + 1) * 16, at = each * PLAYED; \
    if (at < bytes) asm volatile( \
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;" \
        "cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, policy; }" \
        :: "l"((ulong)(ADDRESS(fetch[0]) + at)), "r"(min(each, bytes - at))); \
}
#else
#define FETCH_WEIGHTS
#endif
#define AWAIT_PIECES(count) if (IS_SHARED) { \
    FETCH_WEIGHTS \
    if (IS_LEADER && (count)) await_count(DONE, count); \
    MEET; \
}

#define SWITCH switch (LINK)
#define CASE(number) break; case number:

// Another warp reports the piece, so that the leader can draw meanwhile.
static inline uint finish_and_draw(__global uint *counters, __local uint *slot, bool is_awaited) {
    if (get_local_id(0) == 32 && is_awaited)
        asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"((ulong)DONE) : "memory");
    return draw(counters, slot);
}
#define NEXT_PIECE (IS_SHARED ? finish_and_draw(counters, &drawn, piece < HIGH(words[0])) : piece + 1)

// Each group draws once in vain. By the last such draw all have stopped waiting, and every report
// has been seen, so nothing else can touch the counters.
#define LEAVE if (IS_SHARED && IS_LEADER && piece == LOW(words[0]) + get_num_groups(0) - 1) *DRAWN = *DONE = 0
