// The guard, which _lowering/rules/products/winograd.py explains. It is part of the input transform,
// whose work-items have the cells in their registers anyway.

#ifdef HAS_failed

// A work-item's measures are the summed magnitudes of its share of each cell, and then their peak.
// Peaks are compared as integer bits, which makes NaN the largest.
#define CELLS (MEASURES - 1)
#define HIGHER(a, b) as_float(max(as_int(a), as_int(b) & 0x7FFFFFFF))

#define OPEN_GUARD __local float measures[GROUP][MEASURES];

// `element` is an expression in the cell (u, v) and the lane i.
#define MEASURE(element) { \
    float factors[LANES], peak = round ? measures[me][CELLS] : 0; \
    LOAD(float, LANES, factors, gains + channel, count); \
    UNROLLED(u, TERMS) UNROLLED(v, TERMS) { \
        float total = CELLS && round ? measures[me][u * TERMS + v] : -0.0f; \
        UNROLLED(i, LANES) { \
            const float magnitude = fabs((element) * factors[i]); \
            total += magnitude; \
            peak = HIGHER(peak, magnitude); \
        } \
        if (CELLS) measures[me][u * TERMS + v] = total; \
    } \
    measures[me][CELLS] = peak; \
}

// The team's measures are gathered in those of its first member.
#define CLOSE_GUARD \
    barrier(CLK_LOCAL_MEM_FENCE); \
    for (int n = member; n < MEASURES && end; n += TEAM) { \
        float total = 0, highest = 0; \
        _Pragma("unroll 16") for (int other = 0; other < TEAM; ++other) { \
            total += measures[me - member + other][n]; \
            highest = HIGHER(highest, measures[me - member + other][n]); \
        } \
        measures[me - member][n] = n < CELLS ? total : highest; \
    } \
    barrier(CLK_LOCAL_MEM_FENCE); \
    if (member == 0 && end) failed[patch] = !passes(params, at, measures[me], ALLOWANCE);

#ifdef HAS_allowance
#define ALLOWANCE allowance[0]
#else
#define ALLOWANCE 0
#endif

static inline bool passes(PARAMS, Place at, __local const float *measures, float allowance) {
    const float peak = measures[CELLS];
    bool is_safe = peak <= MAX_PEAK;
    if (CELLS) UNROLLED(u, SIDE) UNROLLED(v, SIDE) {
        float heaviest = 0;
        UNROLLED(n, 9) heaviest = fmax(heaviest, measures[(u + n / 3) * TERMS + v + n % 3]);
        const bool exists = at.top + u < OUTPUTS_DOWN && at.left + v < OUTPUTS_ACROSS;
        is_safe &= !exists | heaviest * allowance >= peak * CHANNELS;
    }
    return is_safe;
}

#else
#define OPEN_GUARD
#define MEASURE(element)
#define CLOSE_GUARD
#endif
