// Writes rows into a cache. A work-item moves one element.

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0);
    if (item >= ITEMS) return;
    const index_t column = MOD(item, WIDTH), row = DIV(item, WIDTH);
    const index_t n = MOD(row, COUNT), plane = DIV(row, COUNT), batch = DIV(plane, PLANES);
    const long start = positions[batch];
    const long at = WRAPS ? (start % CAPACITY + CAPACITY + n) % CAPACITY : min(start, (long)CAPACITY) + n;
    if (at >= 0 && at < CAPACITY)
        dst[(plane * CAPACITY + at) * WIDTH + column] =
            rows[batch * STRIDE(0) + MOD(plane, PLANES) * STRIDE(1) + n * STRIDE(2) + column];
}
