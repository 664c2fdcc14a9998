// Copies the LENGTH elements that a window has in one ROW of an image into a cell, padded with zeros.

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), pieces = CEIL_DIV(LENGTH, LANES), cell = DIV(item, pieces);
    if (item >= ITEMS) return;
    const index_t first = MOD(item, pieces) * LANES, start = MOD(cell, OUTPUTS) * STRIDE - BEFORE + first;
    src += DIV(cell, OUTPUTS) * ROW;
    dst_t values[LANES];
    UNROLLED(i, LANES) values[i] = first + i < LENGTH && start + i >= 0 && start + i < ROW ? src[start + i] : 0;
    STORE(dst_t, LANES, dst + item * LANES, values, LANES);
}
