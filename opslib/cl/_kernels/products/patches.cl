// What Winograd's transforms share. A work-item takes LANES channels of one patch through a
// matrix of RESULTS by TERMS factors, first along its rows and then along its columns.

typedef struct {
    index_t patch, image, top, left, channel;
} Place;

static inline Place place_of(PARAMS, index_t channels) {
    const index_t item = get_global_id(0), strips = CEIL_DIV(channels, LANES);
    const index_t down = CEIL_DIV(OUTPUTS_DOWN, SIDE), across = CEIL_DIV(OUTPUTS_ACROSS, SIDE);
    const index_t patch = DIV(item, strips), row = DIV(patch, across);
    const Place place = {
        patch, DIV(row, down), MOD(row, down) * SIDE, MOD(patch, across) * SIDE,
        MOD(item, strips) * LANES,
    };
    return place;
}

// Sets `result` to the dot product of a row of the matrix with `term`, an expression in `t`.
#define COMBINE(result, row, term) { \
    float sum = -0.0f; \
    UNROLLED(t, TERMS) if (FACTOR((row) * TERMS + t) != 0) \
        sum = fma(FACTOR((row) * TERMS + t), term, sum); \
    result = sum; \
}
