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

enum { COLUMN = LANES * sizeof(Element), TILE_BLOCK = RUN * COLUMN, TOGETHER = 6 };

static void pack(char *tile, const char *source, i64 stride, i64 step, i64 rows, i64 columns) {
    i64 whole = rows == LANES ? columns : 0;
    __builtin_memset(tile + whole * COLUMN, 0, (round_up(columns, RUN) - whole) * COLUMN);
    for (i64 column = 0; column < columns; column++) {
        Element *target = (Element *)(tile + column * COLUMN);
        const char *first = source + column * step;
        if (whole && stride == sizeof(Element)) __builtin_memcpy(target, first, COLUMN);
        else if (whole)
            UNROLL for (int lane = 0; lane < LANES; lane++) target[lane] = LOAD(Element, first + lane * stride);
        else for (i64 lane = 0; lane < rows; lane++) target[lane] = LOAD(Element, first + lane * stride);
    }
}

// One run of two tiles. Only the first tokens to meet it ask memory for what comes next.
INLINE void accumulate(const char *block, i64 second, i64 ahead, const Floats *x, int tokens, float *sums) {
    vfloat tile[TOGETHER][2] = {{{0}}};
    _Pragma("GCC unroll 1") for (int first = 0; first < RUN; first += 4) {
        UNROLL for (int line = 0; line < 4 * COLUMN; line += 64)
            UNROLL for (int h = 0; h < 2; h++) __builtin_prefetch(block + h * second + first * COLUMN + line + ahead);
        UNROLL for (int i = 0; i < 4; i++) {
            const char *column = block + (first + i) * COLUMN;
            vfloat weights[2] = {load_as(column, TYPE), load_as(column + second, TYPE)};
            UNROLL for (int t = 0; t < tokens; t++)
                UNROLL for (int h = 0; h < 2; h++)
                    tile[t][h] = multiply_add(weights[h], splat(x[t].values[first + i]), tile[t][h]);
        }
    }
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int h = 0; h < 2; h++)
            STORE(sums + t * STRIP + h * LANES, load(sums + t * STRIP + h * LANES) + tile[t][h]);
}

static void multiply(const char *tile, i64 second, i64 blocks, const void *activations, i64 tokens, float *sums) {
    const Floats *x = activations;
    const char *end = tile + blocks * TILE_BLOCK;
    for (const char *block = tile; block < end; block += TILE_BLOCK, x += tokens) {
        // Past the end of the first tile lies the second, which is being read already.
        i64 ahead = READ_AHEAD + (block + READ_AHEAD >= tile + second ? second : 0);
        for (i64 t = 0; t < tokens; t += TOGETHER, ahead = 0) {
#define CASE(count) case count: accumulate(block, second, ahead, x + t, count, sums + t * STRIP); break;
            switch (least(tokens - t, TOGETHER)) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
        }
    }
}

static void decode(const char *tile, i64 blocks, i64 lane, float *row) {
    i64 columns = blocks * RUN;
    read_row(row, tile + lane * sizeof(Element), TYPE, COLUMN, columns, columns);
}

EXPORT const Format format = {0, 2, RUN, RUN * sizeof(Element), pack, multiply, decode};
