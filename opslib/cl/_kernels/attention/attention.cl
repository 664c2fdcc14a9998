// Attention with an online softmax. A work-group walks over its keys in blocks, whose scores stay in
// local memory. Each row keeps its largest score so far, and sums its weights and weighted values
// relative to that.
//
// Work-items form a grid, ACROSS wide. Each has OWN_ROWS rows. Of those it computes OWN_KEYS scores
// of every block, and OWN_COLUMNS columns of the output. All of these are neighbours in local
// memory, so that they load as vectors.

#define DOWN (GROUP / ACROSS)
#define TILE (DOWN * OWN_ROWS)
#define OWN_KEYS (BLOCK / ACROSS)
#define COLUMNS (OWN_COLUMNS * ACROSS)
#define FOR_ROWS UNROLLED(r, OWN_ROWS)
#define FOR_KEYS UNROLLED(k, OWN_KEYS)
#define FOR_COLUMNS UNROLLED(c, OWN_COLUMNS)
// The spare vector keeps the lines of an array in different banks.
#define LINES(name, count, length) __local float name[count][(length) + 4] __attribute__((aligned(16)))
// The values of this many keys fit where DEPTH steps of a block's keys were.
#define SLICE (DEPTH * BLOCK / COLUMNS < BLOCK ? DEPTH * BLOCK / COLUMNS : BLOCK)

// Runs the statement on each element `x` at `line` and `at` of a matrix, which it loads in quads.
#define FOR_ELEMENTS(name, lines, length, start, count, statement) \
    GPU_UNROLLING for (int quad = me; quad < (lines) * (length) / 4; quad += GROUP) { \
        const int line = quad / ((length) / 4), left = quad % ((length) / 4) * 4; \
        name##_t stored[4]; \
        LOAD(name##_t, 4, stored, name + (start) + left, (count) - left); \
        UNROLLED(i, 4) { \
            const int at = left + i; \
            const float x = load_##name(params, stored[i]); \
            statement; \
        } \
    }

KERNEL {
    OPEN_TENSORS
    LINES(queries, DEPTH, TILE);
    LINES(keys, DEPTH, BLOCK);
    LINES(weights, TILE, BLOCK);
    __local float partials[TILE][ACROSS + 1];
    __local float *values = keys[0];
    const int me = get_local_id(0), across = me % ACROSS, top = me / ACROSS * OWN_ROWS;
    const index_t first_column = MOD(get_group_id(0), COLUMN_PARTS) * COLUMNS;
    OPEN_SHARE(DIV(get_group_id(0), COLUMN_PARTS))

    float peak[OWN_ROWS], weight[OWN_ROWS], sums[OWN_ROWS][OWN_COLUMNS];
    FOR_ROWS {
        peak[r] = -INFINITY;
        weight[r] = 0;
        FOR_COLUMNS sums[r][c] = 0;
    }

    // The loops with barriers run at least once, since PoCL miscompiles barriers that may be skipped.
    index_t first = begin;
    do {
        const int count = clamp(end - first, (index_t)0, (index_t)BLOCK);
        float scores[OWN_ROWS][OWN_KEYS];
        FOR_ROWS FOR_KEYS scores[r][k] = 0;
        index_t depth = 0;
        do {
            FOR_ELEMENTS(query, TILE, DEPTH, ROW_START(QUERY_STRIDE, line) + depth, SIZE - depth,
                queries[at][line] = scaled(params, x))
            FOR_ELEMENTS(key, BLOCK, DEPTH, (first + line) * KEY_STRIDE(2) + depth,
                line < count ? SIZE - depth : 0, keys[at][line] = x)
            barrier(CLK_LOCAL_MEM_FENCE);
            GPU_UNROLLING for (int d = 0; d < DEPTH; ++d) FOR_ROWS FOR_KEYS
                scores[r][k] = fma(queries[d][top + r], keys[d][across * OWN_KEYS + k], scores[r][k]);
            barrier(CLK_LOCAL_MEM_FENCE);
            depth += DEPTH;
        } while (depth < SIZE);

        FOR_ROWS {
            const index_t start = BEGIN(top + r), stop = min(END(top + r), end);
            float highest = -INFINITY;
            FOR_KEYS {
                const index_t at = first + across * OWN_KEYS + k;
                scores[r][k] = at >= start && at < stop ? ADJUSTED(scores[r][k], top + r, at) : -INFINITY;
                // fmax ignores NaN, but a NaN still reaches the result through the weights.
                highest = fmax(highest, scores[r][k]);
            }
            partials[top + r][across] = highest;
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
            FOR_KEYS total += weights[top + r][across * OWN_KEYS + k] = exp_nonpositive(scores[r][k] - base);
            weight[r] = fma(weight[r], factor[r], total);
            FOR_COLUMNS totals[r][c] = 0;
        }

        int done = 0;
        do {
            FOR_ELEMENTS(value, SLICE, COLUMNS, (first + done + line) * VALUE_STRIDE(2) + first_column,
                done + line < count ? VALUE_SIZE - first_column : 0, values[line * COLUMNS + at] = x)
            barrier(CLK_LOCAL_MEM_FENCE);
            GPU_UNROLLING for (int n = 0; n < SLICE; ++n) FOR_ROWS FOR_COLUMNS totals[r][c] = fma(
                weights[top + r][done + n], values[n * COLUMNS + across * OWN_COLUMNS + c], totals[r][c]);
            barrier(CLK_LOCAL_MEM_FENCE);
            done += SLICE;
        } while (done < count);
        FOR_ROWS FOR_COLUMNS sums[r][c] = fma(sums[r][c], factor[r], totals[r][c]);
        first += BLOCK;
    } while (first < end);

    FOR_ROWS partials[top + r][across] = weight[r];
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_ROWS if (first_row + top + r < ROWS) {
        float total = 0;
        for (int i = 0; i < ACROSS; ++i) total += partials[top + r][i];
        FOR_COLUMNS {
            const index_t column = first_column + across * OWN_COLUMNS + c;
            if (column >= VALUE_SIZE) continue;
#if HAS_records
            RECORD(top + r)[column] = sums[r][c];
            if (column == 0) vstore2((float2)(peak[r], total), 0, RECORD(top + r) + VALUE_SIZE);
#else
            dst[ROW_START(DST_STRIDE, top + r) + column] = average(params, sums[r][c], total);
#endif
        }
    }
}
