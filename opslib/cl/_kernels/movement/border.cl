// Padding. A work-item fills LANES elements of a cell: the trailing axes that are not padded.

static inline index_t mirrored(index_t at, index_t size, index_t repeats_edge) {
    if (at < 0) at = -repeats_edge - at;
    return at < size ? at : 2 * size - 2 + repeats_edge - at;
}

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), strips = CEIL_DIV(CELL, LANES);
    if (item >= ITEMS) return;
    const index_t cell = DIV(item, strips), first = MOD(item, strips) * LANES;

    index_t source = first;
    int inside = 1;
    FOR_AXES(cell, RANK, PADDED, {
        const index_t shifted = at - BEFORE(d);
        const index_t own = MIRRORS ? mirrored(shifted, SIZE(d), REPEATS_EDGE) : shifted;
        inside &= (own >= 0) & (own < SIZE(d));
        source += clamp(own, (index_t)0, SIZE(d)) * STRIDE(d);
    });
    src_t values[LANES];
    if (inside) LOAD(src_t, LANES, values, src + source, CELL - first);
    else UNROLLED(i, LANES) values[i] = fill[i];
    STORE(dst_t, LANES, dst + cell * CELL + first, values, CELL - first);
}
