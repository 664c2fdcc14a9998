// Greedy selection, a work-group for each class of each image. Every round finds the best
// candidate and rescores the others against it. A row belongs to one work-item throughout, so
// only the winner passes between them. A candidate that is gone has a live score of -inf.

#define CORNER(row, n) COORDINATE(row, label, n), COORDINATE(row, label, n + 1)
#define BOX(row) CORNER(row, 0), CORNER(row, 2)
#define LARGER(a, b) max(a, b)

KERNEL {
    OPEN_TENSORS
    __local ulong shared[GROUP];
    const int me = get_local_id(0);
    const index_t image = DIV(get_group_id(0), CLASSES), group = MOD(get_group_id(0), CLASSES);
    const index_t label = group + ALL_CLASSES - CLASSES;
    FIND_ROWS(image, begin, end)
    live += group * ROWS;

    ulong best = 0;
    for (index_t row = begin + me; row < end; row += GROUP) {
        const float score = load_score(params, scores[row * ALL_CLASSES + label]);
        const bool is_candidate =
            is_eligible(params, score) && admits(params, BOX(row) SIZE_OF(image));
        live[row] = is_candidate ? score : -INFINITY;
        if (is_candidate) best = max(best, key_of(score, row));
    }

    index_t kept = 0;
    for (;;) {
        TEAM_FOLD(best, shared, me, GROUP, 1, LARGER);
        if (best == 0 || kept == LIMIT) break;
        const index_t winner = position_in(best), place = group * ROWS + begin + kept++;
        const float4 chosen = (float4)(BOX(winner));
        best = 0;
        for (index_t row = begin + me; row < end; row += GROUP) {
            float score = live[row];
            if (score == -INFINITY) continue;
            if (row == winner) {
                kept_rows[place] = row;
                kept_scores[place] = score;
                score = -INFINITY;
            } else {
#if IS_SOFT
                score = rival(params, chosen.x, chosen.y, chosen.z, chosen.w, BOX(row), score);
#else
                if (rival(params, chosen.x, chosen.y, chosen.z, chosen.w, BOX(row)))
                    score = -INFINITY;
#endif
            }
            live[row] = score;
            if (score > -INFINITY) best = max(best, key_of(score, row));
        }
    }
    if (me == 0) kept_counts[get_group_id(0)] = kept;
}
