// Matrices in local memory as tensor cores read them: rows of 128 bytes, in which the 16-byte
// pieces are swizzled by the row's number. Such a matrix starts at a multiple of 1024 bytes.
// Addresses in local memory are plain numbers.

#define LINE_BYTES 128
#define SWIZZLED(row, byte) ((row) * LINE_BYTES + ((byte) ^ (row) % 8 * 16))
#define MATRIX_ALIGNMENT 1024
#define FIRST_MATRIX(array) (((uint)(size_t)(array) + MATRIX_ALIGNMENT - 1) & -MATRIX_ALIGNMENT)

// A call would put the arrays of registers that it is given into memory.
#define INLINED static inline __attribute__((always_inline))

// Starts to copy 16 aligned bytes, or zeros without touching `from`.
#define START_PIECE(to, from, is_real) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" \
    :: "r"(to), "l"((ulong)(from)), "r"((is_real) ? 16 : 0) : "memory")

// The same at once, for any address, and with a byte to fill in.
INLINED void copy_piece(uint to, __global const uchar *from, bool is_real, uint filling) {
    _Pragma("unroll 1") for (int n = 0; n < 16; ++n) {
        const uint byte = is_real ? from[n] : filling;
        asm volatile("st.shared.u8 [%0], %1;" :: "r"(to + n), "r"(byte) : "memory");
    }
}
