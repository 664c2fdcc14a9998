// What Winograd's transforms share. A work-item takes LANES channels of one patch through a
// matrix of RESULTS by TERMS factors, first along its rows and then along its columns.

// A patch's image, and its first output.
typedef struct {
    index_t image, top, left;
} Place;

static inline Place place_of(PARAMS, index_t patch) {
    const index_t down = CEIL_DIV(OUTPUTS_DOWN, SIDE), across = CEIL_DIV(OUTPUTS_ACROSS, SIDE);
    const index_t row = DIV(patch, across);
    const Place place = {DIV(row, down), MOD(row, down) * SIDE, MOD(patch, across) * SIDE};
    return place;
}

// Sets `result` to the dot product of a row of the matrix with `term`, an expression in `t`.
#define COMBINE(result, row, term) { \
    float sum = -0.0f; \
    UNROLLED(t, TERMS) if (FACTOR((row) * TERMS + t) != 0) \
        sum = fma(FACTOR((row) * TERMS + t), term, sum); \
    result = sum; \
}

// Runs the statement if the input has a cell at (u, v) of the patch `at`, with `cell` as its offset.
#define WITH_CELL(at, u, v, statement) { \
    const index_t y_ = at.top - BEFORE_DOWN + (u), x_ = at.left - BEFORE_ACROSS + (v); \
    if (y_ >= 0 && y_ < HEIGHT && x_ >= 0 && x_ < WIDTH) { \
        const index_t cell = ((at.image * HEIGHT + y_) * WIDTH + x_) * CHANNELS; \
        statement; \
    } \
}
