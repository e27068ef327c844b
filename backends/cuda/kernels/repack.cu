// Rows of a file's blocks into tiles: a warp for each unit. `code`, `scale` and `factor` are generated from the format.
// Experts follow each other, each padded to whole tiles.

struct Source {
    const u8* block;
    int element;
};

template <class Format, class Locate>
DEVICE void write_floats(char* unit, int lane, Locate locate) {
    for (int pair = 0; pair < 32; pair++) {
        Source source = locate(pair % 2, pair / 2 * 2);
        as<u32>(unit + Format::offset(pair, lane)) = source.block ? as<u32>(source.block) : 0;
    }
}

template <class Format, class Locate>
DEVICE void write_codes(char* unit, int lane, Locate locate, int first_word, int shift, int bits) {
    for (int word = 0; word < 2 * bits; word++) {
        u32 packed = 0;
        for (int field = 0; field < 32 / bits; field++) {
            int pair = word * (16 / bits) + field % (16 / bits);
            Source source = locate(pair % 2, pair / 2 * 2 + field / (16 / bits));
            if (source.block)
                packed |= (code(source.block, source.element) >> shift & ((1 << bits) - 1)) << field * bits;
        }
        as<u32>(unit + Format::Codes::offset(first_word + word, lane)) = packed;
    }
}

template <class Format, class Locate>
DEVICE void write_unit(char* unit, int lane, Locate locate) {
    if constexpr (!Format::QUANTISED) {
        write_floats<Format>(unit, lane, locate);
    } else {
        write_codes<Format>(unit, lane, locate, 0, 0, Format::LOW);
        if constexpr (Format::HIGH > 0)
            write_codes<Format>(unit, lane, locate, 2 * Format::LOW, Format::LOW, Format::HIGH);
        u32 factors = 0;
        for (int part = 0; part < Format::PARTS; part++) {
            float scales[2] = {};
            for (int row = 0; row < 2; row++)
                for (int group = 0; group < Format::GROUPS; group++) {
                    Source source = locate(row, group * Format::GROUP);
                    if (!source.block) continue;
                    scales[row] = scale(source.block, source.element, part);
                    factors |= (u32)(factor(source.block, source.element, part) + Format::FACTOR_ZERO)
                               << Format::factor_shift(part, row, group);
                }
            if (!Format::FACTOR_BITS || lane % 4 == 0)
                as<u32>(unit + Format::scales_offset(lane, part)) = pack_halves(scales[0], scales[1]);
        }
        for (int i = 0; i < Format::FACTOR_BYTES; i++)
            as<u8>(unit + Format::FACTORS + Format::FACTOR_BYTES * lane + i) = factors >> 8 * i;
    }
}

KERNEL(32, 1) repack(const u8* source, char* target, int rows, int columns) {
    int units = divide_up(columns, UNIT), tile = blockIdx.x / units, unit = blockIdx.x % units, lane = lane_index();
    write_unit<Format>(target + (long long)blockIdx.x * Format::BYTES, lane, [=](int second_row, int within) {
        int row = tile * TILE + lane / 4 + 8 * second_row, column = unit * UNIT + lane % 4 * 32 + within;
        if (row >= rows || column >= columns) return Source{nullptr, 0};
        return Source{source + ((long long)row * columns + column) / BLOCK * BLOCK_BYTES, column % BLOCK};
    });
}
