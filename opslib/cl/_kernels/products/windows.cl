// Where the terms of a convolution's sums are in src: at a window's start plus a tap's offset.

typedef struct {
    index_t start, top, left;
} Window;

typedef struct {
    index_t offset, down, across;
} Tap;

static inline Window window_of(PARAMS, index_t pixel) {
    const index_t row = DIV(pixel, OUTPUTS_ACROSS), image = DIV(row, OUTPUTS_DOWN);
    const index_t top = MOD(row, OUTPUTS_DOWN) * STRIDE_DOWN - BEFORE_DOWN;
    const index_t left = MOD(pixel, OUTPUTS_ACROSS) * STRIDE_ACROSS - BEFORE_ACROSS;
    const Window window = {image * IMAGE_STEP + top * ROW_STEP + left * CELL_STEP, top, left};
    return window;
}

// The tap and the channel that step `k` of the depth reads.
static inline Tap tap_of(PARAMS, index_t k) {
    const index_t tap = TAPS_DOWN * TAPS_ACROSS > 1 ? DIV(k, max(GROUP_CHANNELS, (index_t)1)) : 0;
    const index_t down = DIV(tap, TAPS_ACROSS) * DILATION_DOWN;
    const index_t across = MOD(tap, TAPS_ACROSS) * DILATION_ACROSS;
    const index_t channel = k - tap * GROUP_CHANNELS;
    const Tap result = {down * ROW_STEP + across * CELL_STEP + channel, down, across};
    return result;
}

static inline bool is_inside(PARAMS, Window window, Tap tap) {
    const JOIN(u, index_t) y = window.top + tap.down, x = window.left + tap.across;
    return ((y < HEIGHT) & (x < WIDTH)) | !IS_PADDED;
}

// The tile that a work-group owns, and its part of the depth.
typedef struct {
    index_t first_filter, group, first_pixel, matrix, part;
} Share;

static inline Share share_of(PARAMS, index_t tile, index_t tile_pixels, index_t tile_filters) {
    const index_t across = CEIL_DIV(GROUP_FILTERS, tile_filters), down = CEIL_DIV(PIXELS, tile_pixels);
    const index_t strip = DIV(tile, across), row = DIV(strip, GROUPS);
    const index_t matrix = DIV(row, down);
    const Share share = {
        MOD(tile, across) * tile_filters, MOD(strip, GROUPS), MOD(row, down) * tile_pixels,
        MOD(matrix, MATRICES), DIV(matrix, MATRICES),
    };
    return share;
}
