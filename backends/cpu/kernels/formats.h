// Decodes a run of 32 weights of the type that FORMAT_* names, for all the rows of a tile at once.
//
// Byte positions are those of the type's own block. Bytes [HALVES_FROM, HALVES_TO) are 16-bit fields, or one single
// byte, and the rest are 32-bit words. weight = scale * (code - ZERO) + offset, for each of GROUPS parts of the run.
#pragma once

#include "dot.h"

typedef struct {
    vuint codes[8];
    vfloat scale[2], offset[2];
} Run;

#define WORD(offset) LOAD(vuint, block + (offset) * LANES)
#define HALF(offset) load_f16(block + (offset) * LANES)
#define EACH_WORD UNROLL for (int i = 0; i < 8; i++)
#define EACH_GROUP UNROLL for (int g = 0; g < 2; g++)
#define DECODE INLINE void decode_run(const char *block, int run, Run *out)

// `width` bits of each of a word's four bytes, moved from position `from` to position `to`.
INLINE vuint field(vuint word, int from, int width, int to) {
    return (from >= to ? word >> (from - to) : word << (to - from)) & (((1u << width) - 1) << to) * 0x01010101u;
}

// `width` bits of one byte of the words that start at `offset`.
INLINE vint bits_of(const char *block, int offset, int byte, int from, int width) {
    return (vint)(WORD(offset + (byte & ~3)) >> (8 * (byte & 3) + from)) & ((1 << width) - 1);
}

INLINE vuint nibbles(const char *block, int offset, int i) { return field(WORD(offset + 4 * (i & 3)), i & 4, 4, 0); }
INLINE vfloat real(vint whole) { return CONVERT(whole, vfloat); }

// Q4_K and Q5_K pack eight scales, then eight minimums, of six bits each into twelve bytes.
INLINE vfloat six_bits(const char *block, int run, int which) {
    if (run < 4) return real(bits_of(block, 4, 4 * which + run, 0, 6));
    vuint whole = field(WORD(12), 4 * which, 4, 0) | field(WORD(4 + 4 * which), 6, 2, 4);
    return real((vint)(whole >> 8 * (run & 3)) & 63);
}

static const int8_t NONLINEAR[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
static const int8_t DOUBLED_E2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

#define TRAITS(block, bytes, halves_from, halves_to, bits, zero, groups, offset) \
    enum { BLOCK = block, BYTES = bytes, HALVES_FROM = halves_from, HALVES_TO = halves_to, \
           BITS = bits, ZERO = zero, GROUPS = groups, HAS_OFFSET = offset };

#if defined(FORMAT_Q4_0)
TRAITS(32, 18, 0, 2, 4, 8, 1, 0)
DECODE {
    EACH_WORD out->codes[i] = nibbles(block, 2, i);
    out->scale[0] = HALF(0);
}

#elif defined(FORMAT_Q4_1)
TRAITS(32, 20, 0, 4, 4, 0, 1, 1)
DECODE {
    EACH_WORD out->codes[i] = nibbles(block, 4, i);
    out->scale[0] = HALF(0), out->offset[0] = HALF(2);
}

#elif defined(FORMAT_Q5_0)
TRAITS(32, 22, 0, 2, 5, 16, 1, 0)
#define FIFTH_BITS 2  // Packing moves bit 4i + b of this word to bit i of byte b.
DECODE {
    EACH_WORD out->codes[i] = nibbles(block, 6, i) | field(WORD(FIFTH_BITS), i, 1, 4);
    out->scale[0] = HALF(0);
}

#elif defined(FORMAT_Q5_1)
TRAITS(32, 24, 0, 4, 5, 0, 1, 1)
#define FIFTH_BITS 4
DECODE {
    EACH_WORD out->codes[i] = nibbles(block, 8, i) | field(WORD(FIFTH_BITS), i, 1, 4);
    out->scale[0] = HALF(0), out->offset[0] = HALF(2);
}

#elif defined(FORMAT_Q8_0)
TRAITS(32, 34, 0, 2, 8, SIGNED_ZERO, 1, 0)
DECODE {
    EACH_WORD out->codes[i] = lift(WORD(2 + 4 * i));
    out->scale[0] = HALF(0);
}

#elif defined(FORMAT_Q2_K)
TRAITS(256, 84, 80, 84, 2, 0, 2, 1)
DECODE {
    EACH_WORD out->codes[i] = field(WORD(16 + run / 4 * 32 + 4 * i), run % 4 * 2, 2, 0);
    EACH_GROUP {
        out->scale[g] = HALF(80) * real(bits_of(block, 0, 2 * run + g, 0, 4));
        out->offset[g] = -HALF(82) * real(bits_of(block, 0, 2 * run + g, 4, 4));
    }
}

#elif defined(FORMAT_Q3_K)
TRAITS(256, 110, 108, 110, 3, 4, 2, 0)
DECODE {
    EACH_WORD out->codes[i] = field(WORD(32 + run / 4 * 32 + 4 * i), run % 4 * 2, 2, 0) | field(WORD(4 * i), run, 1, 2);
    EACH_GROUP {
        int group = 2 * run + g;
        vint factor = bits_of(block, 96, group % 8, group / 8 * 4, 4) |
            bits_of(block, 104, group % 4, group / 4 * 2, 2) << 4;
        out->scale[g] = HALF(108) * real(factor - 32);
    }
}

#elif defined(FORMAT_Q4_K)
TRAITS(256, 144, 0, 4, 4, 0, 1, 1)
DECODE {
    EACH_WORD out->codes[i] = field(WORD(16 + run / 2 * 32 + 4 * i), run % 2 * 4, 4, 0);
    out->scale[0] = HALF(0) * six_bits(block, run, 0), out->offset[0] = -HALF(2) * six_bits(block, run, 1);
}

#elif defined(FORMAT_Q5_K)
TRAITS(256, 176, 0, 4, 5, 0, 1, 1)
DECODE {
    EACH_WORD out->codes[i] = field(WORD(48 + run / 2 * 32 + 4 * i), run % 2 * 4, 4, 0) |
        field(WORD(16 + 4 * i), run, 1, 4);
    out->scale[0] = HALF(0) * six_bits(block, run, 0), out->offset[0] = -HALF(2) * six_bits(block, run, 1);
}

#elif defined(FORMAT_Q6_K)
TRAITS(256, 210, 208, 210, 6, 32, 2, 0)
DECODE {
    EACH_WORD out->codes[i] = field(WORD(run / 4 * 64 + run % 2 * 32 + 4 * i), (run & 2) * 2, 4, 0) |
                              field(WORD(128 + run / 4 * 32 + 4 * i), run % 4 * 2, 2, 4);
    EACH_GROUP out->scale[g] = HALF(208) * real((vint)(WORD(192 + run / 2 * 4) << (24 - (run % 2 * 2 + g) * 8)) >> 24);
}

#elif defined(FORMAT_IQ4_NL)
TRAITS(32, 18, 0, 2, 8, SIGNED_ZERO, 1, 0)
DECODE {
    EACH_WORD out->codes[i] = lift(look_up(NONLINEAR, nibbles(block, 2, i)));
    out->scale[0] = HALF(0);
}

#elif defined(FORMAT_IQ4_XS)
TRAITS(256, 136, 0, 4, 8, SIGNED_ZERO, 1, 0)
DECODE {
    EACH_WORD out->codes[i] = lift(look_up(NONLINEAR, nibbles(block, 8 + 16 * run, i)));
    vint high = CONVERT(LOAD(vhalf, block + 2 * LANES), vint) >> 2 * run & 3;
    out->scale[0] = HALF(0) * real((bits_of(block, 4, run / 2, run % 2 * 4, 4) | high << 4) - 32);
}

#elif defined(FORMAT_MXFP4)
TRAITS(32, 17, 0, 1, 8, SIGNED_ZERO, 1, 0)
DECODE {
    EACH_WORD out->codes[i] = lift(look_up(DOUBLED_E2M1, nibbles(block, 1, i)));
    vint exponent = CONVERT(LOAD(vbyte, block), vint);
    out->scale[0] = choose(exponent < 2, (vfloat)((exponent + 1) << 21), (vfloat)((exponent - 1) << 23));
}
#endif
