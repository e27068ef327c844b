// Exact dot products of bytes. Each lane holds four weights of one row, and meets the same four activations.
#pragma once

#include "vector.h"

VECTOR(vshort, int16_t, LANES * 2);
VECTOR(vushort, uint16_t, LANES * 2);
VECTOR(vbytes, uint8_t, LANES * 4);

#define X86_OP(name, a, b) \
    ({ vuint result_; __asm__(name " %2, %1, %0" : "=" REGISTER(result_) : REGISTER(a), REGISTER(b)); result_; })

INLINE vuint four_levels(const int8_t *levels) { return LOAD(uint32_t, levels) + (vuint){0}; }

// Weights of 8 bits are signed. VNNI takes only unsigned ones, so there `lift` adds SIGNED_ZERO to each.
#ifdef VNNI
enum { SIGNED_ZERO = 128 };
#else
enum { SIGNED_ZERO = 0 };
#endif
INLINE vuint lift(vuint weights) { return weights ^ SIGNED_ZERO * 0x01010101u; }

// The sum over `count` vectors of weights, each of `bits` bits. No activation is -128.
INLINE vint dot(const vuint *weights, const int8_t *levels, int count, int bits) {
    vint total = {0};
#if defined(VNNI)
    vint chains[2] = {{0}, {0}};
    UNROLL for (int i = 0; i < count; i++)
        __asm__(VNNI "vpdpbusd %2, %1, %0"
                : "+" REGISTER(chains[i & 1]) : REGISTER(weights[i]), REGISTER(four_levels(levels + 4 * i)));
    total = chains[0] + chains[1];
#elif defined(X86)
    // Sums stay in 16 bits for as long as they cannot overflow.
    const int narrow = least(count, bits <= 4 ? 8 : bits == 5 ? 4 : bits == 6 ? 2 : 1);
    UNROLL for (int first = 0; first < count; first += narrow) {
        vushort pairs = {0};
        UNROLL for (int i = first; i < first + narrow; i++) {
            vuint w = weights[i], x = four_levels(levels + 4 * i);
            if (bits == 8) x = X86_OP("vpsignb", x, w), w = X86_OP("vpsignb", w, w);
            pairs += (vushort)X86_OP("vpmaddubsw", w, x);
        }
        total += (vint)X86_OP("vpmaddwd", pairs, (vshort){0} + 1);
    }
#elif defined(NEON)
    UNROLL for (int i = 0; i < count; i++)
        __asm__(".arch_extension dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(weights[i]), "w"(four_levels(levels + 4 * i)));
#else
    const int narrow = least(count, bits <= 4 ? 8 : bits == 5 ? 4 : bits == 6 ? 2 : 1);
    UNROLL for (int first = 0; first < count; first += narrow) {
        vshort pairs = {0};
        UNROLL for (int i = first; i < first + narrow; i++) {
            vshort w = (vshort)weights[i], x = (vshort)four_levels(levels + 4 * i);
            pairs += (w >> 8) * (x >> 8) + ((vshort)((vushort)w << 8) >> 8) * ((vshort)((vushort)x << 8) >> 8);
        }
        total += ((vint)pairs >> 16) + ((vint)((vuint)pairs << 16) >> 16);
    }
#endif
    return total;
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
