// Attention of 16-bit floats on tensor cores. Scores and sums stay in registers.
//
// A work-group is one warpgroup. For each block of keys it finds the scores while the values are
// copied, and turns them into weights and adds up the values while the next keys are. Several share
// a compute unit, so that some multiply while the others take exponentials.

#define TILE 64
#define SUMS (32 * VALUE_SLABS)
#define FOR_ROWS UNROLLED(r, 2)
// A work-item's elements of one row, as a position among its sums and as a column.
#define FOR_OWN(count) UNROLLED(i, (count) / 4)
#define OWN (i / 2 * 4 + r * 2 + i % 2)
#define COLUMN (i / 2 * 8 + lane % 4 * 2 + i % 2)
// Larger exponents are rounded too coarsely to be subtracted after they have been scaled.
#define LARGEST_EXPONENT 64

// Copies up to a block's lines of `size` elements, and zeros for the others. The addresses are
// those of this work-item's first piece.
INLINED void start_block(
    uint to, __global const ushort *from, index_t pitch, int size, index_t count, bool is_aligned
) {
    const uint me = get_local_id(0), apart = GROUP / 8;
#define FOR_PIECES(UNROLLING, statement) \
    UNROLLING for (int n = 0; n < BLOCK / apart; ++n) \
    UNROLLING for (int slab = 0; slab < CEIL_DIV(size, 64); ++slab) { \
        const uint place = to + slab * SLAB_BYTES + n * apart * LINE_BYTES; \
        __global const uchar *piece = (__global const uchar *)(from + (long)n * apart * pitch + slab * 64); \
        const bool is_channel = size % 64 == 0 || slab * 64 + me % 8 * 8 < size; \
        const bool is_real = is_channel & ((index_t)(me / 8 + n * apart) < count); \
        statement; \
    }
    if (is_aligned && count >= BLOCK) FOR_PIECES(_Pragma("unroll"), START_PIECE(place, piece, is_channel))
    else if (is_aligned) FOR_PIECES(_Pragma("unroll"), START_PIECE(place, piece, is_real))
    else FOR_PIECES(_Pragma("unroll 1"), copy_piece(place, piece, is_real, 0))
}

INLINED bool in_any_lane(bool condition) {
    uint lanes = condition;
    asm volatile("{ .reg .pred own; setp.ne.b32 own, %0, 0; vote.sync.ballot.b32 %0, own, -1; }" : "+r"(lanes));
    return lanes;
}

// Turns scores into weights, which are 2**HEADROOM times too large so that small ones survive in
// float16. Scales the sums of earlier blocks to the new peaks.
INLINED void weigh(float *scores, float gain, float *peak, float *weight, float *sums) {
    float base[2], factor[2], offset[2];
    FOR_ROWS {
        // fmax ignores NaN, but a NaN still reaches the result through the weights.
        float highest[2] = {peak[r], peak[r]};
        FOR_OWN(BLOCK) highest[i % 2] = fmax(highest[i % 2], scores[OWN]);
        base[r] = fmax(highest[0], highest[1]);
    }
    // Four neighbouring work-items share a row.
    UNROLLED(n, 2) FOR_ROWS base[r] = fmax(base[r], of_neighbour(base[r], 1 << n));
    const bool is_settled = !in_any_lane(base[0] > peak[0] | base[1] > peak[1]);
    FOR_ROWS {
        const float old = peak[r];
        peak[r] = base[r];
        // While all scores are -inf, subtracting their peak would give NaN.
        base[r] = base[r] == -INFINITY ? 0 : base[r];
        factor[r] = power_of_two((old - base[r]) * gain);
        offset[r] = fma(-base[r], gain, HEADROOM);
    }
    if (!(fmax(fabs(offset[0]), fabs(offset[1])) < LARGEST_EXPONENT)) FOR_ROWS {
        FOR_OWN(BLOCK) scores[OWN] -= base[r];
        offset[r] = HEADROOM;
    }
    if (!is_settled) FOR_ROWS {
        weight[r] *= factor[r];
        FOR_OWN(2 * SUMS) sums[OWN] *= factor[r];
    }
    FOR_OWN(BLOCK) FOR_ROWS weight[r] += scores[OWN] = power_of_two(fma(scores[OWN], gain, offset[r]));
}

KERNEL {
    OPEN_TENSORS
#if USES_WGMMA && !defined IS_LINK
    AT_MOST_REGISTERS;
#endif
    LOCAL_ARRAY(uchar, memory, LOCAL_BYTES);
    const uint queries = FIRST_MATRIX(memory), keys = queries + KEY_SLABS * QUERY_SLAB_BYTES;
    const uint values = keys + KEY_SLABS * SLAB_BYTES, me = get_local_id(0);
    const int lane = me % 32, top = me / 32 * 16 + lane / 4;
    OPEN_SHARE(get_group_id(0))
    const bool is_aligned = ((size_t)key | (size_t)value | 2 * (KEY_STRIDE(2) | VALUE_STRIDE(2))) % 16 == 0;
    key += (begin + (index_t)me / 8) * (long)KEY_STRIDE(2) + me % 8 * 8;
    value += (begin + (index_t)me / 8) * (long)VALUE_STRIDE(2) + me % 8 * 8;
    // The compiler would work these out anew for each block, to save registers.
    uint own = SWIZZLED(me / 8, me % 8 * 16);
    int clear_begin = BEGIN(TILE - 1), clear_end = min(END(0), end);
    asm volatile("" : "+r"(own), "+r"(clear_begin), "+r"(clear_end));

#define START_COPIES(name, to, STRIDE, size, first) { \
    if ((first) < end) start_block(to + own, name, STRIDE(2), size, end - (first), is_aligned); \
    name += BLOCK * (long)STRIDE(2); \
    asm volatile("cp.async.commit_group;" ::: "memory"); \
}
#define AWAIT_COPIES_BUT(batches) { \
    asm volatile("cp.async.wait_group " #batches ";" ::: "memory"); \
    SHOW_LOCAL_MEMORY; \
    barrier(CLK_LOCAL_MEM_FENCE); \
}
    if (begin < end) UNROLLED(n, TILE / 16) UNROLLED(slab, KEY_SLABS) {
        const uint place = queries + own + slab * QUERY_SLAB_BYTES + n * 16 * LINE_BYTES, left = slab * 64 + me % 8 * 8;
        __global const uchar *piece = (__global const uchar *)(query + ROW_START(QUERY_STRIDE, n * 16 + me / 8) + left);
        if ((size_t)piece % 16 == 0) START_PIECE(place, piece, left < HEAD_SIZE);
        else copy_piece(place, piece, left < HEAD_SIZE, 0);
    }
    START_COPIES(key, keys, KEY_STRIDE, HEAD_SIZE, begin)

    float sums[SUMS] = {0}, peak[2] = {-INFINITY, -INFINITY}, weight[2] = {0, 0};
    // Where nothing else is done to the scores, their scale is left to the exponential.
    const float gain = IS_PLAIN ? scaled(params, M_LOG2E_F) : M_LOG2E_F;

    _Pragma("unroll 1") for (index_t first = begin; first < end; first += BLOCK) {
        AWAIT_COPIES_BUT(0)
        START_COPIES(value, values, VALUE_STRIDE, HEAD_VALUES, first)
        float scores[BLOCK / 2];
        find_scores(scores, queries, keys);
        barrier(CLK_LOCAL_MEM_FENCE);
        START_COPIES(key, keys, KEY_STRIDE, HEAD_SIZE, first + BLOCK)

        if (!IS_PLAIN) FOR_ROWS FOR_OWN(BLOCK)
            scores[OWN] = ADJUSTED(scaled(params, scores[OWN]), top + 8 * r, min(first + COLUMN, KEYS - 1));
        if (first < clear_begin || first + BLOCK > clear_end) FOR_ROWS {
            const index_t start = BEGIN(top + 8 * r) - first, stop = min(END(top + 8 * r), end) - first;
            FOR_OWN(BLOCK) if (COLUMN < start || COLUMN >= stop) scores[OWN] = -INFINITY;
        }
        weigh(scores, gain, peak, weight, sums);
        uint weights[TERMS * BLOCK / 4];
        narrow(weights, scores);
        AWAIT_COPIES_BUT(1)
        add_values(sums, weights, values);
    }

    FOR_ROWS {
        UNROLLED(n, 2) weight[r] += of_neighbour(weight[r], 1 << n);
        if (first_row + top + 8 * r >= ROWS) continue;
#if HAS_records
        __global float *record = RECORD(top + 8 * r);
        FOR_OWN(HEAD_VALUES) record[COLUMN] = sums[OWN];
        if (lane % 4 == 0)
            vstore2((float2)(IS_PLAIN ? scaled(params, peak[r]) : peak[r], weight[r]), 0, record + HEAD_VALUES);
#else
        const float inverse = 1 / weight[r];
        const dst_t fill = average(params, 0, 0);
        __global dst_t *row = dst + ROW_START(DST_STRIDE, top + 8 * r);
        FOR_OWN(HEAD_VALUES) if (i % 2 == 0) {
            const uint pair =
                weight[r] == 0 ? upsample(fill, fill) : pair_of(sums[OWN] * inverse, sums[OWN + 1] * inverse);
            if ((size_t)row % 4 == 0) *(__global uint *)(row + COLUMN) = pair;
            else vstore2(as_ushort2(pair), 0, row + COLUMN);
        }
#endif
    }
}
