// What the detection kernels share.

// The arguments that an image's row of image_sizes adds to a formula.
#if SIZE_WIDTH == 3
#define SIZE_OF(image) \
    , image_sizes[3 * (image)], image_sizes[3 * (image) + 1], image_sizes[3 * (image) + 2]
#elif SIZE_WIDTH == 2
#define SIZE_OF(image) , image_sizes[2 * (image)], image_sizes[2 * (image) + 1]
#else
#define SIZE_OF(image)
#endif

// A key that is larger for a higher score, and among equal scores for a lower position.
// No key is 0. Adding zero makes -0 equal to 0.
static inline ulong key_of(float score, index_t position) {
    const uint bits = as_uint(score + 0.0f);
    return upsample(bits >> 31 ? ~bits : bits | 0x80000000u, ~(uint)position);
}

static inline index_t position_in(ulong key) { return ~(uint)key; }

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
