// What the pool and the kernels agree on. steps.py writes these structures, so every field takes 8 bytes.
#pragma once

// A machine may have no C headers, so no kernel includes one.
typedef __INT8_TYPE__ int8_t;
typedef __UINT8_TYPE__ uint8_t;
typedef __INT16_TYPE__ int16_t;
typedef __UINT16_TYPE__ uint16_t;
typedef __INT32_TYPE__ int32_t;
typedef __UINT32_TYPE__ uint32_t;
typedef __UINT64_TYPE__ uint64_t;
typedef __INT64_TYPE__ i64;

#ifdef _WIN32
#define EXPORT __attribute__((dllexport))  // The linker would leave out a name that the C library has too.
#else
#define EXPORT __attribute__((visibility("default")))
#endif
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef struct {
    char *scratch;  // This thread's own, aligned to 64 bytes.
    i64 memo;       // -1 when a step starts. A kernel notes here what it has left in the scratch.
} Worker;

// A kernel does work items [begin, end), and its results must not depend on how they are divided.
// Generated kernels have no use for the last argument, and do not declare it.
typedef void Kernel(const void *arguments, const void *parameters, i64 begin, i64 end, Worker *worker);

#define KERNEL(name, Arguments, Parameters) \
    EXPORT void name(Arguments const *a, Parameters const *p, i64 begin, i64 end, Worker *worker)

enum { TYPE_F32, TYPE_F16, TYPE_BF16 };

typedef struct {
    char *data;
    i64 type;
    i64 shape[5];
    i64 stride[5];  // In bytes.
} Array;

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 clamp(i64 index, i64 length) { return least(most(index, 0), length - 1); }
INLINE i64 ceil_div(i64 count, i64 size) { return (count + size - 1) / size; }
INLINE i64 round_up(i64 count, i64 size) { return ceil_div(count, size) * size; }

INLINE char *at(const Array *array, i64 i, i64 j, i64 k) {
    return array->data + i * array->stride[0] + j * array->stride[1] + k * array->stride[2];
}

INLINE i64 index_at(const Array *array, i64 i, i64 j) { return *(const int32_t *)at(array, i, j, 0); }

// Takes the next piece of a scratch area.
INLINE void *carve(char **scratch, i64 bytes) {
    char *start = *scratch;
    *scratch += round_up(bytes, 64);
    return start;
}
