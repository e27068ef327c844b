// Ops that treat each row on its own. Arrays are [i, j, k, n], and a work item is a row unless it says otherwise.
#include "vector.h"

INLINE char *row_of(const Array *array, i64 row) {
    i64 rest = row / array->shape[2];
    return at(array, rest / array->shape[1], rest % array->shape[1], row % array->shape[2]);
}

INLINE float *take_row(const Array *x, i64 row, float *target) {
    read_row(target, row_of(x, row), x->type, x->stride[3], x->shape[3], round_up(x->shape[3], LANES));
    return target;
}

INLINE void give_row(const Array *output, i64 row, const float *source) {
    write_row(row_of(output, row), output->stride[3], source, output->shape[3]);
}

typedef struct {
    Array x, output, weight;
} RowArguments;

typedef struct {
    double eps, divisor;
} NormParameters;

KERNEL(norm, RowArguments, NormParameters) {
    i64 padded = round_up(a->x.shape[3], LANES);
    float *values = (float *)worker->scratch, *weight = a->weight.data ? take_row(&a->weight, 0, values + padded) : 0;
    for (i64 row = begin; row < end; row++) {
        float squares = sum_of_squares(take_row(&a->x, row, values), padded);
        float scale = 1 / __builtin_sqrtf(squares / (float)p->divisor + (float)p->eps);
        for (i64 i = 0; i < padded; i += LANES)
            STORE(values + i, load(values + i) * scale * (weight ? load(weight + i) : splat(1)));
        give_row(&a->output, row, values);
    }
}

// The last vector of a row, filled up with minus infinity.
INLINE vfloat load_last(const float *row, i64 count) {
    i64 first = (count - 1) / LANES * LANES;
    if (first + LANES == count) return load(row + first);
    vfloat last = splat(-INFINITE);
    for (i64 i = first; i < count; i++) last = choose(LANE_NUMBERS == (int32_t)(i - first), splat(row[i]), last);
    return last;
}

KERNEL(softmax, RowArguments, void) {
    i64 count = a->x.shape[3], last = (count - 1) / LANES * LANES;
    float *weights = (float *)worker->scratch;
    for (i64 row = begin; row < end; row++) {
        const float *values = a->x.stride[3] == 4 ? (const float *)row_of(&a->x, row) : take_row(&a->x, row, weights);
        vfloat tail = load_last(values, count), tops = tail, totals = {0};
        for (i64 i = 0; i < last; i += LANES) tops = larger(load(values + i), tops);
        float top = largest_lane(tops) == -INFINITE ? 0 : largest_lane(tops);
        // Two levels of sums keep a row as long as a vocabulary accurate.
        for (i64 start = 0; start <= last; start += 1024) {
            vfloat some = {0};
            _Pragma("GCC unroll 2") for (i64 i = start; i < least(start + 1024, last); i += LANES) {
                vfloat weight = exponential(load(values + i) - top);
                STORE(weights + i, weight);
                some += weight;
            }
            if (start + 1024 > last) some += tail = exponential(tail - top);
            totals += some;
        }
        float total = sum_lanes(totals), scale = total == 0 ? 0 : 1 / total;
        char *output = row_of(&a->output, row);
        i64 step = a->output.stride[3], direct = step == 4 ? last : 0;
        for (i64 i = 0; i < direct; i += LANES) STORE(output + 4 * i, load(weights + i) * scale);
        for (i64 i = direct; i < last; i += LANES) STORE(weights + i, load(weights + i) * scale);
        STORE(weights + last, tail * scale);
        write_row(output + direct * step, step, weights + direct, count - direct);
    }
}

typedef struct {
    Array x, output;  // [1, rows, heads, size]
    Array table, positions;
} RopeArguments;

// An item is all the heads of a row. Each element becomes itself times a cosine, plus its partner times a signed sine.
KERNEL(rope, RopeArguments, i64) {
    i64 interleaved = *p, heads = a->x.shape[2], pairs = a->table.shape[1], padded = round_up(a->x.shape[3], LANES);
    float *values = (float *)worker->scratch, *cosines = values + padded, *sines = cosines + padded,
          *turned = sines + padded;
    for (i64 row = begin; row < end; row++) {
        i64 position = clamp(index_at(&a->positions, row, 0), a->table.shape[0]);
        for (i64 pair = 0; pair < pairs; pair++) {
            i64 first = interleaved ? 2 * pair : pair, second = interleaved ? first + 1 : first + pairs;
            cosines[first] = cosines[second] = LOAD(float, at(&a->table, position, pair, 0));
            sines[second] = LOAD(float, at(&a->table, position, pair, 1)), sines[first] = -sines[second];
        }
        for (i64 head = row * heads; head < (row + 1) * heads; head++) {
            take_row(&a->x, head, values);
            i64 i = 0;
            if (interleaved) {
                for (; i + LANES <= 2 * pairs; i += LANES) {
                    vfloat own = load(values + i);
                    STORE(turned + i, own * load(cosines + i) + SHUFFLE(own, own, PARTNER, 1) * load(sines + i));
                }
            } else if (pairs % LANES == 0) {
                for (; i < 2 * pairs; i += LANES)
                    STORE(turned + i, load(values + i) * load(cosines + i) +
                                          load(values + (i < pairs ? i + pairs : i - pairs)) * load(sines + i));
            }
            for (; i < 2 * pairs; i++) {
                i64 partner = interleaved ? i ^ 1 : i < pairs ? i + pairs : i - pairs;
                turned[i] = values[i] * cosines[i] + values[partner] * sines[i];
            }
            __builtin_memcpy(turned + i, values + i, (a->x.shape[3] - i) * sizeof(float));
            give_row(&a->output, head, turned);
        }
    }
}

typedef struct {
    Array values, ids, target;
} ScatterArguments;

// Rows of `*p` adjacent elements, from f32 to f16.
KERNEL(scatter, ScatterArguments, i64) {
    for (i64 row = begin, count = *p; row < end; row++) {
        i64 id = index_at(&a->ids, row, 0), i = 0;
        if (id < 0 || id >= a->target.shape[0]) continue;
        const char *source = at(&a->values, row, 0, 0);
        char *target = at(&a->target, id, 0, 0);
        for (; i + LANES <= count; i += LANES) STORE(target + 2 * i, to_f16(load(source + 4 * i)));
        if (i == count) continue;
        vhalf rest = to_f16(load_some(source + 4 * i, TYPE_F32, 4, count - i));
        __builtin_memcpy(target + 2 * i, &rest, 2 * (count - i));
    }
}

typedef struct {
    uint32_t rank;  // Lower for a larger value.
    int32_t index;
} Entry;

INLINE float ranked(float value) { return value == value ? value + 0.0f : -INFINITE; }

INLINE Entry entry(const float *values, i64 index) {
    uint32_t bits = LOAD(uint32_t, &(float){ranked(values[index])});
    return (Entry){bits >> 31 ? bits : bits ^ 0x7fffffff, index};
}

// A radix sort. It is stable, so ties stay in the order of their indices.
static void sort(Entry *entries, Entry *spare, i64 count) {
    for (int shift = 0; shift < 32; shift += 8) {
        int32_t starts[256] = {0};
        for (i64 i = 0; i < count; i++) starts[entries[i].rank >> shift & 255]++;
        for (int32_t digit = 0, before = 0; digit < 256; digit++)
            before += starts[digit], starts[digit] = before - starts[digit];
        for (i64 i = 0; i < count; i++) spare[starts[entries[i].rank >> shift & 255]++] = entries[i];
        Entry *sorted = spare;
        spare = entries, entries = sorted;
    }
}

typedef struct {
    Array x, values, indices;
} TopArguments;

// Collects what beats the k-th best so far, and sorts when `*p` entries are waiting.
KERNEL(top_k, TopArguments, i64) {
    i64 length = a->x.shape[3], k = a->values.shape[3], room = *p;
    Entry *entries = (Entry *)worker->scratch, *spare = entries + room;
    for (i64 row = begin; row < end; row++) {
        const float *values =
            a->x.stride[3] == 4 ? (const float *)row_of(&a->x, row) : take_row(&a->x, row, (float *)(spare + room));
        i64 count = 0, i = 0;
        for (; i < least(room, length); i++) entries[count++] = entry(values, i);
        for (sort(entries, spare, count); i < length; sort(entries, spare, count)) {
            float bar = ranked(values[entries[k - 1].index]);
            for (count = k; i < length && count + 4 * LANES <= room; i += 4 * LANES) {
                if (i + 4 * LANES <= length) {
                    vfloat top = splat(bar);
                    UNROLL for (int v = 0; v < 4; v++) top = larger(load(values + i + v * LANES), top);
                    if (largest_lane(top) == bar) continue;
                }
                for (i64 j = i; j < least(i + 4 * LANES, length); j++)
                    if (values[j] > bar) entries[count++] = entry(values, j);
            }
        }
        char *best = row_of(&a->values, row), *indices = row_of(&a->indices, row);
        for (i64 j = 0; j < k; j++) {
            STORE(best + j * a->values.stride[3], values[entries[j].index]);
            STORE(indices + j * a->indices.stride[3], entries[j].index);
        }
    }
}
