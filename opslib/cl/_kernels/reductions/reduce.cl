// A reduction over any axes. With several PARTS, each has its own row of results in dst.

#define COMBINE(a, b) combine(params, a, b)
#define IN_FLIGHT (IS_COMPENSATED ? 1 : 8)

static inline load_t term(PARAMS, __global const src_t *src, index_t position) {
    FOR_AXES(position, FOLDED_RANK, FOLDED_SIZE, src += at * FOLDED_STRIDE(d));
    return load(params, *src, (int)position);
}

#if IS_COMPENSATED
// Emulated float64 is slow, so a member first adds up its terms as a float and the error of that,
// which together have 48 bits. This fails if the sum overflows, or if its error may be subnormal.
static inline bool add_as_floats(
    PARAMS, __global const src_t *src, index_t position, index_t end, load_t *total
) {
    float sum = 0, error = 0;
    uint seen = 0;
    for (; position < end; position += TEAM) {
        __global const src_t *element = src;
        FOR_AXES(position, FOLDED_RANK, FOLDED_SIZE, element += at * FOLDED_STRIDE(d));
        const float x = load_float(params, *element), rounded = sum + x, taken = rounded - sum;
        error += (sum - (rounded - taken)) + (x - taken);
        sum = rounded + error;
        error -= sum - rounded;
        seen |= as_uint(x) << 1;
    }
    if (seen && !(fabs(sum) > 0x1p-70f && fabs(sum) < INFINITY)) return false;
    *total = wide_add(float_to_wide(sum), float_to_wide(error));
    return true;
}
#endif

KERNEL {
    OPEN_TENSORS
    LOCAL_ARRAY(load_t, shared, GROUP);
    const index_t blocks = CEIL_DIV(OUTPUTS, TEAMS), part = DIV(get_group_id(0), blocks);
    const index_t output = MOD(get_group_id(0), blocks) * TEAMS + TEAM_NUMBER, member = MEMBER;

    load_t total = IDENTITY;
    if (output < OUTPUTS) {
        FOR_AXES(output, KEPT_RANK, KEPT_SIZE, src += at * KEPT_STRIDE(d));
        const index_t end = min((part + 1) * PART_TERMS, TERMS);
        index_t position = part * PART_TERMS + member;
#if IS_COMPENSATED
        if (add_as_floats(params, src, position, end, &total)) position = end;
#endif
        // Several independent loads in flight hide the memory's latency.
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
