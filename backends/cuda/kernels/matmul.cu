// Products of many rows on tensor cores. Weights are decoded in registers, so no f16 copy of them ever exists.
//
// A block serves TOKENS rows of one result, which have one expert if there are any. Four warps fetch a unit at a time
// into a ring of STAGES, and each of eight others multiplies DEPTH tiles. With WARPGROUPS each of those takes all the
// rows; otherwise two share tiles and take half each. With SPLITS, blocks take the units in turn, as the warps of
// `matvec.cu` do, and `join_splits.cu` finishes the result.
#include "slots.cuh"

constexpr int UNITS = divide_up(K, UNIT), WORKERS = 256, FETCHERS = 128;
constexpr int COLUMNS = SLOTS / DEPTH, OCTETS = TOKENS * COLUMNS / 64;

using Sums = float[DEPTH][OCTETS][4];
using Decoded = u32[8][4];

struct Ring {
    char inputs[STAGES][2][TOKENS][128];
    char weights[STAGES][SLOTS][STAGE_BYTES];
};

struct Shared {
    union {
        Ring ring;
        float sums[TOKENS][SLOTS * TILE + 4];
    };
    u64 filled[STAGES], used[STAGES];
    int rows[TOKENS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return as<Shared>(shared_memory()); }
DEVICE u32 filled(int stage) { return shared_address(&shared().filled[stage]); }
DEVICE u32 used(int stage) { return shared_address(&shared().used[stage]); }

// A stage of inputs is two halves with rows of 128 bytes, swizzled so that eight rows fall in different banks.
DEVICE char* input_at(u32 stage, u32 row, u32 chunk) {
    return shared().ring.inputs[stage][chunk / 8][row] + (chunk % 8 ^ row % 8) * 16;
}

// Swizzled for the order in which `store` reads a shuffled result.
DEVICE float& sum_at(int row, int place) { return shared().sums[row][place ^ place / 32 % 4 * 8]; }

struct Block {
    const Arguments& a;
    Result result;
    int expert, rows;

    DEVICE int row(int i) const { return EXPERTS ? shared().rows[i] : blockIdx.x * TOKENS + i; }
    DEVICE int turns() const { return UNITS % SPLITS ? divide_up(UNITS - blockIdx.z, SPLITS) : UNITS / SPLITS; }
    DEVICE int unit_of(int turn) const { return SPLITS > 1 ? turn * SPLITS + blockIdx.z : turn; }

    // A slot past the result's last tile repeats that one, and nothing is made of its sums.
    template <class Known>
    DEVICE void fetch() const {
        constexpr int SHARE = SLOTS / (FETCHERS / 32);
        u32 thread = threadIdx.x % FETCHERS, mine = thread / 16, chunk = thread % 16;
        int warp = __shfl_sync(WHOLE_WARP, thread / 32, 0), tiles = divide_up(result.columns, TILE);
        auto start_weights = [&](int turn, int stage) {
            // Weights that are read once must not push the next kernels' code and inputs out of the cache.
            copy_pieces<SHARE, EXPERTS || ROWS <= TOKENS>(filled(stage), [&](int i) {
                Slot slot(warp * SHARE + i, Known::PRODUCTS, result.block);
                Weight weight = weight_of(a, Known::INDEX, slot.product);
                u64 unit = (u64)(expert * tiles + min(slot.tile, tiles - 1)) * UNITS + unit_of(turn);
                return Piece{shared_address(shared().ring.weights[stage][warp * SHARE + i]),
                             weight.data + unit * weight.unit_bytes, (u32)weight.unit_bytes};
            });
        };
        LOOP for (int turn = 0; turn < min(STAGES, turns()); turn++) start_weights(turn, turn);
        wait_for_inputs();
        Turn<STAGES> at;
        LOOP for (int turn = 0; turn < turns(); turn++, at.advance()) {
            if (turn >= STAGES) wait_for_phase(used(at.stage), at.parity ^ 1), start_weights(turn, at.stage);
            // Every instruction here takes time from the tensor cores, so rows differ only by constants where they can.
            u32 target = kept(shared_address(input_at(at.stage, mine, chunk)));
            const Half* source = a.halves + (EXPERTS ? 0 : (u64)row(mine) * UNITS * UNIT) + kept(unit_of(turn) * UNIT + chunk * 8);
            UNROLL for (int first = 0; first < TOKENS; first += 8)
                if ((!EXPERTS && ROWS % TOKENS == 0) || first < rows - (int)mine)
                    start_copy((void*)shared_pointer(target + 128 * first),
                               source + (u64)(EXPERTS ? (u32)row(first + mine) / USES : first) * (UNITS * UNIT));
            arrive_after_copies(filled(at.stage));
        }
        outlast_copies();
    }

    DEVICE int slot_of(int i) const { return warp_index() % COLUMNS * DEPTH + i; }
    DEVICE int first_octet() const { return warp_index() / COLUMNS * OCTETS; }

    DEVICE void decode(Decoded& weights, int stage, int i) const {
        int product = Slot(slot_of(i), result.products, 0).product;
        with_format(weight_of(a, result.index, product).format, [&](auto format) {
            format.load(shared().ring.weights[stage][slot_of(i)], lane_index());
            UNROLL for (int step = 0; step < 8; step++) operand(weights[step], format, step);
        });
    }

    DEVICE void release(int stage) const {
        __syncwarp();
        if (lane_index() == 0) arrive(used(stage));
    }

#if WARPGROUPS
    // While the tensor cores work on one tile's unit, the warp decodes the next. Two resident blocks lack the
    // registers for that, and take turns instead.
    DEVICE void multiply(Sums& sums) const {
        constexpr int PENDING = RESIDENT == 1;
        Turn<STAGES> at;
        int finished = -1, items = turns() * DEPTH;
        auto advance = [&](Decoded& weights, int i) {
            if (i == 0) wait_for_phase(filled(at.stage), at.parity), publish_copies();
            decode(weights, at.stage, i);
            pin(weights);
            begin_product_group();
            auto& inputs = shared().ring.inputs[at.stage];
            UNROLL for (int step = 0; step < 8; step++)
                start_product(sums[i], weights[step], inputs, step / 4 * sizeof inputs[0] + step % 4 * 32);
            end_product_group();
            wait_for_products<PENDING>();
            if (PENDING ? i == 0 && finished >= 0 : i == DEPTH - 1) release(PENDING ? finished : at.stage);
            if (i == DEPTH - 1) finished = at.stage, at.advance();
        };
        Decoded even, odd;
        pin(sums);
        LOOP for (int item = 0; item + 1 < items; item += 2) advance(even, 0), advance(odd, DEPTH - 1);
        if (items % 2) advance(even, 0);
        wait_for_products<0>();
        pin(sums);
    }
#else
    DEVICE void multiply(Sums& sums) const {
        int lane = lane_index();
        Turn<STAGES> at;
        LOOP for (int turn = 0; turn < turns(); turn++, at.advance()) {
            wait_for_phase(filled(at.stage), at.parity);
            Decoded weights[DEPTH];
            UNROLL for (int i = 0; i < DEPTH; i++) decode(weights[i], at.stage, i);
            UNROLL for (int step = 0; step < 8; step++)
                UNROLL for (int octet = 0; octet < OCTETS; octet += 2) {
                    u32 b[4];
                    int row = 8 * (first_octet() + octet + lane / 16) + lane % 8;
                    load_matrices(b, input_at(at.stage, row, 2 * step + lane / 8 % 2));
                    UNROLL for (int i = 0; i < DEPTH; i++) {
                        multiply_tiles(sums[i][octet], weights[i][step], b[0], b[1]);
                        multiply_tiles(sums[i][octet + 1], weights[i][step], b[2], b[3]);
                    }
                }
            release(at.stage);
        }
    }
#endif

#if SPLITS > 1
    DEVICE void store(const Sums& sums) const {
        UNROLL for (int i = 0; i < DEPTH; i++)
            UNROLL for (int octet = 0; octet < OCTETS; octet++) {
                const float(&four)[4] = sums[i][octet];
                int whole = blockIdx.x * (TOKENS / 8) + first_octet() + octet;
                if (8 * whole < ROWS)
                    partial_of(a, blockIdx.z, blockIdx.y, whole, slot_of(i)) = {four[0], four[1], four[2], four[3]};
            }
    }
#else
    // The sums go through shared memory, so that a warp writes adjacent elements.
    DEVICE void store(const Sums& sums) const {
        int lane = lane_index();
        synchronise_first<WORKERS>();
        UNROLL for (int i = 0; i < DEPTH; i++)
            UNROLL for (int octet = 0; octet < OCTETS; octet++)
                UNROLL for (int j = 0; j < 4; j++)
                    sum_at(8 * (first_octet() + octet) + lane % 4 * 2 + j % 2, slot_of(i) * TILE + lane / 4 + j / 2 * 8) =
                        sums[i][octet][j];
        synchronise_first<WORKERS>();
        with_result(result.index, [&](auto known) { finish_column<decltype(known)>(); });
    }

    template <class Known>
    DEVICE void finish_column() const {
        constexpr int WIDTH = SLOTS / Known::PRODUCTS * TILE, STEP = WORKERS / WIDTH;
        constexpr int AT_ONCE = smaller(divide_up(TOKENS, STEP), sizeof(Operands) == 4 && !EXPERTS ? 32 : 8);
        int place = threadIdx.x % WIDTH;
        if (Known::SHUFFLED && WIDTH % UNIT == 0) place = unshuffled(place);
        int column = result.block * WIDTH + place;
        if (threadIdx.x >= STEP * WIDTH || column >= result.columns) return;
        LOOP for (int first = threadIdx.x / WIDTH; first < rows; first += AT_ONCE * STEP) {
            // Past the last row, that one is done again, which spares a branch for each.
            auto nth = [&](int i) { return first + min(i, (rows - 1 - first) / STEP) * STEP; };
            // All loads first: the compiler cannot know that the stores leave the operands alone.
            Operands operands[AT_ONCE];
            float products[AT_ONCE][MOST_PRODUCTS] = {};
            int places[AT_ONCE];
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                places[i] = row(nth(i));
                operands[i] = operands_of(a, Known::INDEX, outer_of(places[i]), inner_of(places[i]), column);
                UNROLL for (int p = 0; p < Known::PRODUCTS; p++) products[i][p] = sum_at(nth(i), p * WIDTH + place);
            }
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                finish(a, Known::INDEX, outer_of(places[i]), inner_of(places[i]), column, products[i], operands[i]);
        }
    }
#endif
};

KERNEL(WORKERS + FETCHERS, RESIDENT) matmul(ARGUMENTS) {
    if (threadIdx.x < STAGES) {
        open_barrier(filled(threadIdx.x), FETCHERS + FETCHERS / 32 * COPY_ARRIVALS);
        open_barrier(used(threadIdx.x), WORKERS / 32);
    }
#if EXPERTS
    // Batches that have no rows are the last, and so are their blocks.
    if (!GROUPED_EARLIER) wait_for_previous_kernel();
    const int* record = a.batches + blockIdx.y * (2 + TOKENS);
    Block block = {a, result_of(blockIdx.x), record[0], record[1]};
    if (threadIdx.x < TOKENS) shared().rows[threadIdx.x] = record[2 + threadIdx.x];
    if (block.rows == 0) return;
#else
    Block block = {a, result_of(FIRST_BLOCK + blockIdx.y), 0, ROWS % TOKENS ? min(TOKENS, ROWS - (int)blockIdx.x * TOKENS) : TOKENS};
#endif
    __syncthreads();
    if (__shfl_sync(WHOLE_WARP, warp_index(), 0) >= WORKERS / 32) {
        give_up_registers<RESIDENT == 1 ? 56 : 32>();
        with_result(block.result.index, [&](auto known) { block.fetch<decltype(known)>(); });
    } else {
        take_registers<RESIDENT == 1 ? 224 : 104>();
        Sums sums = {};
        block.multiply(sums);
        wait_for_previous_kernel();
        block.store(sums);
    }
}
