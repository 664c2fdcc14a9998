// Pooling and, given weights, depthwise convolution. A work-item does LANES channels of RUN
// outputs, one below the other. Neighbouring work-items take neighbouring channels and columns,
// so that loads are coalesced and overlapping windows meet in the cache.

#ifdef HAS_weights
#define total_t widen_src_t
#else
#define total_t load_t
#endif

static inline index_t first_tap(index_t start, index_t dilation, index_t low) {
    return CEIL_DIV(max(low - start, (index_t)0), dilation);
}

// How many of a window's taps lie from `low` up to `high`.
static inline index_t taps_within(
    index_t start, index_t taps, index_t dilation, index_t low, index_t high
) {
    return min(CEIL_DIV(high - start, dilation), taps) - first_tap(start, dilation, low);
}

#define CELLS(top) ((float)taps_within(top, TAPS_DOWN, DILATION_DOWN, COUNTED(0), COUNTED(1)) \
    * taps_within(left, TAPS_ACROSS, DILATION_ACROSS, COUNTED(2), COUNTED(3)))

#ifdef HAS_headroom
// The sum of one channel of a window, at a scale at which it cannot overflow.
static inline float scaled_sum(PARAMS, __global const src_t *src, index_t top, index_t left) {
    float total = 0;
    _Pragma("unroll 1") for (index_t tap = 0; tap < TAPS_DOWN * TAPS_ACROSS; ++tap) {
        const index_t y = top + DIV(tap, TAPS_ACROSS) * DILATION_DOWN;
        const index_t x = left + MOD(tap, TAPS_ACROSS) * DILATION_ACROSS;
        if (y >= 0 && y < HEIGHT && x >= 0 && x < WIDTH)
            total += src[y * ROW_STEP + x * CELL_STEP] * headroom(params);
    }
    return total;
}
#endif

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
    src += image * IMAGE_STEP;

    total_t totals[RUN][LANES];
    UNROLLED(r, RUN) UNROLLED(i, LANES) {
#ifdef HAS_weights
        totals[r][i] = FIRST_TOTAL(filter + min(i, count - 1));
#else
        totals[r][i] = IDENTITY;
#endif
    }

#if IS_MOSTLY_PADDING
    // RUN is 1, so these are the taps that reach the image.
    const index_t top = first_row * STRIDE_DOWN - BEFORE_DOWN;
    const index_t first_u = first_tap(top, DILATION_DOWN, 0);
    const index_t first_v = first_tap(left, DILATION_ACROSS, 0);
    const index_t end_u = first_u + taps_within(top, TAPS_DOWN, DILATION_DOWN, 0, HEIGHT);
    const index_t end_v = first_v + taps_within(left, TAPS_ACROSS, DILATION_ACROSS, 0, WIDTH);
#else
    const index_t first_u = 0, first_v = 0, end_u = TAPS_DOWN, end_v = TAPS_ACROSS;
#endif
#if IS_UNROLLED
    // Each row that the run's windows reach is loaded once, with no branch between the loads.
    if (((size_t)src | (IMAGE_STEP | ROW_STEP | CELL_STEP) * sizeof(src_t)) % (LANES * sizeof(src_t)) == 0)
        UNROLLED(n, (RUN - 1) * STRIDE_DOWN + TAPS_DOWN) {
            const index_t y = first_row * STRIDE_DOWN - BEFORE_DOWN + n;
            total_t line[LANES];
            UNROLLED(v, TAPS_ACROSS) {
                const index_t x = left + v * DILATION_ACROSS;
                const bool inside = (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < WIDTH);
                src_t values[LANES];
                LOAD_ALIGNED(src_t, LANES, values, src + ((inside ? y * ROW_STEP + x * CELL_STEP : 0) + filter));
                UNROLLED(i, LANES) {
                    const total_t term = inside ? load(params, values[i]) : IDENTITY;
                    line[i] = v ? combine(params, line[i], term) : term;
                }
            }
            UNROLLED(r, RUN) if (n >= r * STRIDE_DOWN && n < r * STRIDE_DOWN + TAPS_DOWN)
                UNROLLED(i, LANES) totals[r][i] = combine(params, totals[r][i], line[i]);
        }
    else
#endif
    for (index_t u = first_u; u < end_u; ++u) {
        for (index_t v = first_v; v < end_v; ++v) {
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
                __global const src_t *cell = src + (y * ROW_STEP + x * CELL_STEP);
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
        const float cells = CELLS(top);
        UNROLLED(i, LANES) results[i] = finish(params, totals[r][i], cells);
        STORE(dst_t, LANES, dst + pixel * PITCH + filter, results, count);
#endif
    }

#ifdef HAS_headroom
    // An average may be finite although its sum overflowed. Such outputs are recomputed, scaled.
    uint overflowed = 0;
    UNROLLED(r, RUN) UNROLLED(i, LANES) overflowed |= !isfinite(totals[r][i]) << (r * LANES + i);
    _Pragma("unroll 1") for (int n = 0; overflowed >> n; ++n) {
        const index_t row = first_row + n / LANES, channel = filter + n % LANES;
        if (!(overflowed >> n & 1) || row >= OUTPUTS_DOWN || channel >= FILTERS) continue;
        const index_t pixel = (image * OUTPUTS_DOWN + row) * OUTPUTS_ACROSS + column;
        const index_t top = row * STRIDE_DOWN - BEFORE_DOWN;
        const float total = scaled_sum(params, src + channel, top, left);
        dst[pixel * PITCH + channel] = finish(params, total, CELLS(top) * headroom(params));
    }
#endif
}
