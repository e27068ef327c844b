// Attention of a few queries over a long cache, with their norms, rotation and cache writes.
//
// A team takes up to eight queries of one key head. The cache is cut at fixed cells into rounds, which go to SPLITS
// in turn, and a round into 16 cells for each warp. The team's BLOCKS share the splits, and the last to finish joins
// their results in a fixed order. That order depends on neither the batch nor the cache's length, so a query keeps its
// bits.
#include "heads.cuh"
#include "softmax.cuh"

constexpr int QUERIES = TOKENS * GROUP, HELD = smaller(QUERIES, 8), ROUND = WARPS * 16, THREADS = WARPS * 32;
constexpr int LEAD = SOLO_CELLS / ROUND - 1;  // more rounds that the first block takes, as joining would cost more
constexpr int FRESH = WRITES ? TOKENS : 1, OUTPUTS = divide_up(HELD * SIZE, 4 * THREADS);
// Two warps are left for the new key and value, so that no warp waits for memory twice.
constexpr int JOB_QUERIES = divide_up(HELD, WRITES ? WARPS - 2 : WARPS), QUERY_JOBS = divide_up(HELD, JOB_QUERIES);

#if QUANTISED
// Codes are half as large, so a warp keeps two rounds in flight.
using Cells = CodedCells;
constexpr int STAGES = 2;

struct Fresh {
    signed char rows[2][FRESH][SIZE];
    Half scales[2][FRESH][SIZE / BLOCK];
};
#else
using Cells = HalfCells<16>;
constexpr int STAGES = 1;

struct Fresh {
    Half rows[2][FRESH][SIZE];
};
#endif

DEVICE void start_cells(const Arguments& a, Span<16> span, Cells& cells) {
    Transfer<16, 32>::each([&](int, int row, int element) {
        start_passing_copy(&cells.rows[0][row][element], span.at(a, a.keys, row, element));
        start_passing_copy(&cells.rows[1][row][element], span.at(a, a.values, row, element));
    });
#if QUANTISED
    int value = lane_index() / 16, row = lane_index() % 16;
    const Half* scales = value ? span.at(a, a.value_scales, row, 0) : span.at(a, a.key_scales, row, 0);
    UNROLL for (int block = 0; block < SIZE / BLOCK; block += 2) start_word_copy(&cells.scales[value][row][block], scales + block);
#endif
}

struct Partial {
    float sums[HELD][SIZE], top[8], total[8];
};

struct Shared {
    union {
        Cells cells[STAGES];
        Partial partial;
    } warps[WARPS];
    Half queries[8 * PITCH];
    Fresh fresh;
    int arrived;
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

DEVICE void join_warps(Joined (&joined)[OUTPUTS], const Softmax<1>& softmax) {
    Shared& shared = as<Shared>(shared_memory());
    Partial& mine = shared.warps[warp_index()].partial;
    int lane = lane_index();
    float total = sum_lanes<4>(softmax.total[0]);
    if (lane % 4 == 0) mine.top[lane / 4] = softmax.top[0], mine.total[lane / 4] = total;
    UNROLL for (int step = 0; step < SIZE / 16; step++)
        UNROLL for (int i = 0; i < 4; i++) {
            int query = lane % 4 * 2 + i % 2;
            if (query < HELD) mine.sums[query][Cells::element_of(step, i / 2)] = softmax.sums[0][step][i];
        }
    __syncthreads();
    for_outputs([&](int i, int query, int element) {
        joined[i] = Joined{};
        joined[i].add<WARPS>([&](int warp) {
            const Partial& part = shared.warps[warp].partial;
            return Joined{as<float4>(&part.sums[query][element]), part.top[query], part.total[query]};
        });
    });
}

DEVICE Partial& partial_of(const Arguments& a, int split) { return ((Partial*)a.partials)[blockIdx.x * (u64)PARTS + split]; }

DEVICE void keep_split(const Arguments& a, const Joined (&joined)[OUTPUTS], int split) {
    Partial& part = partial_of(a, split);
    for_outputs([&](int i, int query, int element) {
        as<float4>(&part.sums[query][element]) = joined[i].sums;
        if (element == 0) part.top[query] = joined[i].top, part.total[query] = joined[i].total;
    });
    __syncthreads();
}

// Registers hold 16 splits. More would wait for memory twice, so they come through shared memory if they fit there.
constexpr bool STAGES_SPLITS = PARTS > 16 && PARTS * sizeof(Partial) <= sizeof(Shared::warps);

DEVICE void stage_splits(const Arguments& a, int count) {
    for (int i = threadIdx.x; i < count * sizeof(Partial) / 16; i += THREADS)
        start_copy((uint4*)shared_memory() + i, (uint4*)&partial_of(a, 0) + i);
    end_copy_group();
    wait_for_copies<0>();
    __syncthreads();
}

DEVICE Joined read_split(const Arguments& a, int split, int query, int element) {
    const Partial& part = STAGES_SPLITS ? ((Partial*)shared_memory())[split] : partial_of(a, split);
    if (STAGES_SPLITS) return {as<float4>(&part.sums[query][element]), part.top[query], part.total[query]};
    return {__ldcg((const float4*)&part.sums[query][element]), __ldcg(&part.top[query]), __ldcg(&part.total[query])};
}

// Of the `active` splits, from `first` on. Only the last block to finish gives true.
DEVICE bool join_splits(const Arguments& a, Joined (&joined)[OUTPUTS], int first, int active) {
    int &arrived = as<Shared>(shared_memory()).arrived, blocks = min(active, BLOCKS);
    if (BLOCKS > 1) {
        if (threadIdx.x == 0) {
            __threadfence();
            arrived = atomicInc(a.arrivals + blockIdx.x, blocks - 1);
            __threadfence();
        }
        __syncthreads();
        if (arrived != blocks - 1) return false;
    }
    if (STAGES_SPLITS) stage_splits(a, WINDOW ? PARTS : active);
    for_outputs([&](int i, int query, int element) {
        joined[i] = Joined{};
        LOOP for (int done = 0; done < (WINDOW ? SPLITS : active); done += 16)
            joined[i].add<16>([&](int offset) {
                int split = done + offset;
                if (split >= SPLITS || (WINDOW ? (split + SPLITS - first) % SPLITS : split) >= active) return Joined{};
                return read_split(a, split, query, element);
            });
    });
    return true;
}

#if WRITES
// The rows that this step writes. The cache may or may not have them yet, so each block works them out for itself.
struct NewRows {
    int cells[divide_up(ROWS, 32)];

    DEVICE NewRows(const Arguments& a) {
        UNROLL for (int first = 0; first < ROWS; first += 32)
            cells[first / 32] = first + lane_index() < ROWS ? a.cells(first + lane_index()) : -1;
    }

    static DEVICE void copy_fresh(int token, Cells& target, int cell) {
        const Fresh& fresh = as<Shared>(shared_memory()).fresh;
        int lane = lane_index();
        UNROLL for (int value = 0; value < 2; value++) {
            if (16 * lane < sizeof fresh.rows[0][0])
                ((uint4*)target.rows[value][cell])[lane] = ((const uint4*)fresh.rows[value][token])[lane];
#if QUANTISED
            if (lane < SIZE / BLOCK) target.scales[value][cell][lane] = fresh.scales[value][token][lane];
#endif
        }
    }

    // Replace those among a warp's cells.
    DEVICE void put_into(const Arguments& a, Span<16> span, Cells& target) const {
        u32 first_cell = in_pool(span.page) * PAGE + (u32)span.first % PAGE, count = min(16, PAGE - (int)((u32)span.first % PAGE));
        bool any = false;
        UNROLL for (int i = 0; i < divide_up(ROWS, 32); i++) any |= cells[i] - first_cell < count;
        if (!__ballot_sync(WHOLE_WARP, any)) return;
        LOOP for (int first = 0; first < ROWS; first += 32) {
            u32 within = -1;
            UNROLL for (int i = 0; i < divide_up(ROWS, 32); i++)
                if (32 * i == first) within = cells[i] - first_cell;
            for (u32 rows = __ballot_sync(WHOLE_WARP, within < count); rows; rows &= rows - 1) {
                int row = first + __ffs(rows) - 1, cell = __shfl_sync(WHOLE_WARP, within, row % 32);
                if (SEQUENCES == 1 || row / TOKENS == span.sequence) {
                    copy_fresh(row % TOKENS, target, cell);
                    continue;
                }
                // Another sequence writes to a page that this one shares.
                LOOP for (int value = 0; value < 2; value++)
                    Stored{key_or_value_of(a, value, row, span.head, a.angles(row))}.store(target, value, cell);
            }
        }
        __syncwarp();
    }
};
#endif

// The rounds that a team needs. A rank counts its splits from the first of those.
struct Rounds {
    int first, last, first_turn, active;

    DEVICE Rounds(Sight all)
        : first(all.first / ROUND), last(max(all.last, 0) / ROUND), first_turn(max(first - LEAD, 0)),
          active(min(max(last - LEAD, 0) - first_turn + 1, SPLITS)) {}
    DEVICE int start_of(int rank) const { return rank ? first_turn + rank + LEAD : first; }
    DEVICE int split_of(int rank) const { return (first_turn + rank) % SPLITS; }
    static DEVICE int after(int round) { return round + (round < LEAD ? 1 : SPLITS); }
};

KERNEL(THREADS, 2) attend_few(ARGUMENTS) {
    Shared& shared = as<Shared>(shared_memory());
    int lane = lane_index(), warp = warp_index(), rank = blockIdx.z, team = blockIdx.x;
    int head = team % KEY_HEADS, first_query = team / KEY_HEADS % divide_up(QUERIES, 8) * 8;
    int sequence = team / KEY_HEADS / divide_up(QUERIES, 8);

    Sight mine, all;
    if (first_query + lane / 4 < QUERIES) mine = sight_from(a.positions(sequence, (first_query + lane / 4) / GROUP));
    UNROLL for (int i = 0; i < HELD; i++)
        all.include(sight_from(a.positions(sequence, min(first_query + i, QUERIES - 1) / GROUP)));
    // Lane t knows token t's angle and cell.
    int angle = 0;
#if PAIRS
    if (WRITES) angle = a.angles(sequence * TOKENS + min(lane, TOKENS - 1));
#endif
#if WRITES
    int cell = a.cells(sequence * TOKENS + min(lane, TOKENS - 1));
    NewRows new_rows(a);
#endif
    Rounds rounds(all);
    auto span_of = [&](int round) {
        int first = round * ROUND + 16 * warp;
        return Span<16>{sequence, head, first, page_of(a, sequence, first)};
    };
    auto needed = [=](Span<16> span) { return span.first <= all.last && span.first + 16 > all.first; };
    // The spans that are in flight, the one that is next, and the round after that.
    Span<16> spans[STAGES + 1];
    int round;
    auto find = [&](int rank) {
        round = rounds.start_of(rank);
        UNROLL for (int i = 0; i <= STAGES; i++) spans[i] = span_of(round), round = Rounds::after(round);
    };
    auto start = [&](int stage, Span<16> span) {
        if (needed(span)) start_cells(a, span, shared.warps[warp].cells[stage]);
        end_copy_group();
    };
    find(rank);
    if (rank >= rounds.active) return;
    UNROLL for (int i = 0; i < STAGES; i++) start(i, spans[i]);
    prefetch_constants(a, __shfl_sync(WHOLE_WARP, angle, warp % TOKENS));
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

    for (int job = warp; job < QUERY_JOBS + (WRITES ? 2 * TOKENS : 0); job += WARPS) {
        if (job < QUERY_JOBS) {
            auto held = [=](int i) { return min(job * JOB_QUERIES + i, HELD - 1); };
            Head heads[JOB_QUERIES];
            UNROLL for (int i = 0; i < JOB_QUERIES; i++) {
                int query = min(first_query + held(i), QUERIES - 1), token = query / GROUP, position = 0;
#if PAIRS
                position = WRITES ? __shfl_sync(WHOLE_WARP, angle, token) : a.angles(sequence * TOKENS + token);
#endif
                heads[i] = query_of(a, sequence, token, head * GROUP + query % GROUP, position);
            }
            UNROLL for (int i = 0; i < JOB_QUERIES; i++) heads[i].store(shared.queries + held(i) * PITCH);
            continue;
        }
#if WRITES
        int token = (job - QUERY_JOBS) / 2, value = (job - QUERY_JOBS) % 2;
        int target = __shfl_sync(WHOLE_WARP, cell, token);
        Stored x{key_or_value_of(a, value, sequence * TOKENS + token, head, __shfl_sync(WHOLE_WARP, angle, token))};
        x.store(shared.fresh, value, token);
        if (first_query == 0 && rank == 0) write_cache(a, x, value, target, head);
#endif
    }
    __syncthreads();

    Joined joined[OUTPUTS];
    while (true) {
        Softmax<1> softmax;
        softmax.sight[0] = mine;
        for (Turn<STAGES> at; spans[0].first <= all.last; at.advance(), round = Rounds::after(round)) {
            Cells& cells = shared.warps[warp].cells[at.stage];
            wait_for_copies<STAGES - 1>();
            __syncwarp();
            if (needed(spans[0])) {
#if WRITES
                new_rows.put_into(a, spans[0], cells);
#endif
                softmax.attend(shared.queries, cells, spans[0].first);
                __syncwarp();
            }
            if (spans[1].first > all.last) break;
            start(at.stage, spans[STAGES]);
            UNROLL for (int i = 0; i < STAGES; i++) spans[i] = spans[i + 1];
            spans[STAGES] = span_of(round);
        }
        int split = rounds.split_of(rank);
        rank += BLOCKS;
        bool more = BLOCKS < PARTS && rank < rounds.active;
        if (more) find(rank);
        join_warps(joined, softmax);
        if (rounds.active > 1) keep_split(a, joined, split);
        if (!more) break;
        UNROLL for (int i = 0; i < STAGES; i++) start(i, spans[i]);
    }

    if (rounds.active > 1 && !join_splits(a, joined, rounds.split_of(0), rounds.active)) return;
    for_results([&](int i, int token, int q_head, int element) {
        float sums[] = {joined[i].sums.x, joined[i].sums.y, joined[i].sums.z, joined[i].sums.w};
        float inverse = joined[i].total == 0 ? 0 : quotient(1, joined[i].total);
        UNROLL for (int j = 0; j < 4; j++)
            finish(a, sequence, token, q_head, element + j, sums[j] * inverse, operands[i][j]);
    });
}
