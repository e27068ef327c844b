// Attention of a few queries over a long cache, with their norms, rotation and cache writes.
//
// A block takes up to eight queries of one key head. The cache is cut at fixed cells into rounds, which go to SPLITS
// blocks in turn, and a round into 16 cells for each warp. The last block to finish joins their results in a fixed
// order. None of that depends on the batch or on the cache's length, so a query keeps its bits.
#include "heads.cuh"
#include "softmax.cuh"

constexpr int QUERIES = TOKENS * GROUP, HELD = smaller(QUERIES, 8), ROUND = WARPS * 16, THREADS = WARPS * 32;
constexpr int LEAD = SOLO_CELLS / ROUND - 1;  // more rounds that the first block takes, as joining would cost more
constexpr int FRESH = WRITES ? ROWS : 1, OUTPUTS = divide_up(HELD * SIZE, THREADS);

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
};

struct Joined {
    float sum, top, total;
};

template <int COUNT, class Read>
DEVICE Joined join(Read read) {
    Joined parts[COUNT], all = {0, LOWEST, 0};
    UNROLL for (int i = 0; i < COUNT; i++) parts[i] = read(i), all.top = fmaxf(all.top, parts[i].top);
    UNROLL for (int i = 0; i < COUNT; i++) {
        float weight = power_of_two(parts[i].top - all.top);
        all.sum = fmaf(parts[i].sum, weight, all.sum);
        all.total = fmaf(parts[i].total, weight, all.total);
    }
    return all;
}

KERNEL(THREADS, RESIDENT) attend_few(ARGUMENTS) {
    Shared& shared = as<Shared>(shared_memory());
    int lane = lane_index(), warp = warp_index(), split = blockIdx.z, team = blockIdx.x;
    int head = team % KEY_HEADS, first_query = team / KEY_HEADS % divide_up(QUERIES, 8) * 8;
    int sequence = team / KEY_HEADS / divide_up(QUERIES, 8), slot = clamp(a.slots(sequence), 0, CACHE_SLOTS - 1);

    Softmax<1> softmax;
    if (first_query + lane / 4 < QUERIES) softmax.sight[0] = Sight(a.positions(sequence, (first_query + lane / 4) / GROUP));
    Sight all;
    UNROLL for (int i = 0; i < HELD; i++) all.include(Sight(a.positions(sequence, min(first_query + i, QUERIES - 1) / GROUP)));
    // Lane r knows row r's angle and cell.
    int angle = 0;
#if PAIRS
    if (WRITES) angle = a.angles(min(lane, ROWS - 1));
#endif
#if WRITES
    int cell = lane < ROWS ? a.cells(lane) : -1, fresh_cell = cell >= 0 && cell / CONTEXT == slot ? cell % CONTEXT : -1;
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
    auto prefetch = [&](int round) {
        if (!PREFETCH || !needed(round)) return;
        int cell = min(first_cell(round) + lane % 16, CONTEXT - 1);
        UNROLL for (int element = 0; element < SIZE; element += larger(PREFETCH, 1))
            prefetch_line(lane < 16 ? &a.keys(slot, cell, head, element) : &a.values(slot, cell, head, element));
    };
    if (needed(round)) start_cells<16, 32>(a, keys, values, slot, head, first_cell(round), lane);
    end_copy_group();
    prefetch(after(round));
    prefetch(after(after(round)));
    prefetch_constants(a, __shfl_sync(WHOLE_WARP, angle, sequence * TOKENS + warp % TOKENS));
    for (int i = HELD * PITCH + threadIdx.x; i < 8 * PITCH; i += THREADS) shared.queries[i].bits = 0;
    wait_for_inputs();

    auto coordinates = [=](int output, auto use) {
        int query = first_query + output / SIZE;
        if (output < HELD * SIZE && query < QUERIES) use(query / GROUP, head * GROUP + query % GROUP, output % SIZE);
    };
    Operands operands[OUTPUTS] = {};
    UNROLL for (int i = 0; i < OUTPUTS; i++)
        coordinates(i * THREADS + threadIdx.x, [&](int token, int q_head, int element) { operands[i] = operands_of(a, sequence, token, q_head, element); });

    // Every block works out the new keys and values of its slot for itself, and one of them writes the cache.
    for (int job = warp; job < HELD + (WRITES ? 2 * ROWS : 0); job += WARPS) {
        if (job < HELD) {
            int query = min(first_query + job, QUERIES - 1), row = sequence * TOKENS + query / GROUP, position = 0;
#if PAIRS
            position = WRITES ? __shfl_sync(WHOLE_WARP, angle, row) : a.angles(row);
#endif
            query_of(a, sequence, query / GROUP, head * GROUP + query % GROUP, position).store(shared.queries + job * PITCH);
            continue;
        }
#if WRITES
        int row = (job - HELD) / 2, value = (job - HELD) % 2;
        bool writes = row / TOKENS == sequence && first_query == 0 && rank == 0;
        if (__shfl_sync(WHOLE_WARP, fresh_cell, row) < 0 && !writes) continue;
        Head x = key_or_value_of(a, value, row, head, __shfl_sync(WHOLE_WARP, angle, row));
        x.store(shared.fresh[row][value]);
        if (writes) write_cache(a, x, value, __shfl_sync(WHOLE_WARP, cell, row), head);
#endif
    }
    __syncthreads();

    for (; round <= last_round; round = after(round)) {
        wait_for_copies<0>();
        __syncwarp();
        if (needed(round)) {
#if WRITES
            int within = fresh_cell - first_cell(round);
            for (u32 rows = __ballot_sync(WHOLE_WARP, fresh_cell >= 0 && within >= 0 && within < 16); rows; rows &= rows - 1) {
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
        if (needed(after(round))) start_cells<16, 32>(a, keys, values, slot, head, first_cell(after(round)), lane);
        end_copy_group();
        prefetch(after(after(after(round))));
    }

    Partial& mine = shared.warps[warp].partial;
    float total = sum_lanes<4>(softmax.total[0]);
    if (lane % 4 == 0) mine.top[lane / 4] = softmax.top[0], mine.total[lane / 4] = total;
    UNROLL for (int step = 0; step < SIZE / 16; step++) UNROLL for (int i = 0; i < 4; i++) {
        int query = lane % 4 * 2 + i % 2;
        if (query < HELD) mine.sums[query][16 * step + lane / 4 + i / 2 * 8] = softmax.sums[0][step][i];
    }
    __syncthreads();

    Joined joined[OUTPUTS];
    Partial* partials = (Partial*)a.partials + (long long)team * gridDim.z;
    UNROLL for (int i = 0; i < OUTPUTS; i++) {
        int query = (i * THREADS + threadIdx.x) / SIZE, element = (i * THREADS + threadIdx.x) % SIZE;
        if (query >= HELD) break;
        joined[i] = join<WARPS>([&](int other) {
            const Partial& part = shared.warps[other].partial;
            return Joined{part.sums[query][element], part.top[query], part.total[query]};
        });
        if (active == 1) continue;
        partials[split].sums[query][element] = joined[i].sum;
        if (element == 0) partials[split].top[query] = joined[i].top, partials[split].total[query] = joined[i].total;
    }
    if (active > 1) {
        __syncthreads();
        if (threadIdx.x == 0) {
            __threadfence();
            shared.arrived = atomicInc(a.arrivals + team, active - 1);
            __threadfence();
        }
        __syncthreads();
        if (shared.arrived != active - 1) return;
        UNROLL for (int i = 0; i < OUTPUTS; i++) {
            int query = (i * THREADS + threadIdx.x) / SIZE, element = (i * THREADS + threadIdx.x) % SIZE;
            if (query >= HELD) break;
            joined[i] = join<SPLITS>([&](int other) {
                if (rank_of(other) >= active) return Joined{0, LOWEST, 0};
                const Partial& part = partials[other];
                return Joined{__ldcg(&part.sums[query][element]), __ldcg(&part.top[query]), __ldcg(&part.total[query])};
            });
        }
    }
    UNROLL for (int i = 0; i < OUTPUTS; i++)
        coordinates(i * THREADS + threadIdx.x, [&](int token, int q_head, int element) {
            float value = joined[i].total == 0 ? 0 : joined[i].sum / joined[i].total;
            finish(a, sequence, token, q_head, element, value, operands[i]);
        });
}
