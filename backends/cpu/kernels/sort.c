// Stable sorting of rows of any element type, by the bytes of keys that are in the order of the values.
#include "step.h"

enum { SHORT_ROW = 48 };

typedef struct {
    uint64_t key;
    i64 index;
} Entry;

typedef struct {
    Array x, order;  // [rows, n]
    Entry *entries;  // Room for two rows, or null where each thread has its own.
} Arguments;

typedef struct {
    i64 bytes, is_signed;
    i64 infinity;  // Its bits, or 0 for an integer type.
    i64 rows;      // Of one item.
} Parameters;

// A NaN comes last, and both zeros are alike.
INLINE uint64_t key_of(const char *cell, const Parameters *p) {
    uint64_t sign = (uint64_t)1 << (8 * p->bytes - 1);
    uint64_t bits = p->bytes == 4   ? *(const uint32_t *)cell
                    : p->bytes == 8 ? *(const uint64_t *)cell
                    : p->bytes == 2 ? *(const uint16_t *)cell
                                    : *(const uint8_t *)cell;
    if (!p->infinity) return p->is_signed ? bits ^ sign : bits;
    uint64_t size = bits & ~sign;
    return size > (uint64_t)p->infinity ? 2 * sign - 1 : bits & sign ? sign - size : sign + size;
}

static Entry *by_insertion(Entry *entries, i64 count) {
    for (i64 i = 1, j; i < count; i++) {
        Entry moving = entries[i];
        for (j = i; j && entries[j - 1].key > moving.key; j--) entries[j] = entries[j - 1];
        entries[j] = moving;
    }
    return entries;
}

static Entry *by_radix(Entry *entries, Entry *spare, i64 count, i64 bytes) {
    for (int shift = 0; shift < 8 * bytes; shift += 8) {
        i64 starts[256] = {0};
        for (i64 i = 0; i < count; i++) starts[entries[i].key >> shift & 255]++;
        if (starts[entries[0].key >> shift & 255] == count) continue;
        for (i64 digit = 0, before = 0; digit < 256; digit++) before += starts[digit], starts[digit] = before - starts[digit];
        for (i64 i = 0; i < count; i++) spare[starts[entries[i].key >> shift & 255]++] = entries[i];
        Entry *sorted = spare;
        spare = entries, entries = sorted;
    }
    return entries;
}

KERNEL(sort, Arguments, Parameters) {
    i64 count = a->x.shape[1];
    Entry *entries = a->entries ? a->entries : (Entry *)worker->scratch;
    for (i64 row = begin * p->rows; row < end * p->rows; row++) {
        for (i64 i = 0; i < count; i++) entries[i] = (Entry){key_of(at(&a->x, row, i, 0), p), i};
        Entry *sorted = count <= SHORT_ROW ? by_insertion(entries, count) : by_radix(entries, entries + count, count, p->bytes);
        for (i64 i = 0; i < count; i++) *(int32_t *)at(&a->order, row, i, 0) = sorted[i].index;
    }
}
