// Winograd's input transform: from a patch's cells, or a filter's taps, to a value per position.
// A team of work-items shares the channels of a patch, and notes whether it fails the guard.

#define FOR_CELLS UNROLLED(u, TERMS) UNROLLED(v, TERMS)

KERNEL {
    OPEN_TENSORS
    const int me = get_local_id(0), member = me % TEAM;
    const index_t patch = get_group_id(0) * (GROUP / TEAM) + me / TEAM;
    const index_t end = patch < PATCHES ? CHANNELS : 0;
    const Place at = place_of(params, patch);
    OPEN_GUARD

    _Pragma("unroll 1") for (int round = 0; round < ROUNDS; ++round) {
        const index_t channel = (round * TEAM + member) * LANES;
        if (channel >= end) break;
        const int count = CHANNELS % LANES ? min(CHANNELS - channel, (index_t)LANES) : LANES;
        src_t stored[TERMS][TERMS][LANES] = {0};
        __global const src_t *own = src + channel;
        if (CHANNELS % LANES == 0 && IS_VECTOR(src_t, LANES, src, LANES))
            FOR_CELLS WITH_CELL(at, u, v, LOAD_ALIGNED(src_t, LANES, stored[u][v], own + cell))
        else FOR_CELLS WITH_CELL(at, u, v, UNROLLED(i, LANES) stored[u][v][i] = i < count ? own[cell + i] : 0)
        MEASURE(widen(params, stored[u][v][i]))

        float rows[TERMS][RESULTS][LANES];
        UNROLLED(u, TERMS) UNROLLED(v, RESULTS) UNROLLED(i, LANES)
            COMBINE(rows[u][v][i], v, widen(params, stored[u][t][i]))
        UNROLLED(u, RESULTS) UNROLLED(v, RESULTS) {
            float results[LANES];
            UNROLLED(i, LANES) COMBINE(results[i], u, rows[t][v][i])
            const index_t row = (u * RESULTS + v) * PATCHES + patch;
            __global float *target = dst + (row * CHANNELS + channel);
            // A temporary is aligned, and so are its rows if they are whole strips.
            if (CHANNELS % LANES) STORE(float, LANES, target, results, count);
            else STORE_ALIGNED(float, LANES, target, results);
        }
    }
    CLOSE_GUARD
}
