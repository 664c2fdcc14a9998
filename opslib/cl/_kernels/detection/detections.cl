// Packs what each class selected into the outputs, a work-group for each image. An image that
// has too many keeps its LIMIT largest keys, and finds that cutoff one bit at a time.

// Visits the selections of the image in the order of the output, a run of them for each work-item.
#define FOR_OWN(statement) do { \
    index_t skipped_ = 0; \
    for (index_t group = 0; group < CLASSES; ++group) { \
        const index_t count_ = kept_counts[image * CLASSES + group]; \
        const index_t stop_ = min(own_end - skipped_, count_); \
        for (index_t n_ = max(own_begin - skipped_, (index_t)0); n_ < stop_; ++n_) { \
            const index_t place = group * ROWS + begin + n_; \
            const ulong key = key_of(kept_scores[place], place); \
            statement; \
        } \
        skipped_ += count_; \
    } \
} while (0)

KERNEL {
    OPEN_TENSORS
    __local index_t shared[GROUP];
    const int me = get_local_id(0);
    const index_t image = get_group_id(0);
    FIND_ROWS(image, begin, end)

    index_t first = IS_PACKED ? 0 : image * LIMIT, total = 0;
    for (index_t n = IS_PACKED ? 0 : image; n <= image; ++n) {
        first += min(total, LIMIT);
        total = 0;
        for (index_t group = 0; group < CLASSES; ++group) total += kept_counts[n * CLASSES + group];
    }
    const index_t each = CEIL_DIV(total, GROUP), own_begin = me * each, own_end = own_begin + each;

    ulong cutoff = 0;
    for (int bit = total > LIMIT ? 63 : -1; bit >= 0; --bit) {
        index_t reaching = 0;
        FOR_OWN(reaching += key >= (cutoff | 1UL << bit));
        TEAM_FOLD(reaching, shared, me, GROUP, 1, PLUS);
        if (reaching >= LIMIT) cutoff |= 1UL << bit;
    }

    index_t own = 0, out = first;
    FOR_OWN(own += key >= cutoff);
    shared[me] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int earlier = 0; earlier < me; ++earlier) out += shared[earlier];
    FOR_OWN(if (key >= cutoff) {
        const index_t row = kept_rows[place];
        const index_t label = group + ALL_CLASSES - CLASSES;
        rois[out * 5] = store_image(params, image);
        for (int n = 0; n < 4; ++n)
            rois[out * 5 + 1 + n] = store_coordinate(params, COORDINATE(row, label, n));
        roi_scores[out] = store_score(params, kept_scores[place]);
        labels[out] = label;
        indices[out++] = row;
    });

    if (me == 0) counts[image] = min(total, LIMIT);
    if (IS_PACKED && image < IMAGES - 1) return;
    const index_t stop = IS_PACKED ? CAPACITY : first + LIMIT;
    for (out = first + min(total, LIMIT) + me; out < stop; out += GROUP) {
        for (int n = 0; n < 5; ++n) rois[out * 5 + n] = 0;
        roi_scores[out] = store_score(params, -INFINITY);
        labels[out] = indices[out] = 0;
    }
}
