// The two products of attention on tensor cores, by warpgroups on Hopper and by warps before it.
//
// Either way a warp has 16 rows. A work-item holds rows `lane / 4` and `lane / 4 + 8` of them, and
// columns `lane % 4 * 2` and the next of every eight. Sums are in the order of those eights, rows and
// columns. A left side is the same, in pairs of 16-bit floats, so sums can become one.
//
// Queries, keys and values are in local memory as *slabs* of 64 channels, with a line for each row.
// The queries could stay in registers, but NVIDIA's assembler (CUDA 13.0) then lets the loop
// overwrite them.

#define SLAB_BYTES (BLOCK * LINE_BYTES)
#define QUERY_SLAB_BYTES (64 * LINE_BYTES)
#define KEY_SLABS CEIL_DIV(HEAD_SIZE, 64)
#define VALUE_SLABS CEIL_DIV(HEAD_VALUES, 64)
#define STEPS CEIL_DIV(HEAD_SIZE, 16)

#if USES_WGMMA
INLINED void find_scores(float *scores, uint queries, uint keys) {
    const ulong lhs = descriptor_of(queries, 0), rhs = descriptor_of(keys, 0);
    BEGIN_PRODUCTS;
    FIRST_SCORE(scores, lhs, rhs);
    UNROLLED(step, STEPS) if (step) SCORE(scores,
        MOVED(lhs, step / 4 * QUERY_SLAB_BYTES + step % 4 * 32), MOVED(rhs, step / 4 * SLAB_BYTES + step % 4 * 32));
    END_PRODUCTS;
    AWAIT_PRODUCTS_BUT(0);
    PIN("+f", scores, BLOCK / 2);
}

INLINED void add_values(float *sums, uint *weights, uint values) {
    const ulong first = descriptor_of(values, SLAB_BYTES);
    PIN("+f", sums, 32 * VALUE_SLABS);
    PIN("+r", weights, TERMS * BLOCK / 4);
    BEGIN_PRODUCTS;
    UNROLLED(term, TERMS) UNROLLED(step, BLOCK / 16)
        MIX(sums, weights + term * BLOCK / 4 + 4 * step, MOVED(first, step * 16 * LINE_BYTES));
    END_PRODUCTS;
    AWAIT_PRODUCTS_BUT(0);
    PIN("+f", sums, 32 * VALUE_SLABS);
}
#else
#define SHOW_LOCAL_MEMORY

// Adds to 16 columns of sums.
INLINED void multiply(float *sums, const uint *a, const uint *b) {
    UNROLLED(n, 2) MULTIPLY_MATRICES(sums + 4 * n, sums + 4 * n + 2, a, b + 2 * n);
}

INLINED void find_scores(float *scores, uint queries, uint keys) {
    const int lane = get_local_id(0) % 32, row = lane / 16 * 8 + lane % 8, byte = lane / 8 % 2 * 16;
    UNROLLED(n, BLOCK / 2) scores[n] = 0;
    UNROLLED(step, STEPS) {
        uint a[4], b[4];
        const int own = get_local_id(0) / 32 * 16 + lane % 16;
        LOAD_MATRICES("", a, queries + step / 4 * QUERY_SLAB_BYTES + SWIZZLED(own, step % 4 * 32 + lane / 16 * 16));
        UNROLLED(n, BLOCK / 16) {
            LOAD_MATRICES("", b,
                keys + step / 4 * SLAB_BYTES + n * 16 * LINE_BYTES + SWIZZLED(row, step % 4 * 32 + byte));
            multiply(scores + 8 * n, a, b);
        }
    }
}

INLINED void add_values(float *sums, const uint *weights, uint values) {
    const int lane = get_local_id(0) % 32, row = lane % 16, byte = lane / 16 * 16;
    UNROLLED(step, BLOCK / 16) UNROLLED(n, CEIL_DIV(HEAD_VALUES, 16)) {
        uint b[4];
        LOAD_MATRICES(".trans", b,
            values + n / 4 * SLAB_BYTES + step * 16 * LINE_BYTES + SWIZZLED(row, n % 4 * 32 + byte));
        UNROLLED(term, TERMS) multiply(sums + 8 * n, weights + term * BLOCK / 4 + 4 * step, b);
    }
}
#endif

// 16 bits are too few for a weight, so it is two TERMS: its leading bits, and the rest.
INLINED void narrow(uint *weights, const float *wide) {
    UNROLLED(n, BLOCK / 4) {
        const float2 both = (float2)(wide[2 * n], wide[2 * n + 1]);
        const float2 leading = TERMS == 1 ? both : as_float2(as_uint2(both) & LEADING_BITS);
        weights[n] = pair_of(leading.x, leading.y);
        if (TERMS > 1) weights[BLOCK / 4 + n] = pair_of(both.x - leading.x, both.y - leading.y);
    }
}
