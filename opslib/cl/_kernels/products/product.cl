// Convolution and matrix products as an implicit GEMM: pixels by filters, summed over the depth.
//
// A work-group owns a tile of the output. It stages K_BLOCK steps of both operands in local memory,
// already converted, and fetches the next k-block into registers while it multiplies this one.
// A work-item owns ROWS x COLUMNS sums, in blocks of 4 x 4 that are spread over the tile, so that
// neighbouring work-items read neighbouring vectors.
//
//   for each tile of pixels x filters, and part of the depth   (one work-group)
//     for each block of K_BLOCK steps of the depth             (in local memory)
//       for each step, add an outer product to the sums        (in registers)

#define DOWN (GROUP / ACROSS)
#define TILE_PIXELS (DOWN * ROWS)
#define TILE_FILTERS (ACROSS * COLUMNS)
#define K_BLOCK 16
#define SRC_QUADS CEIL_DIV(TILE_PIXELS * K_BLOCK / 4, GROUP)
#define WEIGHT_QUADS CEIL_DIV(TILE_FILTERS * K_BLOCK / 4, GROUP)
#define DEPTH (TAPS_DOWN * TAPS_ACROSS * GROUP_CHANNELS)

typedef widen_src_t number;
typedef JOIN(widen_src_t, 4) number4;

static inline number4 fetch_src(PARAMS, __global const src_t *src, Window window, index_t k) {
    number values[4] = {0, 0, 0, 0};
    if (GROUP_CHANNELS % 4 == 0) {
        const Tap tap = tap_of(params, k);
        if (k < DEPTH && is_inside(params, window, tap)) {
            src_t stored[4];
            LOAD(src_t, 4, stored, src + (window.start + tap.offset), 4);
            UNROLLED(i, 4) values[i] = widen_src(params, stored[i]);
        }
    } else {
        UNROLLED(i, 4) {
            const Tap tap = tap_of(params, k + i);
            if (k + i < DEPTH && is_inside(params, window, tap))
                values[i] = widen_src(params, src[window.start + tap.offset]);
        }
    }
    return (number4)(values[0], values[1], values[2], values[3]);
}

static inline number4 fetch_weights(
    PARAMS, __global const weights_t *weights, index_t k, index_t filter
) {
    if (k >= DEPTH || filter >= GROUP_FILTERS) return (number4)0;
    weights_t stored[4];
    const index_t count = GROUP_FILTERS % 4 ? GROUP_FILTERS - filter : 4;
    LOAD(weights_t, 4, stored, weights + k * FILTERS + filter, count);
    number values[4];
    UNROLLED(i, 4) values[i] = widen_weight(params, stored[i]);
    return (number4)(values[0], values[1], values[2], values[3]);
}

#define SPREAD(quad, values, n) \
    (values[4 * n] = quad.x, values[4 * n + 1] = quad.y, \
     values[4 * n + 2] = quad.z, values[4 * n + 3] = quad.w)

KERNEL {
    OPEN_TENSORS
    // The spare vector spreads the transposing stores over the banks.
    __local number4 src_k_block[K_BLOCK][TILE_PIXELS / 4 + 1];
    __local number4 weight_k_block[K_BLOCK][TILE_FILTERS / 4];

    const Share mine = share_of(params, get_group_id(0), TILE_PIXELS, TILE_FILTERS);
    const index_t first_filter = mine.first_filter, first_pixel = mine.first_pixel;
    const index_t group = mine.group, matrix = mine.matrix, part = mine.part;
    const index_t first_step = part * PART_DEPTH, end = min(first_step + PART_DEPTH, DEPTH);
    FOR_AXES(matrix, RANK, SIZE, {
        src += at * SRC_STRIDE(d);
        weights += at * SET_STRIDE(d) * DEPTH * FILTERS;
    });
    src += group * GROUP_CHANNELS;
    weights += group * GROUP_FILTERS;

    const int me = get_local_id(0), across = me % ACROSS, down = me / ACROSS;
    // The pixel and the first step of the quads of src that this work-item stages.
#define ROW_OF(q) ((q * GROUP + me) / (K_BLOCK / 4))
#define STEP_OF(q) ((q * GROUP + me) % (K_BLOCK / 4) * 4)
    // Rows beyond the last pixel repeat it. They are summed, but never stored.
    Window windows[SRC_QUADS];
    UNROLLED(q, SRC_QUADS) windows[q] = window_of(params, min(first_pixel + ROW_OF(q), PIXELS - 1));

    number totals[ROWS][COLUMNS];
    UNROLLED(j, COLUMNS) {
        const index_t filter = first_filter + (j / 4 * ACROSS + across) * 4 + j % 4;
        const number first = FIRST_TOTAL(group * GROUP_FILTERS + min(filter, GROUP_FILTERS - 1));
        UNROLLED(i, ROWS) totals[i][j] = part ? 0 : first;
    }

    number4 next_src[SRC_QUADS], next_weights[WEIGHT_QUADS];
#define FETCH(start) \
    UNROLLED(q, SRC_QUADS) next_src[q] = fetch_src(params, src, windows[q], start + STEP_OF(q)); \
    UNROLLED(q, WEIGHT_QUADS) { \
        const int quad = (q * GROUP + me) % (TILE_FILTERS / 4 * K_BLOCK); \
        const index_t filter = first_filter + quad % (TILE_FILTERS / 4) * 4; \
        const index_t step = start + quad / (TILE_FILTERS / 4); \
        next_weights[q] = fetch_weights(params, weights, step, filter); \
    }
    FETCH(first_step)

    for (index_t k = first_step; k < end; k += K_BLOCK) {
        UNROLLED(q, SRC_QUADS) {
            const int pixel = ROW_OF(q), step = STEP_OF(q);
            number values[4];
            SPREAD(next_src[q], values, 0);
            if (pixel < TILE_PIXELS)
                UNROLLED(i, 4) ((__local number *)src_k_block[step + i])[pixel] = values[i];
        }
        UNROLLED(q, WEIGHT_QUADS) {
            const int quad = q * GROUP + me;
            if (quad < TILE_FILTERS / 4 * K_BLOCK)
                weight_k_block[quad / (TILE_FILTERS / 4)][quad % (TILE_FILTERS / 4)] = next_weights[q];
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        FETCH(k + K_BLOCK)
        K_BLOCK_UNROLLING
        for (int step = 0; step < K_BLOCK; ++step) {
            number a[ROWS], b[COLUMNS];
            UNROLLED(n, ROWS / 4) {
                const number4 quad = src_k_block[step][n * DOWN + down];
                SPREAD(quad, a, n);
            }
            UNROLLED(n, COLUMNS / 4) {
                const number4 quad = weight_k_block[step][n * ACROSS + across];
                SPREAD(quad, b, n);
            }
            UNROLLED(i, ROWS) UNROLLED(j, COLUMNS)
                totals[i][j] = MULTIPLY_ADD(a[i], b[j], totals[i][j]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    UNROLLED(n, COLUMNS / 4) {
        const index_t within = first_filter + (n * ACROSS + across) * 4;
        if (within >= GROUP_FILTERS) break;
        const index_t filter = group * GROUP_FILTERS + within;
        const int count = GROUP_FILTERS % 4 ? min(GROUP_FILTERS - within, (index_t)4) : 4;
        OPEN_EPILOGUE
        UNROLLED(i, ROWS) {
            const index_t pixel = first_pixel + (i / 4 * DOWN + down) * 4 + i % 4;
            if (pixel < PIXELS) FINISH(totals[i] + 4 * n, (part * MATRICES + matrix) * PIXELS + pixel);
        }
    }
}
