// Rounds each block of a row to 255 even steps. A team takes one block.

KERNEL {
    OPEN_TENSORS
    LOCAL_ARRAY(int, shared, GROUP);
    const int member = get_local_id(0) % TEAM;
    const index_t team = get_global_id(0) / TEAM, row = DIV(team, BLOCKS);
    const index_t first = MOD(team, BLOCKS) * BLOCK, end = row < ROWS ? min(first + BLOCK, DEPTH) : 0;

    // As integers, magnitudes keep their order, and NaN is above them all.
    int highest = 0;
    for (index_t k = first + member; k < end; k += TEAM)
        highest = max(highest, as_int(widen(params, src[row * SRC_PITCH + k])) & INT_MAX);
    TEAM_FOLD(highest, shared, member, TEAM, 1, max);
    const float peak = as_float(highest), gain = peak > NEGLIGIBLE ? exact_divide(127, peak) : 0;
    for (index_t k = first + member; k < end; k += TEAM)
        dst[row * DEPTH + k] = rint(widen(params, src[row * SRC_PITCH + k]) * gain) * (peak / 127);
}
