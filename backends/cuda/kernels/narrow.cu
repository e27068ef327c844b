// The activations of a product that has too many rows to narrow them itself. A block takes a row.
#include "activations.cuh"

constexpr int SHARE = divide_up(UNITS, WARPS);

KERNEL(WARPS * 32, 1) narrow(ARGUMENTS) {
    int row = blockIdx.x, warp = warp_index();
    float4 x[SHARE];
#if NORMED
    float* squares = (float*)shared_memory();
    float4 weights[SHARE];
    UNROLL for (int i = 0; i < SHARE; i++) weights[i] = load_four<NORM_ALIGNED>(a.norm, warp + i * WARPS);
#endif
    wait_for_inputs();
    UNROLL for (int i = 0; i < SHARE; i++) x[i] = load_four<X_ALIGNED>(a.x, warp + i * WARPS, row / INNER, row % INNER);
#if NORMED
    UNROLL for (int i = 0; i < SHARE; i++) {
        float total = sum_of_squares(x[i]);
        if (lane_index() == 0 && warp + i * WARPS < UNITS) squares[warp + i * WARPS] = total;
    }
    __syncthreads();
    float inverse = inverse_rms(squares);
    UNROLL for (int i = 0; i < SHARE; i++) x[i] = normed(x[i], inverse, weights[i]);
#endif
    UNROLL for (int i = 0; i < SHARE; i++)
        if (warp + i * WARPS < UNITS) store_four<RUN>(a.halves + (long long)row * UNITS * UNIT, warp + i * WARPS, x[i]);
}
