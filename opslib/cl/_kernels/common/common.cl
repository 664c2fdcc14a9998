// What every kernel starts with. The macros that come before it are described in cl/_plan.py.

// Quantized results must not depend on whether a compiler fuses a product with a sum.
#pragma OPENCL FP_CONTRACT OFF
#if HAS_DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define PARAMS __global const struct Params *restrict params
#define INPUT(name) __global const name##_t *name, ulong name##_offset
#define OUTPUT(name) __global name##_t *name, ulong name##_offset
#define OPEN(name) name += name##_offset / sizeof(*name);
// A step in a chain is a plain function, and gets its local memory from there; see cl/_chains.py.
#ifndef KERNEL
#define LOCAL_ARRAY(type, name, count) __local type name[count] __attribute__((aligned(128)))
#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void run(PARAMS, TENSORS)
#endif

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// For values that are never negative. Unsigned division by a constant takes fewer instructions.
#define JOINED(a, b) a##b
#define JOIN(a, b) JOINED(a, b)
#define DIV(a, b) ((index_t)((JOIN(u, index_t))(a) / (JOIN(u, index_t))(b)))
#define MOD(a, b) ((index_t)((JOIN(u, index_t))(a) % (JOIN(u, index_t))(b)))

// Moves the first `count` of `lanes` elements between global memory and a private array: as one
// vector if the address allows. vloadn would always assume the worst alignment.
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
#define STORE_ALIGNED(type, lanes, at, values) do { \
    union { JOIN(type, lanes) vector; type elements[lanes]; } both_; \
    UNROLLED(i_, lanes) both_.elements[i_] = (values)[i_]; \
    *(__global JOIN(type, lanes) *)(at) = both_.vector; \
} while (0)
#define STORE(type, lanes, address, values, count) do { \
    __global type *at_ = (address); \
    if (IS_VECTOR(type, lanes, at_, count)) STORE_ALIGNED(type, lanes, at_, values); \
    else UNROLLED(i_, lanes) if (i_ < (count)) at_[i_] = (values)[i_]; \
} while (0)

// Elements that move as words, two or a multiple of four, and are unpacked only where they are used.
#define PACKED(type, lanes) union { uint words[(lanes) * sizeof(type) / 4]; type elements[lanes]; }
#define LOAD_WORDS(words, count, at) do { \
    if ((count) == 2) LOAD_ALIGNED(uint, 2, words, at); \
    UNROLLED(n_, (count) / 4) LOAD_ALIGNED(uint, 4, (words) + 4 * n_, (__global const uint4 *)(at) + n_); \
} while (0)
#define STORE_WORDS(at, words, count) do { \
    if ((count) == 2) *(__global uint2 *)(at) = (uint2)((words)[0], (words)[1]); \
    UNROLLED(n_, (count) / 4) ((__global uint4 *)(at))[n_] = \
        (uint4)((words)[4 * n_], (words)[4 * n_ + 1], (words)[4 * n_ + 2], (words)[4 * n_ + 3]); \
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
// `spacing` apart. Every member gets the result. The whole work-group must reach this.
#define TEAM_FOLD(value, shared, member, team, spacing, COMBINE) \
    FENCED_TEAM_FOLD(value, shared, member, team, spacing, COMBINE, 0)
// A barrier orders only the kinds of memory that it names, so `fence` can name another.
#define FENCED_TEAM_FOLD TREE_FOLD
#define TREE_FOLD(value, shared, member, team, spacing, COMBINE, fence) do { \
    const int me_ = get_local_id(0); \
    (shared)[me_] = (value); \
    barrier(CLK_LOCAL_MEM_FENCE); \
    for (int half_ = (team) / 2; half_ > 0; half_ /= 2) { \
        if ((member) < half_) \
            (shared)[me_] = COMBINE((shared)[me_], (shared)[me_ + half_ * (spacing)]); \
        barrier(CLK_LOCAL_MEM_FENCE); \
    } \
    (value) = (shared)[me_ - (member) * (spacing)]; \
    barrier(CLK_LOCAL_MEM_FENCE | (fence)); \
} while (0)
#define PLUS(a, b) ((a) + (b))

// A compiler may assume that a half pointer never points to a ushort, and drop or move the access.
// Bytes may alias any type, so the bits pass through those.
static inline float from_half(ushort bits) {
    const uchar bytes[2] __attribute__((aligned(2))) = {as_uchar2(bits).x, as_uchar2(bits).y};
    return vload_half(0, (const half *)bytes);
}

static inline ushort to_half(float x) {
    uchar bytes[2] __attribute__((aligned(2))) = {0, 0};
    vstore_half_rte(x, 0, (half *)bytes);
    return as_ushort((uchar2)(bytes[0], bytes[1]));
}

static inline ushort to_bfloat(float x) {
    const uint bits = as_uint(x);
    return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : bits >> 16 & 0x8000 | 0x7FC0;
}

#if !IS_NVIDIA
#define near_divide DEVICE_DIVIDE
#define near_gaussian(square) exp_nonpositive(-0.5f * (square))
#endif

static inline float exp_nonpositive(float x) { return x < -87.33654f ? 0.0f : exp(x); }

static inline ulong integer_power(ulong base, ulong exponent) {
    ulong result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}
