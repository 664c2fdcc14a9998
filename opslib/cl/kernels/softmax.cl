// Softmax along an axis of LENGTH, whose elements are INNER apart. A work-item keeps its first
// HELD elements in registers, and reads any others again for each pass. dst may be src.

// This may miss a NaN, but the sum will not.
#define LARGER(a, b) fmax(a, b)
#define FOR_HELD UNROLLED(i, HELD) if (member + i * TEAM < length)
// The others come in batches, so that no load waits behind a store. Passes go to and fro, and so
// each begins with what is still in the cache.
#define FOR_OTHERS(is_backward, statement) \
    for (index_t n = 0; n < batches; ++n) { \
        const index_t first = member + (HELD + (is_backward ? batches - 1 - n : n) * BATCH) * TEAM; \
        float batch[BATCH]; \
        UNROLLED(i, BATCH) \
            batch[i] = first + i * TEAM < length ? load(params, src[(first + i * TEAM) * INNER]) : 0; \
        UNROLLED(i, BATCH) { \
            const index_t at = first + i * TEAM; \
            const float other = batch[i]; \
            if (at < length) statement \
        } \
    }
#define RESULT(exponent, weight) \
    finish(params, IS_LOG ? (exponent) - correction : (weight) * correction)

KERNEL {
    OPEN_TENSORS
    __local float shared[GROUP];
    const index_t line = get_group_id(0) * TEAMS + TEAM_NUMBER, member = MEMBER;
    const index_t length = line < LINES ? LENGTH : 0;
    const index_t start = length ? DIV(line, INNER) * LENGTH * INNER + MOD(line, INNER) : 0;
    const index_t batches = LENGTH > HELD * TEAM ? CEIL_DIV(LENGTH - HELD * TEAM, BATCH * TEAM) : 0;
    src += start;
    dst += start;

    float held[HELD], peak = -INFINITY;
    UNROLLED(i, HELD) {
        const index_t at = member + i * TEAM;
        held[i] = at < length ? load(params, src[at * INNER]) : -INFINITY;
    }
    UNROLLED(i, HELD) peak = LARGER(peak, held[i]);
    FOR_OTHERS(false, peak = LARGER(peak, other);)
    TEAM_FOLD(peak, shared, member, TEAM, SPACING, LARGER);

    // Subtracting the peak keeps every exponent at or below zero, so exp cannot overflow.
    // For a logarithm, ones are counted apart, so that the small share of the others survives.
    float sum = 0, lost = 0, ones = 0;
#define TERM(weight) (IS_LOG && (weight) == 1 ? (++ones, 0.0f) : (weight))
    FOR_HELD {
        const float exponent = scaled(params, held[i] - peak), weight = exp_nonpositive(exponent);
        held[i] = IS_LOG ? exponent : weight;
        sum += TERM(weight);
    }
    // A long sum carries its rounding error along, so that it does not drift.
    FOR_OTHERS(true, {
        const float weight = exp_nonpositive(scaled(params, other - peak));
        const float before = sum;
        const float term = TERM(weight) - lost;
        sum += term;
        lost = (sum - before) - term;
    })
    TEAM_FOLD(sum, shared, member, TEAM, SPACING, PLUS);
    // PoCL 3.0 miscompiles these barriers under a condition that is data.
    if (IS_LOG | !IS_SPECIALISED) TEAM_FOLD(ones, shared, member, TEAM, SPACING, PLUS);

    const float correction = IS_LOG ? log1p(sum + (ones - 1)) : 1 / sum;
    FOR_HELD dst[(member + i * TEAM) * INNER] = RESULT(held[i], held[i]);
    FOR_OTHERS(false, {
        const float exponent = scaled(params, other - peak);
        dst[at * INNER] = RESULT(exponent, exp_nonpositive(exponent));
    })
}
