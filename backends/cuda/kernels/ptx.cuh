// Every machine instruction that the tuned kernels name. They need compute capability 8.0.
// A `u32` that holds two f16 values has the first in its low half.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_4 _Pragma("unroll 4")
#define UNROLL_BY_8 _Pragma("unroll 8")
#define LOOP _Pragma("unroll 1")
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

DEVICE char* shared_memory() {
    extern __shared__ __align__(1024) char dynamic_shared[];
    return dynamic_shared;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

DEVICE const char* shared_pointer(u32 address) { return (const char*)__cvta_shared_to_generic(address); }

// The compiler then keeps the value in a register, where it would have worked it out again on each turn of a loop.
DEVICE u32 kept(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

// Dependent launch: a kernel starts while the one before it runs, and may read what that one does not write.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE float widen(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

DEVICE u32 pack_halves(float first, float second) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

DEVICE u32 subtract_halves(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 multiply_halves(u32 a, u32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

DEVICE u32 multiply_add_halves(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// (word & mask) | rest, in one instruction even when two operands are constants.
DEVICE u32 mask_into(u32 word, u32 mask, u32 rest) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(rest));
    return result;
}

DEVICE float power_of_two(float exponent) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}

// Within two units of the last place.
DEVICE float quotient(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// sums[16 x 8] += a[16 x 16] b[16 x 8] over a warp. With g = lane / 4 and t = lane % 4, a lane holds:
// of a, the pairs at (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8); of b, those down from (2t, g), (2t + 8, g);
// of sums, (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
DEVICE void multiply_tiles(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 x 8 f16 matrices in shared memory. Lane 8m + r names row r of matrix m; a lane gets each one's (g, 2t) pair.
DEVICE void load_matrices(u32 (&pairs)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_matrices_transposed(u32 (&pairs)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
}

// Copies of 16 bytes to shared memory, which land by the time `wait_for_copies` has passed their group.
DEVICE void start_copy(void* target, const void* source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

// Bytes that are read ONCE need not push the others out of L2.
template <bool ONCE>
DEVICE u64 cache_policy() {
    u64 policy;
    if (ONCE)
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

DEVICE void start_passing_copy(void* target, const void* source) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
                 "l"(source), "l"(cache_policy<true>())
                 : "memory");
}

DEVICE void start_word_copy(void* target, const void* source) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int STILL_PENDING>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
}

DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// As `__syncthreads`, for the block's first COUNT threads.
template <int COUNT>
DEVICE void synchronise_first() {
    asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
}

// A barrier in shared memory, by its shared address. A phase ends when all have arrived and their bytes have landed.
DEVICE void open_barrier(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

DEVICE void arrive(u32 barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}

// Arrives once the copies that this thread has started have landed.
DEVICE void arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// A thread must not end before them.
DEVICE void outlast_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE void wait_for_phase(u32 barrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
#define TEST_PHASE "mbarrier.try_wait.parity.shared.b64"
#else
#define TEST_PHASE "mbarrier.test_wait.parity.shared.b64"
#endif
    asm volatile("{ .reg .pred over; again: " TEST_PHASE " over, [%0], %1; @!over bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// Bytes on their way to shared memory. All three are multiples of 16.
struct Piece {
    u32 target;
    const char* source;
    u32 bytes;
};

// The whole warp calls it, with the same pieces. A barrier that is to end its phase when they have landed is opened
// for `COPY_ARRIVALS`. Bytes that are read ONCE do not push the others out of L2.
#if __CUDA_ARCH__ >= 900
constexpr int COPY_ARRIVALS = 1;

// On sm_120 and sm_121 a copy that may reach another block of the cluster calls into the driver.
#if __CUDA_ARCH__ >= 1200
#define BULK_TARGET "shared::cta"
#else
#define BULK_TARGET "shared::cluster"
#endif

template <int PIECES, bool ONCE, class PieceOf>
DEVICE void copy_pieces(u32 barrier, PieceOf piece_of) {
    u32 total = 0, elected;
    u64 policy = cache_policy<ONCE>();
    asm volatile("{ .reg .pred me; elect.sync _|me, 0xffffffff; selp.u32 %0, 1, 0, me; }" : "=r"(elected));
    if (!elected) return;
    UNROLL for (int i = 0; i < PIECES; i++) total += piece_of(i).bytes;
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(total) : "memory");
    UNROLL for (int i = 0; i < PIECES; i++) {
        Piece piece = piece_of(i);
        if (piece.bytes)
            asm volatile(
                "cp.async.bulk." BULK_TARGET ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
                "[%0], [%1], %2, [%3], %4;"
                :
                : "r"(piece.target), "l"(piece.source), "r"(piece.bytes), "r"(barrier), "l"(policy)
                : "memory");
    }
}

DEVICE void finish_pieces() {}
#else
constexpr int COPY_ARRIVALS = 32;

template <int PIECES, bool ONCE, class PieceOf>
DEVICE void copy_pieces(u32 barrier, PieceOf piece_of) {
    UNROLL for (int i = 0; i < PIECES; i++) {
        Piece piece = piece_of(i);
        for (u32 at = threadIdx.x % 32 * 16; at < piece.bytes; at += 512)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(piece.target + at), "l"(piece.source + at)
                         : "memory");
    }
    arrive_after_copies(barrier);
}

DEVICE void finish_pieces() { outlast_copies(); }
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// Products of four warps together, which run on while the warps do other work. Each warp has its own 16 rows of a and
// of the sums, held as for `multiply_tiles`. b is 16 columns of `OCTETS` * 8 rows in shared memory, where rows are 128
// bytes, start from a multiple of 1,024, and have their 16-byte chunks exchanged by the row's number.
// It lies `offset` bytes into its stage, which costs fewer instructions than an address of its own.
// If it is TRANSPOSED, b is instead 16 such rows, whose columns go on `next_64` bytes later after each 64.
// Every size names 64 sums, of which it uses the first, so that the operands after them keep their numbers.
#define OCTET_SUMS(i) "+f"(all[i][0]), "+f"(all[i][1]), "+f"(all[i][2]), "+f"(all[i][3])
#define FOUR_OCTETS(i) OCTET_SUMS(i), OCTET_SUMS(i + 1), OCTET_SUMS(i + 2), OCTET_SUMS(i + 3)
#define SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define SUMS_32 SUMS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_48 SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define SUMS_64 SUMS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_80 SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define SUMS_96 SUMS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define SUMS_112 SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define SUMS_128 SUMS_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define PRODUCT_OF(n)                                                                \
    if constexpr (8 * OCTETS == n)                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" SUMS_##n \
                 "}, {%64,%65,%66,%67}, %68, %69, 1, 1, %70;"                        \
                 : FOUR_OCTETS(0), FOUR_OCTETS(4), FOUR_OCTETS(8), FOUR_OCTETS(12)   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(matrix), "n"((int)ADDS), "n"((int)TRANSPOSED))

template <bool ADDS = true, bool TRANSPOSED = false, int OCTETS>
DEVICE void start_product(float (&sums)[OCTETS][4], const u32 (&a)[4], const void* stage, u32 offset, u32 next_64 = 16) {
    static_assert(OCTETS % 2 == 0 && OCTETS <= 16);
    u32 low = (shared_address(stage) >> 4 & 0x3fff) + (offset >> 4 | next_64 >> 4 << 16);
    u64 matrix = low | (1024ull >> 4) << 32 | 1ull << 62;
    float all[16][4] = {};
    UNROLL for (int i = 0; i < 4 * OCTETS; i++) all[i / 4][i % 4] = sums[i / 4][i % 4];
    PRODUCT_OF(16);
    PRODUCT_OF(32);
    PRODUCT_OF(48);
    PRODUCT_OF(64);
    PRODUCT_OF(80);
    PRODUCT_OF(96);
    PRODUCT_OF(112);
    PRODUCT_OF(128);
    UNROLL for (int i = 0; i < 4 * OCTETS; i++) sums[i / 4][i % 4] = all[i / 4][i % 4];
}

DEVICE void begin_product_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_product_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_PENDING>
DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
}

// What this thread copied to shared memory, or has waited for, becomes visible to products.
DEVICE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving a register's uses across this point.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class Element, int COUNT>
DEVICE void pin(Element (&values)[COUNT]) {
    UNROLL for (int i = 0; i < COUNT; i++) pin(values[i]);
}
#endif

// Registers pass from four warps that only fetch to those that multiply. Each then has COUNT.
template <int COUNT>
DEVICE void give_up_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}

template <int COUNT>
DEVICE void take_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
#endif
}
