// Collectives. Every thread of the group must reach one, and each gets the same bits as the others of its run.
// A run is `width` adjacent threads, a power of two. The dialect defines EXCHANGE and EXCHANGE_PARAMETER, which pass
// the shared array `exchange` and THREAD where a function cannot see them.

FUNCTION uint fold_run(EXCHANGE_PARAMETER int kind, uint value, int width) {
#ifdef SUBGROUP
    int joined = min(width, SUBGROUP);
    UNROLL for (int mask = 1; mask < joined; mask *= 2) value = fold_pair(kind, value, subgroup_xor(value, mask));
#else
    int joined = 1;
#endif
    if (width > joined) {
        exchange[THREAD] = value;
        BARRIER();
        int first = THREAD & ~(width - 1);
        value = exchange[first];
        for (int i = joined; i < width; i += joined) value = fold_pair(kind, value, exchange[first + i]);
        BARRIER();
    }
    return value;
}

#define lanes_fold(kind, bits, width) fold_run(EXCHANGE kind, bits, width)
#define lanes_sum(x, width) as_float(lanes_fold(FOLD_SUM, as_uint(x), width))
#define lanes_max(x, width) as_float(lanes_fold(FOLD_MAX, as_uint(x), width))
#define group_fold(kind, bits) lanes_fold(kind, bits, THREADS)
#define group_sum(x) lanes_sum(x, THREADS)
#define group_max(x) lanes_max(x, THREADS)
