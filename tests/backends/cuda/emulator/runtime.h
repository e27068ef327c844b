#pragma once

struct Index {
    unsigned x, y, z;
};
extern Index threadIdx, blockIdx, gridDim;

using Lanes = unsigned[32][8];

char* shared_memory();
void __syncthreads();
void __syncwarp();
void synchronise_some(int count);
// For waits of the kernel's own: let other threads run, and say that one of those waits may be over.
void yield_thread();
void note_progress();
// What each lane of the warp gave.
const Lanes& exchange_lanes(const void* mine, int bytes);
void start_copy(void* target, const void* source);
void end_copy_group();
void finish_copies(int still_pending);
