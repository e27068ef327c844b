// Causal convolution and the gated delta rule.
//
// An item is one slice of the state, for all sequences. It stays in scratch while the tokens go by, and each snapshot
// is written once, straight to its place, which may be in the cache that it came from.
#include "vector.h"

enum { CHANNELS = 256, ROWS = 32 };

typedef struct {
    Array cache, slots, rewind, counts, y, snapshots;
} State;

typedef struct {
    i64 index, count;
    const char *start;  // Null for zeros.
    char *snapshots;    // Null for nowhere.
} Sequence;

// There are two turns for each sequence. One whose slot is outside the cache reads another's row, so it goes first.
static int find_sequence(const State *state, i64 store, i64 turn, Sequence *sequence) {
    i64 index = turn % state->y.shape[0], slot = index_at(&state->slots, index, 0),
        rewind = index_at(&state->rewind, index, 0);
    i64 row = store ? slot : index, inside = row >= 0 && row < state->snapshots.shape[0];
    const Array *cache = &state->cache;
    *sequence = (Sequence){index, clamp(index_at(&state->counts, index, 0), state->y.shape[1] + 1),
                           rewind < 0 ? 0 : at(cache, clamp(slot, cache->shape[0]), clamp(rewind, cache->shape[1]), 0),
                           inside ? at(&state->snapshots, row, 0, 0) : 0};
    return (slot == clamp(slot, cache->shape[0])) == turn / state->y.shape[0];
}

// Snapshots [*first, the result) are the state after `done` tokens.
INLINE i64 snapshots_due(const State *state, const Sequence *sequence, i64 done, i64 *first) {
    *first = sequence->count - done;
    return !sequence->snapshots ? 0 : done ? least(*first + 1, state->snapshots.shape[1]) : state->snapshots.shape[1];
}

typedef struct {
    Array x, taps;
    State state;
} ConvArguments;

KERNEL(causal_conv, ConvArguments, i64) {
    const Array *x = &a->x, *y = &a->state.y, *cache = &a->state.cache, *snapshots = &a->state.snapshots;
    i64 width = a->taps.shape[1];
    // Input t is row (t + width - 1) % width of the ring.
    float *taps = (float *)worker->scratch, *ring = taps + width * CHANNELS, *sums = ring + width * CHANNELS;
    for (i64 first = begin * CHANNELS; first < end * CHANNELS; first += CHANNELS) {
        i64 count = least(CHANNELS, x->shape[2] - first), padded = round_up(count, LANES);
        for (i64 tap = 0; tap < width; tap++) {
            for (i64 i = 0; i < count; i++) taps[tap * CHANNELS + i] = LOAD(float, at(&a->taps, first + i, tap, 0));
            for (i64 i = count; i < padded; i++) taps[tap * CHANNELS + i] = 0;
        }
        for (i64 turn = 0; turn < 2 * y->shape[0]; turn++) {
            Sequence s;
            if (!find_sequence(&a->state, *p, turn, &s)) continue;
            for (i64 row = 0; row < width - 1; row++) {
                if (s.start)
                    read_row(ring + row * CHANNELS, s.start + row * cache->stride[2] + first * cache->stride[3],
                             TYPE_F32, cache->stride[3], count, padded);
                else __builtin_memset(ring + row * CHANNELS, 0, padded * sizeof(float));
            }
            for (i64 t = 0;; t++) {
                for (i64 due, stop = snapshots_due(&a->state, &s, t, &due); due < stop; due++)
                    for (i64 row = 0; row < width - 1; row++)
                        write_row(s.snapshots + due * snapshots->stride[1] + row * snapshots->stride[2] +
                                      first * snapshots->stride[3],
                                  snapshots->stride[3], ring + (t + row) % width * CHANNELS, count);
                if (t == s.count) break;
                read_row(ring + (t + width - 1) % width * CHANNELS, at(x, s.index, t, first), TYPE_F32, x->stride[2],
                         count, padded);
                for (i64 tap = 0; tap < width; tap++) {
                    const float *input = ring + (t + tap) % width * CHANNELS;
                    for (i64 i = 0; i < padded; i += LANES)
                        STORE(sums + i, multiply_add(load(input + i), load(taps + tap * CHANNELS + i),
                                                     tap ? load(sums + i) : splat(0)));
                }
                write_row(at(y, s.index, t, first), y->stride[2], sums, count);
            }
            __builtin_memset(sums, 0, padded * sizeof(float));
            for (i64 t = s.count; t < y->shape[1]; t++) write_row(at(y, s.index, t, first), y->stride[2], sums, count);
        }
    }
}

typedef struct {
    Array q, k, v, gate, beta;
    State state;
} DeltaArguments;

typedef struct {
    i64 store, grouped;
} DeltaParameters;

// Advances LANES rows of a state by one token, and gives their products with q.
INLINE vfloat advance(float *rows, i64 size, const float *q, const float *k, const float *decay, vfloat v, float beta) {
    vfloat sums[LANES] = {{0}};
    for (i64 i = 0; i < size; i += LANES) {
        vfloat key = load(k + i) * load(decay + i);
        UNROLL for (int r = 0; r < LANES; r++) sums[r] = multiply_add(load(rows + r * size + i), key, sums[r]);
    }
    float changes[LANES];
    STORE(changes, (v - sum_each(sums)) * beta);
    UNROLL for (int r = 0; r < LANES; r++) sums[r] = splat(0);
    for (i64 i = 0; i < size; i += LANES) {
        vfloat key = load(k + i), fade = load(decay + i), query = load(q + i);
        UNROLL for (int r = 0; r < LANES; r++) {
            vfloat row = multiply_add(splat(changes[r]), key, load(rows + r * size + i) * fade);
            STORE(rows + r * size + i, row);
            sums[r] = multiply_add(row, query, sums[r]);
        }
    }
    return sum_each(sums);
}

KERNEL(gated_delta, DeltaArguments, DeltaParameters) {
    const Array *y = &a->state.y, *cache = &a->state.cache, *snapshots = &a->state.snapshots;
    i64 heads = y->shape[2], key_heads = a->q.shape[2], key_size = a->q.shape[3], size = round_up(key_size, LANES);
    i64 slices = ceil_div(y->shape[3], ROWS);
    float *rows = (float *)worker->scratch, *q = rows + ROWS * size, *k = q + size, *decay = k + size,
        *v = decay + size;
    float scale = 1 / __builtin_sqrtf(key_size);
    for (i64 item = begin; item < end; item++) {
        i64 head = item / slices, first = item % slices * ROWS, count = least(ROWS, y->shape[3] - first),
            padded = round_up(count, LANES);
        i64 key_head = p->grouped ? head / (heads / key_heads) : head % key_heads;
        for (i64 turn = 0; turn < 2 * y->shape[0]; turn++) {
            Sequence s;
            if (!find_sequence(&a->state, p->store, turn, &s)) continue;
            i64 known = s.start ? count : 0;
            for (i64 r = 0; r < known; r++)
                read_row(rows + r * size, s.start + head * cache->stride[2] + (first + r) * cache->stride[3], TYPE_F32,
                         cache->stride[4], key_size, size);
            __builtin_memset(rows + known * size, 0, (padded - known) * size * sizeof(float));
            for (i64 t = 0;; t++) {
                for (i64 due, stop = snapshots_due(&a->state, &s, t, &due); due < stop; due++)
                    for (i64 r = 0; r < count; r++)
                        write_row(s.snapshots + due * snapshots->stride[1] + head * snapshots->stride[2] +
                                  (first + r) * snapshots->stride[3],
                                  snapshots->stride[4], rows + r * size, key_size);
                if (t == s.count) break;
                read_row(q, at(&a->q, s.index, t, key_head), TYPE_F32, a->q.stride[3], key_size, size);
                read_row(k, at(&a->k, s.index, t, key_head), TYPE_F32, a->k.stride[3], key_size, size);
                read_row(v, at(&a->v, s.index, t, head) + first * a->v.stride[3], TYPE_F32, a->v.stride[3], count,
                         padded);
                const char *gate = at(&a->gate, s.index, t, head);
                if (a->gate.shape[3] == 1) {
                    vfloat fade = exponential(splat(LOAD(float, gate)));
                    for (i64 i = 0; i < size; i += LANES) STORE(decay + i, fade);
                } else {
                    read_row(decay, gate, TYPE_F32, a->gate.stride[3], key_size, size);
                    for (i64 i = 0; i < size; i += LANES) STORE(decay + i, exponential(load(decay + i)));
                }
                float beta = LOAD(float, at(&a->beta, s.index, t, head));
                for (i64 r = 0; r < padded; r += LANES)
                    STORE(v + r, advance(rows + r * size, size, q, k, decay, load(v + r), beta) * scale);
                write_row(at(y, s.index, t, head) + first * y->stride[3], y->stride[3], v, count);
            }
            __builtin_memset(v, 0, ROWS * sizeof(float));
            for (i64 t = s.count; t < y->shape[1]; t++)
                write_row(at(y, s.index, t, head) + first * y->stride[3], y->stride[3], v, count);
        }
    }
}
