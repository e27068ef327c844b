// f32 activations into the products' form, with the RMS norm if there is one. A warp takes a unit of a row at a time.
// The order of the sums depends on K alone, so every kernel that includes this gives the same bits.
#pragma once

constexpr int UNITS = divide_up(K, UNIT);

template <bool ALIGNED, class Array, class... Index>
DEVICE float4 load_four(const Array& array, int unit, Index... index) {
    int column = unit * UNIT + 4 * lane_index();
    if (column >= K) return float4{0, 0, 0, 0};
    if constexpr (ALIGNED) return as<float4>(&array(index..., column));
    return float4{array(index..., column), array(index..., column + 1), array(index..., column + 2),
                  array(index..., column + 3)};
}

DEVICE float sum_of_squares(float4 x) { return sum_lanes(fmaf(x.x, x.x, x.y * x.y) + fmaf(x.z, x.z, x.w * x.w)); }

#if NORMED
DEVICE float inverse_rms(const float* squares_by_unit) {
    float total = 0;
    for (int unit = lane_index(); unit < UNITS; unit += 32) total += squares_by_unit[unit];
    return rsqrtf(sum_lanes(total) * (1.0f / K) + EPS);
}
#endif

DEVICE float4 normed(float4 x, float inverse, float4 w) {
    return float4{x.x * inverse * w.x, x.y * inverse * w.y, x.z * inverse * w.z, x.w * inverse * w.w};
}

template <int ADJACENT>
DEVICE void store_four(Half* row, int unit, float4 x) {
    int column = unit * UNIT + 4 * lane_index();
    if constexpr (ADJACENT >= 4) {
        as<uint2>(row + shuffled<ADJACENT>(column)) = uint2{pack_halves(x.x, x.y), pack_halves(x.z, x.w)};
    } else {
        as<u32>(row + shuffled<ADJACENT>(column)) = pack_halves(x.x, x.y);
        as<u32>(row + shuffled<ADJACENT>(column + 2)) = pack_halves(x.z, x.w);
    }
}
