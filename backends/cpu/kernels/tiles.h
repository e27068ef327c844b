// Weights in tiles, and the activations that meet them.
//
// A tile is LANES rows of a matrix, with each field of a block stored for all the rows side by side. So it takes as
// many bytes as the rows did, a lane belongs to one output, and no sum crosses lanes. Each output adds its terms in
// the order of the columns, whatever the number of tokens, which is what makes the products batch-invariant.
#pragma once

#include "vector.h"

enum {
    RUN = 32,       // Columns that are summed before they join the total, and that share an int8 scale.
    STRIP = 64,     // Outputs that are summed together, and the pitch of `sums` below.
    READ_AHEAD = 2048,  // Bytes of weights that are fetched before they are needed.
};

// A run of one token. Activations are laid out [run][token], in one of these two forms.
typedef struct {
    int8_t levels[RUN];
    float scale;
    float sum, half_sums[2];  // Of the levels.
} Quantised;

typedef struct {
    float values[RUN];
} Floats;

// What quantised.c or floats.c gives for one weight type.
typedef struct {
    i64 quantised;
    i64 tiles;  // One or two, that `multiply` takes at once.
    i64 block, block_bytes;
    // Makes a tile of `rows` rows, and zeros. `step` is the stride along a row of floats.
    void (*pack)(char *tile, const char *source, i64 stride, i64 step, i64 rows, i64 columns);
    // Adds the products with some blocks of a tile to sums[token * STRIP + lane]. Another tile, `second` bytes on,
    // adds to the next LANES sums.
    void (*multiply)(const char *tile, i64 second, i64 blocks, const void *activations, i64 tokens, float *sums);
    // Decodes whole blocks of one row of a tile.
    void (*decode)(const char *tile, i64 blocks, i64 lane, float *row);
} Format;
