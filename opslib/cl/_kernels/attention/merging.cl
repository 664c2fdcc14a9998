// Joins the records that the parts of the keys have left. A work-item does one element of a row.

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), column = MOD(item, VALUE_SIZE), row = DIV(item, VALUE_SIZE);
    if (item >= ITEMS) return;
    const index_t plane = DIV(row, ROWS), first_row = MOD(row, ROWS);
    const index_t batch = DIV(plane, KEY_HEADS), key_head = MOD(plane, KEY_HEADS);
    float peaks[PARTS], peak = -INFINITY, weight = 0, sum = 0;
    UNROLLED(part, PARTS) peak = fmax(peak, peaks[part] = RECORD(0)[VALUE_SIZE]);
    UNROLLED(part, PARTS) {
        // While all scores are -inf, subtracting their peak would give NaN.
        const float factor = exp_nonpositive(peaks[part] - (peak == -INFINITY ? 0 : peak));
        weight = fma(RECORD(0)[VALUE_SIZE + 1], factor, weight);
        sum = fma(RECORD(0)[column], factor, sum);
    }
    dst[ROW_START(DST_STRIDE, 0) + column] = average(params, sum, weight);
}
