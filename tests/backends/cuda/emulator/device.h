// CUDA's built-ins, and all that the two PTX headers define, in plain C++.
#include "runtime.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __align__(n) __attribute__((aligned(n)))
#define DEVICE inline
#define UNROLL
#define UNROLL_BY_4
#define UNROLL_BY_8
#define LOOP
#define KERNEL(threads, blocks) extern "C" void

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

struct alignas(16) float4 {
    float x, y, z, w;
};
struct alignas(16) uint4 {
    u32 x, y, z, w;
};
struct alignas(8) uint2 {
    u32 x, y;
};
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
inline uint2 make_uint2(u32 x, u32 y) { return {x, y}; }

#define UNARY(name)                                               \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); } \
    inline float name##f(float x) { return name(x); }
#define BINARY(name)                                                          \
    inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    inline double name(double x, double y) { return __builtin_##name(x, y); } \
    inline float name##f(float x, float y) { return name(x, y); }
namespace math {
UNARY(exp) UNARY(erf) UNARY(expm1) UNARY(atan) UNARY(tan) BINARY(fmod)
UNARY(log) UNARY(log1p) UNARY(sin) UNARY(cos) UNARY(tanh) UNARY(sqrt) UNARY(floor) UNARY(fabs) UNARY(rint) BINARY(pow)
    BINARY(fmax) BINARY(fmin) inline float fma(float a, float b, float c) {
    return __builtin_fmaf(a, b, c);
}
inline float fmaf(float a, float b, float c) { return fma(a, b, c); }
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(x); }
}  // namespace math
using namespace math;

template <class A, class B>
inline auto min(A a, B b) -> decltype(a + b) {
    return a < b ? a : b;
}
template <class A, class B>
inline auto max(A a, B b) -> decltype(a + b) {
    return a < b ? b : a;
}
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline int __ffs(u32 x) { return __builtin_ffs(x); }
template <class T>
inline T __ldcg(const T* address) {
    return *address;
}
inline void __threadfence() {}
inline u32 atomicAdd(u32* address, u32 step) { return (*address += step) - step; }

inline u32 atomicInc(u32* address, u32 last) {
    u32 old = *address;
    *address = old >= last ? 0 : old + 1;
    return old;
}

inline u32 __byte_perm(u32 low, u32 high, u32 picks) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) result |= (u32)(((u64)high << 32 | low) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

template <class T>
inline T __shfl_sync(u32, T value, int lane) {
    return *(const T*)exchange_lanes(&value, sizeof value)[lane & 31];
}
template <class T>
inline T __shfl_xor_sync(u32 all, T value, int mask) {
    return __shfl_sync(all, value, threadIdx.x ^ mask);
}

inline u32 __ballot_sync(u32, u32 vote) {
    const Lanes& lanes = exchange_lanes(&vote, 4);
    u32 votes = 0;
    for (int lane = 0; lane < 32; lane++) votes |= u32(lanes[lane][0] != 0) << lane;
    return votes;
}

inline u32 __reduce_max_sync(u32, u32 value) {
    for (const auto& lane : exchange_lanes(&value, 4)) value = max(value, lane[0]);
    return value;
}

inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}
inline void prefetch_line(const void* address) { *(const volatile char*)address; }
inline u32 kept(u32 value) { return value; }
inline u32 shared_address(const void* pointer) { return (const char*)pointer - shared_memory(); }
inline char* shared_pointer(u32 address) { return shared_memory() + address; }
template <int COUNT>
inline void synchronise_first() {
    synchronise_some(COUNT);
}

struct Phased {
    u16 members, arrived, phase;
};
constexpr int COPY_ARRIVALS = 32;
inline void open_barrier(u32 barrier, int arrivals) { *(Phased*)shared_pointer(barrier) = {(u16)arrivals, 0, 0}; }
inline void arrive(u32 barrier) {
    Phased& state = *(Phased*)shared_pointer(barrier);
    if (++state.arrived == state.members) state.arrived = 0, state.phase++;
    note_progress();
}
inline void wait_for_phase(u32 barrier, u32 parity) {
    while (((Phased*)shared_pointer(barrier))->phase % 2 == parity) yield_thread();
}
inline void arrive_after_copies(u32 barrier) { end_copy_group(), finish_copies(0), arrive(barrier); }
inline void start_passing_copy(void* target, const void* source) { start_copy(target, source); }
inline void start_word_copy(void* target, const void* source) { *(u32*)target = *(const u32*)source; }
inline void outlast_copies() {}
inline void finish_pieces() {}
struct Piece {
    u32 target;
    const char* source;
    u32 bytes;
};
template <int PIECES, bool ONCE, class PieceOf>
inline void copy_pieces(u32 barrier, PieceOf piece_of) {
    __syncwarp();
    if (threadIdx.x % 32 < PIECES) {
        Piece piece = piece_of(threadIdx.x % 32);
        if (piece.bytes && (piece.target | (u64)piece.source | piece.bytes) % 16) __builtin_trap();
        __builtin_memcpy(shared_pointer(piece.target), piece.source, piece.bytes);
    }
    arrive(barrier);
}
template <int STILL_PENDING>
inline void wait_for_copies() {
    finish_copies(STILL_PENDING);
}

inline float widen(u16 half) { return __builtin_bit_cast(_Float16, half); }
inline u32 narrowed(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
inline u32 pack_halves(float first, float second) { return narrowed(first) | narrowed(second) << 16; }
inline u32 multiply_add_halves(u32 a, u32 b, u32 c) {
    return pack_halves(fma(widen(a), widen(b), widen(c)), fma(widen(a >> 16), widen(b >> 16), widen(c >> 16)));
}
inline u32 subtract_halves(u32 a, u32 b) { return multiply_add_halves(b, 0xbc00bc00, a); }
inline u32 multiply_halves(u32 a, u32 b) { return multiply_add_halves(a, b, 0x80008000); }
inline u32 mask_into(u32 word, u32 mask, u32 rest) { return (word & mask) | rest; }
inline float quotient(float a, float b) { return a / b; }
inline float power_of_two(float exponent) { return __builtin_exp2f(exponent); }

[[gnu::noinline]] static void multiply_tiles(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, bool bfloat = false) {
    auto widen = [=](u16 bits) { return bfloat ? __uint_as_float(bits << 16) : ::widen(bits); };
    u32 mine[] = {a[0], a[1], a[2], a[3], b0, b1};
    const Lanes& lanes = exchange_lanes(mine, sizeof mine);
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++)
        for (int pair = 0; pair < 8; pair++) {
            u32 left = lanes[4 * g + pair % 4][pair / 4 * 2 + i / 2],
                right = lanes[4 * (2 * t + i % 2) + pair % 4][4 + pair / 4];
            sums[i] += widen(left) * widen(right) + widen(left >> 16) * widen(right >> 16);
        }
}

[[gnu::noinline]] static void load_matrices(u32 (&pairs)[4], const void* row, bool transposed = false) {
    if ((u64)row % 16) __builtin_trap();
    const Lanes& lanes = exchange_lanes(row, 16);
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int m = 0; m < 4; m++) {
        auto at = [&](int r, int c) -> u32 { return ((const u16*)lanes[8 * m + r])[c]; };
        pairs[m] = transposed ? at(2 * t, g) | at(2 * t + 1, g) << 16 : lanes[8 * m + g][t];
    }
}
inline void load_matrices_transposed(u32 (&pairs)[4], const void* row) { load_matrices(pairs, row, true); }

// A product is done at once, so this cannot show that one is waited for too late.
template <bool ADDS = true, bool TRANSPOSED = false, int OCTETS>
[[gnu::noinline]] static void start_product(float (&sums)[OCTETS][4], const u32 (&a)[4], const void* stage,
                                           u32 offset, u32 next_64 = 0) {
    if (!ADDS) __builtin_memset(sums, 0, sizeof sums);
    for (int octet = 0; octet < OCTETS; octet++) {
        int n = 8 * octet + threadIdx.x % 32 / 4, k = threadIdx.x % 4 * 2;
        auto at = [&](int k) -> u32 {
            u64 address = (u64)stage + offset + (TRANSPOSED ? n / 64 * next_64 + k * 128 + n % 64 * 2 : n * 128 + k * 2);
            return *(const u16*)(address ^ (address >> 3 & 0x70));
        };
        multiply_tiles(sums[octet], a, at(k) | at(k + 1) << 16, at(k + 8) | at(k + 9) << 16);
    }
}
template <int COUNT>
inline void give_up_registers() {}
template <int COUNT>
inline void take_registers() {}
inline void begin_product_group() {}
inline void end_product_group() {}
template <int STILL_PENDING>
inline void wait_for_products() {}
inline void publish_copies() {}
template <class T>
inline void pin(T&) {}

inline void start_copy_or_zeros(void* target, const void* source, bool there) {
    alignas(16) static const char zeros[16] = {};
    start_copy(target, there ? source : zeros);
}
inline u32 rounded_to_bfloat(float x) {
    u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#define pack_narrow(first, second) \
    (BFLOAT ? rounded_to_bfloat(first) | rounded_to_bfloat(second) << 16 : pack_halves(first, second))
#define multiply_narrow(...) multiply_tiles(__VA_ARGS__, BFLOAT)

// The generator's.
#define SUBGROUP 32
#define MUL(a, b) ((a) * (b))
#define fast_exp expf
#define half_to_float widen
#define float_to_half narrowed
#define POST(p, i, bits) ((uwide_t*)(p))[i] = 1ull << 32 | (bits)
#define POSTED(p, i) (((uwide_t*)(p))[i])
#define subgroup_xor(value, mask) __shfl_xor_sync(0, (u32)(value), mask)
#define subgroup_any(mine) (__ballot_sync(0, mine) != 0)
#define subgroup_barrier __syncwarp
#define fast_exp2 power_of_two
// Its matrices hold only f16 here. An address in shared memory is a distance from this byte.
static char static_shared;
inline long __cvta_generic_to_shared(const void* array) { return (const char*)array - &static_shared; }
inline char* at_address(u32 address) { return (char*)((long)&static_shared + (int)address); }
#define LOAD_MATRICES(m, address) load_matrices(m, at_address(address))
#define LOAD_MATRICES_TURNED(m, address) load_matrices_transposed(m, at_address(address))
#define STORE_SHARED_PAIR(address, a, b) (*(uint2*)at_address(address) = {__float_as_uint(a), __float_as_uint(b)})
#define MULTIPLY_MATRICES(type, c, a, b0, b1) multiply_tiles(*(float(*)[4])(c), a, b0, b1)
#define ROUND_PAIR(type, pair, low, high) pair = pack_halves(low, high)

template <class... Parameters>
inline void call(void (*kernel)(Parameters...), void** arguments) {
    struct InOrder {
        InOrder(void (*kernel)(Parameters...), Parameters... parameters) { kernel(parameters...); }
    };
    InOrder{kernel, *(Parameters*)*arguments++...};
}
