// A team merges the PARTS partial moments of one group, and gives each of its WIDTH channels the
// coefficients of (x - mean) * gain + shift.

static inline wide_pair sums_of(__global const wide_float *partial, wide_float pivot) {
    const wide_float count = partial[0], distance = (partial[1] - pivot) + partial[2];
    return count * powers(distance) + (wide_pair)(0, partial[3]);
}

KERNEL {
    OPEN_TENSORS
    __local wide_pair shared[GROUP];
    const index_t number = get_group_id(0) * TEAMS + TEAM_NUMBER, member = MEMBER;
    const bool exists = number < GROUPS;
    if (exists) partials += 4 * number * PARTS;

    Moments found = {partials[1], partials[2], 0};
    FIND_MOMENTS(found, TERMS,
        for (index_t at = member; exists && at < PARTS; at += TEAM)
            sums += sums_of(partials + 4 * at, found.pivot);
    )

    const float common = factor(params, found.squares);
    for (index_t at = member; exists && at < WIDTH; at += TEAM) {
        const index_t line = number * WIDTH + at, channel = MOD(line, CHANNELS);
        mean[line] = rounded_mean(found);
        gain[line] = SCALED(common, channel);
        shift[line] = BIASED(SCALED(excess(found) * common, channel), channel);
    }
}
