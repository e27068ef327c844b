// NVIDIA's instructions, which its OpenCL compiler takes as well as its CUDA one.
#define SUBGROUP 32
#define dot4 ptx_dot4
#define look_up ptx_look_up
#undef half_to_float
#undef float_to_half
#undef MUL
#undef fast_exp
#undef LOAD_ONCE_u32x4
#define MUL ptx_multiply
#define LOAD_ONCE_u32x4(p, i) ptx_load_once((GLOBAL const uint4 *)(p) + (i))

FUNCTION uint subgroup_xor(uint value, int mask) {
    uint other;
    __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;" : "=r"(other) : "r"(value), "r"(mask));
    return other;
}
FUNCTION int ptx_dot4(uint a, uint b, int sum) {
    int total;
    __asm__("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(total) : "r"(a), "r"(b), "r"(sum));
    return total;
}
FUNCTION float ptx_multiply(float a, float b) {
    float product;
    __asm__("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
    return product;
}
FUNCTION float fast_exp(float x) {
    float power;
    __asm__("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * 1.442695041f));
    return power;
}
FUNCTION float half_to_float(uint bits) {
    float x;
    __asm__("{ .reg .b16 low, high; mov.b32 {low, high}, %1; cvt.f32.f16 %0, low; }" : "=f"(x) : "r"(bits));
    return x;
}
FUNCTION uint float_to_half(float x) {
    uint bits;
    __asm__("{ .reg .b16 low; cvt.rn.f16.f32 low, %1; cvt.u32.u16 %0, low; }" : "=r"(bits) : "f"(x));
    return bits;
}
FUNCTION uint4 ptx_load_once(GLOBAL const uint4 *address) {
    uint x, y, z, w;
    __asm__ volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(address));
    return UINT4(x, y, z, w);
}
FUNCTION uint ptx_permute(uint low, uint high, uint selectors) {
    uint bytes;
    __asm__("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}
FUNCTION uint ptx_look_up(uint codes, uint a, uint b, uint c, uint d) {
    uint nibbles = ptx_permute(codes | codes >> 4, 0u, 0x20u), within = nibbles & 0x7777u;
    return ptx_permute(ptx_permute(a, b, within), ptx_permute(c, d, within), 0x3210u | (nibbles >> 1 & 0x4444u));
}
