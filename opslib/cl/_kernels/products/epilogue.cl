// What every kind of convolution does before and after its sums.

#if IS_FLOAT
#define MULTIPLY_ADD(a, b, total) fma(a, b, total)
#else
#define MULTIPLY_ADD(a, b, total) (int)((uint)(a) * (uint)(b) + (uint)(total))
#endif

#ifdef HAS_bias
#define FIRST_TOTAL(filter) widen_bias(params, bias[filter])
#else
#define FIRST_TOTAL(filter) 0
#endif

// These two work on RUN_FILTERS neighbouring filters, from `filter` on, of which `count` exist.
// OPEN_EPILOGUE fetches what is the same for all pixels, and FINISH stores the sums of one pixel.
#define FETCH_single(name) const name##_t name##_value = name[0];
#define FETCH_filter(name) \
    name##_t name##_values[RUN_FILTERS]; \
    LOAD(name##_t, RUN_FILTERS, name##_values, name + filter, count);
#define FETCH_element(name) \
    name##_t name##_values[RUN_FILTERS]; \
    LOAD(name##_t, RUN_FILTERS, name##_values, name + (pixel_ * FILTERS + filter), count);

#define FETCH_SHARED_single FETCH_single
#define FETCH_SHARED_filter FETCH_filter
#define FETCH_SHARED_element(name)
#define FETCH_OWN_single(name)
#define FETCH_OWN_filter(name)
#define FETCH_OWN_element FETCH_element

#define OPEN_EPILOGUE FOR_OPERANDS(FETCH_SHARED)
#define FINISH(sums, pixel) do { \
    const index_t pixel_ = (pixel); \
    FOR_OPERANDS(FETCH_OWN) \
    dst_t results_[RUN_FILTERS]; \
    UNROLLED(j_, RUN_FILTERS) results_[j_] = finish(params, (sums)[j_] OPERANDS(j_)); \
    STORE(dst_t, RUN_FILTERS, dst + (pixel_ * PITCH + filter), results_, count); \
} while (0)
