// The implicit GEMM on Hopper. A work-group stays on its compute unit, and takes tile after tile.
//
//   the producer, one warpgroup      copies chunks of 128 bytes of depth into a ring of stages
//   two consumers, a warpgroup each  multiply those, and finish their sums
//
// The consumers either share each tile by rows, or take TURNS with whole tiles. Then one's epilogue
// runs beside the other's products. The producer runs ahead into the next tile either way.

#define WARPGROUP 128
#define PIECE ((int)(16 / sizeof(src_t)))
#define CHUNK ((int)(LINE_BYTES / sizeof(src_t)))
#define ROUND_ROWS (WARPGROUP / 8)
#define STAGE_BYTES ((TILE_PIXELS + TILE_FILTERS) * LINE_BYTES)
#define OWN_PIXELS (TURNS ? TILE_PIXELS : TILE_PIXELS / 2)
#define BANDS (OWN_PIXELS / 64)
#define DEPTH (TAPS_DOWN * TAPS_ACROSS * GROUP_CHANNELS)
#define CHUNKS_OF(part) CEIL_DIV(min(DEPTH - (part) * PART_DEPTH, PART_DEPTH), CHUNK)
#define FOR_TILES for (index_t tile = first_tile; tile < TILES; tile += COMPUTE_UNITS)

// A stage is full once its copies have come, and empty once its consumers are done with it.
#define FULL(stage) (stages + STAGES * STAGE_BYTES + 8 * (stage))
#define EMPTY(stage) FULL(STAGES + (stage))
#define TURN(consumer) FULL(2 * STAGES + (consumer))

// The ring's place, and the parity of its lap.
typedef struct { uint stage, lap; } Cursor;

INLINED Cursor after(Cursor cursor) {
    const bool wraps = cursor.stage == STAGES - 1;
    const Cursor next = {wraps ? 0 : cursor.stage + 1, cursor.lap ^ wraps};
    return next;
}

// Tiles that run at once share few rows and few filters, so that L2 holds them.
INLINED Share share_at(PARAMS, index_t tile) {
    const index_t across = CEIL_DIV(GROUP_FILTERS, TILE_FILTERS) * GROUPS;
    const index_t down = CEIL_DIV(PIXELS, TILE_PIXELS), plane = DIV(tile, across * down);
    const index_t within = MOD(tile, across * down), top = DIV(within, STRIPE * across) * STRIPE;
    const index_t high = STRIPE > 1 ? min(down - top, (index_t)STRIPE) : 1, n = within - top * across;
    const index_t in_order = (plane * down + top + MOD(n, high)) * across + DIV(n, high);
    return share_of(params, in_order, TILE_PIXELS, TILE_FILTERS);
}

INLINED void produce(
    PARAMS, __global const src_t *all_src, __global const weights_t *all_weights, uint stages,
    index_t first_tile
) {
    const int me = get_local_id(0) % WARPGROUP, piece = me % 8, first_row = me / 8;
    const bool is_aligned = (size_t)all_src % 16 == 0;
    Cursor cursor = {0, 1};
    FOR_TILES {
        const Share mine = share_at(params, tile);
        __global const src_t *src = all_src + mine.group * GROUP_CHANNELS;
        index_t set = 0;
        FOR_AXES(mine.matrix, RANK, SIZE, (src += at * SRC_STRIDE(d), set += at * SET_STRIDE(d)));
        // Rows beyond the last pixel are not fetched, or all units would contend for the same lines.
        const index_t rows = PIXELS % TILE_PIXELS ? PIXELS - mine.first_pixel - first_row : TILE_PIXELS;
#define WINDOW(r) window_of(params, min(mine.first_pixel + (r) * ROUND_ROWS + first_row, PIXELS - 1))
        Window windows[TILE_PIXELS / ROUND_ROWS];
        UNROLLED(r, TILE_PIXELS / ROUND_ROWS) windows[r] = WINDOW(r);
        const index_t padded = CEIL_DIV(GROUP_FILTERS, SPAN) * SPAN;
        __global const weights_t *weights = all_weights
            + ((set * GROUPS + mine.group) * CEIL_DIV(DEPTH, CHUNK) * padded + mine.first_filter) * CHUNK;

        const index_t chunks = CHUNKS_OF(mine.part);
        _Pragma("unroll 1") for (index_t chunk = 0; chunk < chunks; ++chunk, cursor = after(cursor)) {
            const index_t first_step = mine.part * PART_DEPTH + chunk * CHUNK, k = first_step + piece * PIECE;
            const bool is_real = DEPTH % CHUNK == 0 || k < DEPTH;
            const Tap tap = tap_of(params, k);
            const uint stage = stages + cursor.stage * STAGE_BYTES;
            const uint own = stage + SWIZZLED(first_row, piece * 16);
#define PLACE(r) (own + (r) * ROUND_ROWS * LINE_BYTES)
            await_phase(EMPTY(cursor.stage), cursor.lap);
            // Starting a bulk copy is slow, so the warps take turns.
            if (me == cursor.stage % 4 * 32) {
                const uint bytes = min(padded - mine.first_filter, (index_t)TILE_FILTERS) * LINE_BYTES;
                const uint to = stage + TILE_PIXELS * LINE_BYTES;
                start_bulk_copy(to, (__global const uchar *)(weights + first_step * padded), bytes, FULL(cursor.stage));
            }
            if (is_aligned) {
                UNROLLED(r, TILE_PIXELS / ROUND_ROWS) {
                    const bool inside = is_inside(params, windows[r], tap);
                    if (PADDING == 0 || inside)
                        START_PIECE(PLACE(r), src + (windows[r].start + tap.offset),
                            is_real & inside & r * ROUND_ROWS < rows);
                    else asm volatile("st.shared.v4.b32 [%0], {%1, %1, %1, %1};"
                        :: "r"(PLACE(r)), "r"(PADDING) : "memory");
                }
            } else {
                _Pragma("unroll 1") for (int r = 0; r < TILE_PIXELS / ROUND_ROWS; ++r) {
                    const Window window = WINDOW(r);
                    __global const uchar *from = (__global const uchar *)(src + (window.start + tap.offset));
                    copy_piece(PLACE(r), from, is_real & is_inside(params, window, tap), PADDING);
                }
            }
            if (is_aligned && PADDING == 0) arrive_after_copies(FULL(cursor.stage));
            else arrive_after_all(FULL(cursor.stage));
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

#define PIN_TOTALS UNROLLED(band, BANDS) PIN(SUM, totals[band], TILE_FILTERS / 2)
// A work-item has two rows of each band of 64. This is the sum of one for filter `j` of a span.
#define OWN_ROWS (2 * BANDS)
#define TOTAL(row, span, j) totals[(row) / 2][(span) * SPAN / 2 + (j) / 2 * 4 + (row) % 2 * 2 + (j) % 2]
#define PIXEL_OF(row) (top + (row) / 2 * 64 + (row) % 2 * 8)
#define PLACE_OF(row) (first_place + min(PIXEL_OF(row), PIXELS - 1))

#define START_CHUNK { \
    const ulong stage = descriptor_of(stages + cursor.stage * STAGE_BYTES, 0); \
    SHOW_LOCAL_MEMORY; \
    BEGIN_PRODUCTS; \
    UNROLLED(step, LINE_BYTES / 32) UNROLLED(band, BANDS) MULTIPLY(totals[band], \
        MOVED(stage, (first_row + band * 64) * LINE_BYTES + step * 32), \
        MOVED(stage, TILE_PIXELS * LINE_BYTES + step * 32)); \
    END_PRODUCTS; \
}

KERNEL {
    OPEN_TENSORS
    LOCAL_ARRAY(uchar, memory, LOCAL_BYTES);
    const uint stages = FIRST_MATRIX(memory);
    // The shuffle lets the compiler know that all of a warp has one role.
    const int me = get_local_id(0), lane = me % 32, role = from_lane(me / WARPGROUP, 0);
    if (me < STAGES) {
        set_up_barrier(FULL(me), WARPGROUP);
        set_up_barrier(EMPTY(me), TURNS ? 4 : 8);
    }
    if (me < 2) set_up_barrier(TURN(me), 4);
    SHOW_LOCAL_MEMORY;
    barrier(CLK_LOCAL_MEM_FENCE);
    const index_t first_tile = get_group_id(0);
    Cursor cursor = {0, 0};
    uint number = 0;
    if (role == 2) produce(params, src, weights, stages, first_tile);
    else FOR_TILES {
        const Share mine = share_at(params, tile);
        const index_t chunks = CHUNKS_OF(mine.part);
        if (TURNS && number++ % 2 != role) {
            const uint place = cursor.stage + chunks;
            cursor.stage = place % STAGES;
            cursor.lap ^= place / STAGES % 2;
            continue;
        }
        const int first_row = TURNS ? 0 : role * OWN_PIXELS;
        const index_t top = mine.first_pixel + first_row + me % WARPGROUP / 32 * 16 + lane / 4;
        const index_t left = mine.first_filter + lane % 4 * RUN_FILTERS;
        const index_t first_place = (mine.part * MATRICES + mine.matrix) * PIXELS;
#ifdef HAS_zero_point_sums
        __global const int *corrections = zero_point_sums;
        FOR_AXES(mine.matrix, RANK, SIZE, corrections += at * SET_STRIDE(d) * FILTERS);
#endif
        FOR_TERMS(DECLARE)
        FETCH_SPANS(0, READY(0))
        UNROLLED(next, SPANS) if (next >= READY(0)) {
            OPEN_SPAN(next)
            FOR_TERMS(PREFETCH)
        }
        total_t totals[BANDS][TILE_FILTERS / 2] = {0};

        // Before its turn, a consumer could mistake an earlier lap of the ring for its own.
        if (TURNS && number > 1) await_phase(TURN(role), number / 2 % 2 ^ 1);
        PIN_TOTALS;
        uint previous = 0;
        _Pragma("unroll 1") for (index_t chunk = 1; chunk < chunks; ++chunk) {
            await_phase(FULL(cursor.stage), cursor.lap);
            START_CHUNK
            AWAIT_PRODUCTS_BUT(1);
            if (chunk > 1 && lane == 0) arrive_at(EMPTY(previous));
            previous = cursor.stage;
            cursor = after(cursor);
        }
        // No branch may lie between the last products and the wait for them. NVIDIA's assembler
        // (CUDA 13.0) would then move some readers of the sums above the wait.
        await_phase(FULL(cursor.stage), cursor.lap);
        if (TURNS && lane == 0) arrive_at(TURN(1 - role));
        START_CHUNK
        AWAIT_PRODUCTS_BUT(0);
        PIN_TOTALS;
        if (lane == 0) {
            if (chunks > 1) arrive_at(EMPTY(previous));
            arrive_at(EMPTY(cursor.stage));
        }
        cursor = after(cursor);

        UNROLLED(done, SPANS) {
            FETCH_SPANS(done ? READY(done - 1) : SPANS, READY(done))
            OPEN_SPAN(done)
            uint results[OWN_ROWS][WORDS(dst)];
            UNROLLED(row, OWN_ROWS) {
                FOR_TERMS(PICK)
                PACKED(dst_t, RUN_FILTERS) run;
                UNROLLED(j, RUN_FILTERS) {
                    const total_t total = TOTAL(row, span, j);
                    const bool is_first = PART_DEPTH >= DEPTH || mine.part == 0;
                    run.elements[j] = finish(params, is_first ? CORRECTED(WITH_BIAS(total, j), j) : total OPERANDS(j));
                }
                UNROLLED(w, WORDS(dst)) results[row][w] = run.words[w];
            }
#define FOR_REAL_ROWS UNROLLED(row, OWN_ROWS) if (PIXELS % TILE_PIXELS == 0 || PIXEL_OF(row) < PIXELS)
#define RUN_OF(row) (dst + (PLACE_OF(row) * PITCH + filter))
            if (IS_WHOLE(dst, PITCH)) {
                FOR_REAL_ROWS STORE_WORDS(RUN_OF(row), results[row], WORDS(dst));
            } else if (count > 0) {
                FOR_REAL_ROWS FOR_BYTES(results[row], WORDS(dst),
                    if (n / (int)sizeof(dst_t) < count) ((__global uchar *)RUN_OF(row))[n] = byte)
            }
        }
    }
#ifdef IS_LINK
    // The next step of the chain has other uses for the barriers' memory.
    barrier(CLK_LOCAL_MEM_FENCE);
    if (me < 2 * STAGES + 2) asm volatile("mbarrier.inval.shared.b64 [%0];" :: "r"(FULL(me)) : "memory");
#endif
}
