/* Runs what was exported under the name "kernel", with one file of raw elements for each slot:

       cc run_exported.c -IDIR DIR/kernel.o -lm -o run
       ./run DIR/kernel.constants INPUT... OUTPUT... SIZE...

   There is a size for each of the kernel's Dims, in the order of kernel_dims. Leave out the
   constants if they are linked in.
*/

#include <stdio.h>
#include <stdlib.h>

#include "kernel.h"

static void require(int condition, const char *fault, const char *subject) {
    if (condition) return;
    fprintf(stderr, "%s: %s\n", subject, fault);
    exit(1);
}

/* Any alignment will do, but that of a cache line is quickest. */
static void *allocated(size_t size) {
    void *memory = aligned_alloc(64, size / 64 * 64 + 64);
    require(memory != NULL, "out of memory", "run");
    return memory;
}

static void *contents(const char *path, size_t size) {
    void *memory = allocated(size);
    FILE *file = fopen(path, "rb");
    require(file != NULL, "cannot be read", path);
    require(fread(memory, 1, size, file) == size && fgetc(file) == EOF, "has the wrong size", path);
    fclose(file);
    return memory;
}

static int64_t sizes[KERNEL_DIM_COUNT + 1];

/* From the first element to the end of the last, with the gaps of a view. */
static size_t bytes_of(int slot) {
    const opslib_slot own = kernel_slots[slot];
#if KERNEL_HAS_LAYOUT
    int64_t shape[16], strides[16], element = own.nbytes, span = 0;
    kernel_layout(slot, sizes, shape, strides);
    for (int axis = 0; axis < own.rank; ++axis) {
        if (shape[axis] == 0) return 0;
        require(strides[axis] >= 0, "runs backwards, which this program cannot read", own.name);
        element /= own.shape[axis];
        span += (shape[axis] - 1) * strides[axis];
    }
    return span + element;
#else
    return own.nbytes;
#endif
}

int main(int count, char **paths) {
    const char *usage = "needs the constants, a file for each slot and a size for each Dim";
    const int first = KERNEL_CONSTANTS_ARE_LINKED ? 1 : 2;
    require(count == first + KERNEL_SLOT_COUNT + KERNEL_DIM_COUNT, usage, "run");
    char **files = paths + first;
#if KERNEL_DIM_COUNT
    for (int n = 0; n < KERNEL_DIM_COUNT; ++n) {
        const opslib_dim dim = kernel_dims[n];
        sizes[n] = atoll(files[KERNEL_SLOT_COUNT + n]);
        require(dim.min <= sizes[n] && sizes[n] <= dim.max, "is out of range", dim.name);
    }
#endif
    const void *constants = first == 1 ? NULL : contents(paths[1], KERNEL_CONSTANTS_SIZE);
    const int status = kernel_init(constants, KERNEL_CONSTANTS_SIZE);
    require(status != OPSLIB_UNSUPPORTED_CPU, "this CPU lacks the instructions", KERNEL_TARGET);
    require(status != OPSLIB_BAD_CONSTANTS, "is damaged, or belongs to another export", paths[1]);
    require(status == OPSLIB_OK, "the system denies the use of AMX", "run");

    void *tensors[KERNEL_SLOT_COUNT + 1], *workspace = allocated(KERNEL_WORKSPACE_SIZE);
    for (int n = 0; n < KERNEL_SLOT_COUNT; ++n) {
        const opslib_slot slot = kernel_slots[n];
        tensors[n] = slot.is_output ? allocated(bytes_of(n)) : contents(files[n], bytes_of(n));
    }
    tensors[KERNEL_SLOT_COUNT] = sizes;
    const int result = kernel_run(constants, tensors, workspace, 0, KERNEL_UNITS, NULL);
    require(result != OPSLIB_OUT_OF_RANGE, "an index is out of range", "run");
    require(result == OPSLIB_OK, "failed", "run");

    for (int n = 0; n < KERNEL_SLOT_COUNT; ++n) {
        const opslib_slot slot = kernel_slots[n];
        if (!slot.is_output) continue;
        FILE *file = fopen(files[n], "wb");
        const int is_written = file && fwrite(tensors[n], 1, bytes_of(n), file) == bytes_of(n);
        require(is_written && fclose(file) == 0, "cannot be written", files[n]);
        printf("%s: %zu bytes of %s\n", slot.name, bytes_of(n), slot.dtype);
    }
    return 0;
}
