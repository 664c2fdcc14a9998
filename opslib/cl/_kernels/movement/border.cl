// Padding. A work-item fills LANES elements of a cell: the trailing axes that are not padded.

#define CONSTANT 0
#define REFLECT 1
#define SYMMETRIC 2
#define EDGE 3
#define WRAP 4

static inline index_t source_of(index_t at, index_t size, index_t mode) {
    if (mode == CONSTANT || (at >= 0 && at < size)) return at;
    if (mode == EDGE) return at < 0 ? 0 : size - 1;
    if (mode == WRAP) return at < 0 ? size - 1 - MOD(-1 - at, size) : MOD(at, size);
    const index_t repeats_edge = mode == SYMMETRIC;
    return at < 0 ? -repeats_edge - at : 2 * size - 2 + repeats_edge - at;
}

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), strips = CEIL_DIV(CELL, LANES);
    if (item >= ITEMS) return;
    const index_t cell = DIV(item, strips), first = MOD(item, strips) * LANES;

    index_t source = first;
    int inside = 1;
    FOR_AXES(cell, RANK, PADDED, {
        const index_t own = source_of(at - BEFORE(d), SIZE(d), MODE);
        inside &= (own >= 0) & (own < SIZE(d));
        source += clamp(own, (index_t)0, SIZE(d)) * STRIDE(d);
    });
    src_t values[LANES];
    if (inside) LOAD(src_t, LANES, values, src + source, CELL - first);
    else UNROLLED(i, LANES) values[i] = fill[i];
    STORE(dst_t, LANES, dst + cell * CELL + first, values, CELL - first);
}
