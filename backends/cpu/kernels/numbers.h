// What blocked.c multiplies: the type that SUM_IN_* names, or for BYTES four 8-bit integers in a word.
#pragma once

#include "dot.h"

enum { TYPE_OTHER = 3, TYPE_U8, TYPE_I8 };  // After those of step.h. The first is the type of the sums.
enum { ROWS, COLUMNS };

#if defined(SUM_IN_F32)
typedef float number;
#elif defined(SUM_IN_F64)
typedef double number;
#elif defined(SUM_IN_I64) || defined(SUM_IN_U64)
typedef uint64_t number;
#else
typedef uint32_t number;
#endif

#ifdef SUM_IN_BYTES
#define CELLS 4  // Of the depth, in one number.
#define ONES 0x01010101u
#else
#define CELLS 1
#endif

#ifdef SUM_IN_F32
enum { NATIVE = TYPE_F32 };
#else
enum { NATIVE = TYPE_OTHER };
#endif

enum { WIDTH = LANES * 4 / sizeof(number) };
VECTOR(vnumber, number, WIDTH);

INLINE i64 size_of(i64 type) { return type == NATIVE ? sizeof(number) : type >= TYPE_U8 ? 1 : 2; }
INLINE vnumber spread(number value) { return value - (vnumber){0}; }

#if defined(SUM_IN_BYTES)
// Rows are unsigned and columns signed, as VNNI takes them. The others are moved by 128, which the epilogue undoes.
INLINE number flip(i64 type, int side) { return type == (side == ROWS ? TYPE_I8 : TYPE_U8) ? 0x80 * ONES : 0; }
INLINE vnumber load_vector(const char *address, i64 type, int side) { return LOAD(vnumber, address) ^ flip(type, side); }

INLINE number load_number(const char *start, const i64 *offsets, i64 count, i64 type, int side) {
    number word = 0;
    for (int i = 0; i < least(count, CELLS); i++) word |= (number)(uint8_t)(start[offsets[i]] ^ flip(type, side)) << 8 * i;
    return word;
}

INLINE vnumber add_product(vnumber row, vnumber column, vnumber sum) {
#if defined(VNNI)
    __asm__(VNNI "vpdpbusd %2, %1, %0" : "+" REGISTER(sum) : REGISTER(row), REGISTER(column));
    return sum;
#elif defined(X86)
    return sum + X86_OP("vpmaddwd", (vushort)row & 255, low_bytes(column)) +
           X86_OP("vpmaddwd", (vushort)row >> 8, (vshort)column >> 8);
#else
    vint even = (vint)((vshort)((vushort)row & 255) * low_bytes(column));
    vint odd = (vint)((vshort)((vushort)row >> 8) * ((vshort)column >> 8));
    return sum + (vnumber)((even >> 16) + ((vint)((vuint)even << 16) >> 16) + (odd >> 16) + ((vint)((vuint)odd << 16) >> 16));
#endif
}
#elif defined(SUM_IN_F32)
INLINE vnumber load_vector(const char *address, i64 type, int side) { return load_as(address, type); }

INLINE number load_number(const char *start, const i64 *offsets, i64 count, i64 type, int side) {
    if (type == TYPE_F32) return LOAD(float, start + *offsets);
    vhalf bits = {LOAD(uint16_t, start + *offsets)};
    return (type == TYPE_F16 ? load_f16((const char *)&bits) : load_bf16((const char *)&bits))[0];
}

INLINE vnumber add_product(vnumber row, vnumber column, vnumber sum) { return multiply_add(row, column, sum); }
#else
INLINE vnumber load_vector(const char *address, i64 type, int side) { return LOAD(vnumber, address); }
INLINE number load_number(const char *start, const i64 *offsets, i64 count, i64 type, int side) {
    return LOAD(number, start + *offsets);
}

INLINE vnumber add_product(vnumber row, vnumber column, vnumber sum) {
#if defined(SUM_IN_F64) && defined(X86)
    __asm__("vfmadd231pd %2, %1, %0" : "+" REGISTER(sum) : REGISTER(row), REGISTER(column));
    return sum;
#else
    return row * column + sum;
#endif
}
#endif

#define LOWER_OF_PAIR(lane, s) (lane & s ? LANES + (lane ^ s) : lane)
#define UPPER_OF_PAIR(lane, s) (lane & s ? LANES + lane : lane ^ s)

// Exchanges ever smaller squares. A 64-bit number is two lanes, which stay together.
INLINE void transpose(vnumber square[WIDTH]) {
#define EXCHANGE(s) \
    UNROLL for (int i = 0, apart = s * WIDTH / LANES; i < WIDTH; i++) \
        if (apart && !(i & apart)) { \
            vuint low = (vuint)square[i], high = (vuint)square[i + apart]; \
            square[i] = (vnumber)SHUFFLE(low, high, LOWER_OF_PAIR, s); \
            square[i + apart] = (vnumber)SHUFFLE(low, high, UPPER_OF_PAIR, s); \
        }
    EACH_DISTANCE(EXCHANGE)
#undef EXCHANGE
}
