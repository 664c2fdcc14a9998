// Winograd's input transform: from a patch's cells, or a filter's taps, to a value per position.

KERNEL {
    OPEN_TENSORS
    const Place at = place_of(params, CHANNELS);
    if (at.patch >= PATCHES) return;
    const int count = CHANNELS % LANES ? min(CHANNELS - at.channel, (index_t)LANES) : LANES;
    src += at.image * HEIGHT * WIDTH * CHANNELS + at.channel;

    float rows[TERMS][RESULTS][LANES];
    UNROLLED(u, TERMS) {
        src_t cells[TERMS][LANES] = {0};
        UNROLLED(v, TERMS) {
            const index_t y = at.top - BEFORE_DOWN + u, x = at.left - BEFORE_ACROSS + v;
            if (y >= 0 && y < HEIGHT && x >= 0 && x < WIDTH)
                LOAD(src_t, LANES, cells[v], src + (y * WIDTH + x) * CHANNELS, count);
        }
        UNROLLED(v, RESULTS) UNROLLED(i, LANES) COMBINE(rows[u][v][i], v, widen(params, cells[t][i]))
    }
    UNROLLED(u, RESULTS) UNROLLED(v, RESULTS) {
        float results[LANES];
        UNROLLED(i, LANES) COMBINE(results[i], u, rows[t][v][i])
        const index_t row = (u * RESULTS + v) * PATCHES + at.patch;
        STORE(float, LANES, dst + (row * CHANNELS + at.channel), results, count);
    }
}
