// The gated delta rule. The rows of a head's state are independent: a team of LANES keeps one in registers from the
// first token to the last. The block brings SPAN tokens at a time into shared memory, with their L2 norms.
#include "sequences.cuh"

constexpr int QUADS = KEY_SIZE / 4 / LANES, TEAMS = THREADS / LANES;
constexpr int PARTS = divide_up(SIZE, TEAMS), GATES = CHANNEL_GATES ? KEY_SIZE : 4;

struct Shared {
    float q[SPAN][KEY_SIZE], k[SPAN][KEY_SIZE], decay[SPAN][GATES], v[SPAN][TEAMS], beta[SPAN];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Row = float[4 * QUADS];

DEVICE int column_of(int i) { return (i / 4 * LANES + threadIdx.x % LANES) * 4 + i % 4; }

DEVICE void load_row(Row& row, const float* source) {
    UNROLL for (int i = 0; i < 4 * QUADS; i += 4) {
        float4 four = as<float4>(source + column_of(i));
        row[i] = four.x, row[i + 1] = four.y, row[i + 2] = four.z, row[i + 3] = four.w;
    }
}

DEVICE void store_row(float* target, const Row& row) {
    UNROLL for (int i = 0; i < 4 * QUADS; i += 4)
        as<float4>(target + column_of(i)) = float4{row[i], row[i + 1], row[i + 2], row[i + 3]};
}

DEVICE float dot(const Row& x, const Row& y) {
    float sums[4] = {};
    UNROLL for (int i = 0; i < 4 * QUADS; i++) sums[i % 4] = fmaf(x[i], y[i], sums[i % 4]);
    return sum_lanes<LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

// A span of tokens on its way from memory, a token to a team. It is fetched while the span before it is worked on.
struct Incoming {
    static constexpr int VALUES = divide_up(SPAN * TEAMS, THREADS), GATE_SHARE = CHANNEL_GATES ? 4 * QUADS : 1;
    Row q, k;
    float gate[GATE_SHARE], beta, v[VALUES];

    DEVICE void fetch(const Arguments& a, int sequence, int head, int first_row, int first) {
        int key_head = GROUPED ? head / (HEADS / KEY_HEADS) : head % KEY_HEADS;
        int token = min(first + (int)threadIdx.x / LANES % SPAN, TOKENS - 1);
        if constexpr (ALIGNED) {
            load_row(q, &a.q(sequence, token, key_head, 0));
            load_row(k, &a.k(sequence, token, key_head, 0));
        } else {
            UNROLL for (int i = 0; i < 4 * QUADS; i++) {
                q[i] = a.q(sequence, token, key_head, column_of(i));
                k[i] = a.k(sequence, token, key_head, column_of(i));
            }
        }
        UNROLL for (int i = 0; i < GATE_SHARE; i++) gate[i] = a.gate(sequence, token, head, column_of(i));
        beta = a.beta(sequence, token, head);
        UNROLL for (int i = 0; i < VALUES; i++) {
            int index = i * THREADS + threadIdx.x, row = min(first_row + index % TEAMS, SIZE - 1);
            v[i] = a.v(sequence, min(first + index / TEAMS, TOKENS - 1), head, row);
        }
    }

    static DEVICE void normalise(Row& row) {
#if NORMED
        float inverse = rsqrtf(dot(row, row) + EPS);
        UNROLL for (int i = 0; i < 4 * QUADS; i++) row[i] *= inverse;
#endif
    }

    DEVICE void share(Shared& shared) {
        normalise(q);
        normalise(k);
        UNROLL for (int i = 0; i < VALUES; i++) {
            int index = i * THREADS + threadIdx.x;
            if (index < SPAN * TEAMS) shared.v[index / TEAMS][index % TEAMS] = v[i];
        }
        int token = threadIdx.x / LANES;
        if (token >= SPAN) return;
        store_row(shared.q[token], q);
        store_row(shared.k[token], k);
        UNROLL for (int i = 0; i < GATE_SHARE; i++)
            if (column_of(i) == 0 || CHANNEL_GATES) shared.decay[token][column_of(i)] = expf(gate[i]);
        if (threadIdx.x % LANES == 0) shared.beta[token] = beta;
    }
};

DEVICE void recur(const Arguments& a, const Sequence& taken) {
    Shared& shared = as<Shared>(shared_memory());
    int first_row = blockIdx.x % PARTS * TEAMS, head = blockIdx.x / PARTS % HEADS;
    int sequence = taken.index, count = taken.count, team = threadIdx.x / LANES, row = first_row + team;
    Row state = {};
    if (taken.reads() && row < SIZE) load_row(state, &a.cache(taken.source(), taken.rewind, head, row, 0));
    auto keep = [&](int snapshot) {
        if (taken.writes() && row < SIZE) store_row(&a.snapshots(taken.target(), snapshot, head, row, 0), state);
    };
    auto advance = [&](int token) {
        Row q, k, decay;
        load_row(q, shared.q[token]);
        load_row(k, shared.k[token]);
        if constexpr (CHANNEL_GATES) load_row(decay, shared.decay[token]);
        UNROLL for (int j = 0; j < 4 * QUADS; j++) state[j] *= CHANNEL_GATES ? decay[j] : shared.decay[token][0];
        float change = shared.beta[token] * (shared.v[token][team] - dot(state, k));
        UNROLL for (int j = 0; j < 4 * QUADS; j++) state[j] = fmaf(change, k[j], state[j]);
        return dot(state, q) * SCALE;
    };
    auto give = [&](int token, float y) {
        if (threadIdx.x % LANES == 0 && row < SIZE) a.out(sequence, token, head, row) = y;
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
        if (TOKENS > SPAN && first + SPAN + SNAPSHOTS <= count) {
            // With no snapshot due there is no branch, so one token's output overlaps the next one's update.
            float y[SPAN];
            UNROLL for (int token = 0; token < SPAN; token++) y[token] = advance(token);
            UNROLL for (int token = 0; token < SPAN; token++) give(first + token, y[token]);
            continue;
        }
        LOOP for (int token = first; token < min(first + SPAN, count); token++) {
            give(token, advance(token - first));
            if (count - 1 - token < SNAPSHOTS) keep(count - 1 - token);
        }
    }
    for (int token = count; token < TOKENS; token++) give(token, 0.0f);
}

KERNEL(THREADS, 1) gated_delta(ARGUMENTS) {
    each_taken(a, blockIdx.x / PARTS / HEADS, [&](const Sequence& taken) { recur(a, taken); });
}
