// Convolution in narrow groups, of MIXED channels and as many filters; depthwise if that is 1.
// A work-item does RUN_FILTERS channels of RUN outputs, one below the other, and loads each cell
// of a column of their windows once.

#define REACH ((RUN - 1) * STRIDE_DOWN + TAPS_DOWN)

KERNEL {
    OPEN_TENSORS
    index_t rest = get_global_id(0);
    if (rest >= ITEMS) return;
    const index_t strips = FILTERS / RUN_FILTERS, runs = CEIL_DIV(OUTPUTS_DOWN, RUN);
    const index_t filter = MOD(rest, strips) * RUN_FILTERS;
    rest = DIV(rest, strips);
    const index_t column = MOD(rest, OUTPUTS_ACROSS);
    rest = DIV(rest, OUTPUTS_ACROSS);
    const index_t first_row = MOD(rest, runs) * RUN, image = DIV(rest, runs);
    const index_t top = first_row * STRIDE_DOWN - BEFORE_DOWN;
    const int count = RUN_FILTERS;
    src += image * HEIGHT * WIDTH * FILTERS + filter;
    // Alignment is tested once, so that no branch lies between one load and the next.
    const bool is_aligned = ((size_t)src | (size_t)weights) % (RUN_FILTERS * sizeof(src_t)) == 0;

    widen_src_t totals[RUN][RUN_FILTERS];
    UNROLLED(i, RUN_FILTERS) {
        const widen_src_t first = FIRST_TOTAL(filter + i);
        UNROLLED(r, RUN) totals[r][i] = first;
    }

#define FETCH(type, values, at, aligned) \
    if (aligned) LOAD_ALIGNED(type, RUN_FILTERS, values, at); \
    else UNROLLED(i, RUN_FILTERS) (values)[i] = (at)[i]
#define ADD_COLUMN(v, aligned) { \
    const index_t x = column * STRIDE_ACROSS - BEFORE_ACROSS + (v) * DILATION_ACROSS; \
    src_t cells[REACH][RUN_FILTERS]; \
    weights_t factors[TAPS_DOWN][MIXED][RUN_FILTERS]; \
    UNROLLED(n, REACH) { \
        const index_t y = top + n; \
        const bool inside = x >= 0 && x < WIDTH && y >= 0 && y < HEIGHT; \
        FETCH(src_t, cells[n], inside ? src + (y * WIDTH + x) * FILTERS : padding, aligned); \
    } \
    UNROLLED(u, TAPS_DOWN) UNROLLED(c, MIXED) { \
        const index_t step = (u * TAPS_ACROSS + (v)) * MIXED + c; \
        FETCH(weights_t, factors[u][c], weights + step * FILTERS + filter, aligned); \
    } \
    UNROLLED(r, RUN) UNROLLED(u, TAPS_DOWN) UNROLLED(c, MIXED) UNROLLED(i, RUN_FILTERS) \
        totals[r][i] = MULTIPLY_ADD( \
            widen_src(params, cells[r * STRIDE_DOWN + u][i - i % MIXED + c]), \
            widen_weight(params, factors[u][c][i]), totals[r][i]); \
}
    if (is_aligned) UNROLLED(v, TAPS_ACROSS) ADD_COLUMN(v, true)
    else _Pragma("unroll 1") for (int v = 0; v < TAPS_ACROSS; ++v) ADD_COLUMN(v, false)

    OPEN_EPILOGUE
    UNROLLED(r, RUN) if (OUTPUTS_DOWN % RUN == 0 || first_row + r < OUTPUTS_DOWN)
        FINISH(totals[r], (image * OUTPUTS_DOWN + first_row + r) * OUTPUTS_ACROSS + column);
}
