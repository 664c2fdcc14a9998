// Many rows: a work-group unpacks a slice of its filters into local memory, for all its rows.
// Work-items form a grid, ACROSS wide. Each has OWN_ROWS rows of RUN_FILTERS filters.

#define OWN_ROWS 4
#define HEIGHT (GROUP / ACROSS * OWN_ROWS)
#define WIDTH (ACROSS * RUN_FILTERS)
#define RUNS 2
#define SLICE (RUNS * RUN)

KERNEL {
    OPEN_TENSORS
    __local float cells[SLICE][HEIGHT + 1], unpacked[SLICE][WIDTH + 1];
    const int me = get_local_id(0), x = me % ACROSS * RUN_FILTERS, y = me / ACROSS * OWN_ROWS;
    const index_t top = DIV(get_group_id(0), PARTS) * HEIGHT;
    const index_t left = MOD(get_group_id(0), PARTS) * WIDTH;
    const index_t filter = left + x, count = FILTERS - filter;

    float sums[OWN_ROWS][RUN_FILTERS];
    UNROLLED(r, OWN_ROWS) UNROLLED(j, RUN_FILTERS)
        sums[r][j] = FIRST_TOTAL(min(filter + j, FILTERS - 1));
    // The loop runs at least once, since PoCL miscompiles barriers that may be skipped.
    index_t first = 0;
    do {
        for (int i = me; i < (HEIGHT + WIDTH) * RUNS; i += GROUP) {
            const int line = i / RUNS, k = i % RUNS * RUN;
            float values[RUN];
            if (line < HEIGHT) {
                LOAD_CELLS(values, min(top + line, ROWS - 1), first + k);
                UNROLLED(n, RUN) cells[k + n][line] = values[n];
            } else {
                LOAD_WEIGHTS(values, min(left + line - HEIGHT, FILTERS - 1), first + k);
                UNROLLED(n, RUN) unpacked[k + n][line - HEIGHT] = values[n];
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLLED(k, SLICE) UNROLLED(r, OWN_ROWS) UNROLLED(j, RUN_FILTERS)
            sums[r][j] = fma(cells[k][y + r], unpacked[k][x + j], sums[r][j]);
        barrier(CLK_LOCAL_MEM_FENCE);
        first += SLICE;
    } while (first < DEPTH);

    if (count > 0) {
        OPEN_EPILOGUE
        UNROLLED(r, OWN_ROWS) if (top + y + r < ROWS) FINISH(sums[r], top + y + r);
    }
}
