// Pooling and, given weights, depthwise convolution. A work-item does LANES channels of RUN
// outputs, one below the other. Neighbouring work-items take neighbouring channels and columns,
// so that loads are coalesced and overlapping windows meet in the cache.

#ifdef HAS_weights
#define total_t widen_src_t
#else
#define total_t load_t
#endif

// How many of a window's taps lie from `low` up to `high`.
static inline index_t taps_within(
    index_t start, index_t taps, index_t dilation, index_t low, index_t high
) {
    const index_t first = CEIL_DIV(max(low - start, (index_t)0), dilation);
    return min(CEIL_DIV(high - start, dilation), taps) - first;
}

KERNEL {
    OPEN_TENSORS
    index_t rest = get_global_id(0);
    if (rest >= ITEMS) return;
    const index_t strips = CEIL_DIV(FILTERS, LANES), runs = CEIL_DIV(OUTPUTS_DOWN, RUN);
    const index_t filter = MOD(rest, strips) * LANES;
    rest = DIV(rest, strips);
    const index_t column = MOD(rest, OUTPUTS_ACROSS);
    rest = DIV(rest, OUTPUTS_ACROSS);
    const index_t first_row = MOD(rest, runs) * RUN, image = DIV(rest, runs);
    const index_t left = column * STRIDE_ACROSS - BEFORE_ACROSS;
    const int count = FILTERS % LANES ? min(FILTERS - filter, (index_t)LANES) : LANES;
    src += image * HEIGHT * WIDTH * CHANNELS;

    total_t totals[RUN][LANES];
    UNROLLED(r, RUN) UNROLLED(i, LANES) {
#ifdef HAS_weights
        totals[r][i] = FIRST_TOTAL(filter + min(i, count - 1));
#else
        totals[r][i] = IDENTITY;
#endif
    }

    for (index_t u = 0; u < TAPS_DOWN; ++u) {
        for (index_t v = 0; v < TAPS_ACROSS; ++v) {
            const index_t x = left + v * DILATION_ACROSS;
#ifdef HAS_weights
            weights_t factors[LANES];
            const index_t tap = u * TAPS_ACROSS + v;
            LOAD(weights_t, LANES, factors, weights + tap * FILTERS + filter, count);
#endif
            UNROLLED(r, RUN) {
                // Rows beyond the last repeat it, and are not stored.
                const index_t row = min(first_row + r, OUTPUTS_DOWN - 1);
                const index_t y = row * STRIDE_DOWN - BEFORE_DOWN + u * DILATION_DOWN;
                if (IS_PADDED && (y < 0 || y >= HEIGHT || x < 0 || x >= WIDTH)) continue;
                __global const src_t *cell = src + (y * WIDTH + x) * CHANNELS;
                src_t values[LANES];
                if (FILTERS == CHANNELS) LOAD(src_t, LANES, values, cell + filter, count);
                else UNROLLED(i, LANES)
                    values[i] = cell[DIV(filter + min(i, count - 1), FILTERS / CHANNELS)];
                UNROLLED(i, LANES) {
#ifdef HAS_weights
                    const total_t factor = widen_weight(params, factors[i]);
                    totals[r][i] = MULTIPLY_ADD(widen_src(params, values[i]), factor, totals[r][i]);
#else
                    totals[r][i] = combine(params, totals[r][i], load(params, values[i]));
#endif
                }
            }
        }
    }

#ifdef HAS_weights
    OPEN_EPILOGUE
#endif
    UNROLLED(r, RUN) {
        const index_t row = first_row + r;
        if (row >= OUTPUTS_DOWN) break;
        const index_t pixel = (image * OUTPUTS_DOWN + row) * OUTPUTS_ACROSS + column;
#ifdef HAS_weights
        FINISH(totals[r], pixel);
#else
        dst_t results[LANES];
        const index_t top = row * STRIDE_DOWN - BEFORE_DOWN;
        const float cells =
            (float)taps_within(top, TAPS_DOWN, DILATION_DOWN, COUNTED(0), COUNTED(1))
            * taps_within(left, TAPS_ACROSS, DILATION_ACROSS, COUNTED(2), COUNTED(3));
        UNROLLED(i, LANES) results[i] = finish(params, totals[r][i], cells);
        STORE(dst_t, LANES, dst + pixel * PITCH + filter, results, count);
#endif
    }
}
