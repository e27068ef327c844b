// Adds the splits of `matmul.cu` in order, as `matvec.cu` adds its slices. A warp finishes eight rows of a tile.
#include "slots.cuh"

template <class Known>
DEVICE void join(const Arguments& a, Result result) {
    constexpr int TILES = SLOTS / Known::PRODUCTS;
    int lane = lane_index(), warp = blockIdx.z * WARPS + warp_index();
    if (warp >= TILES) return;
    auto row_of = [=](int i) { return 8 * (int)blockIdx.x + lane % 4 * 2 + i % 2; };
    auto column_of = [=](int i) { return (result.block * TILES + warp) * TILE + lane / 4 + i / 2 * 8; };
    auto exists = [=](int i) { return row_of(i) < ROWS && column_of(i) < result.columns; };
    Operands operands[4] = {};
    UNROLL for (int i = 0; i < 4; i++)
        if (exists(i)) operands[i] = operands_of(a, Known::INDEX, 0, row_of(i), column_of(i));
    float products[4][MOST_PRODUCTS] = {};
    UNROLL for (int p = 0; p < Known::PRODUCTS; p++)
        UNROLL for (int split = 0; split < SPLITS; split++) {
            float4 four = partial_of(a, split, blockIdx.y, blockIdx.x, p * TILES + warp);
            products[0][p] += four.x, products[1][p] += four.y, products[2][p] += four.z, products[3][p] += four.w;
        }
    UNROLL for (int i = 0; i < 4; i++)
        if (exists(i)) finish(a, Known::INDEX, 0, row_of(i), column_of(i), products[i], operands[i]);
}

KERNEL(32 * WARPS, 1) join_splits(ARGUMENTS) {
    wait_for_inputs();
    Result result = result_of(blockIdx.y);
    with_result(result.index, [&](auto known) { join<decltype(known)>(a, result); });
}
