// Attention by online softmax over chunks of cells. A query is one head of one token, and the queries that share a
// key head share the conversion of each chunk to f32.
#pragma once

#include "vector.h"

enum {
    CHUNK = 32,  // Cells. Chunks start at multiples of it, wherever a query's window does.
    MANY = 64,   // The most queries in a block.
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
        *query = (Query){p->window ? most(last + 1 - p->window, 0) : 0, least(last + 1, cells),
                         at(&a->q, sequence, token, head), a->mask.data ? at(&a->mask, sequence, token, head) : 0,
                         at(&a->output, sequence, token, head)};
        if (query->first >= query->end) query->first = query->end = 0;
        else block->first = least(block->first, query->first), block->end = most(block->end, query->end);
    }
}

// Whether the kernels can read it where it lies, in whole groups of vectors.
INLINE int is_regular(const Array *cache) {
    return cache->type == TYPE_F16 && cache->stride[3] == 2 && cache->shape[3] == padded(cache->shape[3]);
}

INLINE void fetch(const char *start, i64 bytes) {
    for (i64 byte = 0; byte < bytes; byte += 64) __builtin_prefetch(start + byte, 0, 1);
}

// Cells [first, end) of the chunk at `start`, as padded rows of f32.
static void widen(const Array *cache, const char *head, i64 start, i64 first, i64 end, float *rows) {
    const Array from = *cache;
    i64 size = padded(from.shape[3]);
    for (i64 c = first; c < end; c++) {
        const char *cell = head + (start + c) * from.stride[1];
        if (!is_regular(&from)) read_row(rows + c * size, cell, from.type, from.stride[3], from.shape[3], size);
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
