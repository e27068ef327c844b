// A warp's running attention for 8 or 16 queries, on tensor cores. A cell that a query does not see adds an exact
// zero, so its bits depend neither on the other queries nor on how far the warp goes.
#pragma once

constexpr int PITCH = SIZE + 8;  // of rows in shared memory, so that eight of them fall in different banks
constexpr float LOWEST = -3e38f;

// A run of cells.
struct Sight {
    int first = 0, last = -1;
    DEVICE bool empty() const { return last < first; }

    DEVICE void include(Sight other) {
        if (other.empty()) return;
        first = empty() ? other.first : min(first, other.first);
        last = empty() ? other.last : max(last, other.last);
    }
};

DEVICE Sight sight_from(int position) {
    return {WINDOW && position >= WINDOW ? position - WINDOW + 1 : 0, min(position, CONTEXT - 1)};
}

template <int OCTETS>
struct Softmax {
    // Of query 8 * octet + lane / 4. Scores are in base 2, and a total is spread over its quad.
    Sight sight[OCTETS];
    float top[OCTETS], total[OCTETS];
    // Transposed: element 16 * step + lane / 4 + 8 * (i / 2) of query 8 * octet + 2 * (lane % 4) + i % 2.
    float sums[OCTETS][SIZE / 16][4];

    DEVICE Softmax() : total{}, sums{} {
        UNROLL for (int octet = 0; octet < OCTETS; octet++) top[octet] = LOWEST;
    }

    template <int COUNT>
    DEVICE void attend(const Half* queries, const Half* keys, const Half* values, int first_cell) {
        int lane = lane_index();
        int cell_offset = (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 8;
        float scores[COUNT / 8][4] = {};
        UNROLL for (int step = 0; step < SIZE / 16; step++) {
            u32 q[4];
            load_matrices(q, queries + lane % (8 * OCTETS) * PITCH + lane / 16 * 8 + 16 * step);
            UNROLL for (int i = 0; i < COUNT / 16; i++) {
                u32 k[4];
                load_matrices(k, keys + 16 * i * PITCH + cell_offset + 16 * step);
                multiply_tiles(scores[2 * i], q, k[0], k[1]);
                multiply_tiles(scores[2 * i + 1], q, k[2], k[3]);
            }
        }
        u32 weights[OCTETS][COUNT / 8];
        UNROLL for (int octet = 0; octet < OCTETS; octet++) {
            float highest = top[octet];
            UNROLL for (int i = 0; i < COUNT / 8; i++)
                UNROLL for (int j = 0; j < 2; j++) {
                    int cell = first_cell + 8 * i + lane % 4 * 2 + j;
                    float& score = scores[i][2 * octet + j];
                    bool seen = cell <= sight[octet].last && (!WINDOW || cell >= sight[octet].first);
                    score = seen ? score * SCALE : __uint_as_float(0xff800000);
                    highest = fmaxf(highest, score);
                }
            UNROLL for (int step = 1; step < 4; step *= 2)
                highest = fmaxf(highest, __shfl_xor_sync(WHOLE_WARP, highest, step));
            float shrink = power_of_two(top[octet] - highest);
            top[octet] = highest;
            total[octet] *= shrink;
            UNROLL for (int i = 0; i < COUNT / 8; i++) {
                float first = power_of_two(scores[i][2 * octet] - highest),
                      second = power_of_two(scores[i][2 * octet + 1] - highest);
                total[octet] += first + second;
                weights[octet][i] = pack_halves(first, second);
            }
            UNROLL for (int j = 0; j < 2; j++) {
                float factor = of_column(shrink, j);
                UNROLL for (int step = 0; step < SIZE / 16; step++)
                    sums[octet][step][j] *= factor, sums[octet][step][j + 2] *= factor;
            }
        }
        UNROLL for (int i = 0; i < COUNT / 16; i++)
            UNROLL for (int step = 0; step < SIZE / 16; step++) {
                u32 v[4];
                load_matrices_transposed(v, values + 16 * i * PITCH + cell_offset + 16 * step);
                UNROLL for (int octet = 0; octet < OCTETS; octet++)
                    multiply_tiles(sums[octet][step], v, weights[octet][2 * i], weights[octet][2 * i + 1]);
            }
    }

    // A per-query value, for the query of this lane's sums.
    static DEVICE float of_column(float by_quad, int j) {
        return __shfl_sync(WHOLE_WARP, by_quad, 4 * (lane_index() % 4 * 2 + j));
    }
};

DEVICE int page_of(const Arguments& a, int sequence, int cell) {
    return clamp(a.pages(sequence, CONTEXT == PAGE ? 0 : min(cell, CONTEXT - 1) / PAGE), 0, PAGES - 1);
}

// COPIERS threads, of which this is `thread`, start copying COUNT cells of a head's keys and values. The first is in
// `first_page`.
template <int COUNT, int COPIERS>
DEVICE void start_cells(const Arguments& a, Half* keys, Half* values, int sequence, int head, int first_cell,
                        int first_page, int thread) {
    constexpr int CHUNKS = SIZE / 8;
    UNROLL for (int first = 0; first < COUNT * CHUNKS; first += COPIERS) {
        int row = (first + thread) / CHUNKS, element = (first + thread) % CHUNKS * 8,
            cell = min(first_cell + row, CONTEXT - 1);
        if (COUNT * CHUNKS % COPIERS && row >= COUNT) break;
        int page = CONTEXT == PAGE || PAGE % COUNT == 0 ? first_page : page_of(a, sequence, cell);
        int within = CONTEXT == PAGE ? cell : (u32)cell % PAGE;
        start_copy(keys + row * PITCH + element, &a.keys(page, within, head, element));
        start_copy(values + row * PITCH + element, &a.values(page, within, head, element));
    }
}
