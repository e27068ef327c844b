// What every dialect builds on its own prelude, which defines:
//   uint, float4, uint2, uint4, FLOAT4(), UINT2(), UINT4(), F32(), I32(), U32(), FUNCTION, UNROLL, BARRIER()
//   EXACT (qualifies a float declaration) and MUL(a, b): between them, a product is never fused into a sum
//   as_float(uint), as_uint(float), half_to_float(uint: low 16 bits), float_to_half(float) -> uint, to nearest even
//   fma, fabs, floor, rint, sqrt, rsqrt, fmax, fmin, and min, max and clamp of integers
//   LOAD_k(argument, i) and STORE_k(argument, i, value) for k in u8, u16, u32 (all as uint), u32x2 and u32x4,
//   where i counts in units of k; LOAD_ONCE_u32x4, for bytes that the kernel will not read again
//   ct_exp, ct_log, ct_log1p, ct_sin, ct_cos, ct_tanh and ct_pow, which math.h can supply; fast_exp
//   ct_erf, ct_expm1, ct_atan, ct_tan and ct_fmod, which `expanded_functions` can supply
// and, where the hardware has them, dot4(uint, uint, int), HIGH_PRODUCT(uint, uint), the upper half of a product, and,
// with SUBGROUP, subgroup_xor(uint value, int mask).

#ifndef DIV
#define DIV(a, b) ((a) / (b))
#endif
#ifndef OPAQUE
#define OPAQUE(integer) (integer)
#endif
// A constant of a formula. A dialect hides it from a compiler that would fold x * 0 to 0 even for a NaN.
#ifndef UNSEEN_f32
#define UNSEEN_f32(constant) (constant)
#define UNSEEN_f64(constant) (constant)
#endif
// An integer whose origin the compiler is to forget.
#ifndef AFRESH
#define AFRESH(integer) (integer)
#endif
// Stands before a loop whose turns do not depend on each other.
#ifndef VECTORS
#define VECTORS
#endif
// Stands before a loop whose body is large.
#ifndef NO_UNROLL
#define NO_UNROLL
#endif
#define INF as_float(0x7f800000u)
#define NOT_A_NUMBER as_float(0x7fc00000u)

FUNCTION bool is_nan(float x) { return (as_uint(x) & 0x7fffffffu) > 0x7f800000u; }
#ifndef ROUNDS_HALVES
FUNCTION float half_low(uint pair) { return half_to_float(pair & 0xffffu); }
FUNCTION float half_high(uint pair) { return half_to_float(pair >> 16); }
FUNCTION uint half_pair(float low, float high) { return float_to_half(low) | (float_to_half(high) << 16); }
#endif
FUNCTION float bfloat_low(uint pair) { return as_float(pair << 16); }
FUNCTION float bfloat_high(uint pair) { return as_float(pair & 0xffff0000u); }
FUNCTION uint float_to_bfloat(float x) {
    uint bits = as_uint(x);
    return is_nan(x) ? 0x7fc0u : (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
}
FUNCTION float4 as_floats(uint4 v) { return FLOAT4(as_float(v.x), as_float(v.y), as_float(v.z), as_float(v.w)); }
FUNCTION uint4 as_uints(float4 v) { return UINT4(as_uint(v.x), as_uint(v.y), as_uint(v.z), as_uint(v.w)); }
FUNCTION int signed_byte(uint word, int place) { return I32(word << (24 - 8 * place)) >> 24; }
FUNCTION int low_i8(uint word) { return I32(word << 24) >> 24; }
FUNCTION int low_i16(uint word) { return I32(word << 16) >> 16; }

#define LOAD_f32(p, i) as_float(LOAD_u32(p, i))
#define LOAD_f16(p, i) half_to_float(LOAD_u16(p, i))
#define LOAD_bf16(p, i) bfloat_low(LOAD_u16(p, i))
#define LOAD_i32(p, i) I32(LOAD_u32(p, i))
#define LOAD_byte(p, i) I32(LOAD_u8(p, i))
#define LOAD_short(p, i) I32(LOAD_u16(p, i))
#define LOAD_i8(p, i) low_i8(LOAD_u8(p, i))
#define LOAD_i16(p, i) low_i16(LOAD_u16(p, i))
#define LOAD_bool(p, i) (LOAD_u8(p, i) != 0u)
#define LOAD_f32x4(p, i) as_floats(LOAD_u32x4(p, i))
#define STORE_f32(p, i, v) STORE_u32(p, i, as_uint(v))
#define STORE_f16(p, i, v) STORE_u16(p, i, float_to_half(v))
#define STORE_bf16(p, i, v) STORE_u16(p, i, float_to_bfloat(v))
#define STORE_i32(p, i, v) STORE_u32(p, i, U32(v))
#define STORE_byte(p, i, v) STORE_u8(p, i, (U32(v) & 255u))
#define STORE_short(p, i, v) STORE_u16(p, i, (U32(v) & 65535u))
#define STORE_i8(p, i, v) STORE_byte(p, i, v)
#define STORE_i16(p, i, v) STORE_short(p, i, v)
#define STORE_bool(p, i, v) STORE_u8(p, i, ((v) ? 1u : 0u))
#define STORE_f32x4(p, i, v) STORE_u32x4(p, i, as_uints(v))

FUNCTION float ct_max(float a, float b) { return a > b || is_nan(a) ? a : b; }
FUNCTION float ct_min(float a, float b) { return a < b || is_nan(a) ? a : b; }
FUNCTION uint ct_magnitude(int a) { return U32(a) < 0u - U32(a) ? U32(a) : 0u - U32(a); }

// On magnitudes, since the languages disagree about negative operands and trap on overflow.
FUNCTION int ct_floordiv(int a, int b) {
    uint top = ct_magnitude(a), bottom = b == 0 ? 1u : ct_magnitude(b);
    uint quotient = (a < 0) != (b < 0) ? 0u - (top + bottom - 1u) / bottom : top / bottom;
    return b == 0 ? 0 : I32(quotient);
}
FUNCTION int ct_mod(int a, int b) { return b == 0 ? 0 : I32(U32(a) - U32(ct_floordiv(a, b)) * U32(b)); }
FUNCTION uint u32_floordiv(uint a, uint b) { return b == 0u ? 0u : a / b; }
FUNCTION uint u32_mod(uint a, uint b) { return b == 0u ? 0u : a % b; }

// n / d for n from 0 up. `reciprocal` has the bits of 2^32 / d, rounded down to fit, so the guess is short by at most 1.
FUNCTION int divided_index(int n, int d, int reciprocal) {
#ifdef HIGH_PRODUCT
    int guess = I32(HIGH_PRODUCT(U32(n), U32(reciprocal)));
    return n - guess * d >= d ? guess + 1 : guess;
#else
    return n / d;
#endif
}

// Unsigned numbers that are in the order of the floats, with a NaN as minus infinity and both zeros alike.
FUNCTION uint float_rank(float x) {
    uint bits = is_nan(x) ? 0xff800000u : as_uint(x);
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

#ifndef dot4
FUNCTION int dot4(uint a, uint b, int sum) {
    return sum + signed_byte(a, 0) * signed_byte(b, 0) + signed_byte(a, 1) * signed_byte(b, 1)
        + signed_byte(a, 2) * signed_byte(b, 2) + signed_byte(a, 3) * signed_byte(b, 3);
}
#endif

// Four numbers within int8, each rounded to the nearest, as the bytes of a word.
FUNCTION uint byte_quad(float a, float b, float c, float d) {
    return (U32(I32(rint(a))) & 255u) | (U32(I32(rint(b))) & 255u) << 8 | (U32(I32(rint(c))) & 255u) << 16
        | U32(I32(rint(d))) << 24;
}

// Replaces each byte of `codes`, from 0 to 15, by that byte of the table a, b, c, d.
#ifndef look_up
FUNCTION uint look_up_byte(uint code, uint a, uint b, uint c, uint d) {
    // Nested choices would compile to branches, and SwiftShader takes many minutes over hundreds of those.
    uint low = (code & 4u) == 0u ? a : b, high = (code & 4u) == 0u ? c : d;
    uint word = (code & 8u) == 0u ? low : high;
    return (word >> (8u * (code & 3u))) & 255u;
}

FUNCTION uint look_up(uint codes, uint a, uint b, uint c, uint d) {
    return look_up_byte(codes, a, b, c, d) | look_up_byte(codes >> 8, a, b, c, d) << 8
        | look_up_byte(codes >> 16, a, b, c, d) << 16 | look_up_byte(codes >> 24, a, b, c, d) << 24;
}
#endif

// As ct_max, but it may give any NaN, and either of two zeros.
#ifndef max_or_nan
#define max_or_nan ct_max
#endif

// Ways to join two values, given as their bits.
#define FOLD_SUM 0
#define FOLD_MAX 1
#define FOLD_MAX_OR_NAN 2
#define FOLD_MIN_OR_NAN 3
#define FOLD_INT_SUM 4
#define FOLD_INT_MAX 5
#define FOLD_INT_MIN 6
#define FOLD_UINT_MAX 7
#define FOLD_UINT_MIN 8

FUNCTION uint fold_pair(int kind, uint a, uint b) {
    if (kind == FOLD_SUM) {
        EXACT float sum = as_float(a) + as_float(b);
        return as_uint(sum);
    }
    if (kind == FOLD_MAX) return as_uint(fmax(as_float(a), as_float(b)));
    if (kind == FOLD_MAX_OR_NAN) return as_uint(max_or_nan(as_float(a), as_float(b)));
    if (kind == FOLD_MIN_OR_NAN) return as_uint(ct_min(as_float(a), as_float(b)));
    if (kind == FOLD_INT_SUM) return a + b;
    if (kind == FOLD_INT_MAX) return I32(a) > I32(b) ? a : b;
    if (kind == FOLD_INT_MIN) return I32(a) < I32(b) ? a : b;
    if (kind == FOLD_UINT_MIN) return a < b ? a : b;
    return a > b ? a : b;
}
