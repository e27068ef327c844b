// Queries, keys and values on their way into attention, as f16. A warp takes one head of one row.
#pragma once

constexpr int GROUP = HEADS / KEY_HEADS, ROWS = SEQUENCES * TOKENS, LANE_PAIRS = divide_up(SIZE / 2, 32);

// The two elements of a lane's pair: the rotated pairs come first, and the rest follow in order.
DEVICE int element_of(int pair, int second) {
    return !INTERLEAVED && pair < PAIRS ? pair + second * PAIRS : 2 * pair + second;
}

struct Head {
    float x[LANE_PAIRS][2];

    template <class Visit>
    DEVICE void each(Visit visit) {
        UNROLL for (int i = 0; i < LANE_PAIRS; i++)
            UNROLL for (int second = 0; second < 2; second++) {
                int pair = 32 * i + lane_index();
                if (pair < SIZE / 2) visit(x[i][second], element_of(pair, second));
            }
    }

    template <class Read>
    DEVICE Head(Read read) : x{} {
        each([&](float& value, int element) { value = read(element); });
    }

    template <class Weights>
    DEVICE void normalise(const Weights& weights, float eps) {
        Head scale([&](int element) { return weights(element); });
        float total = 0;
        each([&](float value, int) { total = fmaf(value, value, total); });
        float inverse = rsqrtf(sum_lanes(total) * (1.0f / SIZE) + eps);
        UNROLL for (int i = 0; i < LANE_PAIRS; i++)
            UNROLL for (int second = 0; second < 2; second++)
                x[i][second] = x[i][second] * inverse * scale.x[i][second];
    }

    DEVICE void rotate(const Arguments& a, int position) {
#if PAIRS
        position = clamp(position, 0, TABLE_ROWS - 1);
        UNROLL for (int i = 0; i < divide_up(PAIRS, 32); i++) {
            int pair = 32 * i + lane_index();
            if (pair >= PAIRS) continue;
            float cosine = a.table(position, pair, 0), sine = a.table(position, pair, 1), first = x[i][0];
            x[i][0] = first * cosine - x[i][1] * sine;
            x[i][1] = first * sine + x[i][1] * cosine;
        }
#endif
    }

    DEVICE void store(Half* target) {
        each([=](float value, int element) { target[element] = value; });
    }
};

// Fetch what `query_of` and `key_of` will need of the constants, which lie in memory that no recent kernel has read.
DEVICE void prefetch_constants(const Arguments& a, int position) {
    int lane = lane_index();
#if PAIRS
    if (16 * lane < PAIRS) prefetch_line(&a.table(clamp(position, 0, TABLE_ROWS - 1), 16 * lane, 0));
#endif
#if NORMED
    if (32 * lane < SIZE) prefetch_line(&a.q_norm(32 * lane)), prefetch_line(&a.k_norm(32 * lane));
#endif
}

DEVICE Head query_of(const Arguments& a, int sequence, int token, int head, int position) {
    Head q([&](int element) { return a.q(sequence, token, head, element); });
#if NORMED
    q.normalise(a.q_norm, EPS);
#endif
    q.rotate(a, position);
    return q;
}

#if WRITES
DEVICE Head key_or_value_of(const Arguments& a, bool value, int row, int head, int position) {
    Head x([&](int element) { return value ? a.v(row, head, element) : a.k(row, head, element); });
    if (value) return x;
#if NORMED
    x.normalise(a.k_norm, EPS);
#endif
    x.rotate(a, position);
    return x;
}

DEVICE void write_cache(const Arguments& a, Head& x, bool value, int cell, int head) {
    if (cell < 0 || cell >= (long long)PAGES * PAGE) return;
    int page = cell / PAGE, within = cell % PAGE;
    x.store(value ? &a.values(page, within, head, 0) : &a.keys(page, within, head, 0));
}
#endif
