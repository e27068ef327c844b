// Vectors of LANES 32-bit values. The few instructions that C cannot spell are inline assembly, because the
// intrinsics headers take longer to parse than these kernels take to compile.
#pragma once

#include "step.h"

#if LANES == 16
#define EACH_LANE(F, s) \
    F(0, s), F(1, s), F(2, s), F(3, s), F(4, s), F(5, s), F(6, s), F(7, s), \
    F(8, s), F(9, s), F(10, s), F(11, s), F(12, s), F(13, s), F(14, s), F(15, s)
#define EACH_DISTANCE(F) F(8) F(4) F(2) F(1)
#define REGISTER "v"
#elif LANES == 8
#define EACH_LANE(F, s) F(0, s), F(1, s), F(2, s), F(3, s), F(4, s), F(5, s), F(6, s), F(7, s)
#define EACH_DISTANCE(F) F(4) F(2) F(1)
#define REGISTER "x"
#else
#define EACH_LANE(F, s) F(0, s), F(1, s), F(2, s), F(3, s)
#define EACH_DISTANCE(F) F(2) F(1)
#endif

#define VECTOR(name, element, count) typedef element name __attribute__((vector_size(sizeof(element) * (count))))
VECTOR(vfloat, float, LANES);
VECTOR(vint, int32_t, LANES);
VECTOR(vuint, uint32_t, LANES);
VECTOR(vhalf, uint16_t, LANES);
VECTOR(vbyte, uint8_t, LANES);

#define CONVERT __builtin_convertvector
#define LOAD(Type, address) ({ Type loaded_; __builtin_memcpy(&loaded_, address, sizeof loaded_); loaded_; })
#define STORE(address, value) ({ __auto_type stored_ = (value); __builtin_memcpy(address, &stored_, sizeof stored_); })
#define INFINITE __builtin_inff()

#ifdef __clang__
#define SHUFFLE(a, b, F, s) __builtin_shufflevector(a, b, EACH_LANE(F, s))
#else
#define SHUFFLE(a, b, F, s) __builtin_shuffle(a, b, (vint){EACH_LANE(F, s)})
#endif
#define PARTNER(lane, s) (lane ^ s)
#define OWN_OF_PAIR(lane, s) (lane + (lane & s ? LANES : 0))
#define PARTNER_OF_PAIR(lane, s) ((lane ^ s) + (lane & s ? LANES : 0))
#define LANE_NUMBERS ((vint){EACH_LANE(PARTNER, 0)})

INLINE vfloat load(const void *address) { return LOAD(vfloat, address); }
INLINE vfloat splat(float value) { return value - (vfloat){0}; }
INLINE vfloat choose(vint mask, vfloat yes, vfloat no) { return (vfloat)((mask & (vint)yes) | (~mask & (vint)no)); }

// Contraction is off, so that a value has the same bits on every path through a kernel. This is the only fused step.
INLINE vfloat multiply_add(vfloat a, vfloat b, vfloat c) {
#if !defined(X86) && !defined(NEON)
    return a * b + c;
#elif defined(__clang__) && __clang_major__ >= 17
    return __builtin_elementwise_fma(a, b, c);
#elif defined(X86)
    __asm__("vfmadd231ps %2, %1, %0" : "+" REGISTER(c) : REGISTER(a), REGISTER(b));
    return c;
#else
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    return c;
#endif
}

// Gives b where either is NaN.
INLINE vfloat larger(vfloat a, vfloat b) {
#ifdef X86
    __asm__("vmaxps %2, %1, %0" : "=" REGISTER(a) : REGISTER(a), REGISTER(b));
    return a;
#else
    return choose(a > b, a, b);
#endif
}

INLINE float sum_lanes(vfloat v) {
#define FOLD(s) v += SHUFFLE(v, v, PARTNER, s);
    EACH_DISTANCE(FOLD)
#undef FOLD
    return v[0];
}

INLINE float largest_lane(vfloat v) {
#define FOLD(s) v = larger(v, SHUFFLE(v, v, PARTNER, s));
    EACH_DISTANCE(FOLD)
#undef FOLD
    return v[0];
}

// Lane i of the result is the sum of the lanes of v[i], which is overwritten.
INLINE vfloat sum_each(vfloat v[LANES]) {
#define FOLD(s) \
    UNROLL for (int i = 0; i < s; i++) \
        v[i] = SHUFFLE(v[i], v[i + s], OWN_OF_PAIR, s) + SHUFFLE(v[i], v[i + s], PARTNER_OF_PAIR, s);
    EACH_DISTANCE(FOLD)
#undef FOLD
    return v[0];
}

INLINE vfloat load_bf16(const char *address) { return (vfloat)(CONVERT(LOAD(vhalf, address), vuint) << 16); }

INLINE vfloat load_f16(const char *address) {
    vfloat wide;
#if defined(X86)
    __asm__("vcvtph2ps %1, %0" : "=" REGISTER(wide) : "m"(*(const char(*)[sizeof(vhalf)])address));
#elif defined(NEON)
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(LOAD(vhalf, address)));
#else
    vuint all = CONVERT(LOAD(vhalf, address), vuint), magnitude = all & 0x7fff;
    vuint finite = (vuint)((vfloat)(magnitude << 13) * 0x1p112f);
    wide = (vfloat)(finite | ((vuint)(magnitude >= 0x7c00) & 0x7f800000) | (all & 0x8000) << 16);
#endif
    return wide;
}

// To nearest even.
INLINE vhalf to_f16(vfloat wide) {
    vhalf bits;
#if defined(X86)
    __asm__("vcvtps2ph $0, %1, %0" : "=" REGISTER(bits) : REGISTER(wide));
#elif defined(NEON)
    __asm__("fcvtn %0.4h, %1.4s" : "=w"(bits) : "w"(wide));
#else
    // Adding a power of two that is 13 places larger makes the processor round away just the bits that f16 lacks.
    vfloat magnitude = (vfloat)((vint)wide & 0x7fffffff),
           bounded = choose(magnitude < 65536.0f, magnitude, splat(65536));
    vfloat large = larger((vfloat)((vint)bounded & 0x7f800000), splat(0x1p-14f)) * 0x1p13f;
    vuint rounded = (vuint)((bounded + large - large) * 0x1p-112f) >> 13;
    bits = CONVERT(rounded | ((vuint)(wide != wide) & 0x200) | ((vuint)wide >> 16 & 0x8000), vhalf);
#endif
    return bits;
}

// e^x, to about one part in 10^7. It is 0 below -87, so no weight is ever subnormal.
INLINE vfloat exponential(vfloat x) {
    const float ROUND = 0x1.8p23f;
    vfloat shifted = multiply_add(x, splat(1.44269504f), splat(ROUND)), whole = shifted - ROUND;
    vfloat r = multiply_add(whole, splat(-1.42860682e-6f), multiply_add(whole, splat(-0.693145752f), x));
    vfloat series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL for (int i = 0; i < 7; i++) series = multiply_add(series, r, splat(terms[i]));
    vfloat power = (vfloat)(((vuint)shifted + 127) << 23);
    return choose(x < -87.0f, splat(0), choose(x > 88.3f, splat(INFINITE), series * power));
}

INLINE vfloat load_as(const char *address, i64 type) {
    return type == TYPE_F32 ? load(address) : type == TYPE_F16 ? load_f16(address) : load_bf16(address);
}

static __attribute__((noinline, unused)) vfloat load_some(const char *address, i64 type, i64 stride, i64 count) {
    union { uint32_t words[LANES]; uint16_t halves[LANES]; } raw = {{0}};
    for (i64 i = 0; i < least(count, LANES); i++) {
        if (type == TYPE_F32) raw.words[i] = LOAD(uint32_t, address + i * stride);
        else raw.halves[i] = LOAD(uint16_t, address + i * stride);
    }
    return load_as((const char *)&raw, type);
}

// Reads `count` floats of any type and stride as f32, and adds zeros up to `padded`, a multiple of LANES.
INLINE void read_row(float *target, const char *source, i64 type, i64 stride, i64 count, i64 padded) {
    i64 i = 0;
    if (type == TYPE_F32 && stride == 4)
        for (; i + LANES <= count; i += LANES) STORE(target + i, load(source + i * 4));
    else if (type == TYPE_F16 && stride == 2)
        for (; i + LANES <= count; i += LANES) STORE(target + i, load_as(source + i * 2, TYPE_F16));
    if (type == TYPE_F32 && stride == 4 && i && i < count) {
        STORE(target + i, splat(0));
        STORE(target + count - LANES, load(source + (count - LANES) * 4));
        i += LANES;
    }
    for (; i < padded; i += LANES) STORE(target + i, i < count ? load_some(source + i * stride, type, stride, count - i) : splat(0));
}

INLINE void write_row(char *target, i64 stride, const float *source, i64 count) {
    i64 i = 0;
    if (stride == 4)
        for (; i + LANES <= count; i += LANES) STORE(target + i * 4, load(source + i));
    if (i && i < count) STORE(target + (count - LANES) * 4, load(source + count - LANES));
    else for (; i < count; i++) STORE(target + i * stride, source[i]);
}

INLINE float sum_of_squares(const float *row, i64 padded) {
    vfloat even = {0}, odd = {0};
    for (i64 i = 0; i < padded; i += LANES) {
        vfloat next = multiply_add(load(row + i), load(row + i), even);
        even = odd, odd = next;
    }
    return sum_lanes(even + odd);
}
