// A reduction over any axes. With several PARTS, each has its own row of results in dst.

#define COMBINE(a, b) combine(params, a, b)
#define IN_FLIGHT 8

static inline load_t term(PARAMS, __global const src_t *src, index_t position) {
    FOR_AXES(position, FOLDED_RANK, FOLDED_SIZE, src += at * FOLDED_STRIDE(d));
    return load(params, *src, (int)position);
}

KERNEL {
    OPEN_TENSORS
    __local load_t shared[GROUP];
    const index_t blocks = CEIL_DIV(OUTPUTS, TEAMS), part = DIV(get_group_id(0), blocks);
    const index_t output = MOD(get_group_id(0), blocks) * TEAMS + TEAM_NUMBER, member = MEMBER;

    load_t total = IDENTITY;
    if (output < OUTPUTS) {
        FOR_AXES(output, KEPT_RANK, KEPT_SIZE, src += at * KEPT_STRIDE(d));
        const index_t end = min((part + 1) * TERMS_A_PART, TERMS);
        index_t position = part * TERMS_A_PART + member;
        // Loads that do not wait for each other are what fills the memory bus.
        for (; position + (IN_FLIGHT - 1) * TEAM < end; position += IN_FLIGHT * TEAM) {
            load_t terms[IN_FLIGHT];
            UNROLLED(i, IN_FLIGHT) terms[i] = term(params, src, position + i * TEAM);
            UNROLLED(i, IN_FLIGHT - 1) terms[0] = COMBINE(terms[0], terms[i + 1]);
            total = COMBINE(total, terms[0]);
        }
        for (; position < end; position += TEAM)
            total = COMBINE(total, term(params, src, position));
    }
    TEAM_FOLD(total, shared, member, TEAM, SPACING, COMBINE);
    if (output < OUTPUTS && member == 0) dst[part * OUTPUTS + output] = finish(params, total);
}
