// Attention with an online softmax. A work-group takes TILE rows of one head of keys, and walks over
// the keys in blocks, whose scores stay in local memory. Each row keeps its largest score so far,
// and sums its weights and weighted values relative to that.
//
// Work-items form a grid, ACROSS wide. Each has OWN_ROWS rows. Of those it computes OWN_KEYS scores
// of every block, and OWN_COLUMNS columns of the output.

#define DOWN (GROUP / ACROSS)
#define TILE (DOWN * OWN_ROWS)
#define OWN_KEYS (BLOCK / ACROSS)
#define FOR_ROWS UNROLLED(r, OWN_ROWS)
#define FOR_KEYS UNROLLED(k, OWN_KEYS)
#define FOR_COLUMNS UNROLLED(c, OWN_COLUMNS)

// Rows beyond the last one repeat it, and are not stored.
#define ROW(n) min(first_row + (index_t)(n), ROWS - 1)
#define QUERY_OF(n) DIV(ROW(n), HEAD_GROUP)
#define ROW_START(STRIDE, n) (batch * STRIDE(0) \
    + (key_head * HEAD_GROUP + MOD(ROW(n), HEAD_GROUP)) * STRIDE(1) + QUERY_OF(n) * STRIDE(2))
#define POSITION(n) ((long)QUERY_OF(n) + OFFSET + valid * FROM_END)
#define BEGIN(n) ((index_t)clamp(POSITION(n) - BEFORE, 0L, (long)valid))
#define END(n) ((index_t)clamp(POSITION(n) + AFTER + 1, 0L, (long)valid))

KERNEL {
    OPEN_TENSORS
    // The extra column keeps the rows of each array in different banks.
    __local float queries[TILE][DEPTH + 1], keys[BLOCK][DEPTH + 1];
    __local float weights[TILE][BLOCK + 1], partials[TILE][ACROSS + 1];
    const int me = get_local_id(0), x = me % ACROSS, top = me / ACROSS * OWN_ROWS;
    const index_t part = DIV(get_group_id(0), COLUMN_PARTS), plane = DIV(part, ROW_PARTS);
    const index_t first_column = MOD(get_group_id(0), COLUMN_PARTS) * (OWN_COLUMNS * ACROSS) + x;
    const index_t first_row = MOD(part, ROW_PARTS) * TILE;
    const index_t batch = DIV(plane, KEY_HEADS), key_head = MOD(plane, KEY_HEADS);
#if HAS_lengths
    const index_t valid = clamp((long)lengths[batch], 0L, (long)KEYS);
#else
    const index_t valid = KEYS;
#endif
    key += batch * KEY_STRIDE(0) + key_head * KEY_STRIDE(1);
    value += batch * VALUE_STRIDE(0) + key_head * VALUE_STRIDE(1);

    float peak[OWN_ROWS], weight[OWN_ROWS], sums[OWN_ROWS][OWN_COLUMNS];
    FOR_ROWS {
        peak[r] = -INFINITY;
        weight[r] = 0;
        FOR_COLUMNS sums[r][c] = 0;
    }

    // Both loops with barriers run at least once, since PoCL miscompiles barriers that may be skipped.
    const index_t end = END(TILE - 1);
    index_t first = BEGIN(0);
    do {
        const int count = clamp(end - first, (index_t)0, (index_t)BLOCK);
        float scores[OWN_ROWS][OWN_KEYS];
        FOR_ROWS FOR_KEYS scores[r][k] = 0;
        index_t depth = 0;
        do {
            for (int i = me; i < TILE * DEPTH; i += GROUP) {
                const int n = i / DEPTH, d = i % DEPTH;
                queries[n][d] = depth + d < SIZE
                    ? scaled(params, load_query(params, query[ROW_START(QUERY_STRIDE, n) + depth + d])) : 0;
            }
            for (int i = me; i < BLOCK * DEPTH; i += GROUP) {
                const int n = i / DEPTH, d = i % DEPTH;
                keys[n][d] = n < count && depth + d < SIZE
                    ? load_key(params, key[(first + n) * KEY_STRIDE(2) + depth + d]) : 0;
            }
            barrier(CLK_LOCAL_MEM_FENCE);
            UNROLLED(d, DEPTH) FOR_ROWS FOR_KEYS
                scores[r][k] = fma(queries[top + r][d], keys[x + k * ACROSS][d], scores[r][k]);
            barrier(CLK_LOCAL_MEM_FENCE);
            depth += DEPTH;
        } while (depth < SIZE);

        FOR_ROWS {
            const index_t begin = BEGIN(top + r), stop = END(top + r);
            float highest = -INFINITY;
            FOR_KEYS {
                const index_t at = first + x + k * ACROSS;
                float score = -INFINITY;
                if (at >= begin && at < stop) {
                    score = scores[r][k];
#if HAS_cap
                    score = cap(params, score);
#endif
#if HAS_mask
                    const mask_t element = mask[ROW_START(MASK_STRIDE, top + r) + at];
                    score = masked(params, score, bias(params, element));
#endif
                }
                scores[r][k] = score;
                // fmax ignores NaN, but a NaN still reaches the result through the weights.
                highest = fmax(highest, score);
            }
            partials[top + r][x] = highest;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        float factor[OWN_ROWS], totals[OWN_ROWS][OWN_COLUMNS];
        FOR_ROWS {
            float highest = peak[r], total = 0;
            for (int i = 0; i < ACROSS; ++i) highest = fmax(highest, partials[top + r][i]);
            // While all scores are -inf, subtracting their peak would give NaN.
            const float base = highest == -INFINITY ? 0 : highest;
            factor[r] = exp_nonpositive(peak[r] - base);
            peak[r] = highest;
            FOR_KEYS total += weights[top + r][x + k * ACROSS] = exp_nonpositive(scores[r][k] - base);
            weight[r] = fma(weight[r], factor[r], total);
            FOR_COLUMNS totals[r][c] = 0;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        for (int n = 0; n < count; ++n) FOR_COLUMNS {
            const index_t column = min(first_column + c * ACROSS, VALUE_SIZE - 1);
            const float element = load_value(params, value[(first + n) * VALUE_STRIDE(2) + column]);
            FOR_ROWS totals[r][c] = fma(weights[top + r][n], element, totals[r][c]);
        }
        FOR_ROWS FOR_COLUMNS sums[r][c] = fma(sums[r][c], factor[r], totals[r][c]);
        first += BLOCK;
    } while (first < end);

    FOR_ROWS partials[top + r][x] = weight[r];
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_ROWS if (first_row + top + r < ROWS) {
        float total = 0;
        for (int i = 0; i < ACROSS; ++i) total += partials[top + r][i];
        FOR_COLUMNS if (first_column + c * ACROSS < VALUE_SIZE)
            dst[ROW_START(DST_STRIDE, top + r) + first_column + c * ACROSS] =
                average(params, sums[r][c], total);
    }
}
