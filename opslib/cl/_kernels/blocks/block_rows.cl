// A few rows: a team streams the weights of RUN_FILTERS filters, and multiplies them by one row.

#define PIECE (16 * 8 / BITS)

#if BLOCK % PIECE == 0
// A code under the exponent of 2**23, or of less if it is further up in the word, is that power plus
// the code as a float. That takes one instruction, where a shift and a conversion are slow on GPUs.
#define POWER(shift) ((150 - (shift)) << 23)
#define CENTERED(word, shift) \
    (as_float((word) & ((1 << BITS) - 1) << (shift) | POWER(shift) * unknown_one) - (as_float(POWER(shift)) + MIDDLE))
#define MIDDLE (1 << (BITS - 1))
#ifdef HAS_zero_points
#define WEIGHT(word, shift) (CENTERED(word, shift) + offset)
#else
#define WEIGHT(word, shift) CENTERED(word, shift)
#endif

// Adds 16 aligned bytes of each filter, which share a scale. All their loads start together.
#define ADD_PIECE(k) { \
    uint words[RUN_FILTERS][4]; \
    scales_t own_scales[RUN_FILTERS]; \
    PACKED(src_t, PIECE) stored; \
    UNROLLED(j, RUN_FILTERS) { \
        LOAD_ALIGNED(uint, 4, words[j], weights + (FILTER(j) * ROW_BYTES + (k) / PIECE * 16)); \
        own_scales[j] = scales[FILTER(j) * BLOCKS + DIV(k, BLOCK)]; \
    } \
    LOAD_WORDS(stored.words, (int)sizeof(stored) / 4, src + (row * SRC_PITCH + (k))); \
    UNROLLED(j, RUN_FILTERS) { \
        const float offset = MIDDLE - ZERO_POINT(FILTER(j) * BLOCKS + DIV(k, BLOCK)); \
        float sum = 0; \
        UNROLLED(n, PIECE) { \
            const uint word = words[j][n * BITS / 32] >> n * BITS % 32 / 16 * 16; \
            sum = fma(widen_src(params, stored.elements[n]), WEIGHT(word, n * BITS % 16), sum); \
        } \
        sums[j] = fma(sum, widen_scales(params, own_scales[j]), sums[j]); \
    } \
}
#endif

#define FILTER(j) min(filter + (j), FILTERS - 1)

KERNEL {
    OPEN_TENSORS
    LOCAL_ARRAY(float, shared, RUN_FILTERS * GROUP);
    const int me = get_local_id(0), member = me % TEAM;
    const index_t team = get_global_id(0) / TEAM, row = MOD(team, ROWS);
    const index_t filter = DIV(team, ROWS) * RUN_FILTERS, count = FILTERS - filter;

    float sums[RUN_FILTERS];
    UNROLLED(j, RUN_FILTERS) sums[j] = 0;
    index_t whole = 0;
#if BLOCK % PIECE == 0
    // An instruction takes only one constant, so the powers must stay in registers.
    const uint unknown_one = get_num_groups(1);
    if (((size_t)weights | ROW_BYTES | (size_t)(src + row * SRC_PITCH)) % 16 == 0) whole = DEPTH / PIECE * PIECE;
    _Pragma("unroll 1") for (index_t k = member * PIECE; k < whole; k += TEAM * PIECE) ADD_PIECE(k)
#endif
    _Pragma("unroll 1") for (index_t k = whole + member * RUN; k < DEPTH; k += TEAM * RUN) {
        float cells[RUN], values[RUN];
        LOAD_CELLS(cells, row, k);
        UNROLLED(j, RUN_FILTERS) {
            LOAD_WEIGHTS(values, FILTER(j), k);
            UNROLLED(n, RUN) sums[j] = fma(cells[n], values[n], sums[j]);
        }
    }

    // Two rounds of a few terms each take fewer barriers than a tree.
#define GATHERERS (TEAM < 8 ? 1 : 8)
    UNROLLED(j, RUN_FILTERS) shared[j * GROUP + me] = sums[j];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (member < GATHERERS) UNROLLED(j, RUN_FILTERS) {
        for (int n = GATHERERS; n < TEAM; n += GATHERERS) sums[j] += shared[j * GROUP + me + n];
        shared[j * GROUP + me] = sums[j];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (member == 0 && count > 0) {
        OPEN_EPILOGUE
        UNROLLED(j, RUN_FILTERS) {
            UNROLLED(n, GATHERERS - 1) sums[j] += shared[j * GROUP + me + 1 + n];
            sums[j] += FIRST_TOTAL(FILTER(j));
        }
        FINISH(sums, row);
    }
}
