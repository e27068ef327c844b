// Sorts rows into batches that each have one expert, so that a batch reads its weights once. One block does it all.
// Which batch a row joins varies from run to run, but its bits do not depend on that. A batch is its expert, the
// number of its rows, and those rows.

struct Shared {
    u32 counts[EXPERTS], first[EXPERTS], used;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

KERNEL(THREADS, 1) group_rows(ARGUMENTS) {
    Shared& shared = as<Shared>(shared_memory());
    auto batches = (int (*)[2 + BATCH]) a.batches;
    auto expert_of = [&](int row) { return clamp(a.ids(row / INNER, row % INNER), 0, EXPERTS - 1); };
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) shared.counts[expert] = 0;
    if (threadIdx.x == 0) shared.used = 0;
    wait_for_inputs();
    __syncthreads();
    for (int row = threadIdx.x; row < ROWS; row += THREADS) atomicAdd(&shared.counts[expert_of(row)], 1u);
    __syncthreads();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
        int count = shared.counts[expert], batch = atomicAdd(&shared.used, (u32)divide_up(count, BATCH));
        shared.first[expert] = batch, shared.counts[expert] = 0;
        for (; count > 0; count -= BATCH, batch++) batches[batch][0] = expert, batches[batch][1] = min(count, BATCH);
    }
    __syncthreads();
    for (int batch = shared.used + threadIdx.x; batch < BATCHES; batch += THREADS) batches[batch][1] = 0;
    for (int row = threadIdx.x; row < ROWS; row += THREADS) {
        int expert = expert_of(row), place = atomicAdd(&shared.counts[expert], 1u);
        batches[shared.first[expert] + place / BATCH][2 + place % BATCH] = row;
    }
}
