// Arithmetic on wide_float. That is double where the device has it. Elsewhere it is a ulong with
// the same bits, and integer arithmetic gives the correctly rounded results of IEEE 754.

#if HAS_DOUBLE
#define as_wide_float as_double
#define wide_add(a, b) ((a) + (b))
#define wide_subtract(a, b) ((a) - (b))
#define wide_multiply(a, b) ((a) * (b))
#define wide_divide(a, b) ((a) / (b))
#define float_to_wide(x) ((double)(x))
#define long_to_wide(x) ((double)(x))
#define wide_to_float(x) ((float)(x))

// Rounds to an odd float first, so that the second rounding does no harm. Drivers differ in
// whether vstore_half rounds a double once or twice.
static inline ushort wide_to_half(double x) {
    const float nearest = (float)x;
    const int truncated = as_int(nearest) - (fabs((double)nearest) > fabs(x));
    return to_half(as_float(truncated | ((double)nearest != x)));
}
#endif

// The soft_ functions also serve division.cl.
#if !HAS_DOUBLE || !HAS_EXACT_DIVISION
#define SIGN_BIT 0x8000000000000000UL
#define SOFT_INFINITY 0x7FF0000000000000UL
#define SOFT_NAN 0x7FF8000000000000UL
#define SOFT_ONE 0x3FF0000000000000UL
#define MAGNITUDE(x) ((x) & ~SIGN_BIT)
// A format is the width of its fraction and the bias of its exponent.
#define BINARY64 52, 1023
#define BINARY32 23, 127
#define BINARY16 10, 15

// The number significand * 2^exponent.
typedef struct { ulong significand; int exponent; } Unpacked;

// The leading bit of the significand is put just above the fraction, even for a subnormal number.
static inline Unpacked unpack(ulong magnitude, int width, int bias) {
    const int biased = max((int)(magnitude >> width), 1);
    const ulong significand = magnitude - ((ulong)(biased - 1) << width);
    const int shift = (int)clz(significand) - (63 - width);
    const Unpacked parts = {significand << shift, biased - bias - width - shift};
    return parts;
}

// The lowest bit of the result is sticky: it is set if any bit was lost, which rounding must know.
static inline ulong shift_sticky(ulong x, int count) {
    return count > 63 ? x != 0 : x >> count | (x >> count << count != x);
}

// The magnitude nearest to significand * 2^exponent, ties to even. The top bit must be clear.
static inline ulong round_to(ulong significand, int exponent, int width, int bias) {
    const int shift = (int)clz(significand) - 1, biased = exponent - shift + 62 + bias;
    if (significand == 0) return 0;
    if (biased > 2 * bias) return (ulong)(2 * bias + 1) << width;
    const ulong bits = shift_sticky(significand << shift, max(1 - biased, 0));
    const int spare = 62 - width;
    const ulong rounded = (bits + (1UL << (spare - 1)) - 1 + (bits >> spare & 1)) >> spare;
    // The leading bit adds one to the exponent, and so does a carry out of the fraction.
    return ((ulong)max(biased - 1, 0) << width) + rounded;
}

static inline ulong reformat(ulong magnitude, int width, int bias, int new_width, int new_bias) {
    const ulong infinity = (ulong)(2 * bias + 1) << width;
    if (magnitude >= infinity)
        return (ulong)(4 * new_bias + 2 + (magnitude > infinity)) << (new_width - 1);
    const Unpacked x = unpack(magnitude, width, bias);
    return round_to(x.significand, x.exponent, new_width, new_bias);
}

static inline ulong float_to_soft(float x) {
    const ulong bits = as_uint(x);
    return bits >> 31 << 63 | reformat(bits & 0x7FFFFFFF, BINARY32, BINARY64);
}

static inline float soft_to_float(ulong x) {
    return as_float((uint)(x >> 63 << 31 | reformat(MAGNITUDE(x), BINARY64, BINARY32)));
}

static inline bool is_nan(ulong x) { return MAGNITUDE(x) > SOFT_INFINITY; }
static inline bool is_special(ulong x) { return MAGNITUDE(x) - 1 >= SOFT_INFINITY - 1; }

// A float that acts as x does in a product or a quotient with a zero, an infinity or a NaN.
static inline float stand_in(ulong x) {
    return soft_to_float(is_special(x) ? x : (x & SIGN_BIT) | SOFT_ONE);
}

// Long division in digits of 19 bits, which even an inexact float division finds to within one.
// The remainder is exact: its terms wrap, but it is small.
static ulong soft_divide(ulong a, ulong b) {
    if (is_special(a) || is_special(b)) return float_to_soft(stand_in(a) / stand_in(b));
    const Unpacked x = unpack(MAGNITUDE(a), BINARY64), y = unpack(MAGNITUDE(b), BINARY64);
    const float reciprocal = DEVICE_DIVIDE(0x1p19f, (float)y.significand);
    ulong quotient = 0, rest = x.significand;
    for (int n = 0; n < 3; ++n) {
        const ulong digit = (long)rint((float)(long)rest * reciprocal);
        quotient = (quotient << 19) + digit;
        rest = (rest << 19) - digit * y.significand;
    }
    quotient = (quotient - ((long)rest < 0)) | (rest != 0);
    return ((a ^ b) & SIGN_BIT) | round_to(quotient, x.exponent - y.exponent - 57, BINARY64);
}

// Each of Newton's steps adds ten bits to the root, from an exact remainder as above.
static ulong soft_sqrt(ulong a) {
    if (is_special(a) || a & SIGN_BIT) return a > SIGN_BIT ? SOFT_NAN : a;
    const Unpacked x = unpack(a, BINARY64);
    const int odd = x.exponent & 1;
    ulong square = x.significand << odd, root = (ulong)DEVICE_SQRT((float)square);
    for (int n = 0; n < 3; ++n) {
        const float rest = (float)(long)(square - root * root);
        root = (root << 10) + (long)rint(DEVICE_DIVIDE(512 * rest, (float)root));
        square <<= 20;
    }
    const long rest = square - root * root;
    return round_to((root - (rest < 0)) | (rest != 0), (x.exponent - odd) / 2 - 30, BINARY64);
}
#endif

#if !HAS_DOUBLE
#define as_wide_float as_ulong
#define wide_subtract(a, b) wide_add(a, (b) ^ SIGN_BIT)
#define wide_divide soft_divide
#define float_to_wide float_to_soft
#define wide_to_float soft_to_float

static ulong wide_add(ulong a, ulong b) {
    const ulong large = MAGNITUDE(a) < MAGNITUDE(b) ? b : a, small = a ^ b ^ large;
    if (MAGNITUDE(large) >= SOFT_INFINITY) return (a ^ b) == SIGN_BIT ? SOFT_NAN : large;
    const Unpacked x = unpack(MAGNITUDE(large), BINARY64), y = unpack(MAGNITUDE(small), BINARY64);
    const ulong term = shift_sticky(y.significand << 9, x.exponent - y.exponent);
    const ulong sum = (x.significand << 9) + ((a ^ b) & SIGN_BIT ? -term : term);
    return ((sum ? large : a & b) & SIGN_BIT) | round_to(sum, x.exponent - 9, BINARY64);
}

static ulong wide_multiply(ulong a, ulong b) {
    if (is_special(a) || is_special(b)) return float_to_soft(stand_in(a) * stand_in(b));
    const Unpacked x = unpack(MAGNITUDE(a), BINARY64), y = unpack(MAGNITUDE(b), BINARY64);
    const ulong left = x.significand << 10, right = y.significand << 11;
    const ulong product = mul_hi(left, right) | (left * right != 0);
    return ((a ^ b) & SIGN_BIT) | round_to(product, x.exponent + y.exponent + 43, BINARY64);
}

// An integer that sorts as x does, and in which -0 equals 0.
static inline long rank_of_wide(ulong x) { return x & SIGN_BIT ? -MAGNITUDE(x) : x; }

static inline bool wide_less(ulong a, ulong b) {
    return !is_nan(a) && !is_nan(b) && rank_of_wide(a) < rank_of_wide(b);
}

static inline bool wide_equal(ulong a, ulong b) {
    return !is_nan(a) && rank_of_wide(a) == rank_of_wide(b);
}

// From 2^52 on there are only whole numbers, so adding that much rounds the fraction away.
static inline ulong wide_rint(ulong x) {
    const ulong whole = 0x4330000000000000UL;
    if (MAGNITUDE(x) >= whole) return x;
    return (x & SIGN_BIT) | wide_subtract(wide_add(MAGNITUDE(x), whole), whole);
}

static inline ulong wide_floor(ulong x) {
    const ulong nearest = wide_rint(x);
    return wide_less(x, nearest) ? wide_subtract(nearest, SOFT_ONE) : nearest;
}

static inline ulong ulong_to_wide(ulong x) {
    return round_to(shift_sticky(x, x >> 63), x >> 63, BINARY64);
}

static inline ulong long_to_wide(long x) {
    return x < 0 ? SIGN_BIT | ulong_to_wide(-(ulong)x) : ulong_to_wide(x);
}

// Rounds toward zero. The bits of the result suit every integer type that has room for it.
static inline ulong wide_to_integer(ulong a) {
    const Unpacked x = unpack(MAGNITUDE(a), BINARY64);
    const ulong whole =
        x.exponent < 0 ? x.significand >> min(-x.exponent, 63) : x.significand << x.exponent;
    return a & SIGN_BIT ? -whole : whole;
}

static inline ushort wide_to_half(ulong x) {
    return x >> 63 << 15 | reformat(MAGNITUDE(x), BINARY64, BINARY16);
}
#endif
