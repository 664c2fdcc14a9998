// Packs weights as `warpgroups.cl` stages them: for each matrix and each chunk of the depth, a
// swizzled line for each filter. A work-item moves one piece.

#define PIECE ((int)(16 / sizeof(src_t)))

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), line = DIV(item, 8), row = MOD(line, PADDED);
    if (item >= ITEMS) return;
    const index_t chunk = MOD(DIV(line, PADDED), CHUNKS), matrix = DIV(DIV(line, PADDED), CHUNKS);
    const index_t filter = row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
    const index_t k = (chunk * 8 + (item % 8 ^ row % 8)) * PIECE;
    src_t values[PIECE];
    LOAD(src_t, LANES, values,
        src + ((matrix * GROUP_FILTERS + min(filter, GROUP_FILTERS - 1)) * DEPTH + k), DEPTH - k);
    STORE(src_t, LANES, dst + item * PIECE, values, PIECE);
}
