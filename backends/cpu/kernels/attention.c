// Attention by online softmax over chunks of cells. A query is one head of one token, and the queries that share a
// key head share the conversion of each chunk to f32.
#include "vector.h"

enum {
    CHUNK = 32,  // Cells. Chunks start at multiples of it, wherever a query's window does.
    PARTS = 4,   // `attend_few` deals chunks out to this many parts, whatever the threads, rows and context.
    FEW = 32,    // The most queries in an item of `attend_few`.
    MANY = 64,   // The same for `attend_many`.
    TOGETHER = 3,  // The most queries that share each load in `attend_few`.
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
    i64 heads;  // Key heads in an item of `attend_few`.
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

// Some cells of one key head. While cell c is read, the row at next + ahead[c] is asked of memory.
typedef struct {
    const char *cells;
    i64 pitch;
    const char *next;
    const i64 *ahead;
} Chunk;

static const i64 NOWHERE[CHUNK];

// Whether the kernels can read it where it lies, in whole groups of vectors.
INLINE int is_regular(const Array *cache) {
    return cache->type == TYPE_F16 && cache->stride[3] == 2 && cache->shape[3] == padded(cache->shape[3]);
}

INLINE void fetch(const char *start, i64 bytes) {
    for (i64 byte = 0; byte < bytes; byte += 64) __builtin_prefetch(start + byte, 0, 1);
}

// Cells [first, end) of the chunk at `start`, as padded rows of f32.
static Chunk widen(const Array *cache, const char *head, i64 start, i64 first, i64 end, float *rows) {
    const Array from = *cache;
    i64 size = padded(from.shape[3]);
    for (i64 c = first; c < end; c++) {
        const char *cell = head + (start + c) * from.stride[1];
        if (!is_regular(&from)) read_row(rows + c * size, cell, from.type, from.stride[3], from.shape[3], size);
        else for (i64 d = 0; d < size; d += 4 * LANES) {
            fetch(cell + CHUNK * from.stride[1] + 2 * d, 8 * LANES);
            UNROLL for (int i = 0; i < 4; i++) STORE(rows + c * size + d + i * LANES, load_as(cell + 2 * (d + i * LANES), TYPE_F16));
        }
    }
    return (Chunk){(const char *)rows, size * sizeof(float), (const char *)rows, NOWHERE};
}

// What to subtract from scores. A query that has seen nothing so far must not get infinity minus infinity.
INLINE vfloat baseline(vfloat top) { return choose(top == -INFINITE, splat(0), top); }
INLINE vfloat reciprocal(vfloat total) { return choose(total == 0, total, 1 / total); }

// A query's sum of values over one part, before it is divided. The two vectors come after the values.
typedef struct {
    vfloat top, total;
} Progress;

INLINE i64 partial_floats(const Block *block) { return block->value_size + 2 * LANES; }

// The products of `count` queries with cells [first, end), each still spread over a vector.
INLINE void score(Chunk keys, int type, i64 first, i64 end, const float *q, i64 size, int count, vfloat (*dots)[CHUNK]) {
    const int bytes = type == TYPE_F16 ? 2 : 4;
    for (i64 c = first / 4 * 4; c < end; c += 4) {
        const char *cells[4];
        vfloat tile[TOGETHER][4] = {{{0}}};
        UNROLL for (int i = 0; i < 4; i++) cells[i] = keys.cells + least(c + i, end - 1) * keys.pitch;
        for (i64 group = 0; group < size; group += 4 * LANES) {
            UNROLL for (int i = 0; i < 4; i++) fetch(keys.next + keys.ahead[c + i] + group * bytes, 8 * LANES);
            UNROLL for (int v = 0; v < 4; v++)
                UNROLL for (int i = 0; i < 4; i++) {
                    i64 d = group + v * LANES;
                    vfloat key = load_as(cells[i] + d * bytes, type);
                    UNROLL for (int n = 0; n < count; n++) tile[n][i] = multiply_add(load(q + n * size + d), key, tile[n][i]);
                }
        }
        UNROLL for (int i = 0; i < 4 * count; i++) dots[i / 4][c + i % 4] = tile[i / 4][i % 4];
    }
}

// Turns a query's products into weights, which are 0 for the cells that it does not see. Gives its earlier sums' factor.
static vfloat weigh(const Arguments *a, float scale, const Query *query, i64 start, i64 end, const vfloat *dots,
                    Progress *progress, vfloat *weights) {
    vfloat top = progress->top;
    i64 vectors = pieces(end, LANES);
    for (i64 v = 0; v < vectors; v++) {
        vfloat spread[LANES];
        UNROLL for (int i = 0; i < LANES; i++) spread[i] = dots[v * LANES + i];
        vfloat scores = sum_each(spread) * scale;
        i64 cell = start + v * LANES;
        if (query->mask) scores += load_some(query->mask + cell * a->mask.stride[3], TYPE_F32, a->mask.stride[3], query->end - cell);
        vint cells = LANE_NUMBERS + (int32_t)cell;
        weights[v] = choose((cells >= (int32_t)query->first) & (cells < (int32_t)query->end), scores, splat(-INFINITE));
        top = larger(weights[v], top);
    }
    top = splat(largest_lane(top));
    vfloat fade = exponential(progress->top - baseline(top)), total = progress->total * fade;
    for (i64 v = 0; v < vectors; v++) total += weights[v] = exponential(weights[v] - baseline(top));
    *progress = (Progress){top, total};
    return fade;
}

INLINE void mix(Chunk values, int type, i64 first, i64 end, const float (*weights)[CHUNK], const vfloat *fades, int count,
                float *sums, i64 size, i64 pitch) {
    const int bytes = type == TYPE_F16 ? 2 : 4;
    for (i64 d = 0; d < size; d += 4 * LANES) {
        vfloat tile[TOGETHER][4];
        UNROLL for (int i = 0; i < 4 * count; i++) tile[i / 4][i % 4] = load(sums + i / 4 * pitch + d + i % 4 * LANES) * fades[i / 4];
        for (i64 c = first; c < end; c++) {
            const char *cell = values.cells + c * values.pitch + d * bytes;
            fetch(values.next + values.ahead[c] + d * bytes, 8 * LANES);
            UNROLL for (int i = 0; i < 4; i++) {
                vfloat value = load_as(cell + i * LANES * bytes, type);
                UNROLL for (int n = 0; n < count; n++) tile[n][i] = multiply_add(splat(weights[n][c]), value, tile[n][i]);
            }
        }
        UNROLL for (int i = 0; i < 4 * count; i++) STORE(sums + i / 4 * pitch + d + i % 4 * LANES, tile[i / 4][i % 4]);
    }
}

// Takes `count` queries, from number `index` on, through one chunk. How queries are grouped changes no bits.
INLINE void attend_chunk(const Arguments *a, const Parameters *p, const Block *block, i64 index, int count, i64 start,
                         Chunk keys, Chunk values, int type, const float *q, float *sums) {
    i64 first = most(block->first - start, 0), end = least(block->end - start, CHUNK), pitch = partial_floats(block);
    vfloat dots[TOGETHER][CHUNK], weights[TOGETHER][CHUNK / LANES], fades[TOGETHER];
    sums += index * pitch;
    score(keys, type, first, end, q + index * block->size, block->size, count, dots);
    for (int n = 0; n < count; n++) {
        Progress *progress = (Progress *)(sums + n * pitch + block->value_size);
        fades[n] = weigh(a, p->scale, &block->queries[index + n], start, end, dots[n], progress, weights[n]);
    }
    mix(values, type, first, end, (const float(*)[CHUNK])weights, fades, count, sums, block->value_size, pitch);
}

INLINE float *partials_of(const Arguments *a, const Block *block, i64 item) {
    return a->partials + item * least(queries_per_head(a), FEW) * partial_floats(block);
}

INLINE i64 first_chunk(const Block *block, i64 part) {
    i64 chunk = block->first / CHUNK;
    return (chunk + (part - chunk % PARTS + PARTS) % PARTS) * CHUNK;
}

static void attend_head(const Arguments *a, const Parameters *p, const Block *block, i64 start, Chunk keys, Chunk values,
                        const float *q, float *sums) {
    for (i64 i = 0, left; (left = block->count - i); keys.ahead = values.ahead = NOWHERE) {
        if (left == 1) attend_chunk(a, p, block, i, 1, start, keys, values, TYPE_F16, q, sums), i += 1;
        else if (left == 2 || left == 4) attend_chunk(a, p, block, i, 2, start, keys, values, TYPE_F16, q, sums), i += 2;
        else attend_chunk(a, p, block, i, 3, start, keys, values, TYPE_F16, q, sums), i += 3;
    }
}

static void attend_irregular_head(const Arguments *a, const Parameters *p, const Block *block, i64 start, const float *q,
                                  float *sums, float *rows) {
    i64 first = most(block->first - start, 0), end = least(block->end - start, CHUNK);
    Chunk keys = widen(&a->keys, block->keys, start, first, end, rows);
    Chunk values = widen(&a->values, block->values, start, first, end, rows + CHUNK * block->size);
    for (i64 i = 0; i < block->count; i++) attend_chunk(a, p, block, i, 1, start, keys, values, TYPE_F32, q, sums);
}

// An item is one part of the blocks of several adjacent key heads. Cells go across the lanes.
//
// A head's rows lie far apart, and memory gives such pieces slowly. So the heads take turns on each chunk, and
// between them they fetch the next chunk in the order in which it is stored.
KERNEL(attend_few, Arguments, Parameters) {
    i64 key_heads = a->keys.shape[2], runs = pieces(queries_per_head(a), FEW), teams = pieces(key_heads, p->heads);
    char *rest = worker->scratch;
    Block *blocks = carve(&rest, p->heads * sizeof(Block));
    i64 q_floats = FEW * padded(a->q.shape[3]);
    float *q = carve(&rest, p->heads * q_floats * sizeof(float)), *rows = (float *)rest;
    for (i64 item = begin; item < end; item++) {
        i64 part = item % PARTS, run = item / PARTS % runs, team = item / PARTS / runs, head = team % teams * p->heads;
        i64 heads = least(p->heads, key_heads - head), number = (team / teams * key_heads + head) * runs + run;
        if (item == begin || part == 0)
            for (i64 h = 0; h < heads; h++) find_block(a, p, number + h * runs, FEW, &blocks[h]);
        i64 start = first_chunk(blocks, part), pitch = partial_floats(blocks);
        if (start >= blocks->end) continue;
        float *partials = partials_of(a, blocks, number * PARTS + part);
        i64 partials_step = partials_of(a, blocks, runs * PARTS) - a->partials;
        for (i64 h = 0; h < heads; h++)
            for (i64 i = 0; i < blocks->count; i++) {
                float *sums = partials + h * partials_step + i * pitch;
                for (i64 d = 0; d < blocks->value_size; d += LANES) STORE(sums + d, splat(0));
                *(Progress *)(sums + blocks->value_size) = (Progress){splat(-INFINITE), splat(0)};
                read_row(q + h * q_floats + i * blocks->size, blocks[h].queries[i].q, a->q.type, a->q.stride[3], a->q.shape[3], blocks->size);
            }
        int regular = is_regular(&a->keys) && is_regular(&a->values);
        for (; start < blocks->end; start += PARTS * CHUNK) {
            i64 next = start + PARTS * CHUNK < blocks->end ? start + PARTS * CHUNK : first_chunk(blocks, (part + 1) % PARTS);
            i64 ahead[CHUNK], cell = 0, column = 0, cells = part + 1 < PARTS || next > start ? blocks->end - next : 0;
            for (i64 h = 0; h < heads; h++) {
                float *sums = partials + h * partials_step;
                if (!regular) {
                    attend_irregular_head(a, p, &blocks[h], start, q + h * q_floats, sums, rows);
                    continue;
                }
                for (int c = 0; c < CHUNK; c++) {
                    ahead[c] = (cell < cells ? next + cell : start) * a->keys.stride[1] + column * a->keys.stride[2];
                    if (++column == heads) column = 0, cell++;
                }
                Chunk keys = {blocks[h].keys + start * a->keys.stride[1], a->keys.stride[1], blocks->keys, ahead};
                Chunk values = {blocks[h].values + start * a->values.stride[1], a->values.stride[1], blocks->values, ahead};
                attend_head(a, p, &blocks[h], start, keys, values, q + h * q_floats, sums);
            }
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
