// The epilogue of `warpgroups.cl`. It goes through a tile in *spans* of filters. In each, filters are
// staged in an order that leaves a work-item a *run* of RUN_FILTERS neighbours in OWN_ROWS rows.

#define SPAN 32
#define SPANS (TILE_FILTERS / SPAN)
#define OPEN_SPAN(number) \
    const int span = (number); \
    const index_t within = left + span * SPAN; \
    const index_t count = GROUP_FILTERS % TILE_FILTERS ? GROUP_FILTERS - within : RUN_FILTERS; \
    const index_t filter = mine.group * GROUP_FILTERS + (count > 0 ? within : 0);
// Whether the runs of all rows are whole and aligned.
#define IS_WHOLE(name, pitch) \
    (count >= RUN_FILTERS && ((size_t)name / sizeof(*name) | (pitch) | GROUP_FILTERS * (GROUPS > 1)) % RUN_FILTERS == 0)
// Runs the statement on each `byte` of some words, at `n`. The words rotate, so that a loop of little
// code needs no index into registers.
#define FOR_BYTES(words, count, statement) _Pragma("unroll 1") for (int n = 0; n < 4 * (count); ++n) { \
    uint byte = (words)[0] & 0xFF; \
    statement; \
    UNROLLED(w, count) (words)[w] = (words)[w] >> 8 | (w + 1 < (count) ? (words)[(w + 1) % (count)] : byte) << 24; \
}

// The epilogue would mostly wait for its operands. So they are fetched into L2 before the products,
// and loaded as early as there are registers for them: READY(n) spans by the time that n are done.
#define SPAN_SUMS (OWN_ROWS * RUN_FILTERS)
// Of its 168 registers, a consumer needs two dozen for addresses and counts.
#define SPARE_REGISTERS (144 - SPANS * SPAN_SUMS)
#define READY(done) ((done) + max((SPARE_REGISTERS + (done) * SPAN_SUMS) / SPAN_WORDS, 1))
#define FETCH_SPANS(begin, end) UNROLLED(next, SPANS) if (next >= (begin) && next < (end)) { \
    OPEN_SPAN(next) \
    FOR_TERMS(FETCH_RUNS) \
}

// Operands wait as words, since as elements each would take a register.
#define WORDS(name) (RUN_FILTERS * (int)sizeof(*name) / 4)
#define DECLARE_single(name) FETCH_single(name)
#define DECLARE_filter(name) uint name##_runs[SPANS][1][WORDS(name)];
#define DECLARE_element(name) uint name##_runs[SPANS][OWN_ROWS][WORDS(name)];

#define TO_L2(at) asm volatile("prefetch.global.L2 [%0];" :: "l"((ulong)(at)))
#define PREFETCH_single(name)
#define PREFETCH_filter(name) TO_L2(name + filter);
#define PREFETCH_element(name) if (lane % 4 == 0) \
    UNROLLED(row, OWN_ROWS) TO_L2(name + (PLACE_OF(row) * FILTERS + filter));

#define FETCH_ROWS(name, rows, start) \
    if (IS_WHOLE(name, FILTERS)) \
        UNROLLED(row, rows) LOAD_WORDS(name##_runs[span][row], WORDS(name), name + ((start) + filter)); \
    else UNROLLED(row, rows) { \
        uint *words = name##_runs[span][row]; \
        __global const uchar *bytes = (__global const uchar *)(name + ((start) + filter)); \
        UNROLLED(w, WORDS(name)) words[w] = 0; \
        FOR_BYTES(words, WORDS(name), byte = n / (int)sizeof(name##_t) < count ? bytes[n] : 0) \
    }
#define FETCH_RUNS_single(name)
#define FETCH_RUNS_filter(name) FETCH_ROWS(name, 1, 0)
#define FETCH_RUNS_element(name) FETCH_ROWS(name, OWN_ROWS, PLACE_OF(row) * FILTERS)

#define UNPACK(name, own) \
    PACKED(name##_t, RUN_FILTERS) name##_run; \
    UNROLLED(w, WORDS(name)) name##_run.words[w] = (own)[w]; \
    const name##_t *name##_values = name##_run.elements;
#define PICK_single(name)
#define PICK_filter(name) UNPACK(name, name##_runs[span][0])
#define PICK_element(name) UNPACK(name, name##_runs[span][row])

// The bias and the zero point's share of a sum are fetched as if they were operands.
#ifdef HAS_bias
#define FOR_BIAS(DO) DO##_filter(bias)
#define WITH_BIAS(total, j) MULTIPLY_ADD(1, widen_bias(params, bias_values[j]), total)
#else
#define FOR_BIAS(DO)
#define WITH_BIAS(total, j) (total)
#endif
#ifdef HAS_zero_point_sums
#define corrections_t int
#define FOR_CORRECTIONS(DO) DO##_filter(corrections)
#define CORRECTED(total, j) MULTIPLY_ADD(1, corrections_values[j], total)
#else
#define FOR_CORRECTIONS(DO)
#define CORRECTED(total, j) (total)
#endif
#define FOR_TERMS(DO) FOR_BIAS(DO) FOR_CORRECTIONS(DO) FOR_OPERANDS(DO)
