// What every kernel starts with. The macros that come before it are described in cl/_step.py.

// Quantized results must not depend on whether a compiler fuses a product with a sum.
#pragma OPENCL FP_CONTRACT OFF
#if HAS_DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define PARAMS __global const struct Params *restrict params
#define INPUT(name) __global const name##_t *name, ulong name##_offset
#define OUTPUT(name) __global name##_t *name, ulong name##_offset
#define OPEN(name) name += name##_offset / sizeof(*name);
#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void run(PARAMS, TENSORS)

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// For values that are never negative. Unsigned division by a constant takes fewer instructions.
#define JOINED(a, b) a##b
#define JOIN(a, b) JOINED(a, b)
#define DIV(a, b) ((index_t)((JOIN(u, index_t))(a) / (JOIN(u, index_t))(b)))
#define MOD(a, b) ((index_t)((JOIN(u, index_t))(a) % (JOIN(u, index_t))(b)))

// Moves the first `count` of `lanes` elements between global memory and a private array: as one
// vector if the address allows. Tensors may start anywhere, and vloadn would never dare.
#define IS_VECTOR(type, lanes, at, count) \
    ((count) >= (lanes) && (size_t)(at) % ((lanes) * sizeof(type)) == 0)
#define LOAD_ALIGNED(type, lanes, values, at) do { \
    union { JOIN(type, lanes) vector; type elements[lanes]; } both_; \
    both_.vector = *(__global const JOIN(type, lanes) *)(at); \
    UNROLLED(i_, lanes) (values)[i_] = both_.elements[i_]; \
} while (0)
#define LOAD(type, lanes, values, address, count) do { \
    __global const type *at_ = (address); \
    if (IS_VECTOR(type, lanes, at_, count)) LOAD_ALIGNED(type, lanes, values, at_); \
    else UNROLLED(i_, lanes) (values)[i_] = i_ < (count) ? at_[i_] : 0; \
} while (0)
#define STORE(type, lanes, address, values, count) do { \
    __global type *at_ = (address); \
    if (IS_VECTOR(type, lanes, at_, count)) { \
        union { JOIN(type, lanes) vector; type elements[lanes]; } both_; \
        UNROLLED(i_, lanes) both_.elements[i_] = (values)[i_]; \
        *(__global JOIN(type, lanes) *)at_ = both_.vector; \
    } else { \
        UNROLLED(i_, lanes) if (i_ < (count)) at_[i_] = (values)[i_]; \
    } \
} while (0)

// Runs the statement for each axis of a flat index, with `at` as the position on axis `d`.
// Unrolled for a rank that is data, the padding kernel gave wrong results on NVIDIA's driver 580.
#if IS_SPECIALISED
#define AXES_UNROLLING
#else
#define AXES_UNROLLING _Pragma("unroll 1")
#endif
#define FOR_AXES(index, rank, SIZE_OF, statement) do { \
    index_t rest_ = (index); \
    AXES_UNROLLING for (int d = (rank) - 1; d >= 0; --d) { \
        const index_t at = d ? MOD(rest_, SIZE_OF(d)) : rest_; \
        if (d) rest_ = DIV(rest_, SIZE_OF(d)); \
        statement; \
    } \
} while (0)

// Combines `value` over a team of work-items, a power of two of them, whose local ids are
// `spacing` apart. Every member gets the result. The whole work-group must come here.
#define TEAM_FOLD(value, shared, member, team, spacing, COMBINE) do { \
    const int me_ = get_local_id(0); \
    (shared)[me_] = (value); \
    barrier(CLK_LOCAL_MEM_FENCE); \
    for (int half_ = (team) / 2; half_ > 0; half_ /= 2) { \
        if ((member) < half_) \
            (shared)[me_] = COMBINE((shared)[me_], (shared)[me_ + half_ * (spacing)]); \
        barrier(CLK_LOCAL_MEM_FENCE); \
    } \
    (value) = (shared)[me_ - (member) * (spacing)]; \
    barrier(CLK_LOCAL_MEM_FENCE); \
} while (0)
#define PLUS(a, b) ((a) + (b))

static inline float from_half(ushort bits) { return vload_half(0, (const half *)&bits); }

static inline ushort to_half(float x) {
    // Left unset, PoCL 3.0 has returned 0 from inside a loop with barriers.
    ushort bits = 0;
    vstore_half_rte(x, 0, (half *)&bits);
    return bits;
}

// Rounds to an odd float first, so that the second rounding does no harm. Drivers differ in
// whether vstore_half rounds a double once or twice.
static inline ushort wide_to_half(wide_float x) {
    const float nearest = (float)x;
    const int truncated = as_int(nearest) - (fabs((wide_float)nearest) > fabs(x));
    return to_half(as_float(truncated | ((wide_float)nearest != x)));
}

static inline float exp_nonpositive(float x) { return x < -87.33654f ? 0.0f : exp(x); }

static inline ulong integer_power(ulong base, ulong exponent) {
    ulong result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}
