// Fetches rows by index. A work-item moves LANES words of one row.

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), strips = CEIL_DIV(WIDTH, LANES);
    if (item >= ITEMS) return;
    const index_t row = DIV(item, strips), first = MOD(item, strips) * LANES;

    index_t source = first, looked_up = 0;
    FOR_AXES(row, RANK, SIZE, {
        source += at * READ(d);
        looked_up += at * LOOK_UP(d);
    });
    int found = 1;
    AXES_UNROLLING for (int axis = 0; axis < DEPTH; ++axis) {
        const long index = indices[looked_up + axis];
        const long position = index < 0 ? index + EXTENT(axis) : index;
        found &= (position >= 0) & (position < EXTENT(axis));
        source += found ? (index_t)position * STRIDE(axis) : 0;
    }
    src_t values[LANES];
    if (found) LOAD(src_t, LANES, values, src + source, WIDTH - first);
    else UNROLLED(i, LANES) values[i] = fill(params);
    STORE(dst_t, LANES, dst + row * WIDTH + first, values, WIDTH - first);
}
