// How the detection kernels find an image's rows, its size, and the coordinates of a box.

// The arguments that an image's row of image_sizes adds to a formula.
#if SIZE_WIDTH == 3
#define SIZE_OF(image) \
    , image_sizes[3 * (image)], image_sizes[3 * (image) + 1], image_sizes[3 * (image) + 2]
#elif SIZE_WIDTH == 2
#define SIZE_OF(image) , image_sizes[2 * (image)], image_sizes[2 * (image) + 1]
#else
#define SIZE_OF(image)
#endif

#define COORDINATE(row, label, n) \
    load_coordinate(params, boxes[(row) * ROW_STRIDE + (label) * CLASS_STRIDE + (n)])

#ifdef HAS_batch_splits
#define CLAIMED_ROWS(image) (index_t)max(batch_splits[image], 0)
#else
#define CLAIMED_ROWS(image) ROWS
#endif

// Finds an image's rows. Images take theirs in order, clamped to the rows that remain.
#define FIND_ROWS(image, begin, end) \
    index_t begin = 0, end = 0; \
    for (index_t earlier_ = 0; earlier_ <= (image); ++earlier_) { \
        begin = end; \
        end += min(CLAIMED_ROWS(earlier_), ROWS - end); \
    }
