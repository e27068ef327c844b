// Runs a list of steps on the calling thread and on persistent helpers.
//
// A step ends when its work is done, not when every thread has arrived, so a helper that is asleep or has lost its
// core delays nobody. Each thread has a share of the step, takes from that first, and then from the others'.
#include "threads.h"

#define LINE __attribute__((aligned(128)))
#define READ(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)

enum {
    CHUNKS_PER_THREAD = 256,
    NEIGHBOURS = 3,  // The shares that a helper looks at. The caller looks at all.
    SPINS = 1000,
    COUNT_BITS = 20,
};
static const uint64_t COUNT = (1 << COUNT_BITS) - 1;
static const double YIELD_SECONDS = 0.002;

typedef struct {
    Kernel *kernel;
    const void *arguments, *parameters;
    i64 items;
    i64 parallel;
} Step;

typedef struct {
    uint64_t taken LINE;  // A ticket's serial number, and how many chunks of this share are gone in that step.
    struct Pool *pool;
} Share;

typedef struct Pool {
    uint64_t ticket LINE;  // The current step's serial number, and its count of chunks.
    Step step;
    char *scratch;
    i64 scratch_bytes, threads;
    i64 finished LINE;  // Chunks, over all steps.
    i64 sleepers LINE;
    Alarm alarm;
    Share shares[];
} Pool;

INLINE void relax(void) {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

// Takes a third of what is left of a share, and gives the count. A ticket that is out of date gets nothing.
static i64 take(Share *share, uint64_t ticket, i64 size, i64 *first) {
    uint64_t serial = ticket & ~COUNT, seen = READ(share->taken);
    for (;;) {
        i64 ahead = (i64)((seen & ~COUNT) - serial);
        *first = ahead < 0 ? 0 : seen & COUNT;
        if (ahead > 0 || *first >= size) return 0;
        i64 count = ceil_div(size - *first, 3);
        uint64_t next = serial | (*first + count);
        if (__atomic_compare_exchange_n(&share->taken, &seen, next, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
            return count;
    }
}

static void work(Pool *pool, uint64_t ticket, i64 thread, i64 shares) {
    i64 chunks = ticket & COUNT, threads = pool->threads;
    Worker worker = {0, -1};
    for (i64 visit = 0; visit < shares; visit++) {
        i64 owner = (thread + visit) % threads, done = 0, first, count;
        i64 start = chunks * owner / threads, size = chunks * (owner + 1) / threads - start;
        while ((count = take(&pool->shares[owner], ticket, size, &first))) {
            // The step cannot end while this thread holds part of it, so only now is it safe to read.
            const Step *step = &pool->step;
            i64 begin = step->items * (start + first) / chunks, end = step->items * (start + first + count) / chunks;
            worker.scratch = pool->scratch + thread * pool->scratch_bytes;
            step->kernel(step->arguments, step->parameters, begin, end, &worker);
            done += count;
        }
        if (done) __atomic_fetch_add(&pool->finished, done, __ATOMIC_RELEASE);
    }
}

static uint64_t next_ticket(Pool *pool, uint64_t last) {
    for (;;) {
        for (int spin = 0; spin < SPINS; spin++, relax())
            if (READ(pool->ticket) != last) return READ(pool->ticket);
        for (double until = now() + YIELD_SECONDS; now() < until; yield_core())
            if (READ(pool->ticket) != last) return READ(pool->ticket);
        // A step that starts just now goes by without this helper, and the next one wakes it.
        __atomic_fetch_add(&pool->sleepers, 1, __ATOMIC_SEQ_CST);
        sleep_on(&pool->alarm);
    }
}

static void *help(void *argument) {
    Share *share = argument;
    Pool *pool = share->pool;
    for (uint64_t ticket = 0;;) {
        ticket = next_ticket(pool, ticket);
        work(pool, ticket, share - pool->shares, least(pool->threads, NEIGHBOURS));
    }
    return 0;
}

static void run_together(Pool *pool, const Step *step) {
    i64 chunks = least(step->items, pool->threads * CHUNKS_PER_THREAD), goal = READ(pool->finished) + chunks;
    uint64_t ticket = (pool->ticket | COUNT) + 1 + chunks;
    pool->step = *step;
    __atomic_store_n(&pool->ticket, ticket, __ATOMIC_RELEASE);
    if (READ(pool->sleepers))
        for (i64 count = __atomic_exchange_n(&pool->sleepers, 0, __ATOMIC_SEQ_CST); count; count--)
            wake_one(&pool->alarm);
    work(pool, ticket, 0, pool->threads);
    for (i64 spin = 0; READ(pool->finished) != goal; spin++) {
        if (spin < SPINS) relax();
        else yield_core();
    }
}

// The pool lasts as long as the process. The share of a helper that the system refuses is done by the others.
EXPORT Pool *pool_start(i64 threads) {
    i64 bytes = sizeof(Pool) + threads * sizeof(Share);
    Pool *pool = allocate(_Alignof(Pool), bytes);
    if (!pool) return 0;
    __builtin_memset(pool, 0, bytes);
    pool->threads = threads;
    make_alarm(&pool->alarm);
    for (i64 thread = 1; thread < threads; thread++) {
        pool->shares[thread].pool = pool;
        start_thread(help, &pool->shares[thread]);
    }
    return pool;
}

// Runs steps [first, count), and gives the index of the next. It stops early after `patience` seconds, so that the
// caller can see a signal. `seconds`, unless null, receives the time of each step.
EXPORT i64 pool_run(Pool *pool, const Step *steps, i64 first, i64 count, char *scratch, i64 scratch_bytes,
                    double patience, double *seconds) {
    pool->scratch = scratch;
    pool->scratch_bytes = scratch_bytes;
    double start = now(), before = start;
    for (i64 index = first; index < count; index++) {
        const Step *step = &steps[index];
        if (step->parallel && pool->threads > 1) run_together(pool, step);
        else step->kernel(step->arguments, step->parameters, 0, step->items, &(Worker){scratch, -1});
        if (!seconds && !step->parallel) continue;
        double after = now();
        if (seconds) seconds[index] = after - before;
        if (after - start > patience) return index + 1;
        before = after;
    }
    return count;
}
