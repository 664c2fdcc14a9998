// A work-item does one element, with the squares from BEFORE places before it on its line to AFTER
// places after it. The elements of a line are INNER apart.

#define FOR_TAPS(statement) for (index_t tap = -BEFORE; tap <= AFTER; ++tap) { \
    const bool exists = at + tap >= 0 && at + tap < LENGTH; \
    const float x = exists ? load(params, src[item + tap * INNER]) : 0; \
    statement; \
}

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0);
    if (item >= ITEMS) return;
    const index_t at = MOD(DIV(item, INNER), LENGTH);
    const float element = load(params, src[item]);
    float squares = 0;
    FOR_TAPS(squares = fma(x, x, squares))
    dst[item] = finish(params, element, squares);
    if (is_safe(params, squares)) return;

    wide_float wide = 0;
    _Pragma("unroll 1")
    FOR_TAPS(wide = wide_add(wide, wide_multiply(float_to_wide(x), float_to_wide(x))))
    dst[item] = wide_finish(params, element, wide);
}
