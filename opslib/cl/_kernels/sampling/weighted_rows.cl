// A work-item sums LANES neighbours of one output row.

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), strips = CEIL_DIV(WIDTH, LANES);
    if (item >= ITEMS) return;
    const index_t output = DIV(item, strips), first = MOD(item, strips) * LANES;
    src += DIV(output, COUNT) * HEIGHT * WIDTH + first;
    float totals[LANES] = {0}, cells[LANES];
    for (index_t term = MOD(output, COUNT); term < TAPS * COUNT; term += COUNT) {
        if (rows[term] < 0) continue;
        LOAD(float, LANES, cells, src + rows[term] * WIDTH, WIDTH - first);
        UNROLLED(i, LANES) totals[i] = fma(cells[i], weights[term], totals[i]);
    }
    STORE(float, LANES, dst + output * WIDTH + first, totals, WIDTH - first);
}
