// Rows of a table in tiles, exactly. A thread decodes 32 columns, and its warp then writes adjacent ones together.

KERNEL(32, 1) embed(ARGUMENTS) {
    auto& decoded = as<float[32][33]>(shared_memory());
    int token = blockIdx.x, lane = lane_index(), start = blockIdx.y * 32 * 32, first = min(start + 32 * lane, K - 32);
    int row = clamp(a.ids(token), 0, TABLE_ROWS - 1);
    Format weights;
    long long unit = (long long)(row / TILE) * divide_up(K, UNIT) + first / UNIT;
    weights.load(a.table + unit * Format::BYTES, row % 8 * 4 + first / 32 % 4);
    UNROLL for (int i = 0; i < 32; i++)
        decoded[lane][i] = row % TILE < 8 ? weights.value(i / 2 * 2, i % 2) : weights.value(i / 2 * 2 + 1, i % 2);
    __syncwarp();
    wait_for_inputs();
    UNROLL for (int i = 0; i < 32; i++)
        if (start + 32 * i < K) a.out(token, start + 32 * i + lane) = decoded[i][lane];
}
