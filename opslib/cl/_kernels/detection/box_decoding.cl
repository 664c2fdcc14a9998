// A work-item decodes one coordinate of one box.

KERNEL {
    OPEN_TENSORS
    const index_t item = get_global_id(0);
    if (item >= ITEMS) return;
    const int column = item % 4, axis = column % 2;
    __global const boxes_t *row = boxes + DIV(item / 4, CLASSES) * BOX_WIDTH;
    __global const boxes_t *ends = row + BOX_WIDTH - 4 + axis;
    __global const deltas_t *changes = deltas + item - column + axis;
#ifdef HAS_image_of
    const int image = image_of(params, row[0]);
#else
    const int image = 0;
#endif
    dst[item] = image < 0 ? 0
        : decode(params, column, ends[0], ends[2], changes[0], changes[2] SIZE_OF(image));
}
