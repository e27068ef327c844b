// Attention for prompts, as two small matrix products for each chunk.
#include "attention.h"
#define SUM_IN_F32
#include "numbers.h"

enum { WIDE = 2 * LANES, TALL = 2 * TILE_VECTORS };

// tile[i] += the sum over j of scalars[i * i_step + j * j_step] * wide[j], where a wide value is two vectors.
INLINE void outer_products(vfloat tile[TALL][2], const float *scalars, i64 i_step, i64 j_step,
                           const vfloat (*wide)[2], i64 count) {
    for (i64 j = 0; j < count; j++)
        UNROLL for (int i = 0; i < TALL; i++)
            UNROLL for (int h = 0; h < 2; h++)
                tile[i][h] = multiply_add(splat(scalars[i * i_step + j * j_step]), wide[j][h], tile[i][h]);
}

// target[j * rows + i] = source[i * columns + j]. Both sizes are multiples of LANES.
static void turn(float *target, const float *source, i64 rows, i64 columns) {
    for (i64 i = 0; i < rows; i += LANES)
        for (i64 j = 0; j < columns; j += LANES) {
            vfloat square[LANES];
            UNROLL for (int n = 0; n < LANES; n++) square[n] = load(source + (i + n) * columns + j);
            transpose(square);
            UNROLL for (int n = 0; n < LANES; n++) STORE(target + (j + n) * rows + i, square[n]);
        }
}

// WIDE queries, one to a lane.
typedef struct {
    vfloat (*q)[2], (*sums)[2];
    vfloat top[2], total[2];
    vint firsts[2], ends[2];
    i64 first, end;
} Band;

INLINE void attend_band(const Arguments *a, const Parameters *p, const Block *block, i64 index, Band *band, i64 start,
                        const float *keys, const float *values) {
    i64 first = most(band->first - start, 0), end = least(band->end - start, CHUNK);
    if (first >= end) return;
    vfloat scores[CHUNK][2], fade[2];
    for (i64 c = first / TALL * TALL; c < end; c += TALL) {
        vfloat tile[TALL][2] = {{{0}}};
        outer_products(tile, keys + c * block->size, block->size, 1, band->q, a->q.shape[3]);
        UNROLL for (int i = 0; i < 2 * TALL; i++) scores[c + i / 2][i % 2] = tile[i / 2][i % 2] * (float)p->scale;
    }
    if (a->mask.data) {
        const Query *queries = block->queries + index * WIDE;
        i64 count = least(WIDE, block->count - index * WIDE), step = a->mask.stride[3], differ = 0;
        for (i64 i = 1; i < count; i++) differ |= queries[i].mask != queries[0].mask;
        float rows[WIDE][CHUNK];
        vfloat added[CHUNK][2];
        for (i64 i = 0; i < (differ ? WIDE : 1); i++)
            read_row(rows[i], queries[least(i, count - 1)].mask + start * step, TYPE_F32, step, end, CHUNK);
        if (differ) turn((float *)added, rows[0], WIDE, CHUNK);
        for (i64 c = first; c < end; c++)
            UNROLL for (int h = 0; h < 2; h++) scores[c][h] += differ ? added[c][h] : splat(rows[0][c]);
    }
    for (int h = 0; h < 2; h++) {
        vfloat top = band->top[h];
        for (i64 c = first; c < end; c++) {
            int32_t cell = start + c;
            scores[c][h] = choose((band->firsts[h] <= cell) & (band->ends[h] > cell), scores[c][h], splat(-INFINITE));
            top = larger(scores[c][h], top);
        }
        fade[h] = exponential(band->top[h] - baseline(top));
        vfloat total = band->total[h] * fade[h];
        for (i64 c = first; c < end; c++) total += scores[c][h] = exponential(scores[c][h] - baseline(top));
        band->top[h] = top, band->total[h] = total;
    }
    for (i64 d = 0; d < a->values.shape[3]; d += TALL) {
        vfloat tile[TALL][2];
        UNROLL for (int i = 0; i < 2 * TALL; i++) tile[i / 2][i % 2] = band->sums[d + i / 2][i % 2] * fade[i % 2];
        outer_products(tile, values + first * block->value_size + d, 1, block->value_size, scores + first, end - first);
        UNROLL for (int i = 0; i < 2 * TALL; i++) band->sums[d + i / 2][i % 2] = tile[i / 2][i % 2];
    }
}

// An item is a block. Queries go across the lanes.
KERNEL(attend_many, Arguments, Parameters) {
    Block block;
    Band bands[MANY / WIDE];
    for (i64 item = begin; item < end; item++) {
        find_block(a, p, item, MANY, &block);
        float *keys = (float *)worker->scratch, *values = keys + CHUNK * block.size;
        vfloat(*rest)[2] = (void *)(values + CHUNK * block.value_size);
        i64 count = ceil_div(block.count, WIDE), floats = block.size + block.value_size;
        __builtin_memset(rest, 0, count * floats * sizeof *rest);
        for (i64 b = 0; b < count; b++, rest += floats)
            bands[b] = (Band){rest, rest + block.size, {splat(-INFINITE), splat(-INFINITE)}, .first = block.end};
        for (i64 i = 0; i < block.count; i++) {
            const Query *query = &block.queries[i];
            Band *band = &bands[i / WIDE];
            if (i % WIDE == 0 && block.count - i < WIDE) __builtin_memset(keys, 0, WIDE * block.size * sizeof(float));
            read_row(keys + i % WIDE * block.size, query->q, a->q.type, a->q.stride[3], a->q.shape[3], block.size);
            if (i % WIDE == WIDE - 1 || i == block.count - 1) turn((float *)band->q, keys, WIDE, block.size);
            ((int32_t *)band->firsts)[i % WIDE] = query->first, ((int32_t *)band->ends)[i % WIDE] = query->end;
            if (query->end) band->first = least(band->first, query->first), band->end = most(band->end, query->end);
        }
        for (i64 start = block.first / CHUNK * CHUNK; start < block.end; start += CHUNK) {
            i64 first = most(block.first - start, 0), last = least(block.end - start, CHUNK);
            widen(a, &a->keys, &a->key_scales, &block, start, first, last, keys);
            widen(a, &a->values, &a->value_scales, &block, start, first, last, values);
            for (i64 b = 0; b < count; b++) attend_band(a, p, &block, b, &bands[b], start, keys, values);
        }
        for (i64 b = 0; b < count; b++)
            for (int h = 0; h < 2; h++) {
                vfloat scale = reciprocal(bands[b].total[h]);
                for (i64 d = 0; d < a->values.shape[3]; d++) bands[b].sums[d][h] *= scale;
            }
        for (i64 i = 0; i < block.count; i++) {
            if (i % WIDE == 0) turn(values, (const float *)bands[i / WIDE].sums, block.value_size, WIDE);
            write_row(block.queries[i].output, a->output.stride[3], values + i % WIDE * block.value_size, a->values.shape[3]);
        }
    }
}
