// Inline PTX for Hopper's warpgroup products. Four warps multiply 64 rows, while they go on.

// The driver's compiler passes this comment on, and `Programs` takes the mark off its binary.
#define HOPPER "//sm_90a "

// `Programs` also moves this directive to the kernel's head, where PTX wants it.
#define AT_MOST_REGISTERS asm volatile("//head .maxnreg " REGISTERS)

// The products read local memory by another path, which must be told of ordinary writes.
#define SHOW_LOCAL_MEMORY asm volatile(HOPPER "fence.proxy.async.shared::cta;" ::: "memory")
#define BEGIN_PRODUCTS asm volatile(HOPPER "wgmma.fence.sync.aligned;" ::: "memory")
#define END_PRODUCTS asm volatile(HOPPER "wgmma.commit_group.sync.aligned;" ::: "memory")
#define AWAIT_PRODUCTS_BUT(batches) \
    asm volatile(HOPPER "wgmma.wait_group.sync.aligned " #batches ";" ::: "memory")
// Keeps the compiler from moving a use of these registers across the macros above.
#define PIN(kind, values, count) UNROLLED(n_, count) asm volatile("" : kind((values)[n_]) :: "memory")

// Describes a swizzled matrix. If it is read transposed, each 64 columns are a slab of their own.
INLINED ulong descriptor_of(uint matrix, uint slab_bytes) {
    const uint eight_lines = 8 * LINE_BYTES, swizzled_by_128 = 1 << 30;
    return as_ulong((uint2)((matrix & 0x3FFFF) / 16 | slab_bytes / 16 << 16, eight_lines / 16 | swizzled_by_128));
}
// The descriptor of the matrix that starts so many bytes later.
#define MOVED(descriptor, bytes) \
    as_ulong((uint2)(as_uint2(descriptor).x + (bytes) / 16, as_uint2(descriptor).y))
