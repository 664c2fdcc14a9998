// A team merges the PARTS partial moments of one group, and gives each of its WIDTH channels its
// coefficients. The means of the parts are measured from the first of them.

#define wide_pair JOIN(wide_float, 2)

static inline wide_pair add_pairs(wide_pair a, wide_pair b) {
    return (wide_pair)(wide_add(a.x, b.x), wide_add(a.y, b.y));
}

// The sum of a part's distances from the pivot, and that of their squares.
static inline wide_pair sums_of(__global const wide_float *partial, wide_float pivot) {
    const wide_float distance = wide_add(wide_subtract(partial[1], pivot), partial[2]);
    const wide_float total = wide_multiply(partial[0], distance);
    return (wide_pair)(total, wide_add(wide_multiply(total, distance), partial[3]));
}

KERNEL {
    OPEN_TENSORS
    __local wide_pair shared[GROUP];
    const index_t number = get_group_id(0) * TEAMS + TEAM_NUMBER, member = MEMBER;
    const bool exists = number < GROUPS;
    if (exists) partials += 4 * number * PARTS;

    Moments found = {wide_add(partials[1], partials[2]), 0, 0};
    wide_pair sums = 0;
    for (index_t at = member; exists && at < PARTS; at += TEAM)
        sums = add_pairs(sums, sums_of(partials + 4 * at, found.pivot));
    TEAM_FOLD(sums, shared, member, TEAM, SPACING, add_pairs);
    found.offset = wide_divide(sums.x, long_to_wide(TERMS));
    found.squares = wide_subtract(sums.y, wide_multiply(sums.x, found.offset));

    const wide_float common = factor(params, found.squares);
    for (index_t at = member; exists && at < WIDTH; at += TEAM) {
        const index_t line = number * WIDTH + at, channel = MOD(line, CHANNELS);
#ifdef HAS_scale
        const wide_float scaled = wide_multiply(common, float_to_wide(scale[channel]));
#else
        const wide_float scaled = common;
#endif
        const Coefficients own = coefficients_of(params, found, scaled);
        unit[line] = own.unit;
        origin[line] = own.origin;
        gain[line] = own.gain;
        shift[line] = BIASED(own.shift, bias, channel);
    }
}
