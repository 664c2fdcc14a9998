// Copies the LENGTH elements that a window has in one ROW of an image into a CELL, padded with zeros.
// The cells are stored column by column, from LEAD elements into a LINE of the cache.

KERNEL {
    OPEN_TENSORS
    // Neighbouring work-items write whole lines, and read the same few rows.
    const index_t item = get_global_id(0), line = DIV(item, LINE / LANES), band = DIV(line, OUTPUTS);
    const index_t at = MOD(band, LINES) * LINE + MOD(item, LINE / LANES) * LANES - LEAD;
    if (item >= ITEMS || at < 0 || at >= HEIGHT * CELL) return;
    const index_t image = DIV(band, LINES), column = MOD(line, OUTPUTS);
    const index_t first = MOD(at, CELL), start = column * STRIDE - BEFORE + first;
    src += (image * HEIGHT + DIV(at, CELL)) * ROW;
    dst_t values[LANES];
    UNROLLED(i, LANES) values[i] = first + i < LENGTH && start + i >= 0 && start + i < ROW ? src[start + i] : 0;
    STORE(dst_t, LANES, dst + ((image * OUTPUTS + column) * HEIGHT * CELL + at), values, LANES);
}
