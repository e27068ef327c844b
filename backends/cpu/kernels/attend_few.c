// Attention for decoding and verifying. A query keeps its bits whatever the threads, the rows and the context.
#include "attention.h"

enum {
    PARTS = 4,     // Chunks are dealt out in turn to this many parts, which are joined afterwards.
    FEW = 32,      // The most queries in a block.
    TOGETHER = 3,  // The most queries that share each load.
};

// Some cells of one key head. While cell c is read, the row at next + ahead[c] is asked of memory.
typedef struct {
    const char *cells;
    i64 pitch;
    const char *next;
    const i64 *ahead;
    const char *scales;
    i64 scale_pitch;
} Chunk;

enum { TYPE_CODES = -1 };

INLINE int bytes_of(int type) { return type == TYPE_CODES ? 1 : type == TYPE_F16 ? 2 : 4; }

// Vector i of the four of cell c that start at element d.
INLINE vfloat load_cell(Chunk chunk, int type, i64 c, i64 d, int i) {
    const char *start = chunk.cells + c * chunk.pitch + (d + i * LANES) * bytes_of(type);
    if (type != TYPE_CODES) return load_as(start, type);
    return load_codes(start) * load_scale(chunk.scales + c * chunk.scale_pitch + 2 * ((uint64_t)d / RUN + i * LANES / RUN));
}

static const i64 NOWHERE[CHUNK];

// A query's sum of values over one part, before it is divided. The two vectors come after the values.
typedef struct {
    vfloat top, total;
} Progress;

INLINE i64 partial_floats(const Block *block) { return block->value_size + 2 * LANES; }

// The products of `count` queries with cells [first, end), each still spread over a vector.
INLINE void score(Chunk keys, int type, i64 first, i64 end, const float *q, i64 size, int count,
                  vfloat (*dots)[CHUNK]) {
    const int bytes = bytes_of(type);
    for (i64 c = first / 4 * 4; c < end; c += 4) {
        vfloat tile[TOGETHER][4] = {{{0}}};
        for (i64 group = 0; group < size; group += 4 * LANES) {
            UNROLL for (int i = 0; i < 4; i++) fetch(keys.next + keys.ahead[c + i] + group * bytes, 4 * LANES * bytes);
            UNROLL for (int v = 0; v < 4; v++)
                UNROLL for (int i = 0; i < 4; i++) {
                    i64 d = group + v * LANES;
                    vfloat key = load_cell(keys, type, least(c + i, end - 1), group, v);
                    UNROLL for (int n = 0; n < count; n++)
                        tile[n][i] = multiply_add(load(q + n * size + d), key, tile[n][i]);
                }
        }
        UNROLL for (int i = 0; i < 4 * count; i++) dots[i / 4][c + i % 4] = tile[i / 4][i % 4];
    }
}

// Turns a query's products into weights, 0 for the cells that it does not see, and gives its earlier sums' factor.
static vfloat weigh(const Arguments *a, float scale, const Query *query, i64 start, i64 end, const vfloat *dots,
                    Progress *progress, vfloat *weights) {
    vfloat top = progress->top;
    i64 vectors = ceil_div(end, LANES);
    for (i64 v = 0; v < vectors; v++) {
        vfloat spread[LANES];
        UNROLL for (int i = 0; i < LANES; i++) spread[i] = dots[v * LANES + i];
        vfloat scores = sum_each(spread) * scale;
        i64 cell = start + v * LANES;
        if (query->mask)
            scores += load_some(query->mask + cell * a->mask.stride[3], TYPE_F32, a->mask.stride[3], query->end - cell);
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

INLINE void mix(Chunk values, int type, i64 first, i64 end, const float (*weights)[CHUNK], const vfloat *fades,
                int count, float *sums, i64 size, i64 pitch) {
    const int bytes = bytes_of(type);
    for (i64 d = 0; d < size; d += 4 * LANES) {
        vfloat tile[TOGETHER][4];
        UNROLL for (int i = 0; i < 4 * count; i++)
            tile[i / 4][i % 4] = load(sums + i / 4 * pitch + d + i % 4 * LANES) * fades[i / 4];
        for (i64 c = first; c < end; c++) {
            fetch(values.next + values.ahead[c] + d * bytes, 4 * LANES * bytes);
            UNROLL for (int i = 0; i < 4; i++) {
                vfloat value = load_cell(values, type, c, d, i);
                UNROLL for (int n = 0; n < count; n++)
                    tile[n][i] = multiply_add(splat(weights[n][c]), value, tile[n][i]);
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

INLINE void attend_head(const Arguments *a, const Parameters *p, const Block *block, i64 start, Chunk keys,
                        Chunk values, int type, const float *q, float *sums) {
    for (i64 i = 0, left; (left = block->count - i); keys.ahead = values.ahead = NOWHERE) {
        if (left == 1) attend_chunk(a, p, block, i, 1, start, keys, values, type, q, sums), i += 1;
        else if (left == 2 || left == 4) attend_chunk(a, p, block, i, 2, start, keys, values, type, q, sums), i += 2;
        else attend_chunk(a, p, block, i, 3, start, keys, values, type, q, sums), i += 3;
    }
}

static void attend_irregular_head(const Arguments *a, const Parameters *p, const Block *block, i64 start,
                                  const float *q, float *sums, float *rows) {
    i64 first = most(block->first - start, 0), end = least(block->end - start, CHUNK);
    float *value_rows = rows + CHUNK * block->size;
    widen(a, &a->keys, &a->key_scales, block, start, first, end, rows);
    widen(a, &a->values, &a->value_scales, block, start, first, end, value_rows);
    Chunk keys = {(char *)rows, block->size * sizeof(float), (char *)rows, NOWHERE};
    Chunk values = {(char *)value_rows, block->value_size * sizeof(float), (char *)rows, NOWHERE};
    for (i64 i = 0; i < block->count; i++) attend_chunk(a, p, block, i, 1, start, keys, values, TYPE_F32, q, sums);
}

INLINE Chunk chunk_at(const Arguments *a, const Array *cache, const Array *scales, const Block *block, i64 start,
                      i64 next, const i64 *ahead) {
    Chunk chunk = {row_at(a, cache, block, start), cache->stride[1], row_at(a, cache, block, next), ahead};
    if (scales->data) {
        chunk.scales = row_at(a, scales, block, start), chunk.scale_pitch = scales->stride[1];
        fetch(row_at(a, scales, block, next), CHUNK * scales->stride[1]);
    }
    return chunk;
}

// An item is one part of the blocks of several adjacent key heads. Cells go across the lanes.
//
// A head's rows lie far apart, and memory gives such pieces slowly. So the heads take turns on each chunk, and
// between them they fetch the next chunk in the order in which it is stored.
KERNEL(attend_few, Arguments, Parameters) {
    i64 key_heads = a->keys.shape[2], runs = ceil_div(queries_per_head(a), FEW), teams = ceil_div(key_heads, p->heads);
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
                read_row(q + h * q_floats + i * blocks->size, blocks[h].queries[i].q, a->q.type, a->q.stride[3],
                         a->q.shape[3], blocks->size);
            }
        int coded = are_regular_codes(a);
        int regular = (coded || (is_regular(&a->keys) && is_regular(&a->values))) && chunks_lie_in_one_page(a);
        for (; start < blocks->end; start += PARTS * CHUNK) {
            i64 next = start + PARTS * CHUNK < blocks->end ? start + PARTS * CHUNK :
                first_chunk(blocks, (part + 1) % PARTS);
            i64 ahead[CHUNK], cell = 0, column = 0, cells = part + 1 < PARTS || next > start ? blocks->end - next : 0;
            if (cells <= 0) next = start, cells = 0;
            Chunk keys = chunk_at(a, &a->keys, &a->key_scales, blocks, start, next, ahead);
            Chunk values = chunk_at(a, &a->values, &a->value_scales, blocks, start, next, ahead);
            for (i64 h = 0; h < heads; h++) {
                float *sums = partials + h * partials_step;
                if (!regular) {
                    attend_irregular_head(a, p, &blocks[h], start, q + h * q_floats, sums, rows);
                    continue;
                }
                for (int c = 0; c < CHUNK; c++) {
                    ahead[c] = (cell < cells ? cell : 0) * a->keys.stride[1] + column * a->keys.stride[2];
                    if (++column == heads) column = 0, cell++;
                }
                if (coded) attend_head(a, p, &blocks[h], start, keys, values, TYPE_CODES, q + h * q_floats, sums);
                else attend_head(a, p, &blocks[h], start, keys, values, TYPE_F16, q + h * q_floats, sums);
                keys.cells += a->keys.stride[2], values.cells += a->values.stride[2];
                if (coded) keys.scales += a->key_scales.stride[2], values.scales += a->value_scales.stride[2];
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
            for (int part = 0; part < count; part++)
                top = larger(((const Progress *)(parts[part] + block.value_size))->top, top);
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
