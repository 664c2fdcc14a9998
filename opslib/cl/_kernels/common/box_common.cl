// What the ranking and detection kernels share.

// The arguments that an image's row of image_sizes adds to a formula.
#if SIZE_WIDTH == 3
#define SIZE_OF(image) \
    , image_sizes[3 * (image)], image_sizes[3 * (image) + 1], image_sizes[3 * (image) + 2]
#elif SIZE_WIDTH == 2
#define SIZE_OF(image) , image_sizes[2 * (image)], image_sizes[2 * (image) + 1]
#else
#define SIZE_OF(image)
#endif

// A key that is larger for a higher rank, and among equal ranks for a lower position. No key is 0.
static inline ulong ranked_key(int rank, index_t position) {
    return upsample((uint)rank ^ 0x80000000u, ~(uint)position);
}

// Adding zero makes -0 equal to 0.
static inline ulong key_of(float score, index_t position) {
    const int bits = as_int(score + 0.0f);
    return ranked_key(bits < 0 ? bits ^ 0x7FFFFFFF : bits, position);
}

static inline index_t position_in(ulong key) { return ~(uint)key; }

#define COORDINATE(row, label, n) \
    load_coordinate(params, boxes[(row) * ROW_STRIDE + (label) * CLASS_STRIDE + (n)])

#ifdef HAS_batch_splits
#define CLAIMED_ROWS(image) (index_t)max(batch_splits[image], 0)
#else
#define CLAIMED_ROWS(image) ROWS
#endif

// Images take their rows in turn, and never more than are left.
#define FIND_ROWS(image, begin, end) \
    index_t begin = 0, end = 0; \
    for (index_t earlier_ = 0; earlier_ <= (image); ++earlier_) { \
        begin = end; \
        end += min(CLAIMED_ROWS(earlier_), ROWS - end); \
    }
