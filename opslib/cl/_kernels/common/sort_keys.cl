// Keys that pack a rank and a position, so that one comparison orders by both.

// A key that is larger for a higher rank, and among equal ranks for a lower position. No key is 0.
static inline ulong ranked_key(int rank, index_t position) {
    return upsample((uint)rank ^ 0x80000000u, ~(uint)position);
}

// Adding zero makes -0 equal to 0.
static inline ulong key_of(float score, index_t position) {
    const int bits = as_int(score + 0.0f);
    return ranked_key(bits < 0 ? bits ^ 0x7FFFFFFF : bits, position);
}

static inline index_t position_in(ulong key) { return ~(uint)key; }
