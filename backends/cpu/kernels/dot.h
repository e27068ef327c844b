// Exact dot products of bytes. Each lane holds four weights of one row, and meets the same four activations.
#pragma once

#include "vector.h"

VECTOR(vshort, int16_t, LANES * 2);
VECTOR(vushort, uint16_t, LANES * 2);
VECTOR(vbytes, uint8_t, LANES * 4);

// Volatile, so that the compiler keeps the order that `dot` chose.
#define X86_OP(name, a, b) \
    ({ \
        vuint result_; \
        __asm__ volatile(name " %2, %1, %0" : "=" REGISTER(result_) : REGISTER(a), REGISTER(b)); \
        result_; \
    })

enum { TOGETHER = 4 };  // The most tokens that `dot` takes.

INLINE vshort low_bytes(vuint bytes) { return (vshort)((vushort)bytes << 8) >> 8; }

// Weights of 8 bits are signed. VNNI takes only unsigned ones, so there `lift` adds SIGNED_ZERO to each.
#ifdef VNNI
enum { SIGNED_ZERO = 128 };
#else
enum { SIGNED_ZERO = 0 };
#endif
INLINE vuint lift(vuint weights) { return weights ^ SIGNED_ZERO * 0x01010101u; }

#ifdef I8MM
#define ARM_OP(name, lanes, a, b) \
    ({ \
        vuint result_; \
        __asm__(name " %0." lanes ", %1." lanes ", %2." lanes : "=w"(result_) : "w"(a), "w"(b)); \
        result_; \
    })
VECTOR(vlong, uint64_t, 2);

// `dot` for even counts. One instruction multiplies eight levels of two tokens by eight weights of two rows.
INLINE void dot_in_pairs(const vuint *weights, int count, const int8_t *levels, int pitch, int tokens, vint *totals) {
    vuint squares[TOGETHER / 2][2] = {0};
    UNROLL for (int i = 0; i < count; i += 2) {
        vuint rows[2] = {ARM_OP("zip1", "4s", weights[i], weights[i + 1]), ARM_OP("zip2", "4s", weights[i], weights[i + 1])};
        UNROLL for (int t = 0; t < tokens; t += 2) {
            vlong x = {LOAD(uint64_t, levels + t * pitch + 4 * i), LOAD(uint64_t, levels + (t + 1) * pitch + 4 * i)};
            UNROLL for (int half = 0; half < 2; half++)
                __asm__(".arch_extension i8mm\n smmla %0.4s, %1.16b, %2.16b"
                        : "+w"(squares[t / 2][half]) : "w"(x), "w"(rows[half]));
        }
    }
    UNROLL for (int t = 0; t < tokens; t += 2) {
        totals[t] = (vint)ARM_OP("zip1", "2d", squares[t / 2][0], squares[t / 2][1]);
        totals[t + 1] = (vint)ARM_OP("zip2", "2d", squares[t / 2][0], squares[t / 2][1]);
    }
}
#endif

// The totals of `tokens` tokens, whose levels are `pitch` bytes apart, over `count` vectors of weights of `bits` bits.
// The tokens take turns, so that no instruction waits for the one before it. No level is -128.
INLINE void dot(const vuint *weights, int count, int bits, const int8_t *levels, int pitch, int tokens, vint *totals) {
#ifdef I8MM
    if (count % 2 == 0 && tokens % 2 == 0) return dot_in_pairs(weights, count, levels, pitch, tokens, totals);
#endif
#if !defined(VNNI) && !defined(NEON)
    // Sums stay in 16 bits for as long as they cannot overflow.
    const int narrow = least(count, bits <= 4 ? 8 : bits == 5 ? 4 : bits == 6 ? 2 : 1);
    vshort pairs[TOGETHER];
#endif
    UNROLL for (int i = 0; i < count; i++) {
        vuint w = weights[i];
#if defined(X86) && !defined(VNNI)
        vuint magnitudes = bits == 8 ? X86_OP("vpsignb", w, w) : w;
#endif
        UNROLL for (int t = 0; t < tokens; t++) {
            vuint x = LOAD(uint32_t, levels + t * pitch + 4 * i) + (vuint){0};
            if (i == 0) totals[t] = (vint){0};
#if defined(VNNI)
            __asm__(VNNI "vpdpbusd %2, %1, %0" : "+" REGISTER(totals[t]) : REGISTER(w), REGISTER(x));
#elif defined(NEON)
            __asm__(".arch_extension dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(totals[t]) : "w"(w), "w"(x));
#elif defined(X86)
            vshort products = (vshort)X86_OP("vpmaddubsw", magnitudes, bits == 8 ? X86_OP("vpsignb", x, w) : x);
            pairs[t] = i % narrow ? (vshort)X86_OP("vpaddw", pairs[t], products) : products;
            if ((i + 1) % narrow) continue;
            vint wide = (vint)X86_OP("vpmaddwd", pairs[t], (vshort){0} + 1);
            totals[t] = i < narrow ? wide : (vint)X86_OP("vpaddd", totals[t], wide);
#else
            vshort products = ((vshort)w >> 8) * ((vshort)x >> 8) + low_bytes(w) * low_bytes(x);
            pairs[t] = i % narrow ? pairs[t] + products : products;
            if ((i + 1) % narrow == 0) totals[t] += ((vint)pairs[t] >> 16) + ((vint)((vuint)pairs[t] << 16) >> 16);
#endif
        }
    }
}

// Replaces each byte, from 0 to 15, by an entry of the table.
INLINE vuint look_up(const int8_t table[16], vuint codes) {
    vbytes entries;
#if defined(X86) || defined(NEON)
    UNROLL for (int i = 0; i < LANES / 4; i++) __builtin_memcpy((char *)&entries + 16 * i, table, 16);
#ifdef X86
    return X86_OP("vpshufb", entries, codes);
#else
    __asm__("tbl %0.16b, {%1.16b}, %2.16b" : "=w"(codes) : "w"(entries), "w"(codes));
    return codes;
#endif
#else
    for (int i = 0; i < LANES * 4; i++) entries[i] = table[((vbytes)codes)[i]];
    return (vuint)entries;
#endif
}
