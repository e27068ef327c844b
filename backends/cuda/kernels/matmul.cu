// Products of many rows on tensor cores. Weights are decoded in registers, so no f16 copy of them ever exists.
//
// A block serves TOKENS rows of one result. Its warps form 4 columns by 2 rows, and each holds DEPTH tiles: of one
// weight, or one of each weight that the result combines, so that the result is finished where its sums are.

constexpr int UNITS = divide_up(K, UNIT), THREADS = 256, SLOTS = 4 * DEPTH, OCTETS = TOKENS / 16;
constexpr int INPUT_BYTES = TOKENS * UNIT * 2, BOTH_BYTES = INPUT_BYTES + SLOTS * STAGE_BYTES;

// Where 16 bytes of a row lie in a stage. Eight rows of one column fall in different banks.
DEVICE int swizzled(int row, int chunk) { return row * UNIT * 2 + (chunk ^ row % 8) * 16; }

KERNEL(THREADS, RESIDENT) matmul(ARGUMENTS) {
    int lane = lane_index(), warp = warp_index(), first_row = blockIdx.x * TOKENS;
    Result result = result_of(blockIdx.y);
    int tiles = DEPTH / result.products, last_tile = (result.columns - 1) / TILE;
    auto tile_of = [=](int slot) { return (result.block * 4 + slot / DEPTH) * tiles + slot % DEPTH / result.products; };

    auto start_weights = [&](int unit) {
        UNROLL for (int slot = warp; slot < SLOTS; slot += THREADS / 32) {
            Weight weight = weight_of(a, result.index, slot % DEPTH % result.products);
            const char* source = weight.data + ((long long)min(tile_of(slot), last_tile) * UNITS + unit) * weight.unit_bytes;
            char* target = shared_memory() + unit % STAGES * BOTH_BYTES + INPUT_BYTES + slot * STAGE_BYTES;
            UNROLL for (int offset = 0; offset < STAGE_BYTES; offset += 512)
                if (offset + 16 * lane < weight.unit_bytes) start_copy(target + offset + 16 * lane, source + offset + 16 * lane);
        }
    };
    auto start_inputs = [&](int unit) {
        UNROLL for (int first = 0; first < TOKENS; first += THREADS / 16) {
            int row = first + threadIdx.x / 16, chunk = threadIdx.x % 16;
            const Half* source = a.halves + ((long long)min(first_row + row, ROWS - 1) * UNITS + unit) * UNIT + 8 * chunk;
            start_copy(shared_memory() + unit % STAGES * BOTH_BYTES + swizzled(row, chunk), source);
        }
    };

    for (int unit = 0; unit < smaller(STAGES - 1, UNITS); unit++) start_weights(unit);
    wait_for_inputs();
    for (int unit = 0; unit < STAGES - 1; unit++) {
        if (unit < UNITS) start_inputs(unit);
        end_copy_group();
    }

    float sums[DEPTH][OCTETS][4] = {};
    int first_slot = warp % 4 * DEPTH, warp_row = warp / 4 * (TOKENS / 2);
    _Pragma("unroll 1") for (int unit = 0; unit < UNITS; unit++) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        const char* stage = shared_memory() + unit % STAGES * BOTH_BYTES;
        u32 weights[DEPTH][8][4];
        UNROLL for (int i = 0; i < DEPTH; i++)
            with_format(weight_of(a, result.index, i % result.products).format, [&](auto format) {
                format.load(stage + INPUT_BYTES + (first_slot + i) * STAGE_BYTES, lane);
                UNROLL for (int step = 0; step < 8; step++) operand(weights[i][step], format, step);
            });
        UNROLL for (int step = 0; step < 8; step++) {
            UNROLL for (int octet = 0; octet < OCTETS; octet += 2) {
                u32 b[4];
                load_matrices(b, stage + swizzled(warp_row + 8 * octet + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
                UNROLL for (int i = 0; i < DEPTH; i++) {
                    multiply_tiles(sums[i][octet], weights[i][step], b[0], b[1]);
                    multiply_tiles(sums[i][octet + 1], weights[i][step], b[2], b[3]);
                }
            }
            if (step == 0) {
                if (unit + STAGES - 1 < UNITS) start_weights(unit + STAGES - 1), start_inputs(unit + STAGES - 1);
                end_copy_group();
            }
        }
    }

    with_result(result.index, [&](auto known) {
        constexpr int PRODUCTS = decltype(known)::PRODUCTS;
        UNROLL for (int i = 0; i + PRODUCTS <= DEPTH; i += PRODUCTS) UNROLL for (int half = 0; half < 2; half++) {
            int column = tile_of(first_slot + i) * TILE + lane / 4 + 8 * half, row = first_row + warp_row + lane % 4 * 2;
            if (column >= result.columns) continue;
            // All loads first: the compiler cannot know that the stores leave the operands alone.
            Operands operands[2 * OCTETS];
            UNROLL for (int j = 0; j < 2 * OCTETS; j++) operands[j] = operands_of(a, known.INDEX, min(row + j / 2 * 8 + j % 2, ROWS - 1), column);
            UNROLL for (int j = 0; j < 2 * OCTETS; j++) {
                float products[MOST_PRODUCTS] = {};
                UNROLL for (int product = 0; product < PRODUCTS; product++) products[product] = sums[i + product][j / 2][2 * half + j % 2];
                if (row + j / 2 * 8 + j % 2 < ROWS) finish(a, known.INDEX, row + j / 2 * 8 + j % 2, column, products, operands[j]);
            }
        }
    });
}
