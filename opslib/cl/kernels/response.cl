// A work-item does one element, with the squares from BEFORE places before it on its line to AFTER
// places after it. The elements of a line are INNER apart.

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0);
    if (item >= ITEMS) return;
    const index_t at = MOD(DIV(item, INNER), LENGTH);
    float squares = 0;
    for (index_t tap = -BEFORE; tap <= AFTER; ++tap) {
        const bool exists = at + tap >= 0 && at + tap < LENGTH;
        const float x = exists ? load(params, src[item + tap * INNER]) : 0;
        squares = fma(x, x, squares);
    }
    dst[item] = finish(params, load(params, src[item]), squares);
}
