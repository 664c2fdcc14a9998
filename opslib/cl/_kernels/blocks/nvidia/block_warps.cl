// A few rows of 16-bit floats times 4-bit weights, on tensor cores.
//
// A *piece* is 32 codes of a filter, which share a scale, and a *slice* is eight pieces. A warp
// multiplies a slice of a *tile* of eight filters at once. Each four work-items load one filter's:
// its first four pieces as a row of the left side, and the others as the row eight further down.
// Column `n` of the right side has the cells of piece `n`, and zeros where the other pieces meet it.
// So each piece gets a sum of its own, to be scaled in float32.
//
// A TEAM of warps shares the depth of TILES tiles, and each loads STEPS slices before it multiplies.

#define PIECES (DEPTH / 32)
#define GROUP_FILTERS (GROUP / 32 / TEAM * TILES * 8)
#define BLOCK_OF(tile, piece) (filters[tile] * BLOCKS + DIV(min(piece, PIECES - 1), BLOCK / 32))
#define FOR_HALVES UNROLLED(tile, TILES) UNROLLED(h, 2)

// Weights are streamed, so that the caches keep the row and the scales.
#define LOAD_ONCE(words, at) asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];" \
    : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"((ulong)(at)))

// Codes `n` and `n + 4` of a word, less the zero point. Under the exponent of POWER(n) a code reads
// as that power plus itself. A float16 has room for two codes, which saves every other shift.
#define SHIFT(n) (IS_FLOAT16 ? (n) / 2 * 8 : (n) * 4)
#define POWER(n) (IS_FLOAT16 ? (n) % 2 ? 64.0f : 1024.0f : 128.0f)
static inline uint centered(uint word, int n, float zero_point) {
    const uint mask = 0x000F000F << (4 * n - SHIFT(n)), power = pair_of(POWER(n), POWER(n));
    const float excess = -POWER(n) - zero_point;
    asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(word) : "r"(word >> SHIFT(n)), "r"(mask), "r"(power));
    asm("fma.rn." HALF_TYPE "x2 %0, %0, %1, %2;" : "+r"(word) : "r"(pair_of(1, 1)), "r"(pair_of(excess, excess)));
    return word;
}

// Cells `n` and `n + 4` of the eight in four words.
static inline uint paired(const uint *cells, int n) {
    uint pair;
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(pair) : "r"(cells[n / 2]), "r"(cells[n / 2 + 2]), "r"(n % 2 ? 0x7632 : 0x5410));
    return pair;
}

KERNEL {
    OPEN_TENSORS
    LOCAL_ARRAY(float, shared, TEAM * GROUP_FILTERS);
    const uint me = get_local_id(0);
    const int quad = me % 32 / 4, own = me % 4, member = me / 32 % TEAM, left = me / 32 / TEAM * TILES * 8 + quad;
    const index_t row = MOD(get_group_id(0), ROWS), first_filter = DIV(get_group_id(0), ROWS) * GROUP_FILTERS;
    src += row * SRC_PITCH;
    index_t filters[TILES];
    UNROLLED(tile, TILES) filters[tile] = min(first_filter + left + 8 * tile, FILTERS - 1);

    float sums[TILES] = {0};
    if (((size_t)weights | (size_t)src) % 16 == 0) {
        _Pragma("unroll 1") for (index_t done = 0; done < PIECES; done += STEPS * TEAM * 8) {
#define FIRST_PIECE_OF(step) (done + ((step) * TEAM + member) * 8)
#define EXISTS(piece) (PIECES % (STEPS * TEAM * 8) == 0 || (piece) < PIECES)
            uint words[STEPS][TILES][2][4];
            scales_t own_scales[STEPS][TILES][2];
            float own_zero_points[STEPS][TILES][2];
            UNROLLED(step, STEPS) FOR_HALVES {
                const index_t piece = FIRST_PIECE_OF(step) + 4 * h + own;
                LOAD_ONCE(words[step][tile][h],
                    weights + (filters[tile] * ROW_BYTES + (EXISTS(piece) ? piece : 0) * 16));
                own_zero_points[step][tile][h] = ZERO_POINT(BLOCK_OF(tile, piece));
                own_scales[step][tile][h] = scales[BLOCK_OF(tile, FIRST_PIECE_OF(step) + 2 * own + h)];
            }
            UNROLLED(step, STEPS) {
                const index_t first = FIRST_PIECE_OF(step);
                uint cells[16] = {0};
                if (own == quad % 4 && EXISTS(first + quad)) LOAD_WORDS(cells, 16, src + (first + quad) * 32);
                float found[TILES][4] = {0};
                UNROLLED(w, 4) UNROLLED(two, 2) {
                    const uint b[2] = {paired(cells + 4 * w, 2 * two), paired(cells + 4 * w, 2 * two + 1)};
                    UNROLLED(tile, TILES) {
                        uint a[4];
                        UNROLLED(n, 4) a[n] =
                            centered(words[step][tile][n % 2][w], 2 * two + n / 2, own_zero_points[step][tile][n % 2]);
                        MULTIPLY_MATRICES(found[tile], found[tile] + 2, a, b);
                    }
                }
                FOR_HALVES if (EXISTS(first + 2 * own + h)) {
                    const float sum = own < 2 ? found[tile][h] : found[tile][2 + h];
                    sums[tile] = fma(sum, widen_scales(params, own_scales[step][tile][h]), sums[tile]);
                }
            }
        }
    } else {
        _Pragma("unroll 1") for (index_t k = member * 4 + own; k < DEPTH; k += TEAM * 4) UNROLLED(tile, TILES) {
            const index_t block = BLOCK_OF(tile, k / 32);
            const float code = CODE(weights + filters[tile] * ROW_BYTES, k) - ZERO_POINT(block);
            sums[tile] = fma(widen_src(params, src[k]), code * widen_scales(params, scales[block]), sums[tile]);
        }
    }

    UNROLLED(tile, TILES) {
        UNROLLED(n, 2) sums[tile] += of_neighbour(sums[tile], 1 << n);
        if (own == 0) shared[member * GROUP_FILTERS + left + 8 * tile] = sums[tile];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const index_t filter = first_filter + me * RUN_FILTERS, count = FILTERS - filter;
    if (me * RUN_FILTERS >= GROUP_FILTERS || count <= 0) return;
    OPEN_EPILOGUE
    float totals[RUN_FILTERS];
    UNROLLED(j, RUN_FILTERS) {
        totals[j] = FIRST_TOTAL(min(filter + j, FILTERS - 1));
        UNROLLED(n, TEAM) totals[j] += shared[n * GROUP_FILTERS + me * RUN_FILTERS + j];
    }
    FINISH(totals, row);
}
