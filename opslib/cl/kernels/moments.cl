// The mean and the squared deviations of a team's elements. They are measured from a pivot that is
// one of them, which leaves double precision little to cancel. Without doubles, a second round
// measures from the mean that the first one found.

#define wide_pair JOIN(wide_float, 2)

// The mean is pivot + offset.
typedef struct { wide_float pivot, offset, squares; } Moments;

static inline wide_pair powers(wide_float distance) {
    return (wide_pair)(distance, distance * distance);
}

// The statements add this member's distances from found.pivot, and their squares, to `sums`.
#define FIND_MOMENTS(found, count, statements) UNROLLED(round_, HAS_DOUBLE ? 1 : 2) { \
    found.pivot += found.offset; \
    wide_pair sums = 0; \
    statements \
    TEAM_FOLD(sums, shared, member, TEAM, SPACING, PLUS); \
    found.offset = CENTER ? sums.x / (count) : 0; \
    found.squares = CENTER ? sums.y - sums.x * found.offset : sums.y; \
}

static inline float rounded_mean(Moments found) { return found.pivot + found.offset; }

// What rounding added to the mean.
static inline float excess(Moments found) {
    return (rounded_mean(found) - found.pivot) - found.offset;
}

#ifdef HAS_scale
#define SCALED(x, at) ((x) * scale[at])
#else
#define SCALED(x, at) (x)
#endif
#ifdef HAS_bias
#define BIASED(x, at) ((x) + bias[at])
#else
#define BIASED(x, at) (x)
#endif
