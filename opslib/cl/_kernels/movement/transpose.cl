// A strided copy whose rows are contiguous in src, and whose columns are in dst. A work-group
// transposes a tile in local memory, so that both sides are read and written in order.

KERNEL {
    OPEN_TENSORS
    // The spare column puts the elements of a column in different banks.
    __local src_t tile[TILE][TILE + 1];
    const index_t tiles_down = CEIL_DIV(HEIGHT, TILE), tiles_across = CEIL_DIV(WIDTH, TILE);
    const index_t group = get_group_id(0), strip = DIV(group, tiles_across);
    const index_t top = MOD(strip, tiles_down) * TILE, left = MOD(group, tiles_across) * TILE;
    FOR_AXES(DIV(strip, tiles_down), RANK, SIZE, (src += at * READ(d), dst += at * WRITE(d)));

    UNROLLED(pass, TILE * TILE / GROUP) {
        const int cell = pass * GROUP + get_local_id(0), y = cell / TILE, x = cell % TILE;
        if (top + y < HEIGHT && left + x < WIDTH) tile[y][x] = src[(top + y) * ROW_STEP + left + x];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLLED(pass, TILE * TILE / GROUP) {
        const int cell = pass * GROUP + get_local_id(0), x = cell / TILE, y = cell % TILE;
        if (top + y < HEIGHT && left + x < WIDTH)
            dst[(left + x) * COLUMN_STEP + top + y] = tile[y][x];
    }
}
