// Attention of a prompt. Each warp takes 16 queries of one key head, and the block shares the cells that they read.
#include "heads.cuh"
#include "softmax.cuh"

constexpr int QUERIES = TOKENS * GROUP, THREADS = WARPS * 32, BLOCKS = divide_up(QUERIES, 16 * WARPS);

struct Shared {
    Half queries[WARPS][16 * PITCH];
    Half cells[2][2][CELLS * PITCH];
    Sight sights[WARPS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

KERNEL(THREADS, 1) attend_many(ARGUMENTS) {
    Shared& shared = as<Shared>(shared_memory());
    int lane = lane_index(), warp = warp_index(), head = blockIdx.x % KEY_HEADS,
        sequence = blockIdx.x / KEY_HEADS / BLOCKS;
    // Late queries see the most, so they go first.
    int first_query = ((BLOCKS - 1 - blockIdx.x / KEY_HEADS % BLOCKS) * WARPS + warp) * 16;
    wait_for_inputs();

    Softmax<2> softmax;
    Sight mine, all;
    UNROLL for (int octet = 0; octet < 2; octet++) {
        int query = first_query + 8 * octet + lane / 4;
        if (query < QUERIES) softmax.sight[octet] = sight_from(a.positions(sequence, query / GROUP));
        mine.include(softmax.sight[octet]);
    }
    UNROLL for (int step = 4; step < 32; step *= 2)
        mine.include({__shfl_xor_sync(WHOLE_WARP, mine.first, step), __shfl_xor_sync(WHOLE_WARP, mine.last, step)});
    if (lane == 0) shared.sights[warp] = mine;
    __syncthreads();
    UNROLL for (int other = 0; other < WARPS; other++) all.include(shared.sights[other]);

    // A page's number is read a turn early, so that the copies need not wait for it.
    int first_cell = all.first / CELLS * CELLS, page = page_of(a, sequence, first_cell);
    auto start = [&](int cell) {
        auto& stage = shared.cells[cell / CELLS % 2];
        if (cell <= all.last) {
            start_cells<CELLS, THREADS>(a, stage[0], stage[1], sequence, head, cell, page, threadIdx.x);
            page = page_of(a, sequence, cell + CELLS);
        }
        end_copy_group();
    };
    start(first_cell);
    UNROLL_BY_8 for (int i = 0; i < 16; i++) {
        int query = min(first_query + i, QUERIES - 1), position = 0;
#if PAIRS
        position = a.angles(sequence * TOKENS + query / GROUP);
#endif
        query_of(a, sequence, query / GROUP, head * GROUP + query % GROUP, position)
            .store(shared.queries[warp] + i * PITCH);
    }

    for (int cell = first_cell; cell <= all.last; cell += CELLS) {
        wait_for_copies<0>();
        __syncthreads();
        start(cell + CELLS);
        auto& stage = shared.cells[cell / CELLS % 2];
        if (cell <= mine.last && cell + CELLS > mine.first)
            softmax.attend<CELLS>(shared.queries[warp], stage[0], stage[1], cell);
    }

    UNROLL for (int octet = 0; octet < 2; octet++)
        UNROLL for (int j = 0; j < 2; j++) {
            float total = softmax.of_column(sum_lanes<4>(softmax.total[octet]), j),
                  inverse = total == 0 ? 0 : 1 / total;
            int query = first_query + 8 * octet + lane % 4 * 2 + j, token = query / GROUP,
                q_head = head * GROUP + query % GROUP;
            if (query >= QUERIES) continue;
            Operands operands[SIZE / 8];
            UNROLL for (int i = 0; i < SIZE / 8; i++)
                operands[i] = operands_of(a, sequence, token, q_head, 8 * i + lane / 4);
            UNROLL for (int i = 0; i < SIZE / 8; i++)
                finish(a, sequence, token, q_head, 8 * i + lane / 4,
                       softmax.sums[octet][i / 2][i % 2 * 2 + j] * inverse, operands[i]);
        }
}
