// A thread takes SPAN tokens of one channel. Only the first span touches the state, so that it can change in place.
#include "sequences.cuh"

constexpr int KEPT = WIDTH - 1;

DEVICE void convolve(const Arguments& a, const Sequence& taken) {
    int channel = blockIdx.y * THREADS + threadIdx.x, first = blockIdx.x % SPANS * SPAN;
    if (channel >= CHANNELS) return;
    int sequence = taken.index, count = taken.count;
    float taps[WIDTH], state[KEPT] = {};
    UNROLL for (int i = 0; i < WIDTH; i++) taps[i] = a.taps(channel, i);
    if (first == 0 && taken.reads())
        UNROLL for (int i = 0; i < KEPT; i++) state[i] = a.cache(taken.source(), taken.rewind, i, channel);
    wait_for_inputs();

    float history[KEPT + SPAN];
    UNROLL for (int i = 0; i < KEPT + SPAN; i++)
        history[i] =
            i < KEPT && first == 0 ? state[i % KEPT] : a.x(sequence, min(first + i - KEPT, TOKENS - 1), channel);
    Operands operands[SPAN];
    UNROLL for (int i = 0; i < SPAN; i++) operands[i] = operands_of(a, sequence, min(first + i, TOKENS - 1), channel);
    UNROLL for (int i = 0; i < SPAN; i++) {
        float y = history[i] * taps[0];
        UNROLL for (int tap = 1; tap < WIDTH; tap++) y = fmaf(history[i + tap], taps[tap], y);
        if (first + i < TOKENS) finish(a, sequence, first + i, channel, first + i < count ? y : 0.0f, operands[i]);
    }

    if (first > 0 || !taken.writes()) return;
    for (int snapshot = 0; snapshot < SNAPSHOTS; snapshot++) {
        float window[KEPT];
        UNROLL for (int i = 0; i < KEPT; i++) {
            int index = max(count - snapshot, 0) + i;
            window[i] = SPANS > 1 && index >= KEPT ? a.x(sequence, index - KEPT, channel) : 0.0f;
            UNROLL for (int j = 0; j < (SPANS > 1 ? KEPT : KEPT + SPAN); j++)
                window[i] = index == j ? history[j] : window[i];
        }
        UNROLL for (int i = 0; i < KEPT; i++) a.snapshots(taken.target(), snapshot, i, channel) = window[i];
    }
}

KERNEL(THREADS, 1) causal_conv(ARGUMENTS) {
    each_taken(a, blockIdx.x / SPANS, [&](const Sequence& taken) { convolve(a, taken); });
}
