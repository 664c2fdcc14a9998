// Reads a run of RUN neighbouring elements from `k` on, a multiple of RUN. Beyond a row they are 0.

#ifdef HAS_zero_points
#define ZERO_POINT(at) widen_zero_points(params, zero_points[at])
#else
#define ZERO_POINT(at) (float)(1 << (BITS - 1))
#endif

#define LOAD_CELLS(values, row, k) do { \
    src_t cells_[RUN]; \
    LOAD(src_t, RUN, cells_, src + ((row) * SRC_PITCH + (k)), DEPTH - (k)); \
    UNROLLED(c_, RUN) (values)[c_] = widen_src(params, cells_[c_]); \
} while (0)

#if BITS == 4
#define RUN_BYTES 4
#define CODE(bytes, n) ((bytes)[(n) / 2] >> (n) % 2 * 4 & 15)
#else
#define RUN_BYTES 8
#define CODE(bytes, n) (bytes)[n]
#endif

// If RUN divides the block, the compiler sees that one scale serves the whole run.
#define LOAD_WEIGHTS(values, filter, k) do { \
    const index_t byte_ = (k) / RUN * RUN_BYTES, row_ = (filter) * BLOCKS; \
    uchar bytes_[RUN_BYTES]; \
    LOAD(uchar, RUN_BYTES, bytes_, weights + ((filter) * ROW_BYTES + byte_), ROW_BYTES - byte_); \
    UNROLLED(c_, RUN) { \
        const index_t block_ = row_ + min(DIV((k) + (BLOCK % RUN ? c_ : 0), BLOCK), BLOCKS - 1); \
        const float weight_ = \
            (CODE(bytes_, c_) - ZERO_POINT(block_)) * widen_scales(params, scales[block_]); \
        (values)[c_] = (k) + c_ < DEPTH ? weight_ : 0; \
    } \
} while (0)
