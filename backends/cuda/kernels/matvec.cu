// Products of a few rows, at the speed of memory. Tensor cores make up to eight rows cost what one does, and since
// neither they nor the split of K know how many rows there are, a row keeps its bits in any batch.
//
// A block serves one result. Each of its SLOTS is a tile of one weight, which SLICES warps share along K. A warp
// streams its units through a ring of its own in shared memory, which it fills before the previous kernel has ended.
#include "activations.cuh"

constexpr int HELD = smaller(ROWS, BATCH), OCTETS = divide_up(HELD, 8);
constexpr int RING_BYTES = STAGES * STAGE_BYTES, PITCH = UNITS * UNIT + (FOLDED ? 32 : 0);
constexpr int SUMS = SLOTS * SLICES * RING_BYTES, STAGED = SUMS + SLOTS * SLICES * HELD * TILE * 4;
constexpr int SQUARES = STAGED + HELD * PITCH * 2, SHARE = divide_up(UNITS, WARPS);

// The rows of a block, which have one expert.
struct Batch {
    int expert = 0, rows;
#if GROUPED
    const int* record;
    DEVICE Batch(const Arguments& a) : record(a.batches + blockIdx.y * (2 + BATCH)) {
        rows = record[1];
        if (rows) expert = record[0];
    }
    DEVICE int row(int i) const { return record[2 + i]; }
#else
    DEVICE Batch(const Arguments& a) : rows(ROWS % HELD ? min(HELD, ROWS - row(0)) : HELD) {
#if EXPERTS
        expert = clamp(a.ids(row(0) / INNER, row(0) % INNER), 0, EXPERTS - 1);
#endif
    }
    DEVICE int row(int i) const { return ROWS > BATCH ? blockIdx.y * BATCH + i : i; }
#endif
};

#if FOLDED
// The block narrows the activations for itself, which saves a launch.
struct Narrowing {
    float4 weights[SHARE];

    DEVICE void fetch(const Arguments& a) {
#if NORMED
        UNROLL for (int i = 0; i < SHARE; i++) weights[i] = load_four<NORM_ALIGNED>(a.norm, warp_index() + i * WARPS);
#endif
    }

    DEVICE const Half* run(const Arguments& a, const Batch& batch) {
        Half* staged = (Half*)(shared_memory() + STAGED);
        int warp = warp_index();
        float4 x[HELD][SHARE];
        UNROLL for (int row = 0; row < HELD; row++) UNROLL for (int i = 0; i < SHARE; i++)
            x[row][i] = load_four<X_ALIGNED>(a.x, warp + i * WARPS, batch.row(row) / INNER, batch.row(row) % INNER);
#if NORMED
        float* squares = (float*)(shared_memory() + SQUARES);
        UNROLL for (int row = 0; row < HELD; row++) UNROLL for (int i = 0; i < SHARE; i++) {
            float total = sum_of_squares(x[row][i]);
            if (lane_index() == 0 && warp + i * WARPS < UNITS) squares[row * UNITS + warp + i * WARPS] = total;
        }
        __syncthreads();
        UNROLL for (int row = 0; row < HELD; row++) {
            float inverse = inverse_rms(squares + row * UNITS);
            UNROLL for (int i = 0; i < SHARE; i++) x[row][i] = normed(x[row][i], inverse, weights[i]);
        }
#endif
        UNROLL for (int row = 0; row < HELD; row++) UNROLL for (int i = 0; i < SHARE; i++)
            if (warp + i * WARPS < UNITS) store_four<8>(staged + row * PITCH, warp + i * WARPS, x[row][i]);
        __syncthreads();
        return staged;
    }
};
#else
struct Narrowing {
    DEVICE void fetch(const Arguments&) {}
    DEVICE const Half* run(const Arguments& a, const Batch&) { return a.halves; }
};
#endif

DEVICE void start_unit(char* stage, const char* unit, int bytes) {
    UNROLL for (int offset = 0; offset < STAGE_BYTES; offset += 512) {
        int mine = offset + 16 * lane_index();
        if (mine < bytes) COPY(stage + mine, unit + mine);
    }
}

template <class Format>
DEVICE void stream(const Arguments& a, float (&sums)[OCTETS][4], char* ring, const char* source, int units,
                   const Half* x, const Batch& batch) {
    int lane = lane_index();
    const Half* inputs[OCTETS];
    uint4 b[OCTETS][4];
    UNROLL for (int octet = 0; octet < OCTETS; octet++) {
        int row = min(8 * octet + lane / 4, batch.rows - 1);
        inputs[octet] = x + (long long)(FOLDED ? row : batch.row(row)) * PITCH + lane % 4 * 8;
        UNROLL for (int j = 0; j < 4; j++) b[octet][j] = as<uint4>(inputs[octet] + 32 * j);
    }
    char* stage = ring;
    _Pragma("unroll 1") for (int unit = 0; unit < units; unit++) {
        wait_for_copies<STAGES - 1>();
        __syncwarp();
        Format weights;
        weights.load(stage, lane);
        __syncwarp();
        if (unit + STAGES < units) start_unit(stage, source + (unit + STAGES) * Format::BYTES, Format::BYTES);
        end_copy_group();
        stage = stage + STAGE_BYTES == ring + RING_BYTES ? ring : stage + STAGE_BYTES;
#if !EXPERTS
        if (unit == max(units - LEAD, 0)) {
            if (LATE) let_next_kernel_start();
            fetch_ahead(a.ahead, blockIdx.x * SLOTS * SLICES + warp_index(), gridDim.x * SLOTS * SLICES);
        }
#endif
        int next = min(unit + 1, units - 1) * UNIT;
        UNROLL for (int j = 0; j < 4; j++) {
            u32 first[4], second[4];
            operand(first, weights, 2 * j);
            operand(second, weights, 2 * j + 1);
            UNROLL for (int octet = 0; octet < OCTETS; octet++) {
                multiply_tiles(sums[octet], first, b[octet][j].x, b[octet][j].y);
                multiply_tiles(sums[octet], second, b[octet][j].z, b[octet][j].w);
                b[octet][j] = as<uint4>(inputs[octet] + next + 32 * j);
            }
        }
    }
}

KERNEL(WARPS * 32, RESIDENT) matvec(ARGUMENTS) {
    int lane = lane_index(), warp = warp_index(), slot = warp / SLICES, slice = warp % SLICES;
    Result result = result_of(blockIdx.x);
    int tiles = SLOTS / result.products, first_tile = result.block * tiles, tile = first_tile + slot / result.products;
    bool working = slot < tiles * result.products && tile * TILE < result.columns;
    int first_unit = slice * UNITS / SLICES, units = (slice + 1) * UNITS / SLICES - first_unit;

    Weight weight = weight_of(a, result.index, slot % result.products);
#if EXPERTS
    wait_for_inputs();
#endif
    Batch batch(a);
    int rows = batch.rows;
    if (rows == 0) return;
    tile += batch.expert * divide_up(result.columns, TILE);
    const char* source = weight.data + ((long long)tile * UNITS + first_unit) * weight.unit_bytes;
    char* ring = shared_memory() + warp * RING_BYTES;
    Narrowing narrowing;
    narrowing.fetch(a);
    _Pragma("unroll 1") for (int unit = 0; unit < STAGES; unit++) {
        if (working && unit < units) start_unit(ring + unit * STAGE_BYTES, source + unit * weight.unit_bytes, weight.unit_bytes);
        end_copy_group();
    }
#if !EXPERTS
    wait_for_previous_kernel();
    if (!LATE) let_next_kernel_start();
#endif

    int width = tiles * TILE;
    auto row_of = [=](int output) { return HELD == 1 ? 0 : output / width; };
    auto column_of = [=](int output) { return first_tile * TILE + output - row_of(output) * width; };
    auto exists = [=](int output) { return output < rows * width && column_of(output) < result.columns; };
    auto operands_for = [&](int output) {
        int row = batch.row(row_of(output));
        return operands_of(a, result.index, row / INNER, row % INNER, column_of(output));
    };
    Operands operands = {};
    if (exists(threadIdx.x)) operands = operands_for(threadIdx.x);
    const Half* x = narrowing.run(a, batch) + first_unit * UNIT;

    auto partial = (float(*)[HELD][TILE])(shared_memory() + SUMS);
    if (working) {
        float sums[OCTETS][4] = {};
        with_format(weight.format, [&](auto format) { stream<decltype(format)>(a, sums, ring, source, units, x, batch); });
        UNROLL for (int octet = 0; octet < OCTETS; octet++) UNROLL for (int i = 0; i < 4; i++) {
            int row = 8 * octet + lane % 4 * 2 + i % 2;
            if (row < HELD) partial[warp][row][lane / 4 + i / 2 * 8] = sums[octet][i];
        }
    }
    __syncthreads();

    _Pragma("unroll 1") for (int output = threadIdx.x; output < rows * width; output += WARPS * 32) {
        if (!exists(output)) continue;
        int row = row_of(output), column = column_of(output), first_slot = (column / TILE - first_tile) * result.products;
        if (output >= WARPS * 32) operands = operands_for(output);
        float products[MOST_PRODUCTS] = {};
        UNROLL for (int product = 0; product < MOST_PRODUCTS; product++)
            if (product < result.products)
                UNROLL for (int i = 0; i < SLICES; i++) products[product] += partial[(first_slot + product) * SLICES + i][row][column % TILE];
        finish(a, result.index, batch.row(row) / INNER, batch.row(row) % INNER, column, products, operands);
    }
}
