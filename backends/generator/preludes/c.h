typedef unsigned int uint;
typedef __INT64_TYPE__ wide_t;
typedef __UINT64_TYPE__ uwide_t;
typedef struct { float x, y, z, w; } float4;
typedef struct { uint x, y; } uint2;
typedef struct { uint x, y, z, w; } uint4;
#if __STDC_VERSION__ < 202311L && !defined(bool)
#define bool _Bool
#define true 1
#define false 0
#endif
#define GLOBAL
#define FUNCTION static inline __attribute__((always_inline, unused))
#define UNROLL
#if !defined(__clang__)
#define VECTORS _Pragma("GCC ivdep")
#else
#pragma clang diagnostic ignored "-Wpass-failed"
#define VECTORS _Pragma("clang loop vectorize(assume_safety)")
#endif
// The same for a loop of few turns, whose last ones should be a masked vector.
#if defined(__clang__) && defined(__AVX512F__)
#define SHORT_VECTORS _Pragma("clang loop vectorize(assume_safety) vectorize_predicate(enable)")
#else
#define SHORT_VECTORS VECTORS
#endif
#define FLOAT4(a, b, c, d) ((float4){a, b, c, d})
#define UINT2(a, b) ((uint2){a, b})
#define UINT4(a, b, c, d) ((uint4){a, b, c, d})
#define MUL(a, b) ((a) * (b))
#define AFRESH(integer) ({ __auto_type afresh = (integer); __asm__("" : "+r"(afresh)); afresh; })

// A group is one thread.
#define THREAD 0
#define BARRIER()
#define group_sum(x) (x)
#define group_max(x) (x)
#define group_fold(kind, x) (x)
#define lanes_sum(x, width) (x)
#define lanes_fold(kind, x, width) (x)

#if defined(__FMA__) || defined(__aarch64__)
#define fma __builtin_fmaf
#else
#define fma(a, b, c) ((a) * (b) + (c))
#endif
#define fabs __builtin_fabsf
#define sqrt __builtin_sqrtf
#define rsqrt(x) (1.0f / sqrt(x))
#define min(a, b) ((a) < (b) ? (a) : (b))
#define max(a, b) ((a) > (b) ? (a) : (b))
#define clamp(x, low, high) min(max(x, low), high)
#define fmax max
#define fmin min
#define fast_exp ct_exp

FUNCTION float as_float(uint bits) { return (union { uint bits; float x; }){bits}.x; }
FUNCTION uint as_uint(float x) { return (union { float x; uint bits; }){x}.bits; }

// The functions of doubles are those of the C library that Python has loaded.
#define FLOAT64
#define F64_MATH(name) __builtin_##name
FUNCTION double as_double(uwide_t bits) { return (union { uwide_t bits; double x; }){bits}.x; }
FUNCTION uwide_t as_ulong(double x) { return (union { double x; uwide_t bits; }){x}.bits; }

#if defined(__SSE4_1__) || defined(__aarch64__)
#define rint __builtin_rintf
#define floor __builtin_floorf
#else
// Adding 2^23 leaves no room for a fraction.
#define rint ct_rint
#define floor ct_floor
FUNCTION float rint(float x) {
    return fabs(x) < 8388608.0f ? __builtin_copysignf(fabs(x) + 8388608.0f - 8388608.0f, x) : x;
}
FUNCTION float floor(float x) { return rint(x) > x ? rint(x) - 1.0f : rint(x); }
#endif

FUNCTION float half_to_float(uint bits) {
    uint magnitude = bits & 0x7fffu;
    uint normal = (magnitude << 13) + (magnitude >= 0x7c00u ? 0x70000000u : 0x38000000u);
    uint subnormal = as_uint((float)(int)magnitude * 0x1p-24f);
    return as_float((magnitude < 0x400u ? subnormal : normal) | (bits & 0x8000u) << 16);
}
FUNCTION uint float_to_half(float x) {
    uint magnitude = as_uint(x) & 0x7fffffffu;
    uint normal = (magnitude - 0x38000000u + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
    uint subnormal = as_uint(fabs(x) + 0.5f) - 0x3f000000u;
    uint finite = magnitude < 0x38800000u ? subnormal : min(normal, 0x7c00u);
    return (magnitude > 0x7f800000u ? 0x7e00u : finite) | (as_uint(x) >> 16 & 0x8000u);
}
