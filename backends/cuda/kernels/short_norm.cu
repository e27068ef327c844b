// The RMS norm of short rows, such as heads, and what follows it. A warp takes a row.

constexpr int SHARE = divide_up(SIZE, 32);

KERNEL(WARPS * 32, 1) short_norm(ARGUMENTS) {
    int lane = lane_index(), row = blockIdx.x * WARPS + warp_index();
    if (row >= ROWS) return;
    int outer = row / INNER / MIDDLE, middle = row / INNER % MIDDLE, inner = row % INNER;
    auto element = [=](int i) { return min(32 * i + lane, SIZE - 1); };
    float x[SHARE], weights[SHARE], total = 0;
    Operands operands[SHARE];
    UNROLL for (int i = 0; i < SHARE; i++) weights[i] = a.weight(element(i));
    wait_for_inputs();
    UNROLL for (int i = 0; i < SHARE; i++) {
        x[i] = 32 * i + lane < SIZE ? a.x(outer, middle, inner, element(i)) : 0.0f;
        operands[i] = operands_of(a, outer, middle, inner, element(i));
    }
    UNROLL for (int i = 0; i < SHARE; i++) total = fmaf(x[i], x[i], total);
    float inverse = 1 / sqrtf(sum_lanes(total) / SIZE + EPS);
    UNROLL for (int i = 0; i < SHARE; i++)
        if (32 * i + lane < SIZE) finish(a, outer, middle, inner, element(i), x[i] * inverse * weights[i], operands[i]);
}
