// Attention for prompts, as two small matrix products for each chunk.
#include "attention.h"

enum { WIDE = 2 * LANES };

// tile[i] += the sum over j of scalars[i * i_step + j * j_step] * wide[j], where a wide value is two vectors.
INLINE void outer_products(vfloat tile[4][2], const float *scalars, i64 i_step, i64 j_step, const vfloat (*wide)[2],
                           i64 count) {
    for (i64 j = 0; j < count; j++)
        UNROLL for (int i = 0; i < 4; i++)
            UNROLL for (int h = 0; h < 2; h++)
                tile[i][h] = multiply_add(splat(scalars[i * i_step + j * j_step]), wide[j][h], tile[i][h]);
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
    for (i64 c = first / 4 * 4; c < end; c += 4) {
        vfloat tile[4][2] = {{{0}}};
        outer_products(tile, keys + c * block->size, block->size, 1, band->q, a->q.shape[3]);
        UNROLL for (int i = 0; i < 8; i++) scores[c + i / 2][i % 2] = tile[i / 2][i % 2] * (float)p->scale;
    }
    for (i64 i = index * WIDE; a->mask.data && i < least(block->count, (index + 1) * WIDE); i++)
        for (i64 c = first; c < end; c++)
            ((float *)scores[c])[i % WIDE] += LOAD(float, block->queries[i].mask + (start + c) * a->mask.stride[3]);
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
    for (i64 d = 0; d < a->values.shape[3]; d += 4) {
        vfloat tile[4][2];
        UNROLL for (int i = 0; i < 8; i++) tile[i / 2][i % 2] = band->sums[d + i / 2][i % 2] * fade[i % 2];
        outer_products(tile, values + first * block->value_size + d, 1, block->value_size, scores + first, end - first);
        UNROLL for (int i = 0; i < 8; i++) band->sums[d + i / 2][i % 2] = tile[i / 2][i % 2];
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
        i64 count = pieces(block.count, WIDE), floats = block.size + block.value_size;
        __builtin_memset(rest, 0, count * floats * sizeof *rest);
        for (i64 b = 0; b < count; b++, rest += floats)
            bands[b] = (Band){rest, rest + block.size, {splat(-INFINITE), splat(-INFINITE)}, .first = block.end};
        for (i64 i = 0; i < block.count; i++) {
            const Query *query = &block.queries[i];
            Band *band = &bands[i / WIDE];
            read_row(keys, query->q, a->q.type, a->q.stride[3], a->q.shape[3], block.size);
            write_row((char *)band->q + i % WIDE * sizeof(float), sizeof *rest, keys, a->q.shape[3]);
            ((int32_t *)band->firsts)[i % WIDE] = query->first, ((int32_t *)band->ends)[i % WIDE] = query->end;
            if (query->end) band->first = least(band->first, query->first), band->end = most(band->end, query->end);
        }
        for (i64 start = block.first / CHUNK * CHUNK; start < block.end; start += CHUNK) {
            i64 first = most(block.first - start, 0), last = least(block.end - start, CHUNK);
            widen(&a->keys, block.keys, start, first, last, keys);
            widen(&a->values, block.values, start, first, last, values);
            for (i64 b = 0; b < count; b++) attend_band(a, p, &block, b, &bands[b], start, keys, values);
        }
        for (i64 b = 0; b < count; b++)
            for (int h = 0; h < 2; h++) {
                vfloat scale = reciprocal(bands[b].total[h]);
                for (i64 d = 0; d < a->values.shape[3]; d++) bands[b].sums[d][h] *= scale;
            }
        for (i64 i = 0; i < block.count; i++)
            for (i64 d = 0; d < a->values.shape[3]; d++)
                STORE(block.queries[i].output + d * a->output.stride[3], ((float *)bands[i / WIDE].sums[d])[i % WIDE]);
    }
}
