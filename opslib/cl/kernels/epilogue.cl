// What the dense and the depthwise convolution do before and after their sums.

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

#define FINISHED(total, pixel, filter) finish(params, total OPERANDS(pixel, filter))
