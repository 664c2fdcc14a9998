// Resizing by tables of cells. A work-item does four neighbouring elements of the output.

// Where an element of the output is.
typedef struct {
    index_t image, y, x, channel;
} Place;

static inline Place next_place(PARAMS, Place at) {
    if (++at.channel == CHANNELS) at.channel = 0, ++at.x;
    if (at.x == OUTPUTS_ACROSS) at.x = 0, ++at.y;
    if (at.y == OUTPUTS_DOWN) at.y = 0, ++at.image;
    return at;
}

// The first element that tap (i, j) of a place reads.
#define CELL(at, i, j) (src + (at).channel + CHANNELS * (column_cells[(at).x * TAPS + (j)] \
    + WIDTH * (row_cells[(at).y * TAPS + (i)] + HEIGHT * (at).image)))

#if TAPS == 2
#define ACROSS(at, left, right) \
    blend(params, load(params, left), load(params, right), column_weights[(at).x])
#define RESULT(at, n) finish(params, blend(params, ACROSS(at, cells[0][n], cells[1][n]), \
    ACROSS(at, cells[2][n], cells[3][n]), row_weights[(at).y]))
#else
#define RESULT(at, n) cells[0][n]
#endif

KERNEL {
    OPEN_TENSORS
    const index_t first = (index_t)get_global_id(0) * 4;
    if (first >= ELEMENTS) return;
    const index_t pixel = DIV(first, CHANNELS), row = DIV(pixel, OUTPUTS_ACROSS);
    Place at = {
        DIV(row, OUTPUTS_DOWN), MOD(row, OUTPUTS_DOWN), MOD(pixel, OUTPUTS_ACROSS),
        MOD(first, CHANNELS),
    };

    src_t cells[TAPS * TAPS][4];
    dst_t results[4] = {0, 0, 0, 0};
    if (CHANNELS % 4 == 0) {
        UNROLLED(tap, TAPS * TAPS) LOAD(src_t, 4, cells[tap], CELL(at, tap / 2, tap % 2), 4);
        UNROLLED(n, 4) results[n] = RESULT(at, n);
    } else {
        UNROLLED(n, 4) if (first + n < ELEMENTS) {
            UNROLLED(tap, TAPS * TAPS) cells[tap][n] = *CELL(at, tap / 2, tap % 2);
            results[n] = RESULT(at, n);
            at = next_place(params, at);
        }
    }
    STORE(dst_t, 4, dst + first, results, ELEMENTS - first);
}
