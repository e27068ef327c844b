// Tiles of 8 rows, 8 * ACROSS columns and a depth of 16, made of square ones. Offsets are in units of 16 bytes.
struct BlocksA { MATRIX(float16_t, A) parts[2]; };
struct BlocksB { MATRIX(float16_t, B) parts[2 * ACROSS]; };
struct BlocksAccumulator { MATRIX(float, Accumulator) parts[ACROSS]; };

#define LOAD_given(tile, from, at, pitch, order) \
    for (int n = 0; n < 2; n++) coopMatLoad(tile.parts[n], from, (at) + n, pitch, order)
#define LOAD_held(tile, from, at, pitch, order) \
    for (int n = 0; n < 2 * ACROSS; n++) coopMatLoad(tile.parts[n], from, (at) + n / 2 * 8 * (pitch) + n % 2, pitch, order)
#define STORE_blocks(tile, to, at, pitch, order) \
    for (int n = 0; n < ACROSS; n++) coopMatStore(tile.parts[n], to, (at) + 2 * n, pitch, order)

BlocksAccumulator no_sums() {
    BlocksAccumulator sums;
    // Without a matrix outside a struct, glslang leaves out the memory model that they need.
    MATRIX(float, Accumulator) zeros = MATRIX(float, Accumulator)(0.0);
    for (int n = 0; n < ACROSS; n++) sums.parts[n] = zeros;
    return sums;
}

BlocksAccumulator multiply_blocks(BlocksA a, BlocksB b, BlocksAccumulator sums) {
    for (int n = 0; n < 2 * ACROSS; n++) sums.parts[n / 2] = coopMatMulAdd(a.parts[n % 2], b.parts[n], sums.parts[n / 2]);
    return sums;
}
