// A team finds the moments of up to SHARE elements of a line, which are INNER apart. It then stores
// those moments in partials, or else the standardized line in dst. An output may be a source.
// A work-item keeps its first HELD elements in registers, and reads any others again.
//
// The first element is subtracted from all as a pivot, which avoids cancellation in the variance.
// Without doubles they are first scaled by a power of two, so that their squares fit a float, and
// a second round measures from the mean that the first one found.

#if HAS_DOUBLE
#define sum_t double
#define MEASURED(x) ((double)(x))
#define UNSCALED(x) (x)
#else
#define sum_t float
#define MEASURED(x) ((x) * shrink)
#define UNSCALED(x) wide_multiply(x, float_to_wide(power))
#endif
#define sum_pair JOIN(sum_t, 2)
#define WIDENED(x) UNSCALED(float_to_wide(x))

#ifdef HAS_scale
#define SCALED(x, scale, at) ((x) * scale[at])
#define LOAD_GAINS LOAD(float, LANES, gains[run], scale + weights + HELD_AT(run * LANES), LANES)
#else
#define SCALED(x, scale, at) (x)
#define LOAD_GAINS
#endif

#ifdef HAS_bias
#define LOAD_TERMS LOAD(float, LANES, terms[run], bias + weights + HELD_AT(run * LANES), LANES)
#else
#define LOAD_TERMS
#endif
#define LOAD_WEIGHTS { LOAD_GAINS; LOAD_TERMS; }
// If there are registers for them, the weights load while the moments are found.
#define WEIGHS_EARLY (HELD <= 8)

// An element is what `combine` makes of the sources. One with a STEP of zero is a single value.
#ifndef HAS_combine
#define combine_t src0_t
static inline src0_t combine(PARAMS, src0_t x) { return x; }
#endif
#define COMBINED(EACH) combine(params FOR_SOURCES(EACH))
#define AT(n) , src##n[at * STEP##n * INNER]
#define STORED(n) , stored##n[i]
#define PARAMETER(n) , __global const src##n##_t *src##n
#define ARGUMENT(n) , src##n
#define ELEMENT(at) element_at(params FOR_SOURCES(ARGUMENT), at)
#define TO_LINE(n) \
    src##n += length ? (REPEATS##n ? MOD(plane, PERIOD##n) : plane) * PITCH##n + start : 0;
#define IS_ALIGNED(n) && (!STEP##n || IS_VECTOR(src##n##_t, LANES, src##n, length))
#define LOAD_RUN(n) \
    src##n##_t stored##n[LANES]; \
    if (STEP##n) LOAD_ALIGNED(src##n##_t, LANES, stored##n, src##n + (at < length ? at : 0)); \
    else UNROLLED(i, LANES) stored##n[i] = *src##n;
#ifndef HAS_kept
#define KEEP_RUN(run)
#elif LANES > 1
#define KEEP_RUN(run) STORE(kept_t, LANES, kept + HELD_AT(run * LANES), elements + run * LANES, LANES)
#else
#define KEEP_RUN(run) kept[HELD_AT(run)] = elements[run]
#endif

#define IN_FLIGHT 8
// The held elements are in runs of LANES neighbours, which load and store as vectors.
#define HELD_AT(i) ((member + (i) / LANES * TEAM) * LANES + (i) % LANES)
#define FOR_HELD UNROLLED(i, HELD) if (HELD_AT(i / LANES * LANES) < length)
#define FOR_RUNS UNROLLED(run, HELD / LANES) if (HELD_AT(run * LANES) < length)
#define FOR_OTHERS for (index_t at = member + HELD * TEAM; at < length; at += TEAM)
#define WEIGHT(at) (weights + (RUN == 1 ? (at) : DIV(at, RUN)))
#define STANDARDIZED(x) fma(fma(x, own.unit, own.origin), own.gain, own.shift)
#define RESULT(x, at) finish(params, BIASED(SCALED(STANDARDIZED(x), scale, WEIGHT(at)), bias, WEIGHT(at)))

static inline sum_pair powers(sum_t distance) { return (sum_pair)(distance, distance * distance); }

// NVIDIA's compiler would shuffle a vector of doubles by way of memory, but not a struct.
typedef struct { sum_t plain, squared; } Sums;

static inline Sums sum_of(Sums a, Sums b) {
    const Sums total = {a.plain + b.plain, a.squared + b.squared};
    return total;
}

static inline combine_t element_at(PARAMS FOR_SOURCES(PARAMETER), index_t at) { return COMBINED(AT); }

static inline sum_pair sums_from(
    PARAMS FOR_SOURCES(PARAMETER), index_t first, index_t length, sum_t pivot, float shrink
) {
    sum_pair sums = 0, lost = 0;
    for (; first < length; first += IN_FLIGHT * TEAM) {
        // Several independent loads in flight hide the memory's latency.
        sum_pair batch = -lost;
        UNROLLED(i, IN_FLIGHT) {
            const index_t at = first + i * TEAM;
            const sum_t x = at < length ? MEASURED(load(params, ELEMENT(at))) : pivot;
            batch += powers(x - pivot);
        }
        const sum_pair before = sums;
        sums += batch;
        // Without doubles, Kahan summation keeps the sum from drifting.
        if (!HAS_DOUBLE && sums.y < INFINITY) lost = (sums - before) - batch;
    }
    return sums;
}

KERNEL {
    OPEN_TENSORS
    LOCAL_ARRAY(Sums, shared, GROUP);
    const index_t number = get_group_id(0) * TEAMS + TEAM_NUMBER, member = MEMBER;
    const index_t plane = DIV(DIV(number, INNER), PARTS), part = MOD(DIV(number, INNER), PARTS);
    const index_t length = number < LINES * PARTS ? min(SHARE, LENGTH - part * SHARE) : 0;
    const index_t start = length ? part * SHARE * INNER + MOD(number, INNER) : 0;
    FOR_SOURCES(TO_LINE)

#ifndef HAS_partials
    const index_t weights = MOD(number, PERIOD) * DIV(LENGTH, RUN);
#endif
    combine_t elements[HELD];
    float held[HELD];
#if LANES > 1
    float gains[HELD / LANES][LANES], terms[HELD / LANES][LANES];
    if (WEIGHS_EARLY) FOR_RUNS LOAD_WEIGHTS
    if (true FOR_SOURCES(IS_ALIGNED)) UNROLLED(run, HELD / LANES) {
        // A run beyond the line loads the first one again, so that no branch lies between the loads.
        const index_t at = HELD_AT(run * LANES);
        FOR_SOURCES(LOAD_RUN)
        UNROLLED(i, LANES) held[run * LANES + i] = load(params, elements[run * LANES + i] = COMBINED(STORED));
    } else
#endif
    UNROLLED(i, HELD) held[i] = HELD_AT(i) < length ? load(params, elements[i] = ELEMENT(HELD_AT(i))) : 0;
#ifdef HAS_kept
    // Storing these now frees their registers. The first run waits, as it may replace the pivot.
    kept += length ? plane * KEPT_PITCH : 0;
    FOR_RUNS if (run > 0) KEEP_RUN(run);
#endif
#if HAS_DOUBLE
    const float shrink = 1;
#else
    LOCAL_ARRAY(float, peaks, GROUP);
    float peak = FLT_MIN;
    UNROLLED(i, HELD) peak = fmax(peak, fabs(held[i]));
    FOR_OTHERS peak = fmax(peak, fabs(load(params, ELEMENT(at))));
    TEAM_FOLD(peak, peaks, member, TEAM, SPACING, fmax);
    // The peak without its fraction, and the reciprocal of that. Neither is subnormal.
    const float power = as_float(as_int(fmin(peak, 0x1p126f)) & 0x7F800000);
    const float shrink = as_float(0x7F000000 - as_int(power));
#endif

    sum_t pivot = CENTER && length ? MEASURED(load(params, ELEMENT(0))) : 0, offset = 0;
    Sums totals;
    UNROLLED(round, HAS_DOUBLE ? 1 : 2) {
        pivot += offset;
        sum_pair sums = 0;
        FOR_HELD sums += powers(MEASURED(held[i]) - pivot);
        sums += sums_from(params FOR_SOURCES(ARGUMENT), member + HELD * TEAM, length, pivot, shrink);
        totals.plain = sums.x;
        totals.squared = sums.y;
        // The global fence orders each member's read of the pivot before an in-place store to it.
        FENCED_TEAM_FOLD(totals, shared, member, TEAM, SPACING, sum_of, CLK_GLOBAL_MEM_FENCE);
        offset = CENTER ? totals.plain / length : 0;
    }
    const sum_t squares = CENTER ? totals.squared - totals.plain * offset : totals.squared;
    const Moments found = {WIDENED(pivot), WIDENED(offset), UNSCALED(WIDENED(squares))};

#ifdef HAS_partials
    if (length && member == 0) {
        partials += 4 * ((plane * INNER + MOD(number, INNER)) * PARTS + part);
        partials[0] = long_to_wide(length);
        partials[1] = found.pivot;
        partials[2] = found.offset;
        partials[3] = found.squares;
    }
#else
    dst += length ? plane * DST_PITCH + start : 0;
    FOR_RUNS if (run == 0) KEEP_RUN(run);
    const Coefficients own = coefficients_of(params, found, factor(params, found.squares));
#if LANES > 1
    FOR_RUNS {
        const index_t at = HELD_AT(run * LANES);
        dst_t results[LANES];
        if (!WEIGHS_EARLY) LOAD_WEIGHTS
        UNROLLED(i, LANES) results[i] =
            finish(params, BIASED(SCALED(STANDARDIZED(held[run * LANES + i]), gains[run], i), terms[run], i));
        STORE(dst_t, LANES, dst + at, results, LANES);
    }
#else
    FOR_HELD dst[HELD_AT(i) * INNER] = RESULT(held[i], HELD_AT(i));
#endif
    _Pragma("unroll 4") FOR_OTHERS {
        const combine_t element = ELEMENT(at);
        dst[at * INNER] = RESULT(load(params, element), at);
#ifdef HAS_kept
        kept[at] = element;
#endif
    }
#endif
}
