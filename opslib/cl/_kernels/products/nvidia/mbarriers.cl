// Barriers in local memory. A phase ends when so many arrivals have come, and the next one begins.

INLINED void set_up_barrier(uint barrier, uint arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

INLINED void arrive_at(uint barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// Arrives once the copies that this work-item has started are done.
INLINED void arrive_after_copies(uint barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(barrier) : "memory");
}

// The same, but also after its own stores.
INLINED void arrive_after_all(uint barrier) {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" :: "r"(barrier) : "memory");
    arrive_at(barrier);
}

// The copy engine moves the bytes, and the barrier's phase lasts until it has.
INLINED void start_bulk_copy(uint to, __global const uchar *from, uint bytes, uint barrier) {
    asm volatile(HOPPER "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;"
        :: "r"(barrier), "r"(bytes) : "memory");
#define BULK_COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#ifdef IS_LINK
    // A small step reads its weights all at once. Kept in L2, they would evict the chain's own code.
    asm volatile(HOPPER "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
        BULK_COPY ".L2::cache_hint [%0], [%1], %2, [%3], policy; }"
#else
    asm volatile(HOPPER BULK_COPY " [%0], [%1], %2, [%3];"
#endif
        :: "r"(to), "l"((ulong)from), "r"(bytes), "r"(barrier) : "memory");
}

// Waits for the end of the latest phase of this parity. Only its own work-group ends a phase, so
// seconds of waiting could only be a fault, and then the kernel fails rather than hang the device.
INLINED void await_phase(uint barrier, uint parity) {
    asm volatile(
        HOPPER "{ .reg .pred over; .reg .u64 start, now;"
        "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @over bra DONE;"
        "mov.u64 start, %%clock64;"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @over bra DONE;"
        "mov.u64 now, %%clock64; sub.u64 now, now, start;"
        "setp.gt.s64 over, now, 0x400000000; @!over bra AGAIN; trap; DONE: }"
        :: "r"(barrier), "r"(parity) : "memory");
}
