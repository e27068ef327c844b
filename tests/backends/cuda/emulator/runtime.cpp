// Runs a grid on one processor: a block at a time, with a fiber for each thread. x86-64 only.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

#include "runtime.h"

extern "C" void switch_stack(void** saved, void* next);
asm(R"(.globl switch_stack
switch_stack: push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret)");

namespace {
constexpr int MAX_THREADS = 1024, STACK_BYTES = 128 << 10, SHARED_BYTES = 256 << 10;

struct Barrier {
    int members, arrived, generation;
};

struct Copy {
    void* target;
    char bytes[16];
    int group;
};

struct Fiber {
    void* stack;
    bool done;
    int groups, exchanges;
    std::deque<Copy> copies;
} fibers[MAX_THREADS];

alignas(16) char stacks[MAX_THREADS][STACK_BYTES];
alignas(1024) char shared[SHARED_BYTES];
Lanes boards[MAX_THREADS / 32][2];
Barrier block_barrier, partial_barrier, warp_barriers[MAX_THREADS / 32];
void *scheduler, **parameters;
void (*kernel)(void**);
long progress;

void yield() { switch_stack(&fibers[threadIdx.x].stack, scheduler); }

void open_if_full(Barrier& barrier) {
    progress++;
    if (barrier.arrived == barrier.members) barrier.arrived = 0, barrier.generation++;
}

void arrive(Barrier& barrier) {
    int generation = barrier.generation;
    barrier.arrived++;
    open_if_full(barrier);
    while (barrier.generation == generation) yield();
}

void run_thread() {
    kernel(parameters);
    fibers[threadIdx.x].done = true;
    for (Barrier* barrier : {&block_barrier, &warp_barriers[threadIdx.x / 32]})
        barrier->members--, open_if_full(*barrier);
    yield();
}

// Each warp runs as far as it can before the next starts, which shows up a missing barrier.
bool run_block(int threads, bool backward) {
    block_barrier = {threads, 0, 0};
    int warps = (threads + 31) / 32;
    for (int warp = 0; warp < warps; warp++)
        warp_barriers[warp] = {threads - 32 * warp < 32 ? threads - 32 * warp : 32, 0, 0};
    for (int thread = 0; thread < threads; thread++) {
        void** top = (void**)(stacks[thread] + STACK_BYTES) - 2;
        *top = (void*)run_thread;
        fibers[thread] = {top - 6};
    }
    while (block_barrier.members) {
        long before = progress;
        for (int turn = 0; turn < warps; turn++)
            for (long seen = -1; seen != progress;) {
                seen = progress;
                for (int lane = 0; lane < 32; lane++) {
                    int thread = threadIdx.x = backward ? 32 * (warps - turn) - 1 - lane : 32 * turn + lane;
                    if (thread < threads && !fibers[thread].done) switch_stack(&scheduler, fibers[thread].stack);
                }
            }
        if (progress == before) return false;
    }
    return true;
}
}  // namespace

Index threadIdx, blockIdx, gridDim;

char* shared_memory() { return shared; }
void __syncthreads() { arrive(block_barrier); }
void __syncwarp() { arrive(warp_barriers[threadIdx.x / 32]); }
void synchronise_some(int count) { partial_barrier.members = count, arrive(partial_barrier); }
void yield_thread() { yield(); }
void note_progress() { progress++; }

const Lanes& exchange_lanes(const void* mine, int bytes) {
    Lanes& board = boards[threadIdx.x / 32][fibers[threadIdx.x].exchanges++ % 2];
    memcpy(board[threadIdx.x % 32], mine, bytes);
    __syncwarp();
    return board;
}

// The target holds NaNs until the copy has been waited for.
void start_copy(void* target, const void* source) {
    if (((size_t)target | (size_t)source) % 16) fputs("misaligned copy\n", stderr), abort();
    Fiber& fiber = fibers[threadIdx.x];
    fiber.copies.push_back({target, {}, fiber.groups});
    memcpy(fiber.copies.back().bytes, source, 16);
    memset(target, 0xff, 16);
}

void end_copy_group() { fibers[threadIdx.x].groups++; }

void finish_copies(int still_pending) {
    Fiber& fiber = fibers[threadIdx.x];
    for (; !fiber.copies.empty() && fiber.copies[0].group < fiber.groups - still_pending; fiber.copies.pop_front())
        memcpy(fiber.copies[0].target, fiber.copies[0].bytes, 16);
}

// Gives 1 for a deadlock, and 2 for a write past the shared memory that was asked for.
extern "C" int run_grid(void (*function)(void**), void** arguments, int x, int y, int z, int threads,
                        int shared_bytes) {
    kernel = function, parameters = arguments, gridDim = {(unsigned)x, (unsigned)y, (unsigned)z};
    for (long block = 0; block < (long)x * y * z; block++) {
        blockIdx = {unsigned(block % x), unsigned(block / x % y), unsigned(block / x / y)};
        memset(shared, 0xff, shared_bytes);
        memset(shared + shared_bytes, 0x7f, 1024);
        if (!run_block(threads, block % 2)) return 1;
        for (int i = 0; i < 1024; i++)
            if (shared[shared_bytes + i] != 0x7f) return 2;
    }
    return 0;
}
