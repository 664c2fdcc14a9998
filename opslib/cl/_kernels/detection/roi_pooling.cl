// RoiPool. A work-item does four channels of one bin.

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), strips = CEIL_DIV(CHANNELS, 4);
    if (item >= ITEMS) return;
    const index_t bin = DIV(item, strips), first = MOD(item, strips) * 4;
    const index_t line = DIV(bin, BINS_ACROSS), y = MOD(line, BINS_DOWN), x = MOD(bin, BINS_ACROSS);
    __global const rois_t *roi = rois + DIV(line, BINS_DOWN) * 5;
    const index_t image = image_of(params, roi[0]);
    const int top = rows_first(params, y, roi[2], roi[4]);
    const int bottom = image < 0 ? top : rows_stop(params, y, roi[2], roi[4]);
    const int left = columns_first(params, x, roi[1], roi[3]);
    const int right = columns_stop(params, x, roi[1], roi[3]);

    load_t peaks[4];
    UNROLLED(n, 4) peaks[n] = top < bottom && left < right ? LOWEST : zero(params);
    for (int row = top; row < bottom; ++row) {
        for (int column = left; column < right; ++column) {
            const index_t cell = (image * HEIGHT + row) * WIDTH + column;
            src_t values[4];
            LOAD(src_t, 4, values, src + cell * CHANNELS + first, CHANNELS - first);
            UNROLLED(n, 4) peaks[n] = larger(params, load(params, values[n]), peaks[n]);
        }
    }
    dst_t results[4];
    UNROLLED(n, 4) results[n] = finish(params, peaks[n]);
    STORE(dst_t, 4, dst + bin * CHANNELS + first, results, CHANNELS - first);
}
