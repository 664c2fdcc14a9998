// Correctly rounded float division and square root. OpenCL lets a device's own be off by 2.5 and
// 3 ulp, which is enough to change a floor, a comparison or a quantized tie that follows.

#if HAS_EXACT_DIVISION
#define exact_divide(a, b) DEVICE_DIVIDE(a, b)
#define exact_sqrt(x) DEVICE_SQRT(x)
#else
// Between these bounds no remainder is subnormal, so none is flushed to zero.
static inline bool is_moderate(float x) { return fabs(x) > 0x1p-40f && fabs(x) < 0x1p40f; }

static inline float gap_below(float x) { return fabs(x) - as_float(as_int(fabs(x)) - 1); }

// Rounding to float64 and then to float gives the same quotients and roots as rounding once.
__attribute__((noinline)) static float slow_divide(float a, float b) {
    return soft_to_float(soft_divide(float_to_soft(a), float_to_soft(b)));
}

__attribute__((noinline)) static float slow_sqrt(float x) {
    return soft_to_float(soft_sqrt(float_to_soft(x)));
}

// Both functions correct the device's result by its remainder, which fma gives exactly. A second
// remainder nearly always proves that no other float is nearer. If not, the slow path runs.
static inline float exact_divide(float a, float b) {
    const float reciprocal = DEVICE_DIVIDE(1.0f, b), guess = a * reciprocal;
    const float quotient = fma(fma(-guess, b, a), reciprocal, guess);
    const bool is_nearest = 2 * fabs(fma(-quotient, b, a)) < fabs(b) * gap_below(quotient);
    if (is_moderate(b) && as_uint(a) << 1 == 0) return guess;
    return is_moderate(a) && is_moderate(b) && is_nearest ? quotient : slow_divide(a, b);
}

static inline float exact_sqrt(float x) {
    const float guess = DEVICE_SQRT(x);
    const float root = fma(fma(-guess, guess, x), DEVICE_DIVIDE(0.5f, guess), guess);
    const bool is_nearest = fabs(fma(-root, root, x)) < 0.9999f * root * gap_below(root);
    return is_moderate(x) && is_nearest ? root : slow_sqrt(x);
}
#endif
