// Inline PTX for the products that one warp makes on tensor cores, from compute capability 8.0 on.

// Four matrices of 8 rows of 16 bytes. Each work-item of a warp names one row in local memory.
#define LOAD_MATRICES(manner, words, row) asm volatile( \
    "ldmatrix.sync.aligned.m8n8.x4" manner ".shared.b16 {%0, %1, %2, %3}, [%4];" \
    : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory")

// The kind of register that a sum takes.
#if IS_FLOAT
#define SUM "+f"
#else
#define SUM "+r"
#endif

// Adds 16 rows by 8 columns, over 32 bytes of depth, to a warp's sums. A work-item has columns
// `lane % 4 * 2` and the next: `upper` in row `lane / 4`, and `lower` eight rows further down.
#define MULTIPLY_MATRICES(upper, lower, a, b) \
    asm("mma.sync.aligned." MMA_TYPES " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : SUM((upper)[0]), SUM((upper)[1]), SUM((lower)[0]), SUM((lower)[1]) \
        : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"((b)[0]), "r"((b)[1]))

#ifdef HALF_TYPE
static inline uint pair_of(float first, float second) {
    uint pair;
    asm("cvt.rn." HALF_TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}
#endif
