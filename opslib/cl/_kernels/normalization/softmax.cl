// Softmax along an axis of LENGTH, whose elements are INNER apart. A work-item keeps its first
// HELD elements in registers, and reads any others again for each pass. dst may be src.

// fmax ignores NaN, but a NaN still reaches the result through the sum.
#define LARGER(a, b) fmax(a, b)
#define FOR_HELD UNROLLED(i, HELD) if (member + i * TEAM < length)
// Elements that are not held are loaded in batches, so that no load waits behind a store.
#define BATCHES (LENGTH > HELD * TEAM ? CEIL_DIV(LENGTH - HELD * TEAM, BATCH * TEAM) : 0)
#define FOR_BATCHES(statement) for (index_t n = 0; n < BATCHES; ++n) { \
    const index_t first = member + (HELD + n * BATCH) * TEAM, left = length - first; \
    float batch[BATCH]; \
    UNROLLED(i, BATCH) \
        batch[i] = i * TEAM < left ? load(params, src[(first + i * TEAM) * INNER]) : -INFINITY; \
    statement \
}
#define FOR_BATCH UNROLLED(i, BATCH) if (i * TEAM < left)
#define RESULT(exponent, weight) \
    finish(params, IS_LOG ? (exponent) - correction : (weight) * correction)

// Online softmax saves a pass. Each rescaling to a new peak rounds, so batches must be few.
#define SUMS_EARLY (IS_SPECIALISED && BATCHES > 0 && BATCHES <= 16)
#define RAISE(level, to) if ((to) > (level)) { \
    const float factor = exp_nonpositive(scaled(params, (level) - (to))); \
    sum = (sum + ones) * factor; \
    ones = 0; \
    lost = 0; \
    level = (to); \
}
// For log-softmax, terms equal to 1 are counted apart, so that tiny terms are not rounded away.
#define TERM(weight) (IS_LOG && (weight) == 1 ? (++ones, 0.0f) : (weight))
// Kahan summation keeps a long sum from drifting.
#define ADD_BATCH(level) { \
    float term = -lost; \
    FOR_BATCH { \
        const float weight = exp_nonpositive(scaled(params, batch[i] - (level))); \
        term += TERM(weight); \
    } \
    const float before = sum; \
    sum += term; \
    lost = (sum - before) - term; \
}

KERNEL {
    OPEN_TENSORS
    LOCAL_ARRAY(float, shared, GROUP);
    const index_t line = get_group_id(0) * TEAMS + TEAM_NUMBER, member = MEMBER;
    const index_t length = line < LINES ? LENGTH : 0;
    src += length ? DIV(line, INNER) * SRC_PITCH + MOD(line, INNER) : 0;
    dst += length ? DIV(line, INNER) * DST_PITCH + MOD(line, INNER) : 0;

    float held[HELD], peak = -INFINITY, level = -FLT_MAX, sum = 0, lost = 0, ones = 0;
    UNROLLED(i, HELD) {
        const index_t at = member + i * TEAM;
        held[i] = at < length ? load(params, src[at * INNER]) : -INFINITY;
    }
    UNROLLED(i, HELD) peak = LARGER(peak, held[i]);
    FOR_BATCHES({
        UNROLLED(i, BATCH) peak = LARGER(peak, batch[i]);
        if (SUMS_EARLY) {
            RAISE(level, peak)
            ADD_BATCH(level)
        }
    })
    TEAM_FOLD(peak, shared, member, TEAM, SPACING, LARGER);

    // Subtracting the peak keeps every exponent at or below zero, so exp cannot overflow.
    if (SUMS_EARLY) RAISE(level, peak)
    FOR_HELD {
        const float exponent = scaled(params, held[i] - peak), weight = exp_nonpositive(exponent);
        held[i] = IS_LOG ? exponent : weight;
        sum += TERM(weight);
    }
    if (!SUMS_EARLY) FOR_BATCHES(ADD_BATCH(peak))
    TEAM_FOLD(sum, shared, member, TEAM, SPACING, PLUS);
    // PoCL 3.0 miscompiles these barriers under a condition that is data.
    if (IS_LOG | !IS_SPECIALISED) TEAM_FOLD(ones, shared, member, TEAM, SPACING, PLUS);

    const float correction = IS_LOG ? log1p(sum + (ones - 1)) : exact_divide(1.0f, sum);
    FOR_HELD dst[(member + i * TEAM) * INNER] = RESULT(held[i], held[i]);
    FOR_BATCHES(FOR_BATCH {
        const float exponent = scaled(params, batch[i] - peak);
        dst[(first + i * TEAM) * INNER] = RESULT(exponent, exp_nonpositive(exponent));
    })
}
