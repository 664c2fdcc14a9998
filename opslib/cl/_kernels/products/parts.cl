// Adds up the parts that a product's depth was split into, and finishes the sums.

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0), runs = CEIL_DIV(FILTERS, RUN_FILTERS);
    const index_t pixel = DIV(item, runs), filter = MOD(item, runs) * RUN_FILTERS;
    if (pixel >= PIXELS) return;
    const int count = min(FILTERS - filter, (index_t)RUN_FILTERS);
    src_t totals[RUN_FILTERS] = {0}, terms[RUN_FILTERS];
    for (index_t part = 0; part < PARTS; ++part) {
        LOAD(src_t, RUN_FILTERS, terms, src + (part * PIXELS + pixel) * FILTERS + filter, count);
        UNROLLED(j, RUN_FILTERS) totals[j] = MULTIPLY_ADD((src_t)1, terms[j], totals[j]);
    }
    OPEN_EPILOGUE
    FINISH(totals, pixel);
}
