// Winograd's output transform: from the sums at each position of a patch to its finished outputs.
// A patch that has failed the guard gets its outputs by plain convolution instead.

#define FOR_OUTPUTS UNROLLED(u, SIDE) UNROLLED(v, SIDE)
// Plain convolution loads this many channels at once.
#define DEPTH 4

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), strips = CEIL_DIV(FILTERS, LANES);
    const index_t patch = DIV(item, strips), filter = MOD(item, strips) * LANES;
    if (patch >= PATCHES) return;
    const Place at = place_of(params, patch);
    const int count = FILTERS % LANES ? min(FILTERS - filter, (index_t)LANES) : LANES;
    const bool has_failed = failed[patch];

    float rows[TERMS][SIDE][LANES], totals[SIDE][SIDE][LANES];
    UNROLLED(u, TERMS) {
        float own[TERMS][LANES];
        UNROLLED(v, TERMS) {
            const index_t row = (u * TERMS + v) * PATCHES + patch;
            __global const float *source = sums + (row * FILTERS + filter);
            // A temporary is aligned, and so are its rows if they are whole strips.
            if (FILTERS % LANES) LOAD(float, LANES, own[v], source, count);
            else LOAD_ALIGNED(float, LANES, own[v], source);
        }
        UNROLLED(v, SIDE) UNROLLED(i, LANES) COMBINE(rows[u][v][i], v, own[t][i])
    }
    FOR_OUTPUTS UNROLLED(i, LANES) COMBINE(totals[u][v][i], u, rows[t][v][i])

    if (has_failed) {
        FOR_OUTPUTS UNROLLED(i, LANES) totals[u][v][i] = 0;
        _Pragma("unroll 1") for (int tap = 0; tap < 9; ++tap)
        _Pragma("unroll 1") for (index_t channel = 0; channel < CHANNELS; channel += DEPTH) {
            const int depth = CHANNELS % DEPTH ? min(CHANNELS - channel, (index_t)DEPTH) : DEPTH;
            weights_t taps[LANES][DEPTH];
            UNROLLED(i, LANES) {
                const index_t run = ((filter + min(i, count - 1)) * 9 + tap) * CHANNELS;
                LOAD(weights_t, DEPTH, taps[i], weights + (run + channel), depth);
            }
            FOR_OUTPUTS WITH_CELL(at, u + tap / 3, v + tap % 3,
                src_t elements[DEPTH];
                LOAD(src_t, DEPTH, elements, src + (cell + channel), depth);
                UNROLLED(n, DEPTH) UNROLLED(i, LANES) totals[u][v][i] = fma(
                    widen_src(params, elements[n]), widen_weight(params, taps[i][n]), totals[u][v][i]
                )
            )
        }
    }

    float biases[LANES];
    UNROLLED(i, LANES) biases[i] = FIRST_TOTAL(filter + min(i, count - 1));
    OPEN_EPILOGUE
    FOR_OUTPUTS {
        const index_t y = at.top + u, x = at.left + v;
        UNROLLED(i, LANES) totals[u][v][i] += biases[i];
        if (y < OUTPUTS_DOWN && x < OUTPUTS_ACROSS)
            FINISH(totals[u][v], (at.image * OUTPUTS_DOWN + y) * OUTPUTS_ACROSS + x);
    }
}
