// Copies planes of OLD elements into planes of NEW, and fills the rest.

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0);
    if (item >= ITEMS) return;
    const index_t at = MOD(item, NEW);
    dst[item] = at < OLD ? src[DIV(item, NEW) * OLD + at] : fill(params);
}
