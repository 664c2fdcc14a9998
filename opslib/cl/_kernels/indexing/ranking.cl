// One pass of a merge sort, the largest first: WAYS sorted runs of RUN keys become one. Keys
// differ, so each finds its own place by counting the larger ones in every run. Only the first
// WANTED keys of a run can reach the result, so no others are written or read.

#ifdef HAS_load
#define KEY(position) ranked_key(load(params, src[position]), position)
#else
#define KEY(position) src[position]
#endif

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0);
    if (item >= ITEMS) return;
    const index_t row = DIV(item, WIDTH), position = MOD(item, WIDTH);
    if (MOD(position, RUN) >= WANTED) return;
    src += row * WIDTH;
    const ulong key = KEY(position);
    const index_t first = position - MOD(DIV(position, RUN), WAYS) * RUN - MOD(position, RUN);

    index_t place = first;
    for (index_t way = 0, start = first; way < WAYS && start < WIDTH; ++way, start += RUN) {
        index_t low = start, high = min(start + min(RUN, WANTED), WIDTH);
        while (low < high) {
            const index_t middle = low + (high - low) / 2;
            if (KEY(middle) > key) low = middle + 1;
            else high = middle;
        }
        place += low - start;
    }
    if (place - first >= WANTED) return;
    dst[row * (IS_LAST ? WANTED : WIDTH) + place] = IS_LAST ? (ulong)position_in(key) : key;
}
