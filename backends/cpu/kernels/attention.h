// Attention by online softmax over chunks of cells. A query is one head of one token, and the queries that share a
// key head share the conversion of each chunk to f32.
#pragma once

#include "vector.h"

enum {
    CHUNK = 32,  // Cells. Chunks start at multiples of it, wherever a query's window does.
    RUN = 32,    // The elements of an i8 cache that usually share a scale.
    MANY = 64,   // The most queries in a block.
};

typedef struct {
    Array q, output;     // [sequences, tokens, heads, size]
    Array keys, values;  // [pages, cells, key heads, size]
    Array mask;          // [sequences, tokens, heads, cells], or null.
    Array pages, positions;  // Null when sequence i reads page i.
    Array key_scales, value_scales;  // Null unless the caches are i8.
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
    i64 sequence, key_head;
    Query queries[MANY];
} Block;

INLINE i64 padded(i64 size) { return round_up(size, 4 * LANES); }
INLINE i64 queries_per_head(const Arguments *a) { return a->q.shape[1] * (a->q.shape[2] / a->keys.shape[2]); }

// Blocks are numbered by sequence, then key head, then run of `limit` queries.
static void find_block(const Arguments *a, const Parameters *p, i64 number, i64 limit, Block *block) {
    i64 key_heads = a->keys.shape[2], group = a->q.shape[2] / key_heads;
    i64 cells = a->keys.shape[1] * (a->pages.data ? a->pages.shape[1] : 1);
    i64 runs = ceil_div(queries_per_head(a), limit), start = number % runs * limit;
    i64 key_head = number / runs % key_heads, sequence = number / runs / key_heads;
    block->count = least(limit, queries_per_head(a) - start), block->first = cells, block->end = 0;
    block->size = padded(a->q.shape[3]), block->value_size = padded(a->values.shape[3]);
    block->sequence = sequence, block->key_head = key_head;
    for (i64 i = 0; i < block->count; i++) {
        i64 token = (start + i) / group, head = key_head * group + (start + i) % group;
        i64 last = a->pages.data ? index_at(&a->positions, sequence, token)
                   : p->causal   ? cells - a->q.shape[1] + token
                                 : cells - 1;
        Query *query = &block->queries[i];
        *query = (Query){p->window ? most(last + 1 - p->window, 0) : 0, least(last + 1, cells),
                         at(&a->q, sequence, token, head), a->mask.data ? at(&a->mask, sequence, token, head) : 0,
                         at(&a->output, sequence, token, head)};
        if (query->first >= query->end) query->first = query->end = 0;
        else block->first = least(block->first, query->first), block->end = most(block->end, query->end);
    }
}

// The key head's row in one of the sequence's cells, of a cache or of its scales.
INLINE const char *row_at(const Arguments *a, const Array *cache, const Block *block, i64 cell) {
    if (!a->pages.data) return at(cache, block->sequence, cell, block->key_head);
    i64 page = clamp(index_at(&a->pages, block->sequence, cell / cache->shape[1]), cache->shape[0]);
    return at(cache, page, cell % cache->shape[1], block->key_head);
}

// Whether the kernels can read it where it lies, in whole groups of vectors.
INLINE int is_regular(const Array *cache) {
    return cache->type == TYPE_F16 && cache->stride[3] == 2 && cache->shape[3] == padded(cache->shape[3]);
}

INLINE int chunks_lie_in_one_page(const Arguments *a) {
    return !a->pages.data || a->pages.shape[1] == 1 || a->keys.shape[1] % CHUNK == 0;
}

INLINE void fetch(const char *start, i64 bytes) {
    for (i64 byte = 0; byte < bytes; byte += 64) __builtin_prefetch(start + byte, 0, 1);
}

// Whether the caches are i8, with a scale for each RUN elements, and the kernels can read them where they lie.
INLINE int are_regular_codes(const Arguments *a) {
    i64 size = a->keys.shape[3];
    return a->key_scales.data && a->keys.stride[3] == 1 && a->values.stride[3] == 1 && size == padded(size) &&
           size == RUN * a->key_scales.shape[3] && a->key_scales.stride[3] == 2 && a->value_scales.stride[3] == 2;
}

INLINE vfloat load_scale(const char *address) {
    vhalf bits = (vhalf){0} + LOAD(uint16_t, address);
#if defined(X86)
    vfloat wide;
    __asm__("vcvtph2ps %1, %0" : "=" REGISTER(wide) : REGISTER(bits));
    return wide;
#else
    return load_f16((const char *)&bits);
#endif
}

INLINE vfloat load_codes(const char *address) {
    vint wide;
#if defined(X86)
    __asm__("vpmovsxbd %1, %0" : "=" REGISTER(wide) : "m"(*(const char(*)[LANES])address));
#else
    wide = CONVERT(LOAD(vbyte, address), vint) << 24 >> 24;
#endif
    return CONVERT(wide, vfloat);
}

static void dequantise(float *row, const Array *cache, const char *codes, const Array *scales, const char *scale) {
    i64 run = cache->shape[3] / scales->shape[3], step = cache->stride[3];
    for (i64 d = 0; d < cache->shape[3]; scale += scales->stride[3]) {
        vfloat factor = load_scale(scale);
        i64 end = d + run;
        for (; step == 1 && d + LANES <= end; d += LANES) STORE(row + d, load_codes(codes + d) * factor);
        for (; d < end; d++) row[d] = (int8_t)codes[d * step] * factor[0];
    }
    for (i64 d = cache->shape[3]; d < padded(cache->shape[3]); d++) row[d] = 0;
}

// Cells [first, end) of the chunk at `start`, as padded rows of f32.
static void widen(const Arguments *a, const Array *cache, const Array *scales, const Block *block, i64 start, i64 first,
                  i64 end, float *rows) {
    if (first >= end) return;
    const Array from = *cache;
    i64 size = padded(from.shape[3]), together = chunks_lie_in_one_page(a);
    const char *cells = row_at(a, cache, block, start), *factors = scales->data ? row_at(a, scales, block, start) : 0;
    for (i64 c = first; c < end; c++) {
        const char *cell = together ? cells + c * from.stride[1] : row_at(a, cache, block, start + c);
        if (factors) {
            const char *scale = together ? factors + c * scales->stride[1] : row_at(a, scales, block, start + c);
            fetch(cell + CHUNK * from.stride[1], from.shape[3]);
            dequantise(rows + c * size, &from, cell, scales, scale);
        } else if (!is_regular(&from)) read_row(rows + c * size, cell, from.type, from.stride[3], from.shape[3], size);
        else for (i64 d = 0; d < size; d += 4 * LANES) {
            fetch(cell + CHUNK * from.stride[1] + 2 * d, 8 * LANES);
            UNROLL for (int i = 0; i < 4; i++)
                STORE(rows + c * size + d + i * LANES, load_as(cell + 2 * (d + i * LANES), TYPE_F16));
        }
    }
}

// What to subtract from scores. A query that has seen nothing so far must not get infinity minus infinity.
INLINE vfloat baseline(vfloat top) { return choose(top == -INFINITE, splat(0), top); }
INLINE vfloat reciprocal(vfloat total) { return choose(total == 0, total, 1 / total); }
