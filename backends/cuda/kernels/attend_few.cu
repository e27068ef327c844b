// Attention of a few queries over a long cache, with their norms, rotation and cache writes.
//
// A block takes up to eight queries of one key head. The cache is cut at fixed cells into rounds, which go to SPLITS
// blocks in turn, and a round into 16 cells for each warp. The last block to finish joins their results in a fixed
// order. None of that depends on the batch or on the cache's length, so a query keeps its bits.
#include "heads.cuh"
#include "softmax.cuh"

constexpr int QUERIES = TOKENS * GROUP, HELD = smaller(QUERIES, 8), ROUND = WARPS * 16, THREADS = WARPS * 32;
constexpr int LEAD = SOLO_CELLS / ROUND - 1;  // more rounds that the first block takes, as joining would cost more
constexpr int FRESH = WRITES ? ROWS : 1, OUTPUTS = divide_up(HELD * SIZE, 4 * THREADS);

struct Partial {
    float sums[HELD][SIZE], top[8], total[8];
};

struct Shared {
    union {
        Half cells[2][16 * PITCH];
        Partial partial;
    } warps[WARPS];
    Half queries[8 * PITCH];
    Half fresh[FRESH][2][SIZE];
    int arrived;
    u32 landing[WARPS];  // for each warp, the new rows that land in its cells
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Four elements of a query's result so far.
struct Joined {
    float4 sums = {0, 0, 0, 0};
    float top = LOWEST, total = 0;

    // A part that saw nothing leaves every bit as it was.
    template <int COUNT, class Read>
    DEVICE void add(Read read) {
        Joined parts[COUNT + 1];
        parts[COUNT] = *this;
        UNROLL for (int i = 0; i < COUNT; i++) parts[i] = read(i), top = fmaxf(top, parts[i].top);
        sums = {0, 0, 0, 0}, total = 0;
        UNROLL for (const Joined& part : parts) {
            float weight = power_of_two(part.top - top);
            sums = {fmaf(part.sums.x, weight, sums.x), fmaf(part.sums.y, weight, sums.y),
                    fmaf(part.sums.z, weight, sums.z), fmaf(part.sums.w, weight, sums.w)};
            total = fmaf(part.total, weight, total);
        }
    }
};

// Call `use(i, query, element)` for each run of four of the block's results that is this thread's.
template <class Use>
DEVICE void for_outputs(Use use) {
    UNROLL for (int i = 0; i < OUTPUTS; i++) {
        int first = 4 * (i * THREADS + threadIdx.x);
        if (first < HELD * SIZE) use(i, first / SIZE, first % SIZE);
    }
}

// Join the warps' results, and then those of the `active` blocks. Only the last to finish gives true.
template <class IsActive>
DEVICE bool join(const Arguments& a, Joined (&joined)[OUTPUTS], const Softmax<1>& softmax, int active,
                 IsActive is_active) {
    Shared& shared = as<Shared>(shared_memory());
    Partial& mine = shared.warps[warp_index()].partial;
    int lane = lane_index();
    float total = sum_lanes<4>(softmax.total[0]);
    if (lane % 4 == 0) mine.top[lane / 4] = softmax.top[0], mine.total[lane / 4] = total;
    UNROLL for (int step = 0; step < SIZE / 16; step++)
        UNROLL for (int i = 0; i < 4; i++) {
            int query = lane % 4 * 2 + i % 2;
            if (query < HELD) mine.sums[query][16 * step + lane / 4 + i / 2 * 8] = softmax.sums[0][step][i];
        }
    __syncthreads();
    for_outputs([&](int i, int query, int element) {
        joined[i].add<WARPS>([&](int warp) {
            const Partial& part = shared.warps[warp].partial;
            return Joined{as<float4>(&part.sums[query][element]), part.top[query], part.total[query]};
        });
    });
    if (active == 1) return true;

    Partial* partials = (Partial*)a.partials + (long long)blockIdx.x * gridDim.z;
    for_outputs([&](int i, int query, int element) {
        Partial& part = partials[blockIdx.z];
        as<float4>(&part.sums[query][element]) = joined[i].sums;
        if (element == 0) part.top[query] = joined[i].top, part.total[query] = joined[i].total;
    });
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        shared.arrived = atomicInc(a.arrivals + blockIdx.x, active - 1);
        __threadfence();
    }
    __syncthreads();
    if (shared.arrived != active - 1) return false;
    for_outputs([&](int i, int query, int element) {
        joined[i] = Joined{};
        LOOP for (int first = 0; first < (WINDOW ? SPLITS : active); first += 16)
            joined[i].add<16>([&](int offset) {
                if (first + offset >= SPLITS || !is_active(first + offset)) return Joined{};
                const Partial& part = partials[first + offset];
                float4 sums = __ldcg((const float4*)&part.sums[query][element]);
                return Joined{sums, __ldcg(&part.top[query]), __ldcg(&part.total[query])};
            });
    });
    return true;
}

KERNEL(THREADS, 2) attend_few(ARGUMENTS) {
    Shared& shared = as<Shared>(shared_memory());
    int lane = lane_index(), warp = warp_index(), split = blockIdx.z, team = blockIdx.x;
    int head = team % KEY_HEADS, first_query = team / KEY_HEADS % divide_up(QUERIES, 8) * 8;
    int sequence = team / KEY_HEADS / divide_up(QUERIES, 8);

    Softmax<1> softmax;
    if (first_query + lane / 4 < QUERIES)
        softmax.sight[0] = sight_from(a.positions(sequence, (first_query + lane / 4) / GROUP));
    Sight all;
    UNROLL for (int i = 0; i < HELD; i++)
        all.include(sight_from(a.positions(sequence, min(first_query + i, QUERIES - 1) / GROUP)));
    // Lane r knows row r's angle and cell.
    int angle = 0;
#if PAIRS
    if (WRITES) angle = a.angles(min(lane, ROWS - 1));
#endif
#if WRITES
    int cell = lane < ROWS ? a.cells(lane) : -1;
#endif

    int first_round = all.empty() ? 0 : all.first / ROUND, last_round = all.empty() ? 0 : all.last / ROUND;
    int first_turn = max(first_round - LEAD, 0), active = min(max(last_round - LEAD, 0) - first_turn + 1, SPLITS);
    auto rank_of = [=](int block) { return (block + SPLITS - first_turn % SPLITS) % SPLITS; };
    int rank = rank_of(split), round = rank ? first_turn + rank + LEAD : first_round;
    auto after = [](int round) { return round + (round < LEAD ? 1 : SPLITS); };
    if (rank >= active) return;

    Half *keys = shared.warps[warp].cells[0], *values = shared.warps[warp].cells[1];
    auto first_cell = [=](int round) { return round * ROUND + 16 * warp; };
    auto needed = [=](int round) { return first_cell(round) <= all.last && first_cell(round) + 16 > all.first; };
    int page = page_of(a, sequence, first_cell(round));
    if (needed(round)) start_cells<16, 32>(a, keys, values, sequence, head, first_cell(round), page, lane);
    end_copy_group();
#if WRITES
    // Where this lane's row goes among the warp's 16 cells of a round, or -1.
    auto place_in = [=](int round, int page) {
        int within = cell % PAGE - first_cell(round) % PAGE;
        return cell >= 0 && cell / PAGE == page && within >= 0 && within < 16 ? within : -1;
    };
    bool lands_here = false;
    UNROLL_BY_8 for (int each = round; each <= last_round; each = after(each))
        lands_here |= needed(each) & (place_in(each, page_of(a, sequence, first_cell(each))) >= 0);
    u32 landing = __ballot_sync(WHOLE_WARP, lands_here);
    if (lane == 0) shared.landing[warp] = landing;
    __syncthreads();
    UNROLL for (int other = 0; other < WARPS; other++) landing |= shared.landing[other];
#endif
    prefetch_constants(a, __shfl_sync(WHOLE_WARP, angle, sequence * TOKENS + warp % TOKENS));
    for (int i = HELD * PITCH + threadIdx.x; i < 8 * PITCH; i += THREADS) shared.queries[i].bits = 0;
    wait_for_inputs();

    auto for_results = [=](auto use) {
        for_outputs([&](int i, int held, int element) {
            int query = first_query + held;
            if (query < QUERIES) use(i, query / GROUP, head * GROUP + query % GROUP, element);
        });
    };
    Operands operands[OUTPUTS][4] = {};
    for_results([&](int i, int token, int q_head, int element) {
        UNROLL for (int j = 0; j < 4; j++) operands[i][j] = operands_of(a, sequence, token, q_head, element + j);
    });

    // Every block works out the new keys and values in its cells for itself, and one of them writes the cache.
    for (int job = warp; job < HELD + (WRITES ? 2 * ROWS : 0); job += WARPS) {
        if (job < HELD) {
            int query = min(first_query + job, QUERIES - 1), row = sequence * TOKENS + query / GROUP, position = 0;
#if PAIRS
            position = WRITES ? __shfl_sync(WHOLE_WARP, angle, row) : a.angles(row);
#endif
            query_of(a, sequence, query / GROUP, head * GROUP + query % GROUP, position)
                .store(shared.queries + job * PITCH);
            continue;
        }
#if WRITES
        int row = (job - HELD) / 2, value = (job - HELD) % 2;
        bool writes = row / TOKENS == sequence && first_query == 0 && rank == 0;
        if (!(landing >> row & 1) && !writes) continue;
        Head x = key_or_value_of(a, value, row, head, __shfl_sync(WHOLE_WARP, angle, row));
        x.store(shared.fresh[row][value]);
        if (writes) write_cache(a, x, value, __shfl_sync(WHOLE_WARP, cell, row), head);
#endif
    }
    __syncthreads();

    for (; round <= last_round; round = after(round)) {
        int next_page = page_of(a, sequence, first_cell(after(round)));
        wait_for_copies<0>();
        __syncwarp();
        if (needed(round)) {
#if WRITES
            int within = place_in(round, page);
            for (u32 rows = __ballot_sync(WHOLE_WARP, within >= 0); rows; rows &= rows - 1) {
                int row = __ffs(rows) - 1, offset = __shfl_sync(WHOLE_WARP, within, row) * PITCH + 8 * lane;
                if (8 * lane >= SIZE) continue;
                as<uint4>(keys + offset) = as<uint4>(shared.fresh[row][0] + 8 * lane);
                as<uint4>(values + offset) = as<uint4>(shared.fresh[row][1] + 8 * lane);
            }
            __syncwarp();
#endif
            softmax.attend<16>(shared.queries, keys, values, first_cell(round));
            __syncwarp();
        }
        page = next_page;
        if (needed(after(round)))
            start_cells<16, 32>(a, keys, values, sequence, head, first_cell(after(round)), page, lane);
        end_copy_group();
    }

    Joined joined[OUTPUTS];
    if (!join(a, joined, softmax, active, [=](int block) { return rank_of(block) < active; })) return;
    for_results([&](int i, int token, int q_head, int element) {
        float sums[] = {joined[i].sums.x, joined[i].sums.y, joined[i].sums.z, joined[i].sums.w};
        float inverse = joined[i].total == 0 ? 0 : 1 / joined[i].total;
        UNROLL for (int j = 0; j < 4; j++)
            finish(a, sequence, token, q_head, element + j, sums[j] * inverse, operands[i][j]);
    });
}
