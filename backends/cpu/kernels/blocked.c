// Contractions: sums[row][column] += rows[row][k] * columns[column][k], where each index may stand for several axes.
//
// A value of a row is broadcast, and columns go across the lanes. Both are read where they lie, through a table of
// offsets for each k, unless their type or strides need a copy of the block in hand. Each sum adds its terms in the
// order of k, in stretches that depend only on the depth, so it has the same bits however the work is cut.
#include "numbers.h"

enum {
    TILE_ROWS = 6,
    PANEL = TILE_VECTORS * WIDTH,  // Columns.
    MAX_AXES = 6,
    MAX_ROWS = 288,
    MAX_COLUMNS = 512,
    MAX_DEPTH = 256,  // In numbers.
    MAX_OPERANDS = 12,
};

typedef struct {
    i64 rank;
    struct { i64 length, stride; } axis[MAX_AXES];  // The innermost first. Strides are in bytes.
} Axes;

typedef struct {
    const char *data;
    i64 type;
    Axes batch, own, depth;
} Factor;

// The output, or an operand of the epilogue. Cells are rows or columns, whichever are adjacent in the output.
typedef struct {
    char *data;
    i64 step;  // From cell to cell, in elements.
    Axes batch, lines, cells;
} Operand;

// The generated code is given some lines of sums. Operand i of a line starts at data[i] + offsets[i * MAX_ROWS + line].
// The last three serve only bytes: the sums of the factors' own values, and the depth.
typedef void Epilogue(const number *sums, i64 pitch, i64 lines, i64 cells, char *const *data, const i64 *offsets,
                      const i64 *steps, const number *line_totals, const number *cell_totals, i64 depth);

typedef struct {
    Factor rows, columns;
    Epilogue *epilogue;
    Operand operands[];
} Arguments;

typedef struct {
    i64 rows, columns, depth;
    i64 band, together;  // The rows of an item, and the most panels that are summed side by side.
    i64 in_place;        // Columns are read where they lie, if they can be.
    i64 tiled;           // They are in the layout of tiles.h, and so are padded to whole vectors.
    i64 turned;          // The output's cells are rows.
    i64 run;             // Cells along which every operand has one step.
    i64 operands;
} Parameters;

typedef struct {
    i64 row, column;
} Offsets;

// What a thread has in hand.
typedef struct {
    i64 batch, first_row, rows, first_column, columns, pitch;
    i64 row_at[MAX_ROWS], column_at[MAX_COLUMNS], row_depth[MAX_DEPTH * CELLS], column_depth[MAX_DEPTH * CELLS];
    const char *row[MAX_ROWS + TILE_ROWS];
    Offsets in_place[MAX_DEPTH], packed[MAX_DEPTH];
    i64 lines[MAX_OPERANDS][MAX_ROWS];
    number row_totals[MAX_ROWS];
} Block;

static i64 offset_of(const Axes *axes, i64 index) {
    i64 offset = 0, last = axes->rank - 1;
    for (i64 i = 0; i < last; index /= axes->axis[i++].length) offset += index % axes->axis[i].length * axes->axis[i].stride;
    return offset + index * axes->axis[last].stride;
}

static void walk(const Axes *axes, i64 first, i64 count, i64 *offsets) {
    i64 counters[MAX_AXES], offset = offset_of(axes, first), last = axes->rank - 1;
    for (i64 i = 0; i < last; first /= axes->axis[i++].length) counters[i] = first % axes->axis[i].length;
    for (i64 step = axes->axis[0].stride; count;) {
        i64 run = last ? least(count, axes->axis[0].length - counters[0]) : count;
        for (i64 i = 0; i < run; i++) offsets[i] = offset + i * step;
        offsets += run, count -= run, offset += run * step, counters[0] += last ? run : 0;
        for (i64 i = 0; i < last && counters[i] == axes->axis[i].length; i++) {
            offset += axes->axis[i + 1].stride - counters[i] * axes->axis[i].stride;
            counters[i] = 0;
            if (i + 1 < last) counters[i + 1]++;
        }
    }
}

INLINE int adjacent(const i64 *offsets, i64 count, i64 type) {
    i64 gaps = 0;
    for (i64 i = 1; i < count; i++) gaps |= offsets[i] - offsets[i - 1] - size_of(type);
    return !gaps;
}

INLINE void multiply_tile(int rows, int vectors, const char *const *row_starts, const char *const *column_starts,
                          const char *ahead, const Offsets *at, const Offsets *end, number *sums, i64 pitch, int adds) {
    vnumber tile[TILE_ROWS][TILE_VECTORS] = {{{0}}};
    const char *row[TILE_ROWS], *column[TILE_VECTORS];
    UNROLL for (int r = 0; r < rows; r++) row[r] = row_starts[r];
    UNROLL for (int v = 0; v < vectors; v++) column[v] = column_starts[v];
    do {
        const Offsets here = *at;
        vnumber across[TILE_VECTORS];
        __builtin_prefetch(ahead + here.column, 0, 2);
        UNROLL for (int v = 0; v < vectors; v++) across[v] = LOAD(vnumber, column[v] + here.column);
        UNROLL for (int r = 0; r < rows; r++) {
            vnumber value = spread(LOAD(number, row[r] + here.row));
            UNROLL for (int v = 0; v < vectors; v++) tile[r][v] = add_product(value, across[v], tile[r][v]);
#ifdef X86
            // Or the compiler loads every row's value first, and has to spill sums to hold them.
            UNROLL for (int v = 0; v < vectors; v++) __asm__ volatile("" : "+" REGISTER(tile[r][v]) : : "memory");
#endif
        }
    } while (++at < end);
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < vectors; v++) {
            number *place = sums + r * pitch + v * WIDTH;
            STORE(place, adds ? LOAD(vnumber, place) + tile[r][v] : tile[r][v]);
        }
}

// The first tiles each ask memory for one vector's worth of the columns that come next.
static __attribute__((noinline)) void multiply_panel(const Block *b, i64 vectors, const char *const *column,
                                                     const char *const *next, const Offsets *at, i64 depth,
                                                     number *sums, int adds) {
    for (i64 done = 0, tile = 0, rows = b->rows + (CELLS > 1), count; done < rows; done += count, tile++) {
        i64 left = rows - done;
        const char *ahead = tile < TILE_VECTORS ? next[tile] : column[0];
        count = left <= 2 ? 2 : left <= 4 || left == 7 || left == 8 ? 4 : 6;
#define CASE(r, v) \
    case r * 8 + v: \
        if (v <= TILE_VECTORS) \
            multiply_tile(r, v, b->row + done, column, ahead, at, at + depth, sums + done * b->pitch, b->pitch, adds); \
        break;
#define CASES(r) CASE(r, 1) CASE(r, 2) CASE(r, 3) CASE(r, 4)
        switch (count * 8 + vectors) { CASES(2) CASES(4) CASES(6) }
    }
}

// Bytes are followed by a row of ones, whose sums are those of the columns.
static void pack_rows(const Factor *rows, const char *start, Block *b, i64 cells, number *target) {
    i64 depth = ceil_div(cells, CELLS), pitch = round_up(depth, WIDTH), type = rows->type;
    i64 whole = adjacent(b->row_depth, cells, type) ? cells / (WIDTH * CELLS) * WIDTH : 0;
    for (i64 r = 0; r < b->rows; r++, target += pitch) {
        const char *row = start + b->row_at[r];
        for (i64 k = 0; k < whole; k += WIDTH) STORE(target + k, load_vector(row + b->row_depth[k * CELLS], type, ROWS));
        for (i64 k = whole; k < pitch; k++)
            target[k] = k < depth ? load_number(row, b->row_depth + k * CELLS, cells - k * CELLS, type, ROWS) : 0;
        b->row[r] = (const char *)target;
#if CELLS > 1
        vnumber totals = {0};
        for (i64 k = 0; k < pitch; k += WIDTH) totals = add_product(LOAD(vnumber, target + k), spread(ONES), totals);
        for (int lane = 0; lane < WIDTH; lane++) b->row_totals[r] += totals[lane];
#endif
    }
#if CELLS > 1
    for (i64 k = 0; k < depth; k++) target[k] = ONES;
    b->row[b->rows] = (const char *)target;
#endif
}

// Up to a vector's worth of columns, into target[k * PANEL + lane].
static void pack_columns(const char *start, const i64 *column_at, i64 count, i64 type, const i64 *depth_at, i64 cells,
                         number *target) {
    i64 depth = ceil_div(cells, CELLS), k = 0;
    if (CELLS == 1 && count == WIDTH && adjacent(column_at, count, type)) {
        for (; k < depth; k++) STORE(target + k * PANEL, load_vector(start + column_at[0] + depth_at[k], type, COLUMNS));
    } else if (adjacent(depth_at, cells, type)) {
        for (; (k + WIDTH) * CELLS <= cells; k += WIDTH) {
            vnumber square[WIDTH];
            for (int i = 0; i < WIDTH; i++)
                square[i] = load_vector(start + column_at[least(i, count - 1)] + depth_at[k * CELLS], type, COLUMNS);
            transpose(square);
            UNROLL for (int i = 0; i < WIDTH; i++) STORE(target + (k + i) * PANEL, square[i]);
        }
    }
    for (; k < depth; k++) {
        STORE(target + k * PANEL, (vnumber){0});
        for (i64 i = 0; i < count; i++)
            target[k * PANEL + i] = load_number(start + column_at[i], depth_at + k * CELLS, cells - k * CELLS, type, COLUMNS);
    }
}

// Adds the terms from `first` to the sums of a block.
static void multiply_stretch(const Arguments *a, const Parameters *p, Block *b, i64 first, i64 cells, number *sums,
                             number *room) {
    const char *rows = a->rows.data + offset_of(&a->rows.batch, b->batch);
    const char *columns = a->columns.data + offset_of(&a->columns.batch, b->batch);
    i64 depth = ceil_div(cells, CELLS), type = a->columns.type;
    int rows_in_place = a->rows.type == NATIVE, native = type == NATIVE;
    walk(&a->rows.depth, first, cells, b->row_depth);
    walk(&a->columns.depth, native ? first / CELLS : first, native ? depth : cells, b->column_depth);
    if (!rows_in_place) pack_rows(&a->rows, rows, b, cells, room + MAX_DEPTH * PANEL);
    else for (i64 r = 0; r < b->rows; r++) b->row[r] = rows + b->row_at[r];
    for (i64 r = b->rows + (CELLS > 1); r < b->rows + TILE_ROWS; r++) b->row[r] = b->row[0];
    for (i64 k = 0; k < depth; k++) {
        i64 row = rows_in_place ? b->row_depth[k] : k * (i64)sizeof(number);
        b->in_place[k] = (Offsets){row, b->column_depth[k]};
        b->packed[k] = (Offsets){row, k * PANEL * sizeof(number)};
    }
    for (i64 c = 0; c < b->columns; c += PANEL) {
        i64 count = least(PANEL, b->columns - c), vectors = ceil_div(count, WIDTH);
        const char *column[TILE_VECTORS], *next[TILE_VECTORS];
        int in_place = native && p->in_place && (p->tiled || count % WIDTH == 0);
        for (i64 v = 0; in_place && !p->tiled && v < vectors; v++)
            in_place = adjacent(b->column_at + c + v * WIDTH, WIDTH, type);
        for (i64 v = 0; v < vectors; v++) {
            const i64 *at = b->column_at + c + v * WIDTH;
            i64 lanes = p->tiled ? WIDTH : least(WIDTH, count - v * WIDTH);
            if (!in_place) pack_columns(columns, at, lanes, type, b->column_depth, cells, room + v * WIDTH);
            column[v] = in_place ? columns + at[0] : (const char *)(room + v * WIDTH);
        }
        // After the block's last panel comes its next stretch, and after the last of those the next block.
        int deeper = c + PANEL >= b->columns && first + cells < p->depth;
        i64 following = b->first_column + (deeper ? 0 : c + PANEL);
        i64 shift = deeper ? depth * WIDTH * (i64)sizeof(number) : c + PANEL < b->columns ? 0 : -b->column_depth[0];
        for (i64 v = 0; v < TILE_VECTORS; v++)
            next[v] = in_place && p->tiled ? columns + (following / WIDTH + v) * a->columns.own.axis[1].stride + shift
                                           : column[0];
        multiply_panel(b, vectors, column, next, in_place ? b->in_place : b->packed, depth, sums + c, first > 0);
    }
}

static void finish_lines(const Arguments *a, const Parameters *p, Block *b, const number *sums, i64 pitch,
                         i64 first_line, i64 lines, i64 first_cell, i64 cells, const number *line_totals,
                         const number *cell_totals) {
    char *data[MAX_OPERANDS];
    i64 steps[MAX_OPERANDS];
    for (i64 i = 0; i < p->operands; i++)
        walk(&a->operands[i].lines, first_line, lines, b->lines[i]), steps[i] = a->operands[i].step;
    for (i64 done = 0, count; done < cells; done += count) {
        count = least(cells - done, p->run - (first_cell + done) % p->run);
        for (i64 i = 0; i < p->operands; i++) {
            const Operand *operand = &a->operands[i];
            data[i] = operand->data + offset_of(&operand->batch, b->batch) + offset_of(&operand->cells, first_cell + done);
        }
        a->epilogue(sums + done, pitch, lines, count, data, b->lines[0], steps, line_totals, cell_totals + done, p->depth);
    }
}

static void finish(const Arguments *a, const Parameters *p, Block *b, const number *sums, number *room) {
    const number *column_totals = sums + b->rows * b->pitch;
    if (!p->turned) {
        finish_lines(a, p, b, sums, b->pitch, b->first_row, b->rows, b->first_column, b->columns, b->row_totals,
                     column_totals);
        return;
    }
    for (i64 c = 0; c < b->columns; c += WIDTH) {
        for (i64 r = 0; r < b->rows; r += WIDTH) {
            vnumber square[WIDTH];
            UNROLL for (int i = 0; i < WIDTH; i++) square[i] = LOAD(vnumber, sums + (r + i) * b->pitch + c);
            transpose(square);
            UNROLL for (int i = 0; i < WIDTH; i++) STORE(room + i * MAX_ROWS + r, square[i]);
        }
        finish_lines(a, p, b, room, MAX_ROWS, b->first_column + c, least(WIDTH, b->columns - c), b->first_row, b->rows,
                     column_totals + c, b->row_totals);
    }
}

// An item is one panel of one band of rows. blocked.py reserves the scratch memory that is carved here.
KERNEL(contract, Arguments, Parameters) {
    char *scratch = worker->scratch;
    Block *b = carve(&scratch, sizeof(Block));
    number *room = carve(&scratch, (PANEL + MAX_ROWS + 1) * MAX_DEPTH * sizeof(number)), *sums = (number *)scratch;
    i64 panels = ceil_div(p->columns, PANEL), bands = ceil_div(p->rows, p->band);
    i64 stretch = round_up(ceil_div(p->depth, ceil_div(p->depth, MAX_DEPTH * CELLS)), WIDTH * CELLS);
    for (i64 count; begin < end; begin += count) {
        i64 band = begin / panels, panel = begin % panels, left = least(end - begin, panels - panel);
        count = ceil_div(left, ceil_div(left, p->together));
        b->batch = band / bands, b->first_row = band % bands * p->band, b->rows = least(p->band, p->rows - b->first_row);
        b->first_column = panel * PANEL, b->columns = least(count * PANEL, p->columns - b->first_column);
        b->pitch = count * PANEL + WIDTH;
        walk(&a->rows.own, b->first_row, b->rows, b->row_at);
        walk(&a->columns.own, b->first_column, p->tiled ? round_up(b->columns, WIDTH) : b->columns, b->column_at);
        if (CELLS > 1) __builtin_memset(b->row_totals, 0, sizeof b->row_totals);
        for (i64 first = 0; first < p->depth; first += stretch)
            multiply_stretch(a, p, b, first, least(stretch, p->depth - first), sums, room);
        finish(a, p, b, sums, room);
    }
}

_Static_assert(sizeof(Block) <= 1 << 16, "blocked.py reserves this much");
