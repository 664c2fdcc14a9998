// Gathers pixels from a grid of sources. A work-item moves LANES channels of one pixel.

#define CHOOSE(n) if (source == n) chosen = src##n;

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), strips = CEIL_DIV(CHANNELS, LANES);
    if (item >= ITEMS) return;
    const index_t pixel = DIV(item, strips), first = MOD(item, strips) * LANES;
    const index_t row = DIV(pixel, WIDTH), x = MOD(pixel, WIDTH), y = MOD(row, HEIGHT);
    const int down = row_parts[y], across = column_parts[x], source = down * PARTS_ACROSS + across;

    __global const dst_t *chosen = src0;
    FOR_SOURCES(CHOOSE)
    chosen += DIV(row, HEIGHT) * (index_t)image_strides[source] + first
        + (index_t)row_offsets[y * PARTS_ACROSS + across]
        + (index_t)column_offsets[x * PARTS_DOWN + down];
    dst_t values[LANES];
    LOAD(dst_t, LANES, values, chosen, CHANNELS - first);
    STORE(dst_t, LANES, dst + pixel * CHANNELS + first, values, CHANNELS - first);
}
