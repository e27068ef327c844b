// Products of a few rows, at the speed of memory. Tensor cores make up to eight rows cost what one does, and since
// neither they nor the split of K know how many rows there are, a row keeps its bits in any batch.
//
// A block serves one result. Each of its SLOTS is a tile of one weight, whose units go to SLICES warps in turn: a round
// is one unit for every warp. A further warp fetches rounds into a ring of STAGES, and starts before the previous
// kernel has ended. It keeps only WINDOW steps in flight, a step being a round of one of the TEAMS of slots: longer
// queues would deliver no more, and would delay every small load on the chip. A last warp fetches x, unless FOLDED.
#include "activations.cuh"

constexpr int HELD = smaller(ROWS, BATCH), OCTETS = divide_up(HELD, 8), SHARE = divide_up(UNITS, WARPS);
constexpr int WORKING = SLOTS * SLICES, TEAM_SLOTS = divide_up(SLOTS, TEAMS), ROUNDS = divide_up(UNITS, SLICES);
constexpr int PITCH = (FOLDED ? UNITS : SLICES) * UNIT + 32;  // so that two rows fall in different banks

struct Shared {
    char weights[STAGES][SLOTS][SLICES * STAGE_BYTES];
    Half x[FOLDED ? 1 : STAGES][HELD][PITCH];
    float partial[WORKING][HELD][TILE];
    struct {
        u64 filled[TEAMS], used[TEAMS], x_filled;
    } barriers[STAGES];
#if FOLDED
    float squares[HELD][UNITS];
#endif
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return as<Shared>(shared_memory()); }
DEVICE u32 filled(int stage, int team) { return shared_address(&shared().barriers[stage].filled[team]); }
DEVICE u32 used(int stage, int team) { return shared_address(&shared().barriers[stage].used[team]); }
DEVICE u32 x_filled(int stage) { return shared_address(&shared().barriers[stage].x_filled); }

DEVICE int units_in(int round) { return UNITS % SLICES ? min(SLICES, UNITS - round * SLICES) : SLICES; }

// The rows of a block. With experts, it has one.
struct Batch {
    int expert = 0, rows;

    DEVICE Batch(const Arguments& a) : rows(ROWS % HELD ? min(HELD, ROWS - row(0)) : HELD) {
#if EXPERTS
        expert = clamp(a.ids(row(0) / INNER, row(0) % INNER), 0, EXPERTS - 1);
#endif
    }
    DEVICE int row(int i) const { return ROWS > BATCH ? blockIdx.y * BATCH + i : i; }
};

// The block narrows the activations for itself, which saves a launch.
struct Narrowing {
#if NORMED
    float4 weights[SHARE];

    DEVICE Narrowing(const Arguments& a) {
        UNROLL for (int i = 0; i < SHARE; i++) weights[i] = load_four<NORM_ALIGNED>(a.norm, warp_index() + i * WARPS);
    }
#else
    DEVICE Narrowing(const Arguments&) {}
#endif

    DEVICE void run(const Arguments& a, const Batch& batch) {
#if FOLDED
        int warp = warp_index();
        float4 x[HELD][SHARE];
        UNROLL for (int row = 0; row < HELD; row++)
            UNROLL for (int i = 0; i < SHARE; i++)
                x[row][i] = load_four<X_ALIGNED>(a.x, warp + i * WARPS, batch.row(row) / INNER, batch.row(row) % INNER);
#if NORMED
        UNROLL for (int row = 0; row < HELD; row++)
            UNROLL for (int i = 0; i < SHARE; i++) {
                float total = sum_of_squares(x[row][i]);
                if (lane_index() == 0 && warp + i * WARPS < UNITS) shared().squares[row][warp + i * WARPS] = total;
            }
        synchronise_first<32 * WARPS>();
        UNROLL for (int row = 0; row < HELD; row++) {
            float inverse = inverse_rms(shared().squares[row]);
            UNROLL for (int i = 0; i < SHARE; i++) x[row][i] = normed(x[row][i], inverse, weights[i]);
        }
#endif
        UNROLL for (int row = 0; row < HELD; row++)
            UNROLL for (int i = 0; i < SHARE; i++)
                if (warp + i * WARPS < UNITS) store_four<8>(shared().x[0][row], warp + i * WARPS, x[row][i]);
        synchronise_first<32 * WARPS>();
#endif
    }
};

// A slot past the result's last tile repeats that one, and nothing is made of its sums.
template <class Known>
DEVICE void fetch_weights(const Arguments& a, Result result, int expert) {
    int first_tile = result.block * (SLOTS / Known::PRODUCTS), last_tile = (result.columns - 1) / TILE;
    u32 ring = shared_address(shared().weights), barriers = filled(0, 0);
    Turn<STAGES> at, paced;
    auto barrier = [=](u32 stage, int index) {
        return barriers + stage * (u32)sizeof shared().barriers[0] + 8 * index;
    };
    LOOP for (int round = 0; round < ROUNDS; round++) {
        UNROLL for (int team = 0; team < TEAMS; team++) {
            int step = round * TEAMS + team, paced_team = (team + (TEAMS - 1) * WINDOW) % TEAMS;
            if (round >= STAGES) wait_for_phase(barrier(at.stage, TEAMS + team), at.parity ^ 1);
            if (step >= WINDOW && WINDOW < STAGES * TEAMS) {
                wait_for_phase(barrier(paced.stage, paced_team), paced.parity);
                if (paced_team == TEAMS - 1) paced.advance();
            }
            copy_pieces<TEAM_SLOTS, true>(barrier(at.stage, team), [&](int i) {
                int slot = team * TEAM_SLOTS + i, tile = min(first_tile + slot / Known::PRODUCTS, last_tile);
                Weight weight = weight_of(a, Known::INDEX, slot % Known::PRODUCTS);
                u64 unit = (u64)(expert * (last_tile + 1) + tile) * UNITS + round * SLICES;
                u32 bytes = slot < SLOTS ? units_in(round) * weight.unit_bytes : 0;
                return Piece{ring + (at.stage * SLOTS + slot) * SLICES * STAGE_BYTES,
                             weight.data + unit * weight.unit_bytes, bytes};
            });
            // Only now may the next kernel start, so that its fetches fill the gap between the two.
            if (step == larger(ROUNDS * TEAMS - 1 - LEAD, STAGES * TEAMS - 1)) wait_for_inputs();
        }
        at.advance();
    }
    finish_pieces();
}

DEVICE void fetch_x(const Arguments& a, const Batch& batch) {
#if !FOLDED
    Turn<STAGES> at;
    wait_for_previous_kernel();
    LOOP for (int round = 0; round < ROUNDS; round++, at.advance()) {
        if (round >= STAGES)
            UNROLL for (int team = 0; team < TEAMS; team++) wait_for_phase(used(at.stage, team), at.parity ^ 1);
        copy_pieces<HELD, false>(x_filled(at.stage), [&](int i) {
            const Half* source =
                a.halves + ((long long)(batch.row(min(i, batch.rows - 1)) / USES) * UNITS + round * SLICES) * UNIT;
            return Piece{shared_address(shared().x[at.stage][i]), (const char*)source,
                         i < batch.rows ? units_in(round) * UNIT * 2u : 0};
        });
    }
    finish_pieces();
#endif
}

template <class Format>
DEVICE void multiply(float (&sums)[OCTETS][4], int slot, int slice, int rows) {
    int lane = kept(lane_index()), team = slot / TEAM_SLOTS;
    u32 weights_at = kept(shared_address(shared().weights[0][slot] + slice * Format::BYTES)), x_at[OCTETS];
    u32 barriers = kept(filled(0, team)), x_barrier = kept(x_filled(0));
    UNROLL for (int octet = 0; octet < OCTETS; octet++)
        x_at[octet] =
            kept(shared_address(&shared().x[0][min(8 * octet + lane / 4, rows - 1)][slice * UNIT + lane % 4 * 8]));
    int rounds = UNITS % SLICES ? divide_up(UNITS - slice, SLICES) : ROUNDS;
    Turn<STAGES> at;
    LOOP for (int round = 0; round < rounds; round++) {
        u32 stage_barriers = at.stage * sizeof shared().barriers[0];
        wait_for_phase(barriers + stage_barriers, at.parity);
        if (!FOLDED) wait_for_phase(x_barrier + stage_barriers, at.parity);
        Format weights;
        weights.load(shared_pointer(weights_at + at.stage * (u32)sizeof shared().weights[0]), lane);
        u32 x_offset = FOLDED ? round * SLICES * UNIT * 2 : at.stage * sizeof shared().x[0];
        UNROLL for (int j = 0; j < 4; j++) {
            u32 even[4], odd[4];
            operand(even, weights, 2 * j);
            operand(odd, weights, 2 * j + 1);
            UNROLL for (int octet = 0; octet < OCTETS; octet++) {
                uint4 b = as<uint4>(shared_pointer(x_at[octet] + x_offset) + 64 * j);
                multiply_tiles(sums[octet], even, b.x, b.y);
                multiply_tiles(sums[octet], odd, b.z, b.w);
            }
        }
        if (ROUNDS > STAGES) {
            __syncwarp();
            if (lane == 0) arrive(barriers + stage_barriers + TEAMS * 8);
        }
        at.advance();
    }
}

KERNEL((WARPS + 2 - FOLDED) * 32, RESIDENT) matvec(ARGUMENTS) {
    int lane = lane_index(), warp = __shfl_sync(WHOLE_WARP, warp_index(), 0);
    if (threadIdx.x < STAGES * TEAMS) {
        int stage = threadIdx.x / TEAMS, team = threadIdx.x % TEAMS;
        open_barrier(filled(stage, team), COPY_ARRIVALS);
        open_barrier(used(stage, team), min(TEAM_SLOTS, SLOTS - team * TEAM_SLOTS) * SLICES);
        if (team == 0) open_barrier(x_filled(stage), COPY_ARRIVALS);
    }
    __syncthreads();
    if (EXPERTS && !EARLY_IDS) wait_for_previous_kernel();
    Result result = result_of(blockIdx.x);
    Batch batch(a);
    if (warp == WARPS)
        return with_result(result.index, [&](auto known) { fetch_weights<decltype(known)>(a, result, batch.expert); });
    if (warp > WARPS) return fetch_x(a, batch);

    Narrowing narrowing(a);
    int width = SLOTS / result.products * TILE, outputs = batch.rows * width;
    auto row_of = [=](int output) { return HELD == 1 ? 0 : output / width; };
    auto column_of = [=](int output) { return (result.block - row_of(output)) * width + output; };
    auto operands_for = [&](int output) {
        int row = batch.row(row_of(output));
        return operands_of(a, result.index, row / INNER, row % INNER, column_of(output));
    };
    wait_for_previous_kernel();
    Operands operands = {};
    if (threadIdx.x < outputs && column_of(threadIdx.x) < result.columns) operands = operands_for(threadIdx.x);
    narrowing.run(a, batch);

    if (warp < WORKING) {
        float sums[OCTETS][4] = {};
        with_format(weight_of(a, result.index, warp / SLICES % result.products).format,
                    [&](auto format) { multiply<decltype(format)>(sums, warp / SLICES, warp % SLICES, batch.rows); });
        UNROLL for (int octet = 0; octet < OCTETS; octet++)
            UNROLL for (int i = 0; i < 4; i++) {
                int row = 8 * octet + lane % 4 * 2 + i % 2;
                if (row < HELD) shared().partial[warp][row][lane / 4 + i / 2 * 8] = sums[octet][i];
            }
    }
    synchronise_first<32 * WARPS>();

    LOOP for (int output = threadIdx.x; output < outputs; output += WARPS * 32) {
        int row = row_of(output), column = column_of(output),
            first_slot = (output - row * width) / TILE * result.products;
        if (column >= result.columns) continue;
        if (output >= WARPS * 32) operands = operands_for(output);
        float products[MOST_PRODUCTS] = {};
        UNROLL for (int product = 0; product < MOST_PRODUCTS; product++)
            if (product < result.products)
                UNROLL for (int i = 0; i < SLICES; i++)
                    products[product] += shared().partial[(first_slot + product) * SLICES + i][row][output % TILE];
        finish(a, result.index, batch.row(row) / INNER, batch.row(row) % INNER, column, products, operands);
    }
}
