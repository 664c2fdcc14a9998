// Winograd's output transform: from the sums at each position of a patch to its finished outputs.

KERNEL {
    OPEN_TENSORS
    const Place at = place_of(params, FILTERS);
    if (at.patch >= PATCHES) return;
    const index_t filter = at.channel;
    const int count = FILTERS % LANES ? min(FILTERS - filter, (index_t)LANES) : LANES;

    float rows[TERMS][SIDE][LANES];
    UNROLLED(u, TERMS) {
        float sums[TERMS][LANES];
        UNROLLED(v, TERMS) {
            const index_t row = (u * TERMS + v) * PATCHES + at.patch;
            LOAD(float, LANES, sums[v], src + (row * FILTERS + filter), count);
        }
        UNROLLED(v, SIDE) UNROLLED(i, LANES) COMBINE(rows[u][v][i], v, sums[t][i])
    }
    float biases[LANES];
    UNROLLED(i, LANES) biases[i] = FIRST_TOTAL(filter + min(i, count - 1));
    OPEN_EPILOGUE
    UNROLLED(u, SIDE) UNROLLED(v, SIDE) {
        const index_t y = at.top + u, x = at.left + v;
        float totals[LANES];
        UNROLLED(i, LANES) COMBINE(totals[i], u, rows[t][v][i])
        UNROLLED(i, LANES) totals[i] += biases[i];
        if (y < OUTPUTS_DOWN && x < OUTPUTS_ACROSS)
            FINISH(totals, (at.image * OUTPUTS_DOWN + y) * OUTPUTS_ACROSS + x);
    }
}
