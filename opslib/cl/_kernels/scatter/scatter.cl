// A work-item updates one column of the rows that it owns, within one group of targets.

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0);
    if (item >= ITEMS) return;
    const index_t column = MOD(item, WIDTH), unit = DIV(item, WIDTH);
    const index_t first = DIV(unit, OWNERS) * COUNT;
    for (index_t number = first; number < first + COUNT; ++number) {
        const index_t target = targets[number];
        if (target < 0 || ((target ^ unit) & (OWNERS - 1))) continue;
        __global dst_t *cell = dst + target * WIDTH + column;
        *cell = combine(params, *cell, updates[number * WIDTH + column]);
    }
}
