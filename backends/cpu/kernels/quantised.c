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

INLINE void accumulate(const Run *run, const Quantised *x, int tokens, vfloat *sums) {
    UNROLL for (int g = 0; g < GROUPS; g++) {
        vint totals[TOGETHER];
        dot(run->codes + g * GROUP / 4, GROUP / 4, BITS, x->levels + g * GROUP, sizeof *x, tokens, totals);
        UNROLL for (int t = 0; t < tokens; t++) {
            vfloat *sum = sums + t * STRIP / LANES, product = real(totals[t]);
            vfloat level_sum = splat(GROUPS == 1 ? x[t].sum : x[t].half_sums[g]);
            // These are whole numbers below 2^24, so the zero comes off exactly.
            if (ZERO > 0) product = multiply_add(level_sum, splat(-ZERO), product);
            if (HAS_OFFSET)
                *sum = multiply_add(multiply_add(product, run->scale[g], level_sum * run->offset[g]),
                                    splat(x[t].scale), *sum);
            else *sum = multiply_add(product, run->scale[g] * x[t].scale, *sum);
        }
    }
}

INLINE void start_run(const char *block, int index, Run *run) {
    UNROLL for (int line = 0; line < TILE_BLOCK / RUNS; line += 64)
        __builtin_prefetch(block + index * (TILE_BLOCK / RUNS) + line + READ_AHEAD);
    decode_run(block, index, run);
}

static void multiply(const char *tile, i64 second, i64 blocks, const void *activations, i64 tokens, float *sums) {
    const Quantised *x = activations;
    const char *end = tile + blocks * TILE_BLOCK;
    Run run;
    if (tokens == 1) {
        vfloat sum = load(sums);
        for (const char *block = tile; block < end; block += TILE_BLOCK)
            UNROLL for (int index = 0; index < RUNS; index++) {
                start_run(block, index, &run);
                accumulate(&run, x++, 1, &sum);
            }
        STORE(sums, sum);
        return;
    }
    // A decoded run stays in registers while the tokens go by.
    for (const char *block = tile; block < end; block += TILE_BLOCK)
        for (int index = 0; index < RUNS; index++, x += tokens) {
#define CASE(known) case known: start_run(block, known % RUNS, &run); break;
            switch (index) {
                CASE(0) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
                default: start_run(block, RUNS - 1, &run);
            }
            i64 t = 0;
            for (; t + TOGETHER <= tokens; t += TOGETHER)
                accumulate(&run, x + t, TOGETHER, (vfloat *)(sums + t * STRIP));
            if (tokens & 2) accumulate(&run, x + t, 2, (vfloat *)(sums + t * STRIP)), t += 2;
            if (tokens & 1) accumulate(&run, x + t, 1, (vfloat *)(sums + t * STRIP));
        }
}

static void decode(const char *tile, i64 blocks, i64 lane, float *row) {
    for (i64 index = 0; index < blocks * RUNS; index++) {
        Run run;
        decode_run(tile + index / RUNS * TILE_BLOCK, index % RUNS, &run);
        for (int i = 0; i < RUN; i++) {
            uint8_t code = run.codes[i / 4][lane] >> i % 4 * 8;
            float weight = run.scale[i / GROUP][lane] * (int8_t)(code - ZERO);
            row[index * RUN + i] = HAS_OFFSET ? weight + run.offset[i / GROUP][lane] : weight;
        }
    }
}

EXPORT const Format format = {1, 1, BLOCK, BYTES, pack, multiply, decode};
