// Which sequences of a recurrent step a block takes, and where their state lies.

struct Sequence {
    int index, slot, rewind, count;

    DEVICE Sequence(const Arguments& a, int index)
        : index(index), slot(a.slots(index)), rewind(min(a.rewind(index), CACHE_KEPT - 1)),
          count(clamp(a.counts(index), 0, TOKENS)) {}
    DEVICE int source() const { return clamp(slot, 0, CACHE_SLOTS - 1); }
    DEVICE int target() const { return STORE ? slot : index; }
    DEVICE bool writes() const { return target() >= 0 && target() < TARGETS; }
    DEVICE bool reads() const { return rewind >= 0 && (count > 0 || writes()); }
    DEVICE bool borrows() const { return reads() && slot != source(); }
};

// A slot outside the cache is clamped to a row that another sequence may be writing. That sequence's blocks then take
// this one too, before their own.
template <typename Work>
DEVICE void each_taken(const Arguments& a, int index, Work work) {
    Sequence own(a, index);
    if constexpr (!SHARED_ROWS) return work(own);
    bool any_borrows = false, taken_by_another = false;
    for (int other = lane_index(); other < SEQUENCES; other += 32) {
        Sequence sequence(a, other);
        any_borrows |= sequence.borrows();
        taken_by_another |= sequence.slot == own.source();
    }
    any_borrows = __ballot_sync(~0u, any_borrows);
    if (__ballot_sync(~0u, taken_by_another) && own.borrows()) return;
    LOOP for (int turn = any_borrows ? 0 : SEQUENCES; turn <= SEQUENCES; turn++) {
        Sequence sequence = turn < SEQUENCES ? Sequence(a, turn) : own;
        if (turn < SEQUENCES && !(sequence.borrows() && sequence.source() == own.slot)) continue;
        work(sequence);
        // The next turn reuses the block's shared memory.
        if (turn < SEQUENCES) __syncthreads();
    }
}
