// Attention by online softmax over chunks of cells. A query is one head of one token, and the queries that share a
// key head share the conversion of each chunk to f32.
#include "vector.h"

enum {
    CHUNK = 32,  // Cells. Chunks start at multiples of it, wherever a query's window does.
    PARTS = 4,   // `attend_few` deals chunks out to this many parts, whatever the threads, rows and context.
    FEW = 32,    // The most queries in an item of `attend_few`.
    MANY = 64,   // The same for `attend_many`.
    WIDE = 2 * LANES,
};

typedef struct {
    Array q, output;     // [sequences, tokens, heads, size]
    Array keys, values;  // [slots, cells, key heads, size]
    Array mask;          // [sequences, tokens, heads, cells], or null.
    Array slots, positions;  // Null when sequence i reads slot i.
    float *partials;
} Arguments;

typedef struct {
    double scale;
    i64 window, causal;
} Parameters;

typedef struct {
    i64 first, end;  // The cells that it sees.
    const char *q, *mask;
    char *output;
} Query;

typedef struct {
    i64 count, first, end;
    i64 size, value_size;  // Padded.
    const char *keys, *values;
    Query queries[MANY];
} Block;

INLINE i64 padded(i64 size) { return round_up(size, 4 * LANES); }
INLINE i64 queries_per_head(const Arguments *a) { return a->q.shape[1] * (a->q.shape[2] / a->keys.shape[2]); }

// Blocks are numbered by sequence, then key head, then run of `limit` queries.
static void find_block(const Arguments *a, const Parameters *p, i64 number, i64 limit, Block *block) {
    i64 key_heads = a->keys.shape[2], group = a->q.shape[2] / key_heads, cells = a->keys.shape[1];
    i64 runs = pieces(queries_per_head(a), limit), start = number % runs * limit;
    i64 key_head = number / runs % key_heads, sequence = number / runs / key_heads;
    i64 slot = a->slots.data ? clamp(index_at(&a->slots, sequence, 0), a->keys.shape[0]) : sequence;
    block->count = least(limit, queries_per_head(a) - start), block->first = cells, block->end = 0;
    block->size = padded(a->q.shape[3]), block->value_size = padded(a->values.shape[3]);
    block->keys = at(&a->keys, slot, 0, key_head), block->values = at(&a->values, slot, 0, key_head);
    for (i64 i = 0; i < block->count; i++) {
        i64 token = (start + i) / group, head = key_head * group + (start + i) % group;
        i64 last = a->slots.data ? index_at(&a->positions, sequence, token)
                   : p->causal   ? cells - a->q.shape[1] + token
                                 : cells - 1;
        Query *query = &block->queries[i];
        *query = (Query){p->window ? most(last + 1 - p->window, 0) : 0, least(last + 1, cells), at(&a->q, sequence, token, head),
                         a->mask.data ? at(&a->mask, sequence, token, head) : 0, at(&a->output, sequence, token, head)};
        if (query->first >= query->end) query->first = query->end = 0;
        else block->first = least(block->first, query->first), block->end = most(block->end, query->end);
    }
}

INLINE void fetch_cell(const Array *cache, const char *head, i64 cell) {
    for (i64 byte = 0; byte < cache->shape[3] * (cache->type == TYPE_F32 ? 4 : 2); byte += 64)
        __builtin_prefetch(head + cell * cache->stride[1] + byte);
}

// Converts the cells of a chunk that the block sees, and asks memory for those `ahead` cells further on.
static void read_chunk(const Array *cache, const char *head, const Block *block, i64 start, i64 ahead, float *rows) {
    i64 size = padded(cache->shape[3]);
    for (i64 cell = most(start, block->first); cell < least(start + CHUNK, block->end); cell++) {
        if (cell + ahead < block->end) fetch_cell(cache, head, cell + ahead);
        read_row(rows + (cell - start) * size, head + cell * cache->stride[1], cache->type, cache->stride[3], cache->shape[3], size);
    }
}

// What to subtract from scores. A query that has seen nothing so far must not get infinity minus infinity.
INLINE vfloat baseline(vfloat top) { return choose(top == -INFINITE, splat(0), top); }
INLINE vfloat reciprocal(vfloat total) { return choose(total == 0, total, 1 / total); }

// A query's sum of values over one part, before it is divided. The two vectors come after the values.
typedef struct {
    vfloat top, total;
} Progress;

INLINE i64 partial_floats(const Block *block) { return block->value_size + 2 * LANES; }

INLINE void attend_chunk(const Arguments *a, const Parameters *p, const Block *block, const Query *query, i64 start,
                         const float *q, const float *keys, const float *values, float *sums) {
    i64 first = most(query->first - start, 0), end = least(query->end - start, CHUNK), size = block->size;
    if (first >= end) return;
    Progress *progress = (Progress *)(sums + block->value_size);
    vfloat scores[CHUNK / LANES], top = progress->top;
    i64 vectors = pieces(end, LANES);
    for (i64 v = 0; v < vectors; v++) {
        vfloat dots[LANES] = {{0}};
        for (i64 d = 0; d < size; d += LANES)
            UNROLL for (int c = 0; c < LANES; c++) dots[c] = multiply_add(load(q + d), load(keys + (v * LANES + c) * size + d), dots[c]);
        vfloat score = sum_each(dots) * (float)p->scale;
        i64 cell = start + v * LANES;
        if (query->mask) score += load_some(query->mask + cell * a->mask.stride[3], TYPE_F32, a->mask.stride[3], query->end - cell);
        vint cells = LANE_NUMBERS + (int32_t)(v * LANES);
        scores[v] = choose((cells >= (int32_t)first) & (cells < (int32_t)end), score, splat(-INFINITE));
        top = larger(scores[v], top);
    }
    top = splat(largest_lane(top));
    vfloat fade = exponential(progress->top - baseline(top)), total = progress->total * fade;
    for (i64 v = 0; v < vectors; v++) total += scores[v] = exponential(scores[v] - baseline(top));
    *progress = (Progress){top, total};
    const float *weights = (const float *)scores;
    for (i64 d = 0; d < block->value_size; d += 4 * LANES) {
        vfloat even[4], odd[4] = {{0}};
        UNROLL for (int i = 0; i < 4; i++) even[i] = load(sums + d + i * LANES) * fade;
#define ADD_CELL(chain, c) \
    UNROLL for (int i = 0; i < 4; i++) \
        chain[i] = multiply_add(splat(weights[c]), load(values + (c) * block->value_size + d + i * LANES), chain[i]);
        i64 c = first;
        for (; c + 1 < end; c += 2) {
            ADD_CELL(even, c)
            ADD_CELL(odd, c + 1)
        }
        if (c < end) ADD_CELL(even, c)
        UNROLL for (int i = 0; i < 4; i++) STORE(sums + d + i * LANES, even[i] + odd[i]);
    }
}

INLINE float *partials_of(const Arguments *a, const Block *block, i64 item) {
    return a->partials + item * least(queries_per_head(a), FEW) * partial_floats(block);
}

INLINE i64 first_chunk(const Block *block, i64 part) {
    i64 chunk = block->first / CHUNK;
    return (chunk + (part - chunk % PARTS + PARTS) % PARTS) * CHUNK;
}

// An item is one part of one block. Cells go across the lanes.
KERNEL(attend_few, Arguments, Parameters) {
    Block block;
    for (i64 item = begin; item < end; item++) {
        if (item == begin || item % PARTS == 0) find_block(a, p, item / PARTS, FEW, &block);
        i64 start = first_chunk(&block, item % PARTS), pitch = partial_floats(&block);
        if (start >= block.end) continue;
        for (i64 cell = start; cell < least(start + CHUNK, block.end); cell++) fetch_cell(&a->keys, block.keys, cell);
        for (i64 cell = start; cell < least(start + CHUNK, block.end); cell++) fetch_cell(&a->values, block.values, cell);
        float *keys = (float *)worker->scratch, *values = keys + CHUNK * block.size, *q = values + CHUNK * block.value_size;
        float *sums = partials_of(a, &block, item);
        __builtin_memset(sums, 0, block.count * pitch * sizeof(float));
        for (i64 i = 0; i < block.count; i++) {
            read_row(q + i * block.size, block.queries[i].q, a->q.type, a->q.stride[3], a->q.shape[3], block.size);
            ((Progress *)(sums + i * pitch + block.value_size))->top = splat(-INFINITE);
        }
        for (; start < block.end; start += PARTS * CHUNK) {
            read_chunk(&a->keys, block.keys, &block, start, PARTS * CHUNK, keys);
            read_chunk(&a->values, block.values, &block, start, PARTS * CHUNK, values);
            for (i64 i = 0; i < block.count; i++)
                attend_chunk(a, p, &block, &block.queries[i], start, q + i * block.size, keys, values, sums + i * pitch);
        }
    }
}

// An item is a block. A part in which a query saw nothing adds exact zeros.
KERNEL(join_parts, Arguments, Parameters) {
    Block block;
    float *row = (float *)worker->scratch;
    for (i64 item = begin; item < end; item++) {
        find_block(a, p, item, FEW, &block);
        for (i64 i = 0; i < block.count; i++) {
            const float *parts[PARTS];
            int count = 0;
            for (i64 part = 0; part < PARTS; part++)
                if (first_chunk(&block, part) < block.end)
                    parts[count++] = partials_of(a, &block, item * PARTS + part) + i * partial_floats(&block);
            vfloat top = splat(-INFINITE), total = {0}, fades[PARTS];
            for (int part = 0; part < count; part++) top = larger(((const Progress *)(parts[part] + block.value_size))->top, top);
            for (int part = 0; part < count; part++) {
                const Progress *progress = (const Progress *)(parts[part] + block.value_size);
                fades[part] = exponential(progress->top - baseline(top));
                total += progress->total * fades[part];
            }
            vfloat scale = reciprocal(splat(sum_lanes(total)));
            for (i64 d = 0; d < block.value_size; d += LANES) {
                vfloat sum = {0};
                for (int part = 0; part < count; part++) sum += load(parts[part] + d) * fades[part];
                STORE(row + d, sum * scale);
            }
            write_row(block.queries[i].output, a->output.stride[3], row, a->output.shape[3]);
        }
    }
}

// tile[i] += the sum over j of scalars[i * i_step + j * j_step] * wide[j], where a wide value is two vectors.
INLINE void outer_products(vfloat tile[4][2], const float *scalars, i64 i_step, i64 j_step, const vfloat (*wide)[2], i64 count) {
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
            read_chunk(&a->keys, block.keys, &block, start, CHUNK, keys);
            read_chunk(&a->values, block.values, &block, start, CHUNK, values);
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
