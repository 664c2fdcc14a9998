#ifndef OPSLIB_ABI_1
#define OPSLIB_ABI_1

#include <stddef.h>
#include <stdint.h>

enum { OPSLIB_OK, OPSLIB_BAD_WINDOW, OPSLIB_BAD_CONSTANTS, OPSLIB_NO_PERMISSION };

typedef void (*opslib_task)(void *argument, int64_t index);

/* A host's threads. parallel_for calls task(argument, index) once for each index below count, in
   any order and on any threads, and returns when all of those calls have returned. */
typedef struct {
    void (*parallel_for)(void *state, opslib_task task, void *argument, int64_t count);
    void *state;
} opslib_pool;

/* Runs the units from begin up to end, on the calling thread if pool is NULL. It allocates nothing.
   tensors has a pointer for each slot. Concurrent calls need a workspace each. */
typedef int (*opslib_entry)(
    const void *context, void *const *tensors, void *workspace,
    int64_t begin, int64_t end, const opslib_pool *pool);

/* A tensor, with its Dims at their largest. It is dense and in C order, unless NAME_layout gives
   other strides, whose gaps nbytes does not count.
   The scale is 0 unless it has one quantization for all channels. */
typedef struct {
    const char *name, *dtype;
    int is_output;
    size_t nbytes;
    int rank;
    int64_t shape[16];
    float scale;
    int32_t zero_point;
} opslib_slot;

#endif

/* These stand outside the guard, which a header from another release may have set. */
#define OPSLIB_UNSUPPORTED_CPU 4
#define OPSLIB_OUT_OF_RANGE 5
#define OPSLIB_BAD_SIZES 6
#define OPSLIB_KERNEL_FAILED 7

#ifndef OPSLIB_DIMS_1
#define OPSLIB_DIMS_1

/* A size that varies. After the slots' pointers, tensors has one to an int64_t for each of them. */
typedef struct {
    const char *name;
    int64_t min, max;
} opslib_dim;

static inline int64_t opslib_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t opslib_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t opslib_floor_div(int64_t a, int64_t b) {
    b = opslib_max(b, 1);
    return (a < 0 ? a - b + 1 : a) / b;
}

#endif

#ifndef OPSLIB_STATES_1
#define OPSLIB_STATES_1

/* What a model keeps between runs. Copy first into a buffer of nbytes, and give that one buffer
   for both slots in every run. */
typedef struct {
    int input, output;
    size_t nbytes;
    const void *first;
} opslib_state;

#endif

#ifndef OPSLIB_PAIRS_1
#define OPSLIB_PAIRS_1

/* Two slots that may be given the very same bytes. No other output may overlap any tensor. */
typedef struct {
    int input, output;
} opslib_pair;

#endif
