// Tiles of the float type that FORMAT_* names, and their product with f32 activations.
#include "tiles.h"

#if defined(FORMAT_F32)
typedef uint32_t Element;
enum { TYPE = TYPE_F32 };
#elif defined(FORMAT_F16)
typedef uint16_t Element;
enum { TYPE = TYPE_F16 };
#else
typedef uint16_t Element;
enum { TYPE = TYPE_BF16 };
#endif

enum { COLUMN = LANES * sizeof(Element), TILE_BLOCK = FLOAT_RUN * COLUMN };

static void pack(char *tile, const char *source, i64 stride, i64 step, i64 rows, i64 columns) {
    i64 whole = rows == LANES ? columns : 0;
    __builtin_memset(tile + whole * COLUMN, 0, (round_up(columns, FLOAT_RUN) - whole) * COLUMN);
    for (i64 column = 0; column < columns; column++) {
        Element *target = (Element *)(tile + column * COLUMN);
        const char *first = source + column * step;
        if (whole && stride == sizeof(Element)) __builtin_memcpy(target, first, COLUMN);
        else if (whole) UNROLL for (int lane = 0; lane < LANES; lane++) target[lane] = LOAD(Element, first + lane * stride);
        else for (i64 lane = 0; lane < rows; lane++) target[lane] = LOAD(Element, first + lane * stride);
    }
}

// Two short chains and a late addition keep the multipliers busy even for one token.
INLINE vfloat accumulate(const vfloat *weights, const Floats *x, vfloat sum) {
    vfloat chains[2] = {weights[0] * x->values[0], weights[1] * x->values[1]};
    UNROLL for (int i = 2; i < FLOAT_RUN; i++) chains[i & 1] = multiply_add(weights[i], splat(x->values[i]), chains[i & 1]);
    return sum + (chains[0] + chains[1]);
}

static void multiply(const char *tile, i64 blocks, const void *activations, i64 tokens, float *sums) {
    const Floats *x = activations;
    vfloat weights[FLOAT_RUN], only = load(sums);
    for (const char *block = tile; block < tile + blocks * TILE_BLOCK; block += TILE_BLOCK) {
        UNROLL for (int line = 0; line < TILE_BLOCK; line += 64) __builtin_prefetch(block + line + READ_AHEAD);
        UNROLL for (int i = 0; i < FLOAT_RUN; i++) weights[i] = load_as(block + i * COLUMN, TYPE);
        if (tokens == 1) only = accumulate(weights, x++, only);
        else for (float *sum = sums; sum < sums + tokens * STRIP; sum += STRIP) STORE(sum, accumulate(weights, x++, load(sum)));
    }
    if (tokens == 1) STORE(sums, only);
}

static void decode(const char *tile, i64 blocks, i64 lane, float *row) {
    i64 columns = blocks * FLOAT_RUN;
    read_row(row, tile + lane * sizeof(Element), TYPE, COLUMN, columns, round_up(columns, LANES));
}

EXPORT const Format format = {0, FLOAT_RUN, FLOAT_RUN * sizeof(Element), pack, multiply, decode};
