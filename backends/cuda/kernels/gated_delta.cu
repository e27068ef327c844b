// The gated delta rule. The rows of a head's state are independent: LANES lanes keep DEPTH of them in registers from
// the first token to the last. The block brings SPAN tokens at a time into shared memory, with their L2 norms.

constexpr int QUADS = KEY_SIZE / 4 / LANES, TEAMS = THREADS / LANES, HELD = TEAMS * DEPTH;
constexpr int PARTS = divide_up(SIZE, HELD), GATES = CHANNEL_GATES ? KEY_SIZE : 4;

struct Shared {
    float q[SPAN][KEY_SIZE], k[SPAN][KEY_SIZE], decay[SPAN][GATES], v[SPAN][HELD], beta[SPAN];
};

using Row = float[4 * QUADS];

DEVICE int column_of(int i) { return (i / 4 * LANES + threadIdx.x % LANES) * 4 + i % 4; }

DEVICE void load_row(Row& row, const float* source) {
    UNROLL for (int i = 0; i < 4 * QUADS; i += 4) {
        float4 four = as<float4>(source + column_of(i));
        row[i] = four.x, row[i + 1] = four.y, row[i + 2] = four.z, row[i + 3] = four.w;
    }
}

DEVICE void store_row(float* target, const Row& row) {
    UNROLL for (int i = 0; i < 4 * QUADS; i += 4) as<float4>(target + column_of(i)) = float4{row[i], row[i + 1], row[i + 2], row[i + 3]};
}

DEVICE float dot(const Row& x, const Row& y) {
    float sums[4] = {};
    UNROLL for (int i = 0; i < 4 * QUADS; i++) sums[i % 4] = fmaf(x[i], y[i], sums[i % 4]);
    return sum_lanes<LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// A span of tokens on its way from memory. It is fetched while the span before it is worked on.
struct Incoming {
    static constexpr int TURNS = divide_up(SPAN, TEAMS), VALUES = divide_up(SPAN * HELD, THREADS);
    Row q[TURNS], k[TURNS];
    float gate[TURNS][CHANNEL_GATES ? 4 * QUADS : 1], beta[TURNS], v[VALUES];

    DEVICE void fetch(const Arguments& a, int sequence, int head, int first_row, int first) {
        int key_head = GROUPED ? head / (HEADS / KEY_HEADS) : head % KEY_HEADS;
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            int token = min(first + turn * TEAMS + (int)threadIdx.x / LANES, TOKENS - 1);
            if constexpr (ALIGNED) {
                load_row(q[turn], &a.q(sequence, token, key_head, 0));
                load_row(k[turn], &a.k(sequence, token, key_head, 0));
            } else {
                UNROLL for (int i = 0; i < 4 * QUADS; i++)
                    q[turn][i] = a.q(sequence, token, key_head, column_of(i)), k[turn][i] = a.k(sequence, token, key_head, column_of(i));
            }
            UNROLL for (int i = 0; i < (CHANNEL_GATES ? 4 * QUADS : 1); i++) gate[turn][i] = a.gate(sequence, token, head, CHANNEL_GATES ? column_of(i) : 0);
            beta[turn] = a.beta(sequence, token, head);
        }
        UNROLL for (int i = 0; i < VALUES; i++) {
            int index = i * THREADS + threadIdx.x;
            v[i] = a.v(sequence, min(first + index / HELD, TOKENS - 1), head, min(first_row + index % HELD, SIZE - 1));
        }
    }

    static DEVICE void normalise(Row& row) {
#if NORMED
        float inverse = rsqrtf(dot(row, row) + EPS);
        UNROLL for (int i = 0; i < 4 * QUADS; i++) row[i] *= inverse;
#endif
    }

    DEVICE void share(Shared& shared) {
        UNROLL for (int turn = 0; turn < TURNS; turn++) {
            int token = turn * TEAMS + threadIdx.x / LANES;
            normalise(q[turn]);
            normalise(k[turn]);
            if (token >= SPAN) continue;
            store_row(shared.q[token], q[turn]);
            store_row(shared.k[token], k[turn]);
            if constexpr (CHANNEL_GATES) UNROLL for (int i = 0; i < 4 * QUADS; i++) shared.decay[token][column_of(i)] = expf(gate[turn][i]);
            if (threadIdx.x % LANES) continue;
            if (!CHANNEL_GATES) shared.decay[token][0] = expf(gate[turn][0]);
            shared.beta[token] = beta[turn];
        }
        UNROLL for (int i = 0; i < VALUES; i++) {
            int index = i * THREADS + threadIdx.x;
            if (index < SPAN * HELD) shared.v[index / HELD][index % HELD] = v[i];
        }
    }
};

KERNEL(THREADS, 1) gated_delta(ARGUMENTS) {
    Shared& shared = as<Shared>(shared_memory());
    int first_row = blockIdx.x % PARTS * HELD, head = blockIdx.x / PARTS % HEADS, sequence = blockIdx.x / PARTS / HEADS;
    int slot = a.slots(sequence), rewind = a.rewind(sequence), count = clamp(a.counts(sequence), 0, TOKENS);
    int target = STORE ? slot : sequence, team = threadIdx.x / LANES;
    auto row_of = [=](int i) { return first_row + i * TEAMS + team; };
    Row state[DEPTH] = {};
    UNROLL for (int i = 0; i < DEPTH; i++)
        if (rewind >= 0 && row_of(i) < SIZE)
            load_row(state[i], &a.cache(clamp(slot, 0, CACHE_SLOTS - 1), min(rewind, CACHE_KEPT - 1), head, row_of(i), 0));
    auto keep = [&](int snapshot) {
        UNROLL for (int i = 0; i < DEPTH; i++)
            if (target >= 0 && target < TARGETS && row_of(i) < SIZE) store_row(&a.snapshots(target, snapshot, head, row_of(i), 0), state[i]);
    };
    auto give = [&](int token, int i, float y) {
        if (threadIdx.x % LANES == 0 && row_of(i) < SIZE) a.out(sequence, token, head, row_of(i)) = y;
    };
    wait_for_inputs();

    Incoming incoming;
    incoming.fetch(a, sequence, head, first_row, 0);
    for (int snapshot = count; snapshot < SNAPSHOTS; snapshot++) keep(snapshot);
    for (int first = 0; first < count; first += SPAN) {
        if (first) __syncthreads();
        incoming.share(shared);
        __syncthreads();
        if (SPAN < TOKENS) incoming.fetch(a, sequence, head, first_row, first + SPAN);
        _Pragma("unroll 4") for (int token = 0; token < min(SPAN, count - first); token++) {
            Row q, k, decay;
            load_row(q, shared.q[token]);
            load_row(k, shared.k[token]);
            if constexpr (CHANNEL_GATES) load_row(decay, shared.decay[token]);
            float whole = shared.decay[token][0], beta = shared.beta[token];
            UNROLL for (int i = 0; i < DEPTH; i++) {
                UNROLL for (int j = 0; j < 4 * QUADS; j++) state[i][j] *= CHANNEL_GATES ? decay[j] : whole;
                float change = beta * (shared.v[token][i * TEAMS + team] - dot(state[i], k));
                UNROLL for (int j = 0; j < 4 * QUADS; j++) state[i][j] = fmaf(change, k[j], state[i][j]);
            }
            UNROLL for (int i = 0; i < DEPTH; i++) give(first + token, i, dot(state[i], q) * SCALE);
            if (count - 1 - first - token < SNAPSHOTS) keep(count - 1 - first - token);
        }
    }
    for (int token = count; token < TOKENS; token++) UNROLL for (int i = 0; i < DEPTH; i++) give(token, i, 0.0f);
}
