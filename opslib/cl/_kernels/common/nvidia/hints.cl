// What every kernel gets on NVIDIA's GPUs in place of the plain forms in `common.cl`.

typedef uint __attribute__((may_alias)) any_word;

static inline uint from_lane(uint word, int lane) {
    asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, -1;" : "+r"(word) : "r"(lane));
    return word;
}

static inline float of_neighbour(float x, int distance) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(x) : "r"(distance));
    return x;
}

// Adjacent members of a team fold within their warps by shuffles, which take no barrier.
#define SHUFFLE(value, source, statement) { \
    __typeof__(value) other = (value); \
    if (sizeof(other) < 4) \
        UNROLLED(n_, sizeof(other)) ((uchar *)&other)[n_] = from_lane(((uchar *)&other)[n_], source); \
    UNROLLED(n_, sizeof(other) / 4) ((any_word *)&other)[n_] = from_lane(((any_word *)&other)[n_], source); \
    statement; \
}
#define WARP_FOLD(value, count, COMBINE) do { \
    const int lane_ = get_local_id(0) % 32, lanes_ = (count); \
    UNROLLED(step_, 5) if (16 >> step_ < lanes_) \
        SHUFFLE(value, lane_ ^ 16 >> step_, (value) = COMBINE((value), other)) \
    SHUFFLE(value, lane_ & -lanes_, (value) = other) \
} while (0)

#undef FENCED_TEAM_FOLD
#define FENCED_TEAM_FOLD(value, shared, member, team, spacing, COMBINE, fence) do { \
    if ((spacing) != 1) { \
        TREE_FOLD(value, shared, member, team, spacing, COMBINE, fence); \
        break; \
    } \
    WARP_FOLD(value, min((int)(team), 32), COMBINE); \
    if ((team) > 32) { \
        const int own_ = get_local_id(0), warps_ = (team) / 32; \
        if (own_ % 32 == 0) (shared)[own_ / 32] = (value); \
        barrier(CLK_LOCAL_MEM_FENCE); \
        (value) = (shared)[(own_ / 32 & -warps_) + (own_ & warps_ - 1)]; \
        WARP_FOLD(value, warps_, COMBINE); \
    } \
    if ((team) > 32 || (fence)) barrier(CLK_LOCAL_MEM_FENCE | (fence)); \
} while (0)

// Even native_divide spends three instructions on subnormal divisors.
static inline float near_divide(float a, float b) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
    return a * b;
}

// Results below 2^-126 are zero.
static inline float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#define near_gaussian(square) power_of_two(-0.5f * M_LOG2E_F * (square))
