// dst[n, i] = src[n, positions[n, i]]. A work-item moves one element.

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0);
    if (item >= ITEMS) return;
    const index_t row = DIV(item, WIDTH);
    const index_t source = DIV(row, ROWS_A_SET) * SET_STRIDE + positions[row];
    dst[item] = src[source * WIDTH + MOD(item, WIDTH)];
}
