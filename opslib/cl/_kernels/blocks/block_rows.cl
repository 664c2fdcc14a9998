// A few rows: a team streams the weights of RUN_FILTERS filters, and multiplies them by one row.

KERNEL {
    OPEN_TENSORS
    __local float shared[GROUP];
    const int member = get_local_id(0) % TEAM;
    const index_t team = get_global_id(0) / TEAM, row = MOD(team, ROWS);
    const index_t filter = DIV(team, ROWS) * RUN_FILTERS, count = FILTERS - filter;

    float sums[RUN_FILTERS];
    UNROLLED(j, RUN_FILTERS) sums[j] = 0;
    for (index_t k = member * RUN; k < DEPTH; k += TEAM * RUN) {
        float cells[RUN], values[RUN];
        LOAD_CELLS(cells, row, k);
        UNROLLED(j, RUN_FILTERS) {
            LOAD_WEIGHTS(values, min(filter + j, FILTERS - 1), k);
            UNROLLED(n, RUN) sums[j] = fma(cells[n], values[n], sums[j]);
        }
    }
    TEAM_FOLD(sums[0], shared, member, TEAM, 1, PLUS);
    TEAM_FOLD(sums[1], shared, member, TEAM, 1, PLUS);
    TEAM_FOLD(sums[2], shared, member, TEAM, 1, PLUS);
    TEAM_FOLD(sums[3], shared, member, TEAM, 1, PLUS);
    if (member == 0 && count > 0) {
        OPEN_EPILOGUE
        UNROLLED(j, RUN_FILTERS) sums[j] += FIRST_TOTAL(min(filter + j, FILTERS - 1));
        FINISH(sums, row);
    }
}
