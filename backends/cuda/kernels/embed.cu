// Rows of a table in tiles, exactly. A thread decodes 32 columns.

KERNEL(THREADS, 1) embed(ARGUMENTS) {
    wait_for_inputs();
    int token = blockIdx.x, first = (blockIdx.y * THREADS + threadIdx.x) * 32;
    if (first >= K) return;
    int row = clamp(a.ids(token), 0, TABLE_ROWS - 1);
    Format weights;
    long long unit = (long long)(row / TILE) * divide_up(K, UNIT) + first / UNIT;
    weights.load(a.table + unit * Format::BYTES, row % 8 * 4 + first / 32 % 4);
    UNROLL for (int i = 0; i < 32; i++)
        a.out(token, first + i) =
            row % TILE < 8 ? weights.value(i / 2 * 2, i % 2) : weights.value(i / 2 * 2 + 1, i % 2);
}
