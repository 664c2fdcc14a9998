// What the attention kernels share. A work-group takes TILE rows of one head of keys, and one of
// PARTS of the keys that those see. With several parts, it leaves `merging.cl` a record of each row:
// its sums, its largest score, and the sum of its weights relative to that.

// Rows beyond the last one repeat it, and are not stored.
#define ROW(n) min(first_row + (index_t)(n), ROWS - 1)
#define QUERY_OF(n) DIV(ROW(n), HEAD_GROUP)
#define ROW_START(STRIDE, n) (batch * STRIDE(0) \
    + (key_head * HEAD_GROUP + MOD(ROW(n), HEAD_GROUP)) * STRIDE(1) + QUERY_OF(n) * STRIDE(2))
#define POSITION(n) ((long)QUERY_OF(n) + OFFSET + valid * FROM_END)
#define BEGIN(n) ((index_t)clamp(POSITION(n) - BEFORE, 0L, (long)valid))
#define END(n) ((index_t)clamp(POSITION(n) + AFTER + 1, 0L, (long)valid))
#define RECORD(n) (records + ((plane * ROWS + ROW(n)) * PARTS + part) * (VALUE_SIZE + 2))

#if HAS_lengths
#define VALID_KEYS clamp((long)lengths[batch], 0L, (long)KEYS)
#else
#define VALID_KEYS KEYS
#endif

// Later rows may see more keys, so they start first. The parts follow the live length.
#define OPEN_SHARE(number) \
    const index_t part = MOD(number, PARTS), plane = DIV(DIV(number, PARTS), ROW_PARTS); \
    const index_t first_row = (ROW_PARTS - 1 - MOD(DIV(number, PARTS), ROW_PARTS)) * TILE; \
    const index_t batch = DIV(plane, KEY_HEADS), key_head = MOD(plane, KEY_HEADS), valid = VALID_KEYS; \
    const index_t seen = max(END(TILE - 1) - BEGIN(0), (index_t)0); \
    const index_t share = CEIL_DIV(seen, PARTS * BLOCK) * BLOCK; \
    const index_t begin = BEGIN(0) + part * share, end = min(begin + share, END(TILE - 1)); \
    key += batch * KEY_STRIDE(0) + key_head * KEY_STRIDE(1); \
    value += batch * VALUE_STRIDE(0) + key_head * VALUE_STRIDE(1);

#if HAS_cap
#define CAPPED(score) cap(params, score)
#else
#define CAPPED(score) (score)
#endif
#if HAS_mask
#define ADJUSTED(score, n, at) masked(params, CAPPED(score), bias(params, mask[ROW_START(MASK_STRIDE, n) + (at)]))
#else
#define ADJUSTED(score, n, at) CAPPED(score)
#endif
