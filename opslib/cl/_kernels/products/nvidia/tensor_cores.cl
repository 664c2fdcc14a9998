// The implicit GEMM on tensor cores. Both operands pass through local memory as they are stored,
// in chunks of the depth, with up to STAGES - 1 chunks on their way while one is multiplied.
//
// A warp owns WARP_PIXELS x WARP_FILTERS sums. Its filters are staged in an order that leaves each
// work-item with neighbouring ones, so results go straight to global memory in whole vectors.

#define PIECE ((int)(PIECE_BYTES / sizeof(src_t)))
#define CHUNK ((int)(CHUNK_BYTES / sizeof(src_t)))
#define PIECES (CHUNK_BYTES / PIECE_BYTES)
#define ROUND_ROWS (GROUP / PIECES)
#define PIXEL_ROUNDS CEIL_DIV(TILE_PIXELS, ROUND_ROWS)
#define FILTER_ROUNDS CEIL_DIV(TILE_FILTERS, ROUND_ROWS)
#define STAGE_BYTES ((TILE_PIXELS + TILE_FILTERS) * CHUNK_BYTES)
#define DEPTH (TAPS_DOWN * TAPS_ACROSS * GROUP_CHANNELS)

// Swizzles the 16-byte units of a row, so that those of eight rows lie in different banks.
static inline int place_of(int row, int byte) {
    return row * CHUNK_BYTES + (byte ^ row * CHUNK_BYTES / 128 % (CHUNK_BYTES / 16) * 16);
}

static inline int filter_staged_in(int row) {
    const int within = row % WARP_FILTERS;
    return row - within + within % 8 / 2 * RUN_FILTERS + within / 8 * 2 + within % 2;
}

#define LOAD_OPERAND(words, row) { \
    LOAD_MATRICES("", words, (uint)(size_t)(row)); \
    UNROLLED(n, 4) ROUND(words[n]); \
}
#if IS_TF32
#define ROUND(x) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x) : "f"(as_float(x)))
#else
#define ROUND(x)
#endif

// A synchronous START_COPY, for tensors that are not aligned to PIECE_BYTES.
#define COPY_UNALIGNED(route, to, from, is_real, filling) \
    _Pragma("unroll 1") for (int i = 0; i < PIECE; ++i) \
        ((__local src_t *)(to))[i] = (is_real) ? (from)[i] : (src_t)(filling)

KERNEL {
    OPEN_TENSORS
    LOCAL_ARRAY(uchar, stages, BUFFERS * STAGE_BYTES);

    const Share mine = share_of(params, get_group_id(0), TILE_PIXELS, TILE_FILTERS);
    const index_t first_filter = mine.first_filter, first_pixel = mine.first_pixel;
    const index_t group = mine.group, matrix = mine.matrix, part = mine.part;
    index_t set = 0;
    FOR_AXES(matrix, RANK, SIZE, (src += at * SRC_STRIDE(d), set += at * SET_STRIDE(d)));
    src += group * GROUP_CHANNELS;
    weights += (set * FILTERS + group * GROUP_FILTERS) * DEPTH;

    const int me = get_local_id(0), piece = me % PIECES, first_row = me / PIECES;
    Window windows[PIXEL_ROUNDS];
    UNROLLED(r, PIXEL_ROUNDS)
        windows[r] = window_of(params, min(first_pixel + r * ROUND_ROWS + first_row, PIXELS - 1));
    const bool is_aligned = ((size_t)src | (size_t)weights) % PIECE_BYTES == 0;
    const index_t first_step = part * PART_DEPTH;
    const index_t chunks = CEIL_DIV(min(DEPTH - first_step, PART_DEPTH), CHUNK);

// Copies a chunk to local memory, or only the `share`-th of `shares` slices of it.
#define COPY_PIECES(COPY, chunk, buffer, share, shares) { \
    __local uchar *stage = stages + (buffer) * STAGE_BYTES; \
    const index_t k = first_step + (chunk) * CHUNK + piece * PIECE; \
    const bool is_real = DEPTH % CHUNK == 0 ? true : k < DEPTH; \
    const bool is_due = is_aligned & (chunk) < chunks; \
    const Tap tap = tap_of(params, k); \
    UNROLLED(r, PIXEL_ROUNDS) if (r % (shares) == (share)) { \
        const int row = r * ROUND_ROWS + first_row; \
        const bool exists = PIXELS % TILE_PIXELS == 0 || first_pixel + row < PIXELS; \
        const bool inside = is_real & exists & is_inside(params, windows[r], tap); \
        __local uchar *to = stage + place_of(row, piece * PIECE_BYTES); \
        if (TILE_PIXELS % ROUND_ROWS == 0 || row < TILE_PIXELS) { \
            COPY(PAST_L1, to, src + (windows[r].start + tap.offset), inside, PADDING); \
        } \
    } \
    UNROLLED(r, FILTER_ROUNDS) if ((r + PIXEL_ROUNDS) % (shares) == (share)) { \
        const int row = r * ROUND_ROWS + first_row; \
        const index_t filter = first_filter + filter_staged_in(row); \
        const bool exists = GROUP_FILTERS % TILE_FILTERS == 0 || filter < GROUP_FILTERS; \
        __local uchar *to = stage + place_of(TILE_PIXELS + row, piece * PIECE_BYTES); \
        if (TILE_FILTERS % ROUND_ROWS == 0 || row < TILE_FILTERS) { \
            COPY(WEIGHTS_ROUTE, to, weights + (filter * DEPTH + k), is_real & exists, 0); \
        } \
    } \
}
#define START_CHUNK(chunk, buffer, is_left_for_later) if ((chunk) < chunks) { \
    if (!is_aligned) COPY_PIECES(COPY_UNALIGNED, chunk, buffer, 0, 1) \
    else if (!(is_left_for_later)) COPY_PIECES(START_COPY, chunk, buffer, 0, 1) \
}

    UNROLLED(n, STAGES - 1) {
        START_CHUNK(n, n, false)
        END_BATCH_OF_COPIES;
    }

    const int lane = me % 32, warp = me / 32;
    const int top = warp / (TILE_FILTERS / WARP_FILTERS) * WARP_PIXELS;
    const int left = warp % (TILE_FILTERS / WARP_FILTERS) * WARP_FILTERS;
    const index_t within = first_filter + left + lane % 4 * RUN_FILTERS;
    const index_t filter = group * GROUP_FILTERS + within, remaining = GROUP_FILTERS - within;
    total_t totals[WARP_PIXELS / 8][RUN_FILTERS];
    UNROLLED(j, RUN_FILTERS) {
        const index_t own = min(filter + j, FILTERS - 1);
        total_t first = FIRST_TOTAL(own);
#ifdef HAS_zero_point_sums
        first = MULTIPLY_ADD(1, zero_point_sums[set * FILTERS + own], first);
#endif
        UNROLLED(i, WARP_PIXELS / 8) totals[i][j] = part ? 0 : first;
    }

    int buffer = 0, spare = STAGES - 1;
    _Pragma("unroll 1") for (index_t chunk = 0; chunk < chunks; ++chunk) {
        AWAIT_ALL_BUT(LATER_STAGES);
        barrier(CLK_LOCAL_MEM_FENCE);
        START_CHUNK(chunk + STAGES - 1, spare, INTERLEAVES)
        __local const uchar *ready = stages + buffer * STAGE_BYTES;
        UNROLLED(step, CHUNK_BYTES / 32) {
            uint a[WARP_PIXELS / 16][4], b[WARP_FILTERS / 16][4];
            UNROLLED(i, WARP_PIXELS / 16) {
                const int row = top + i * 16 + lane % 16;
                LOAD_OPERAND(a[i], ready + place_of(row, step * 32 + lane / 16 * 16))
            }
            UNROLLED(j, WARP_FILTERS / 16) {
                const int row = TILE_PIXELS + left + j * 16 + lane / 16 * 8 + lane % 8;
                LOAD_OPERAND(b[j], ready + place_of(row, step * 32 + lane / 8 % 2 * 16))
            }
            // With no second work-group to fill the gaps, copies are started between the products.
            if (INTERLEAVES) COPY_PIECES(START_COPY, chunk + STAGES - 1, spare, step, CHUNK_BYTES / 32)
            UNROLLED(i, WARP_PIXELS / 16) UNROLLED(j, WARP_FILTERS / 8)
                MULTIPLY_MATRICES(totals[2 * i] + 2 * j, totals[2 * i + 1] + 2 * j, a[i], b[j / 2] + j % 2 * 2);
        }
        END_BATCH_OF_COPIES;
        spare = buffer;
        buffer = buffer == STAGES - 1 ? 0 : buffer + 1;
    }

    if (remaining <= 0) return;
    const int count = GROUP_FILTERS % RUN_FILTERS ? min(remaining, (index_t)RUN_FILTERS) : RUN_FILTERS;
    OPEN_EPILOGUE
    UNROLLED(i, WARP_PIXELS / 8) {
        const index_t pixel = first_pixel + top + i * 8 + lane / 4;
        if (pixel < PIXELS) FINISH(totals[i], (part * MATRICES + matrix) * PIXELS + pixel);
    }
}
