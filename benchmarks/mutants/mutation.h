// Every load, store and loop of a kernel goes through these, so one compilation serves all its mutants.
// The three numbers before a kernel's parameters say which site misbehaves, how, and past what limit.
enum { WRAPS = 1, SKIPS, SKIPS_EACH, STOPS, READS_NAN, READS_INF, READS_LARGE, READS_SMALL, READS_INTEGER };

#define MUTATES(site, kind) (parameters[-3] == (site) && parameters[-2] == (kind))
#define LIMIT parameters[-1]

static __attribute__((noinline, unused)) float mutant_float(wide_t kind, wide_t limit, float x) {
    float bound = as_float((uint)limit), size = fabs(x);
    if (kind == READS_NAN && x != x) return 0.0f;
    if (kind == READS_INF && size > 3.4028234e38f) return __builtin_copysignf(3.4028234e38f, x);
    if (kind == READS_LARGE && size > bound && size <= 3.4028234e38f) return __builtin_copysignf(bound, x);
    if (kind == READS_SMALL && size < bound) return 0.0f;
    return x;
}

static __attribute__((noinline, unused)) int mutant_int(wide_t kind, wide_t limit, int x) {
    return kind == READS_INTEGER ? (int)(((x + limit) & (2 * limit - 1)) - limit) : x;
}

#define MUTANT_BITS(site, load, p, ...) \
    ({ wide_t at_ = (__VA_ARGS__); load(p, MUTATES(site, WRAPS) && at_ > 0 ? at_ % LIMIT : at_); })
#define MUTANT_VALUE(change, site, ...) \
    ({ __auto_type x_ = MUTANT_BITS(site, __VA_ARGS__); parameters[-3] == (site) ? change(parameters[-2], LIMIT, x_) : x_; })
#define MUTANT_FLOAT(...) MUTANT_VALUE(mutant_float, __VA_ARGS__)
#define MUTANT_INT(...) MUTANT_VALUE(mutant_int, __VA_ARGS__)

#define MUTANT_STORE(site, store, p, i, ...) do { \
    wide_t to_ = (i); \
    bool skips_ = (MUTATES(site, SKIPS) && to_ >= LIMIT) || (MUTATES(site, SKIPS_EACH) && to_ % LIMIT == LIMIT - 1); \
    if (!skips_) { store(p, to_, __VA_ARGS__); } \
} while (0)

#define MUTANT_TURN(site, turns) (!MUTATES(site, STOPS) || turns++ < LIMIT)
