// dst = formula(src0, src1, ...), with any strides in the sources. A work-item does LANES
// neighbours in a row. dst may be a source: loads precede their stores.

#define DECLARE(n) index_t start##n = 0; src##n##_t x##n[LANES];
#define ADVANCE(n) start##n += at * STRIDE##n(d);
#define FETCH(n) \
    if (STEP##n == 1) LOAD(src##n##_t, LANES, x##n, src##n + start##n + column, count); \
    else UNROLLED(i, LANES) x##n[i] = i < count ? src##n[start##n + (column + i) * STEP##n] : 0;
#define ELEMENT(n) , x##n[i]

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), strips = CEIL_DIV(WIDTH, LANES);
    if (item >= ITEMS) return;
    const index_t row = RANK ? DIV(item, strips) : 0;
    const index_t column = (item - row * strips) * LANES;
    const int count = WIDTH % LANES ? min(WIDTH - column, (index_t)LANES) : LANES;

    FOR_SOURCES(DECLARE)
    FOR_AXES(row, RANK, SIZE, FOR_SOURCES(ADVANCE) dst += at * DST_STRIDE(d));
    FOR_SOURCES(FETCH)
    dst_t results[LANES];
    UNROLLED(i, LANES) results[i] = formula(params FOR_SOURCES(ELEMENT));
    STORE(dst_t, LANES, dst + column, results, count);
}
