// Turns a mean and a sum of squared deviations into the coefficients that standardize elements.

// The mean is pivot + offset.
typedef struct { wide_float pivot, offset, squares; } Moments;

// An element x becomes (x * unit + origin) * gain + shift. The unit is a power of two that keeps
// each step within the range of float, and the shift makes up for the rounding of the origin.
typedef struct { float unit, origin, gain, shift; } Coefficients;

#ifdef HAS_unit_of
static inline Coefficients coefficients_of(PARAMS, Moments found, wide_float gain) {
    wide_float mean = wide_add(found.pivot, found.offset);
    const float unit = unit_of(params, mean, gain);
    if (unit != 1) {
        mean = wide_multiply(mean, float_to_wide(unit));
        gain = wide_divide(gain, float_to_wide(unit));
    }
    const float rounded = wide_to_float(mean), narrow = wide_to_float(gain);
    const float excess = wide_to_float(wide_subtract(float_to_wide(rounded), mean));
    const Coefficients result = {unit, -rounded, narrow, CENTER ? excess * narrow : -0.0f};
    return result;
}
#endif

#ifdef HAS_bias
#define BIASED(x, bias, at) ((x) + bias[at])
#else
#define BIASED(x, bias, at) (x)
#endif
