// Tiles of 16-bit factors on their way from any strides to the tensor cores.
//
// A tile is a STEP deep, and is made of lines of 128 bytes whose 16-byte chunks are exchanged by the line's number. A
// line runs along the depth, or, for a factor that lies ACROSS it, along 64 of the factor's own rows or columns.
// Four warps multiply 64 rows together. Each has 16 of them, with sums held as for `multiply_tiles`.
#pragma once
#include "matrix_ptx.cuh"

constexpr int STEP = 64, LINE_BYTES = 128;

// Where element `index` of some axes lies. They are given from the innermost: a stride, a length, ..., a stride.
template <int STRIDE, int COUNT = 0, int... OUTER>
struct Axes {
    static DEVICE int at(u32 index) {
        if constexpr (COUNT == 0)
            return index * STRIDE;
        else
            return index % COUNT * STRIDE + Axes<OUTER...>::at(index / COUNT);
    }
};

DEVICE int chunk_at(int line, int chunk) { return line * LINE_BYTES + (chunk ^ line % 8) * 16; }

// OWNS by DEPTHS elements in each batch. With CHUNKS, every 8 along a line are adjacent and aligned in memory.
template <class Batch, class Own, class Depth, int OWNS, int DEPTHS, bool LIES_ACROSS, bool CHUNKS>
struct Factor {
    static constexpr bool ACROSS = LIES_ACROSS;
    const u16* data;

    DEVICE Factor(const void* first, int batch) : data((const u16*)first + Batch::at(batch)) {}

    // All THREADS start one tile of OWN rows or columns. Zeros follow the last depth, and anything the last own one.
    // With a `part`, it is only that quarter of the work. Single loads are waited for, so they all go in the last.
    template <int OWN, int THREADS>
    DEVICE void start(char* tile, int first_own, int first_depth, int part = -1) const {
        int line = threadIdx.x / 8, chunk = threadIdx.x % 8;
        UNROLL for (int passed = 0; passed < OWN; passed += THREADS / 8) {
            if (part >= 0 && (CHUNKS ? passed / (THREADS / 8) % 4 : 3) != part) continue;
            int own = first_own + (ACROSS ? passed / STEP * STEP + 8 * chunk : passed + line),
                depth = first_depth + (ACROSS ? passed % STEP + line : 8 * chunk);
            char* target = tile + chunk_at(line, chunk) + passed * LINE_BYTES;
            if constexpr (CHUNKS) {
                // Past the end it wraps. With the last one repeated, all blocks would queue for one line of the cache.
                bool wanted = (OWNS % OWN == 0 || own < OWNS) && inside(depth);
                own = OWNS % OWN ? (u32)own % OWNS : own;
                start_copy_or_zeros(target, data + Own::at(own) + Depth::at(depth), wanted);
            } else {
                auto pair = [&](int i) {
                    return element(own + ACROSS * i, depth + !ACROSS * i) |
                           element(own + ACROSS * (i + 1), depth + !ACROSS * (i + 1)) << 16;
                };
                as<uint4>(target) = make_uint4(pair(0), pair(2), pair(4), pair(6));
            }
        }
    }

    // No kernel goes on past a multiple of two steps.
    static DEVICE bool inside(int depth) { return DEPTHS % (2 * STEP) == 0 || depth < DEPTHS; }

    DEVICE u32 element(int own, int depth) const {
        return inside(depth) ? data[Own::at(min(own, OWNS - 1)) + Depth::at(depth)] : 0;
    }
};

#ifndef HAS_WARPGROUPS
template <bool B_ACROSS, int OCTETS>
DEVICE void start_part(float (&sums)[OCTETS][4], const u32 (&a)[4], const char* b, int part) {
    int lane = lane_index();
    UNROLL for (int octet = 0; octet < OCTETS; octet += 2) {
        u32 pairs[4];
        if constexpr (B_ACROSS)
            load_matrices_transposed(pairs,
                                     b + chunk_at(octet / 8 * STEP + 16 * part + lane % 16, octet % 8 + lane / 16));
        else
            load_matrices(pairs, b + chunk_at(8 * octet + lane / 16 * 8 + lane % 8, 2 * part + lane / 8 % 2));
        multiply_narrow(sums[octet], a, pairs[0], pairs[1]);
        multiply_narrow(sums[octet + 1], a, pairs[2], pairs[3]);
    }
}

template <bool A_ACROSS, bool B_ACROSS, bool ADDS, int OCTETS>
DEVICE void start_part(float (&sums)[OCTETS][4], const char* a, const char* b, int part) {
    int lane = lane_index(), warp = warp_index() % 4;
    u32 pairs[4];
    if constexpr (A_ACROSS)
        load_matrices_transposed(pairs, a + chunk_at(16 * part + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2));
    else
        load_matrices(pairs, a + chunk_at(16 * warp + lane % 16, 2 * part + lane / 16));
    UNROLL for (int i = 0; i < 4 * OCTETS * !ADDS; i++) sums[i / 4][i % 4] = 0;
    start_part<B_ACROSS>(sums, pairs, b, part);
}
#endif

// Keeps the compiler from moving work on a product's registers to where the product may be running.
template <class Register, int COUNT>
DEVICE void hold(Register (&registers)[COUNT][4]) {
#ifdef HAS_WARPGROUPS
    UNROLL for (int i = 0; i < 4 * COUNT; i++) pin(registers[i / 4][i % 4]);
#endif
}

// Products may run on until `await_parts` has passed their group, which is all from `begin_parts` to `end_parts`.
template <int OCTETS>
DEVICE void begin_parts(float (&sums)[OCTETS][4]) {
#ifdef HAS_WARPGROUPS
    hold(sums);
    begin_product_group();
#endif
}

DEVICE void end_parts() {
#ifdef HAS_WARPGROUPS
    end_product_group();
#endif
}

template <int STILL_PENDING, int OCTETS>
DEVICE void await_parts(float (&sums)[OCTETS][4]) {
#ifdef HAS_WARPGROUPS
    wait_for_products<STILL_PENDING>();
    if (!STILL_PENDING) hold(sums);
#endif
}

// After it, the whole block may multiply every tile but those of the latest groups of copies.
template <int STILL_PENDING>
DEVICE void await_tiles() {
    wait_for_copies<STILL_PENDING>();
#ifdef HAS_WARPGROUPS
    publish_copies();
#endif
    __syncthreads();
}
