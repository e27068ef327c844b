// Tiles of one block-quantised type, and their product with int8 activations.
#include "formats.h"
#include "tiles.h"

enum { RUNS = BLOCK / RUN, GROUP = RUN / GROUPS, TILE_BLOCK = BYTES * LANES };

static void pack(char *tile, const char *source, i64 stride, i64 step, i64 rows, i64 columns) {
    for (i64 index = 0; index < columns / BLOCK; index++) {
        char *block = tile + index * TILE_BLOCK;
        if (rows < LANES) __builtin_memset(block, 0, TILE_BLOCK);
        for (i64 lane = 0; lane < rows; lane++) {
            const char *row = source + lane * stride + index * BYTES;
#define SPREAD(Type, from, to) \
    UNROLL for (int i = from; i + (int)sizeof(Type) <= to; i += sizeof(Type)) \
        STORE(block + i * LANES + lane * sizeof(Type), LOAD(Type, row + i));
            SPREAD(uint32_t, 0, HALVES_FROM)
            SPREAD(uint8_t, 0, HALVES_TO % 2)
            SPREAD(uint16_t, HALVES_FROM, HALVES_TO)
            SPREAD(uint32_t, HALVES_TO, BYTES)
        }
#ifdef FIFTH_BITS
        vuint moved = {0};
        EACH_WORD moved |= ((WORD(FIFTH_BITS) >> 4 * i & 15) * 0x00204081 & 0x01010101) << i;
        STORE(block + FIFTH_BITS * LANES, moved);
#endif
    }
}

INLINE vfloat accumulate(const Run *run, const Quantised *x, vfloat sum) {
    vfloat total;
    UNROLL for (int g = 0; g < GROUPS; g++) {
        vfloat product = real(dot(run->codes + g * GROUP / 4, x->levels + g * GROUP, GROUP / 4, BITS));
        vfloat levels = splat(GROUPS == 1 ? x->sum : x->half_sums[g]);
        if (ZERO != 0) product = multiply_add(levels, splat(-ZERO), product);
        total = g ? multiply_add(product, run->scale[g], total) : product * run->scale[g];
        if (HAS_MINIMUM) total = multiply_add(levels, -run->minimum[g], total);
    }
    return multiply_add(total, splat(x->scale), sum);
}

INLINE void start_run(const char *block, int index, Run *run) {
    UNROLL for (int line = 0; line < TILE_BLOCK / RUNS; line += 64)
        __builtin_prefetch(block + index * (TILE_BLOCK / RUNS) + line + READ_AHEAD);
    decode_run(block, index, run);
}

static void multiply(const char *tile, i64 blocks, const void *activations, i64 tokens, float *sums) {
    const Quantised *x = activations;
    const char *end = tile + blocks * TILE_BLOCK;
    Run run;
    if (tokens == 1) {
        vfloat sum = load(sums);
        for (const char *block = tile; block < end; block += TILE_BLOCK)
            UNROLL for (int index = 0; index < RUNS; index++) {
                start_run(block, index, &run);
                sum = accumulate(&run, x++, sum);
            }
        STORE(sums, sum);
        return;
    }
    // A decoded run stays in registers while the tokens go by.
    for (const char *block = tile; block < end; block += TILE_BLOCK)
        UNROLL for (int index = 0; index < RUNS; index++) {
            start_run(block, index, &run);
            for (float *sum = sums; sum < sums + tokens * STRIP; sum += STRIP) STORE(sum, accumulate(&run, x++, load(sum)));
        }
}

static void decode(const char *tile, i64 blocks, i64 lane, float *row) {
    for (i64 index = 0; index < blocks * RUNS; index++) {
        Run run;
        decode_run(tile + index / RUNS * TILE_BLOCK, index % RUNS, &run);
        for (int i = 0; i < RUN; i++) {
            uint8_t code = run.codes[i / 4][lane] >> i % 4 * 8;
            float weight = run.scale[i / GROUP][lane] * (int8_t)(code - ZERO);
            row[index * RUN + i] = HAS_MINIMUM ? weight - run.minimum[i / GROUP][lane] : weight;
        }
    }
}

EXPORT const Format format = {1, BLOCK, BYTES, pack, multiply, decode};
