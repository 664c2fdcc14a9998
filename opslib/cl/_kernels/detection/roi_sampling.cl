// RoiAlign. A work-item does four channels of one bin.

// The samples of one bin on one axis, from `first` up to `stop`: those that are near the image.
typedef struct {
    float low, step, edge;
    int first, stop;
} Samples;

static inline Samples samples_of(
    index_t bin, float start, float size, float count, index_t extent
) {
    Samples samples = {0, 0, (float)extent, 0, 0};
    if (count > 0) {
        // A bin of negative size has its mirror image's samples. fmin and fmax discard any NaN.
        samples.low = start + (float)bin * size + fmin(size, 0.0f);
        samples.step = exact_divide(fabs(size), count);
        const float before = exact_divide(-2 - samples.low, samples.step);
        const float within = exact_divide(samples.edge + 1 - samples.low, samples.step);
        samples.first = fmin(fmax(before - 1, 0.0f), count);
        samples.stop = fmax(fmin(within + 2, count), 0.0f);
    }
    return samples;
}

// The position of a sample, clamped into the image, or -1 if it counts as zero.
static inline float position_of(Samples samples, int number) {
    const float position = samples.low + ((float)number + 0.5f) * samples.step;
    if (!(position >= -1 && position <= samples.edge && samples.edge > 0)) return -1;
    return clamp(position, 0.0f, samples.edge - 1);
}

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), strips = CEIL_DIV(CHANNELS, 4);
    if (item >= ITEMS) return;
    const index_t bin = DIV(item, strips), first = MOD(item, strips) * 4;
    const index_t line = DIV(bin, BINS_ACROSS);
    __global const rois_t *roi = rois + DIV(line, BINS_DOWN) * 5;
    const index_t image = image_of(params, roi[0]);
    const float high = image < 0 ? 0 : rows_samples(params, roi[2], roi[4]);
    const float wide = columns_samples(params, roi[1], roi[3]);
    const Samples down = samples_of(
        MOD(line, BINS_DOWN), rows_start(params, roi[2], roi[4]),
        rows_size(params, roi[2], roi[4]), high, HEIGHT);
    const Samples across = samples_of(
        MOD(bin, BINS_ACROSS), columns_start(params, roi[1], roi[3]),
        columns_size(params, roi[1], roi[3]), wide, WIDTH);
    const float share = exact_divide(1.0f, fmax(high * wide, 1.0f));

    float totals[4] = {0, 0, 0, 0};
    for (int i = down.first; i < down.stop; ++i) {
        const float y = position_of(down, i);
        for (int j = across.first; y >= 0 && j < across.stop; ++j) {
            const float x = position_of(across, j);
            for (int corner = 0; x >= 0 && corner < 4; ++corner) {
                const float below = y - floor(y), beside = x - floor(x);
                const int lower = corner / 2, right = corner % 2;
                const float weight = (lower ? below : 1 - below) * (right ? beside : 1 - beside);
                // A cell without weight may lie outside the image.
                if (weight == 0) continue;
                const index_t row = image * HEIGHT + (index_t)y + lower;
                const index_t cell = row * WIDTH + (index_t)x + right;
                src_t values[4];
                LOAD(src_t, 4, values, src + cell * CHANNELS + first, CHANNELS - first);
                UNROLLED(n, 4) totals[n] = fma(load(params, values[n]), weight * share, totals[n]);
            }
        }
    }
    dst_t results[4];
    UNROLLED(n, 4) results[n] = finish(params, totals[n]);
    STORE(dst_t, 4, dst + bin * CHANNELS + first, results, CHANNELS - first);
}
