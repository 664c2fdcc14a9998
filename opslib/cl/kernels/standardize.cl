// A team finds the moments of up to SHARE elements of a line, which are INNER apart. It then stores
// those moments in partials, or else the standardized line in dst, which may be src.
// A work-item keeps its first HELD elements in registers, and reads any others again.

#define IN_FLIGHT 8
#define FOR_HELD UNROLLED(i, HELD) if (member + i * TEAM < length)
#define WEIGHT(at) (weights + (RUN == 1 ? (at) : DIV(at, RUN)))
#define RESULT(x, at) \
    finish(params, BIASED(SCALED(fma((x) - mean, gain, shift), WEIGHT(at)), WEIGHT(at)))

static inline wide_pair sums_from(
    PARAMS, __global const src_t *src, index_t first, index_t length, wide_float pivot
) {
    wide_pair sums = 0;
    for (; first < length; first += IN_FLIGHT * TEAM) {
        // Loads that do not wait for each other are what fills the memory bus.
        wide_pair batch = 0;
        UNROLLED(i, IN_FLIGHT) {
            const index_t at = first + i * TEAM;
            batch += powers((at < length ? load(params, src[at * INNER]) : pivot) - pivot);
        }
        sums += batch;
    }
    return sums;
}

KERNEL {
    OPEN_TENSORS
    __local wide_pair shared[GROUP];
    const index_t number = get_group_id(0) * TEAMS + TEAM_NUMBER, member = MEMBER;
    const index_t plane = DIV(DIV(number, INNER), PARTS), part = MOD(DIV(number, INNER), PARTS);
    const index_t length = number < LINES * PARTS ? min(SHARE, LENGTH - part * SHARE) : 0;
    const index_t start = length ? (plane * LENGTH + part * SHARE) * INNER + MOD(number, INNER) : 0;
    src += start;

    float held[HELD];
    UNROLLED(i, HELD) {
        const index_t at = member + i * TEAM;
        held[i] = at < length ? load(params, src[at * INNER]) : 0;
    }
    Moments found = {CENTER && length ? load(params, *src) : 0, 0, 0};
    FIND_MOMENTS(found, length,
        FOR_HELD sums += powers(held[i] - found.pivot);
        sums += sums_from(params, src, member + HELD * TEAM, length, found.pivot);
    )

#ifdef HAS_partials
    if (length && member == 0) {
        partials += 4 * ((plane * INNER + MOD(number, INNER)) * PARTS + part);
        partials[0] = length;
        partials[1] = found.pivot;
        partials[2] = found.offset;
        partials[3] = found.squares;
    }
#else
    dst += start;
    const float gain = factor(params, found.squares), mean = rounded_mean(found);
    const float shift = CENTER ? excess(found) * gain : -0.0f;
    const index_t weights = MOD(number, PERIOD) * DIV(LENGTH, RUN);
    FOR_HELD dst[(member + i * TEAM) * INNER] = RESULT(held[i], member + i * TEAM);
    _Pragma("unroll 4") for (index_t at = member + HELD * TEAM; at < length; at += TEAM)
        dst[at * INNER] = RESULT(load(params, src[at * INNER]), at);
#endif
}
