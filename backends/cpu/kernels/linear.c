// The ops that read weights. A work item is ITEM outputs for one group of tokens.
//
// Each thread norms and quantises the group that it works on for itself. Only a linear op of many rows, whose groups
// several threads need, has a step before it that does so once.
#include "tiles.h"

enum {
    ITEM = 16,
    TOKENS = 64,             // The largest group.
    SLOT = TOKENS * STRIP,   // Floats that one argument of an epilogue takes.
    NEAR_BYTES = 16 * 1024,  // Activations that stay in the first-level cache while a strip's tiles go by.
    MAX_ARGUMENTS = 16,
};

// Argument i of element e is at arguments[i * SLOT + e].
typedef void Epilogue(const float *arguments, float *results, i64 count);

typedef struct {
    Array array;  // [..., outputs, columns]. For tiles, the stride of an output is a LANES-th of a tile.
    const Format *format;
    i64 tiled;
} Weights;

typedef struct {
    Array output;
    Epilogue *epilogue;  // Null for a bare product.
    i64 products, operands;
    const Weights *weights[MAX_ARGUMENTS];
    const Array *operand[MAX_ARGUMENTS];
} Result;

// A thread's scratch.
typedef struct {
    i64 columns, tokens;
    float *row, *norm, *slots;
    char *tile;
    Quantised *quantised;  // Each form is null when no weight needs it.
    Floats *floats;
    char *rest;
} Bench;

typedef struct {
    i64 group;  // Tokens.
    i64 slots, quantised, floats;
} Room;

static void place_activations(Bench *bench, const Room *room, char **memory) {
    i64 runs = room->group * ceil_div(bench->columns, RUN);
    if (room->quantised) bench->quantised = carve(memory, runs * sizeof(Quantised));
    if (room->floats) bench->floats = carve(memory, runs * RUN * sizeof(float));
}

static Bench lay_out(Worker *worker, const Room *room, i64 columns) {
    i64 padded = round_up(columns, RUN);
    Bench bench = {.columns = columns, .rest = worker->scratch};
    bench.row = carve(&bench.rest, padded * 4);
    bench.norm = carve(&bench.rest, padded * 4);
    bench.slots = carve(&bench.rest, room->slots * SLOT * 4);
    place_activations(&bench, room, &bench.rest);
    bench.tile = carve(&bench.rest, 2 * padded * LANES * 4);
    return bench;
}

INLINE void quantise(const float *values, Quantised *out) {
    enum { VECTORS = RUN / LANES };
    const float ROUND = 0x1.8p23f;
    vfloat x[VECTORS], top = {0}, halves[2] = {{0}, {0}};
    UNROLL for (int i = 0; i < VECTORS; i++) {
        x[i] = load(values + i * LANES);
        top = larger((vfloat)((vint)x[i] & 0x7fffffff), top);
    }
    float largest = largest_lane(top), inverse = largest > 1e-36f ? 127 / largest : 0;
    UNROLL for (int i = 0; i < VECTORS; i++) {
        vfloat shifted = x[i] * inverse + ROUND;
        STORE(out->levels + i * LANES, CONVERT((vuint)shifted, vbyte));
        halves[2 * i / VECTORS] += shifted - ROUND;
    }
    out->half_sums[0] = sum_lanes(halves[0]), out->half_sums[1] = sum_lanes(halves[1]);
    out->sum = out->half_sums[0] + out->half_sums[1];
    // A value that is not finite makes the sums NaN, and through them the scale.
    out->scale = largest * (1.0f / 127) + out->sum * 0;
}

// Makes a row of x the group's `token`. `eps` is null for no norm.
static void take_token(const Bench *bench, i64 token, const char *row, i64 type, i64 stride, const double *eps) {
    i64 columns = bench->columns, padded = round_up(columns, RUN);
    read_row(bench->row, row, type, stride, columns, padded);
    if (eps) {
        float scale = 1 / __builtin_sqrtf(sum_of_squares(bench->row, padded) / columns + (float)*eps);
        for (i64 i = 0; i < padded; i += LANES)
            STORE(bench->row + i, load(bench->row + i) * scale * load(bench->norm + i));
    }
    if (bench->quantised)
        for (i64 run = 0; run < padded / RUN; run++)
            quantise(bench->row + run * RUN, &bench->quantised[run * bench->tokens + token]);
    if (bench->floats)
        for (i64 run = 0; run < padded / RUN; run++)
            bench->floats[run * bench->tokens + token] = LOAD(Floats, bench->row + run * RUN);
}

// sums[token * STRIP + i] = the product with row first + i of a matrix, for i below count. `axis` is that of the rows.
static void multiply_strip(const Bench *bench, const Weights *weights, const char *matrix, int axis, i64 first,
                           i64 count, float *sums) {
    const Format *format = weights->format;
    const i64 *stride = weights->array.stride + axis;
    const char *x = format->quantised ? (const char *)bench->quantised : (const char *)bench->floats;
    i64 tokens = bench->tokens, blocks = ceil_div(bench->columns, format->block),
        tile_bytes = blocks * format->block_bytes * LANES;
    i64 x_block = tokens * (format->quantised ? format->block / RUN * sizeof(Quantised) : sizeof(Floats));
    i64 together = weights->tiled && tokens > 8 ? most(NEAR_BYTES / x_block, 1) : blocks;
    for (i64 token = 0; token < tokens; token++)
        UNROLL for (int i = 0; i < STRIP; i += LANES) STORE(sums + token * STRIP + i, splat(0));
    for (i64 block = 0; block < blocks; block += together)
        for (i64 i = 0; i < count; i += format->tiles * LANES) {
            const char *tile = matrix + (first + i) * stride[0];
            i64 tiles = least(ceil_div(count - i, LANES), format->tiles);
            for (i64 t = 0; !weights->tiled && t < tiles; t++)
                format->pack(bench->tile + t * tile_bytes, tile + t * LANES * stride[0], stride[0], stride[1],
                             least(count - i - t * LANES, LANES), bench->columns);
            tile = (weights->tiled ? tile : bench->tile) + block * format->block_bytes * LANES;
            format->multiply(tile, (tiles - 1) * tile_bytes, least(together, blocks - block), x + block * x_block,
                             tokens, sums + i);
        }
}

static void finish_strip(const Bench *bench, const Result *result, i64 row, i64 first, i64 count) {
    float *slot = bench->slots, *values = slot;
    for (i64 i = 0; i < result->products; i++, slot += SLOT)
        multiply_strip(bench, result->weights[i], result->weights[i]->array.data, 0, first, count, slot);
    for (i64 i = 0; i < result->operands; i++, slot += SLOT) {
        const Array *operand = result->operand[i];
        for (i64 token = 0; token < bench->tokens; token++)
            read_row(slot + token * STRIP, at(operand, row + token, first, 0), operand->type, operand->stride[1], count,
                     round_up(count, ITEM));
    }
    for (i64 token = 0; token < bench->tokens; token++, values += STRIP) {
        if (result->epilogue) result->epilogue(values, slot, round_up(count, ITEM));
        write_row(at(&result->output, row + token, first, 0), result->output.stride[1],
                  result->epilogue ? slot : values, count);
    }
}

typedef struct {
    Array x, norm;
    char *prepared;  // The activations of all groups, or null.
    Result results[];
} LinearArguments;

typedef struct {
    Room room;
    i64 items;  // Of one group, over all results.
    i64 group_bytes, normed;
    double eps;
} LinearParameters;

static void choose_group(const LinearArguments *a, const LinearParameters *p, i64 group, Bench *bench) {
    bench->tokens = least(p->room.group, a->x.shape[0] - group * p->room.group);
    if (a->prepared) place_activations(bench, &p->room, &(char *){a->prepared + group * p->group_bytes});
}

static void take_tokens(const LinearArguments *a, const LinearParameters *p, i64 group, i64 first, i64 end,
                        const Bench *bench, Worker *worker) {
    if (p->normed && worker->memo < 0)
        read_row(bench->norm, a->norm.data, TYPE_F32, a->norm.stride[0], bench->columns, round_up(bench->columns, RUN));
    for (i64 token = first; token < end; token++) {
        const char *row = at(&a->x, group * p->room.group + token, 0, 0);
        take_token(bench, token, row, a->x.type, a->x.stride[1], p->normed ? &p->eps : 0);
    }
    worker->memo = group;
}

// An item is four tokens, whose runs fill whole cache lines.
KERNEL(prepare_linear, LinearArguments, LinearParameters) {
    Bench bench = lay_out(worker, &p->room, a->x.shape[1]);
    for (i64 item = begin, items = ceil_div(p->room.group, 4); item < end; item++) {
        choose_group(a, p, item / items, &bench);
        take_tokens(a, p, item / items, item % items * 4, least(item % items * 4 + 4, bench.tokens), &bench, worker);
    }
}

KERNEL(linear, LinearArguments, LinearParameters) {
    Bench bench = lay_out(worker, &p->room, a->x.shape[1]);
    while (begin < end) {
        i64 group = begin / p->items, item = begin % p->items;
        choose_group(a, p, group, &bench);
        if (!a->prepared && worker->memo != group) take_tokens(a, p, group, 0, bench.tokens, &bench, worker);
        const Result *result = a->results;
        for (; item >= ceil_div(result->output.shape[1], ITEM); result++) item -= ceil_div(result->output.shape[1], ITEM);
        i64 count = least(least((end - begin) * ITEM, STRIP), result->output.shape[1] - item * ITEM);
        finish_strip(&bench, result, group * p->room.group, item * ITEM, count);
        begin += ceil_div(count, ITEM);
    }
}

typedef struct {
    Array x, ids, output;
    Weights weights;
} ExpertArguments;

static i64 expert_of(const ExpertArguments *a, i64 pair) {
    return clamp(index_at(&a->ids, pair / a->ids.shape[1], pair % a->ids.shape[1]), a->weights.array.shape[0]);
}

// Lists the (row, choice) pairs by expert. An expert's part of the list ends at ends[expert].
static void sort_pairs(const ExpertArguments *a, i64 pairs, i64 *sorted, i64 *ends) {
    i64 experts = a->weights.array.shape[0];
    __builtin_memset(ends, 0, (experts + 1) * sizeof(i64));
    for (i64 pair = 0; pair < pairs; pair++) ends[expert_of(a, pair) + 1]++;
    for (i64 expert = 0; expert < experts; expert++) ends[expert + 1] += ends[expert];
    for (i64 pair = 0; pair < pairs; pair++) sorted[ends[expert_of(a, pair)]++] = pair;
}

// Pairs that chose one expert form a group, so its weights are read once. There are items for every pair, and a group
// of n pairs gives n items to each ITEM outputs, of which the first does the work.
KERNEL(expert_linear, ExpertArguments, Room) {
    const Array *x = &a->x, *output = &a->output;
    i64 chosen = x->shape[1], pairs = x->shape[0] * chosen, items = ceil_div(output->shape[2], ITEM);
    Bench bench = lay_out(worker, p, x->shape[2]);
    i64 *sorted = carve(&bench.rest, pairs * sizeof(i64)), *ends = (i64 *)bench.rest;
    if (worker->memo == -1) sort_pairs(a, pairs, sorted, ends), worker->memo = -2;
    while (begin < end) {
        i64 place = begin / items, expert = expert_of(a, sorted[place]);
        i64 start = place - (place - (expert ? ends[expert - 1] : 0)) % p->group;
        i64 tokens = bench.tokens = least(p->group, ends[expert] - start), base = start * items;
        i64 from = ceil_div(begin - base, tokens) * ITEM, to = least(ceil_div(end - base, tokens) * ITEM, output->shape[2]);
        for (i64 first = from; first < to; first += STRIP) {
            i64 count = least(STRIP, to - first);
            const i64 *pair = sorted + start;
            for (i64 token = 0; worker->memo != start && token < tokens; token++)
                take_token(&bench, token, at(x, pair[token] / chosen, pair[token] % chosen, 0), x->type, x->stride[2],
                           0);
            worker->memo = start;
            multiply_strip(&bench, &a->weights, at(&a->weights.array, expert, 0, 0), 1, first, count, bench.slots);
            for (i64 token = 0; token < tokens; token++)
                write_row(at(output, pair[token] / chosen, pair[token] % chosen, first), output->stride[2],
                          bench.slots + token * STRIP, count);
        }
        begin = base + tokens * items;
    }
}

typedef struct {
    Array ids, output;
    Weights table;
} EmbedArguments;

KERNEL(embed, EmbedArguments, void) {
    const Array *table = &a->table.array;
    const Format *format = a->table.format;
    Bench bench = lay_out(worker, &(Room){0}, table->shape[1]);
    for (i64 row = begin; row < end; row++) {
        i64 id = clamp(index_at(&a->ids, row, 0), table->shape[0]), lane = a->table.tiled ? id % LANES : 0;
        const char *tile = at(table, id - lane, 0, 0);
        if (!a->table.tiled) format->pack(bench.tile, tile, 0, table->stride[1], 1, bench.columns), tile = bench.tile;
        format->decode(tile, ceil_div(bench.columns, format->block), lane, bench.row);
        write_row(at(&a->output, row, 0, 0), a->output.stride[1], bench.row, bench.columns);
    }
}

typedef struct {
    Weights source, target;  // [matrices, rows, columns]
} PackArguments;

// An item is a tile. The first is number *p.
KERNEL(pack, PackArguments, i64) {
    const Array *source = &a->source.array;
    i64 tiles = ceil_div(source->shape[1], LANES);
    for (i64 item = *p + begin; item < *p + end; item++) {
        i64 matrix = item / tiles, row = item % tiles * LANES;
        a->source.format->pack(at(&a->target.array, matrix, row, 0), at(source, matrix, row, 0), source->stride[1],
                               source->stride[2], least(LANES, source->shape[1] - row), source->shape[2]);
    }
}
