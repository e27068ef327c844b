// Products of many rows on tensor cores. Weights are decoded in registers, so no f16 copy of them ever exists.
//
// A block serves TOKENS rows of one result. Each of its eight warps holds DEPTH tiles: of one weight, or one of each
// weight that the result combines, so that the result is finished where its sums are. With WARPGROUPS every warp takes
// all the rows; otherwise two warps share tiles and take half each.

constexpr int UNITS = divide_up(K, UNIT), THREADS = 256, COLUMNS = WARPGROUPS ? 8 : 4, SLOTS = COLUMNS * DEPTH;
constexpr int OCTETS = TOKENS * COLUMNS / 64, INPUT_BYTES = TOKENS * UNIT * 2;

using Sums = float[DEPTH][OCTETS][4];
using Decoded = u32[8][4];

// A stage of inputs is two halves with rows of 128 bytes, swizzled so that eight rows fall in different banks.
DEVICE char* input_at(int unit, int row, int chunk) {
    return shared_memory() + unit % STAGES * INPUT_BYTES + (chunk / 8 * TOKENS + row) * 128 +
           (chunk % 8 ^ row % 8) * 16;
}

DEVICE char* weights_at(int unit, int slot) {
    return shared_memory() + STAGES * INPUT_BYTES + (unit % STAGES * SLOTS + slot) * STAGE_BYTES;
}

struct Block {
    const Arguments& a;
    Result result;
    int first_row, first_slot, warp_row;

    DEVICE int tile_of(int slot) const {
        return (result.block * COLUMNS + slot / DEPTH) * (DEPTH / result.products) + slot % DEPTH / result.products;
    }

    DEVICE void start_weights(int unit) const {
        UNROLL for (int turn = 0; turn < divide_up(SLOTS, 8); turn++) {
            int slot = 8 * turn + warp_index(), tile = min(tile_of(slot), (result.columns - 1) / TILE);
            if (SLOTS % 8 && slot >= SLOTS) break;
            Weight weight = weight_of(a, result.index, slot % DEPTH % result.products);
            const char* source = weight.data + ((long long)tile * UNITS + unit) * weight.unit_bytes;
            UNROLL for (int offset = 0; offset < STAGE_BYTES; offset += 512) {
                int mine = offset + 16 * lane_index();
                if (mine < weight.unit_bytes) start_copy(weights_at(unit, slot) + mine, source + mine);
            }
        }
    }

    DEVICE void start_inputs(int unit) const {
        int row = threadIdx.x / 16, chunk = threadIdx.x % 16;
        UNROLL for (int step = 0; step < TOKENS; step += THREADS / 16) {
            int source_row = ROWS % TOKENS ? min(first_row + row + step, ROWS - 1) : first_row + row + step;
            start_copy(input_at(unit, row, chunk) + 128 * step,
                       a.halves + ((long long)source_row * UNITS + unit) * UNIT + 8 * chunk);
        }
    }

    DEVICE void start(int unit) const {
        if (unit < UNITS) start_weights(unit), start_inputs(unit);
        end_copy_group();
    }

    DEVICE void decode(Decoded& weights, int unit, int i) const {
        with_format(weight_of(a, result.index, i % result.products).format, [&](auto format) {
            format.load(weights_at(unit, first_slot + i), lane_index());
            UNROLL for (int step = 0; step < 8; step++) operand(weights[step], format, step);
        });
    }

#if WARPGROUPS
    // While the tensor cores work on one tile's unit, the warp decodes the next.
    DEVICE void multiply(Sums& sums) const {
        auto advance = [&](Decoded& present, Decoded& next, int unit, int i) {
            UNROLL for (int j = 0; j < 32; j++) pin(present[j / 4][j % 4]);
            begin_product_group();
            UNROLL for (int step = 0; step < 8; step++)
                start_product(sums[i], present[step], input_at(unit, 0, 2 * step));
            end_product_group();
            wait_for_products<1>();
            if (i == DEPTH - 1) {
                wait_for_copies<STAGES - 3>();
                publish_copies();
                __syncthreads();
                start(unit + STAGES - 1);
            }
            decode(next, unit + (i + 1) / DEPTH, (i + 1) % DEPTH);
        };
        Decoded even, odd;
        wait_for_copies<STAGES - 2>();
        publish_copies();
        __syncthreads();
        decode(even, 0, 0);
        UNROLL for (int j = 0; j < DEPTH * OCTETS * 4; j++) pin(sums[j / 4 / OCTETS][j / 4 % OCTETS][j % 4]);
        LOOP for (int item = 0; item + 1 < UNITS * DEPTH; item += 2) {
            advance(even, odd, item / DEPTH, 0);
            advance(odd, even, (item + 1) / DEPTH, DEPTH - 1);
        }
        if (UNITS * DEPTH % 2) advance(even, odd, UNITS - 1, 0);
        wait_for_products<0>();
        UNROLL for (int j = 0; j < DEPTH * OCTETS * 4; j++) pin(sums[j / 4 / OCTETS][j / 4 % OCTETS][j % 4]);
    }
#else
    DEVICE void multiply(Sums& sums) const {
        int lane = lane_index();
        LOOP for (int unit = 0; unit < UNITS; unit++) {
            wait_for_copies<STAGES - 2>();
            __syncthreads();
            Decoded weights[DEPTH];
            UNROLL for (int i = 0; i < DEPTH; i++) decode(weights[i], unit, i);
            UNROLL for (int step = 0; step < 8; step++) {
                UNROLL for (int octet = 0; octet < OCTETS; octet += 2) {
                    u32 b[4];
                    load_matrices(
                        b, input_at(unit, warp_row + 8 * octet + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
                    UNROLL for (int i = 0; i < DEPTH; i++) {
                        multiply_tiles(sums[i][octet], weights[i][step], b[0], b[1]);
                        multiply_tiles(sums[i][octet + 1], weights[i][step], b[2], b[3]);
                    }
                }
                if (step == 0) start(unit + STAGES - 1);
            }
        }
    }
#endif

    template <class Known>
    DEVICE void store(const Sums& sums) const {
        auto row_of = [&](int j) { return first_row + warp_row + j / 2 * 8 + lane_index() % 4 * 2 + j % 2; };
        UNROLL for (int i = 0; i + Known::PRODUCTS <= DEPTH; i += Known::PRODUCTS)
            UNROLL for (int half = 0; half < 2; half++) {
                int column = tile_of(first_slot + i) * TILE + lane_index() / 4 + 8 * half;
                if (column >= result.columns) continue;
                // All loads first: the compiler cannot know that the stores leave the operands alone.
                Operands operands[2 * OCTETS];
                UNROLL for (int j = 0; j < 2 * OCTETS; j++)
                    if (ROWS % TOKENS == 0 || row_of(j) < ROWS)
                        operands[j] = operands_of(a, Known::INDEX, 0, row_of(j), column);
                UNROLL for (int j = 0; j < 2 * OCTETS; j++) {
                    float products[MOST_PRODUCTS] = {};
                    UNROLL for (int p = 0; p < Known::PRODUCTS; p++) products[p] = sums[i + p][j / 2][2 * half + j % 2];
                    if (ROWS % TOKENS == 0 || row_of(j) < ROWS)
                        finish(a, Known::INDEX, 0, row_of(j), column, products, operands[j]);
                }
            }
    }
};

KERNEL(THREADS, 1) matmul(ARGUMENTS) {
    int warp = warp_index(), first_row = blockIdx.x * TOKENS;
    Block block = {a, result_of(blockIdx.y), first_row, warp % COLUMNS * DEPTH, warp / COLUMNS * 8 * OCTETS};
    for (int unit = 0; unit < smaller(STAGES - 1, UNITS); unit++) block.start_weights(unit);
    wait_for_inputs();
    for (int unit = 0; unit < STAGES - 1; unit++) {
        if (unit < UNITS) block.start_inputs(unit);
        end_copy_group();
    }
    Sums sums = {};
    block.multiply(sums);
    with_result(block.result.index, [&](auto known) { block.store<decltype(known)>(sums); });
}
