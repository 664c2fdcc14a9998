// Computes a patch again by plain convolution if it fails the guard, which
// _lowering/rules/products/winograd.py explains. A work-group takes one patch.

#define REACH (SIDE + 2)
#define CELLS (REACH * REACH)
// The number of work-items that share the channels of one cell.
#define SHARERS (GROUP > CELLS ? GROUP / CELLS : 1)

KERNEL {
    OPEN_TENSORS
    __local float cell_weights[CELLS * SHARERS];
    // Magnitudes are compared as integer bits, which makes NaN the largest.
    __local int peaks[CELLS * SHARERS], peak, has_failed;
    const int me = get_local_id(0);
    const index_t down = CEIL_DIV(OUTPUTS_DOWN, SIDE), across = CEIL_DIV(OUTPUTS_ACROSS, SIDE);
    const index_t patch = get_group_id(0), row = DIV(patch, across), image = DIV(row, down);
    const index_t top = MOD(row, down) * SIDE, left = MOD(patch, across) * SIDE;
    src += image * HEIGHT * WIDTH * CHANNELS;

    if (me == 0) peak = has_failed = 0;
    for (int item = me; item < CELLS * SHARERS; item += GROUP) {
        const int cell = item / SHARERS;
        const index_t y = top - BEFORE_DOWN + cell / REACH, x = left - BEFORE_ACROSS + cell % REACH;
        const index_t end = y >= 0 && y < HEIGHT && x >= 0 && x < WIDTH ? CHANNELS : 0;
        float total = 0;
        int largest = 0;
        for (index_t channel = item % SHARERS * 4; channel < end; channel += SHARERS * 4) {
            src_t elements[4];
            float factors[4];
            LOAD(src_t, 4, elements, src + ((y * WIDTH + x) * CHANNELS + channel), end - channel);
            LOAD(float, 4, factors, gains + channel, end - channel);
            UNROLLED(i, 4) {
                const float magnitude = fabs(widen_src(params, elements[i]) * factors[i]);
                total += magnitude;
                largest = max(largest, as_int(magnitude) & 0x7FFFFFFF);
            }
        }
        cell_weights[item] = total;
        peaks[item] = largest;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int first = me * SHARERS; first < CELLS * SHARERS; first += GROUP * SHARERS) {
        float total = 0;
        int largest = 0;
        UNROLLED(n, SHARERS) {
            total += cell_weights[first + n];
            largest = max(largest, peaks[first + n]);
        }
        cell_weights[first] = total;
        atomic_max(&peak, largest);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int output = me; output < SIDE * SIDE; output += GROUP) {
        const int u = output / SIDE, v = output % SIDE;
        bool passes = as_float(peak) <= MAX_PEAK;
#ifdef HAS_allowance
        float heaviest = 0;
        UNROLLED(n, 9)
            heaviest = fmax(heaviest, cell_weights[((u + n / 3) * REACH + v + n % 3) * SHARERS]);
        passes &= heaviest * allowance[0] >= as_float(peak) * CHANNELS;
#endif
        const bool exists = top + u < OUTPUTS_DOWN && left + v < OUTPUTS_ACROSS;
        if (exists && !passes) atomic_or(&has_failed, 1);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!has_failed) return;

    const index_t runs = CEIL_DIV(FILTERS, RUN_FILTERS);
    for (index_t item = me; item < SIDE * SIDE * runs; item += GROUP) {
        // Adjacent work-items take the same filters, so that they read the same weights.
        const index_t y = top + item / SIDE % SIDE, x = left + item % SIDE;
        const index_t filter = item / (SIDE * SIDE) * RUN_FILTERS;
        const int count = min(FILTERS - filter, (index_t)RUN_FILTERS);
        if (y >= OUTPUTS_DOWN || x >= OUTPUTS_ACROSS) continue;
        float totals[RUN_FILTERS];
        UNROLLED(j, RUN_FILTERS) totals[j] = FIRST_TOTAL(filter + min(j, count - 1));
        _Pragma("unroll 1") for (int tap = 0; tap < 9; ++tap) {
            const index_t u = y - BEFORE_DOWN + tap / 3, v = x - BEFORE_ACROSS + tap % 3;
            const index_t end = u >= 0 && u < HEIGHT && v >= 0 && v < WIDTH ? CHANNELS : 0;
            for (index_t channel = 0; channel < end; ++channel) {
                const float element = widen_src(params, src[(u * WIDTH + v) * CHANNELS + channel]);
                UNROLLED(j, RUN_FILTERS) {
                    const index_t run = ((filter + min(j, count - 1)) * 9 + tap) * CHANNELS;
                    const float weight = widen_weight(params, weights[run + channel]);
                    totals[j] = fma(element, weight, totals[j]);
                }
            }
        }
        OPEN_EPILOGUE
        FINISH(totals, (image * OUTPUTS_DOWN + y) * OUTPUTS_ACROSS + x);
    }
}
