// Inline PTX for the asynchronous copies of `tensor_cores.cl`, from compute capability 8.0 on.

#define QUOTED_AS_IS(x) #x
#define QUOTED(x) QUOTED_AS_IS(x)

#if PIECE_BYTES == 16
#define PAST_L1 "cg"
#define FILL "st.shared.v4.b32 [%0], {%4, %4, %4, %4};"
#elif PIECE_BYTES == 8
#define PAST_L1 "ca"
#define FILL "st.shared.v2.b32 [%0], {%4, %4};"
#else
#define PAST_L1 "ca"
#define FILL "st.shared.b32 [%0], %4;"
#endif
#define THROUGH_L1 "ca"

// If `is_due`, starts an aligned copy of PIECE_BYTES to local memory, or stores `filling` unless
// `is_real`. Copying padding from one shared buffer would make all units contend for a line of L2.
#define COPY_OPERANDS(to, from, is_real, filling) \
    :: "r"((uint)(size_t)(to)), "l"((ulong)(from)), "r"((is_real) ? PIECE_BYTES : 0), \
    "r"((int)is_due), "r"(filling) : "memory"
#define ASYNC(route) "cp.async." route ".shared.global [%0], [%1], " QUOTED(PIECE_BYTES)
#define START_COPY(route, to, from, is_real, filling) \
    if ((filling) == 0) asm volatile( \
        "{ .reg .pred due; setp.ne.b32 due, %3, 0; @due " ASYNC(route) ", %2; }" \
        COPY_OPERANDS(to, from, is_real, filling)); \
    else asm volatile( \
        "{ .reg .pred due, real, absent; setp.ne.b32 due, %3, 0;" \
        "setp.ne.and.b32 real|absent, %2, 0, due; @real " ASYNC(route) "; @absent " FILL " }" \
        COPY_OPERANDS(to, from, is_real, filling))

#define END_BATCH_OF_COPIES asm volatile("cp.async.commit_group;" ::: "memory")
#define AWAIT_ALL_BUT(batches) asm volatile("cp.async.wait_group " QUOTED(batches) ";" ::: "memory")
