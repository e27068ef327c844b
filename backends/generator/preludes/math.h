// Functions good to a few units in the last place, for dialects whose own are absent or loose.
// They have no branches or tables, so that a C compiler can vectorise them.

FUNCTION float ct_exp(float x) {
    float bounded = x > 89.0f ? 89.0f : x > -104.0f ? x : -104.0f;
    int power = I32(bounded * 1.442695041f + 256.5f) - 256;
    EXACT float r = fma(F32(power), -0.693359375f, bounded);
    r = fma(F32(power), 2.12194440e-4f, r);
    EXACT float series = fma(fma(fma(r, 1.98412698e-4f, 1.38888889e-3f), r, 8.33333333e-3f), r, 4.16666667e-2f);
    series = fma(fma(fma(fma(series, r, 0.166666667f), r, 0.5f), r, 1.0f), r, 1.0f);
    int part = power >> 1;
    EXACT float result = series * as_float(U32(part + 127) << 23) * as_float(U32(power - part + 127) << 23);
    return is_nan(x) ? x : result;
}

// log(1 + f) for f from -0.3 to 0.42, by the series of atanh.
FUNCTION float log_near_one(float f) {
    EXACT float s = f / (2.0f + f);
    EXACT float z = s * s;
    EXACT float tail = z * fma(fma(fma(z, 0.222222222f, 0.285714286f), z, 0.4f), z, 0.666666667f);
    EXACT float result = fma(s, tail - f, f);
    return result;
}

FUNCTION float ct_log(float x) {
    uint raw = as_uint(x);
    bool subnormal = raw < 0x800000u;
    uint bits = subnormal ? as_uint(F32(I32(raw))) : raw;
    int power = I32(bits - 0x3f3504f3u) >> 23;
    float near_one = log_near_one(as_float(bits - (U32(power) << 23)) - 1.0f);
    float scale = F32(subnormal ? power - 149 : power);
    EXACT float result = fma(scale, 0.693359375f, fma(scale, -2.12194440e-4f, near_one));
    return (raw << 1) == 0u ? -INF : raw > 0x7f800000u ? NOT_A_NUMBER : raw == 0x7f800000u ? x : result;
}

FUNCTION float ct_log1p(float x) { return fabs(x) < 0.29f ? log_near_one(x) : ct_log(1.0f + x); }

FUNCTION float ct_tanh(float x) {
    EXACT float z = x * x;
    EXACT float series = fma(fma(fma(z, -8.86323553e-3f, 2.18694885e-2f), z, -5.39682540e-2f), z, 0.133333333f);
    EXACT float small = fma(x * z, fma(series, z, -0.333333333f), x);
    EXACT float large = 1.0f - 2.0f / (ct_exp(2.0f * (fabs(x) > 20.0f ? 20.0f : fabs(x))) + 1.0f);
    return fabs(x) < 0.35f ? small : x < 0.0f ? -large : large;
}

// 32 bits of the fraction 1 / (2 pi), starting `first` places after the point.
FUNCTION uint turn_word(int i) {
    return i == 0 ? 0x28be60dbu : i == 1 ? 0x9391054au : i == 2 ? 0x7f09d5f4u : i == 3 ? 0x7d4d3770u
        : i == 4 ? 0x36d8a566u : i == 5 ? 0x4f10e410u : 0u;
}
FUNCTION uint turn_bits(int first) {
    return (turn_word(first >> 5) << (first & 31)) | ((turn_word((first >> 5) + 1) >> 1) >> (31 - (first & 31)));
}

// sin(|x| + quarters * pi / 2). The angle is reduced in integers, as a 32-bit fraction of a turn.
FUNCTION float sine_after(float x, uint quarters) {
    uint digits = (as_uint(x) & 0x7fffffu) | 0x800000u;
    int power = I32((as_uint(x) >> 23) & 255u) - 150;
    uint low = turn_bits(power + 32);
    uint middle = (digits >> 16) * (low & 0xffffu) + (((digits & 0xffffu) * (low >> 16)) & 0xffffu);
    uint carried = (digits >> 16) * (low >> 16) + (((digits & 0xffffu) * (low >> 16)) >> 16) + (middle >> 16);
    uint turn = digits * turn_bits(power) + carried;
    bool small = fabs(x) < 0.78f;
    uint nearest = small ? 0u : (turn + 0x20000000u) >> 30;
    float r = small ? fabs(x) : F32(I32(turn - (nearest << 30))) * 1.46291808e-9f;
    EXACT float z = r * r;
    EXACT float sine = fma(fma(fma(z, 2.75573192e-6f, -1.98412698e-4f), z, 8.33333333e-3f), z, -0.166666667f);
    EXACT float cosine = fma(fma(fma(z, 2.48015873e-5f, -1.38888889e-3f), z, 4.16666667e-2f), z, -0.5f);
    uint quadrant = nearest + quarters;
    EXACT float result = (quadrant & 1u) == 0u ? fma(r * z, sine, r) : fma(z, cosine, 1.0f);
    return power == 105 ? NOT_A_NUMBER : (quadrant & 2u) == 0u ? result : -result;
}
FUNCTION float ct_sin(float x) { return as_float(as_uint(sine_after(x, 0u)) ^ (as_uint(x) & 0x80000000u)); }
FUNCTION float ct_cos(float x) { return sine_after(x, 1u); }

// Small whole exponents are multiplied out, which keeps results such as 3^4 exact.
FUNCTION float ct_pow(float x, float y) {
    bool whole = floor(y) == y, odd = whole && floor(y * 0.5f) != y * 0.5f;
    int count = fabs(y) < 32.0f ? I32(fabs(y)) : 0;
    float base = fabs(x);
    EXACT float square = base * base;
    EXACT float fourth = square * square;
    EXACT float eighth = fourth * fourth;
    EXACT float product = ((count & 1) != 0 ? base : 1.0f) * ((count & 2) != 0 ? square : 1.0f)
        * ((count & 4) != 0 ? fourth : 1.0f) * ((count & 8) != 0 ? eighth : 1.0f)
        * ((count & 16) != 0 ? eighth * eighth : 1.0f);
    float size = whole && count > 0 ? (y < 0.0f ? 1.0f / product : product) : ct_exp(y * ct_log(base));
    size = base == 1.0f && !is_nan(y) ? 1.0f : size;
    float result = odd && I32(as_uint(x)) < 0 ? -size : size;
    bool undefined = is_nan(x) || is_nan(y) || (x < 0.0f && !whole && base != INF);
    return (as_uint(y) << 1) == 0u || as_uint(x) == 0x3f800000u ? 1.0f : undefined ? NOT_A_NUMBER : result;
}
