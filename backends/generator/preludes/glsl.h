#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#ifdef STORAGE_8
#extension GL_EXT_shader_8bit_storage : require
#endif
#ifdef STORAGE_16
#extension GL_EXT_shader_16bit_storage : require
#endif
#ifdef INT64
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#define wide_t int64_t
#define uwide_t uint64_t
#ifdef HIDES_WIDENING
#define I64(x) (int64_t(x) ^ int64_t(UNSEEN_ZERO))
#else
#define I64 int64_t
#endif
#define U64 uint64_t
#define F64 double
#define F64_MATH(name) name
#define as_double uint64BitsToDouble
#define as_ulong doubleBitsToUint64
#endif
#ifdef SUBGROUP
#extension GL_KHR_shader_subgroup_shuffle : require
#define subgroup_xor(value, mask) subgroupShuffleXor(value, uint(mask))
#endif
#ifdef INTEGER_DOT
// OpSDot by its number, since older compilers have no name for it.
#extension GL_EXT_spirv_intrinsics : require
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int packed_dot(uint a, uint b, spirv_literal int format);
#define dot4(a, b, sum) ((sum) + packed_dot(a, b, 0))
#endif

#define index_t int
#define float4 vec4
#define uint2 uvec2
#define uint4 uvec4
#define FLOAT4 vec4
#define UINT2 uvec2
#define UINT4 uvec4
#define F32 float
#define I32 int
#define U32 uint
#define FUNCTION
#define UNROLL [[unroll]]
#define NO_UNROLL [[dont_unroll]]
#define BARRIER() barrier()
#define EXACT precise
#define EXCHANGE_PARAMETER
#define EXCHANGE
#define THREAD int(gl_LocalInvocationID.x)

#define as_float uintBitsToFloat
#define as_uint floatBitsToUint
#define fabs abs
#define fmax max
#define fmin min
#define rint roundEven
#define rsqrt inversesqrt
#define fast_exp exp

// Every grid is one group deep, which a driver's compiler cannot know.
#define UNSEEN_ZERO (gl_NumWorkGroups.z - 1u)
#define UNSEEN_f32(constant) as_float(as_uint(constant) ^ UNSEEN_ZERO)
#define UNSEEN_f64(constant) as_double(as_ulong(constant) ^ U64(UNSEEN_ZERO))

float MUL(float a, float b) {
    precise float product = a * b;
    return product;
}
#define HIGH_PRODUCT high_product
uint high_product(uint a, uint b) {
    uint high, low;
    umulExtended(a, b, high, low);
    return high;
}
// Division may multiply by a reciprocal, which is flushed to zero for the largest divisors.
#define DIV divided
float divided(float a, float b) {
    float scale = abs(b) > 8e37 ? 0.25 : 1.0;
    precise float quotient = (a * scale) / (b * scale);
    return quotient;
}
float half_to_float(uint bits) { return unpackHalf2x16(bits).x; }

#ifdef ROUNDS_HALVES
float half_low(uint pair) { return unpackHalf2x16(pair).x; }
float half_high(uint pair) { return unpackHalf2x16(pair).y; }
// The compiler would drop a rounding whose result it sees unpacked again.
uint half_pair(float low, float high) { return packHalf2x16(vec2(low, high)) ^ UNSEEN_ZERO; }
uint float_to_half(float x) { return half_pair(x, 0.0); }
#else
// packHalf2x16 may round in any direction.
uint float_to_half(float x) {
    uint size = as_uint(x) & 0x7fffffffu;
    uint normal = (size - 0x37fff001u + ((size >> 13) & 1u)) >> 13;
    uint subnormal = uint(roundEven(as_float(min(size, 0x38800000u)) * 16777216.0));
    uint bits = size > 0x7f800000u ? 0x7e00u : size >= 0x477ff000u ? 0x7c00u : size < 0x38800000u ? subnormal : normal;
    return bits | ((as_uint(x) >> 16) & 0x8000u);
}
#endif

// For an argument x, the kernel defines x_address, x_bias (the bytes by which that lies before the first element, so
// that no index is negative) and x_as(kind), which views the address as one of these arrays.
#define ARRAYS(kind, type, size) \
    layout(buffer_reference, std430, buffer_reference_align = size) restrict readonly buffer Read##kind { type at[]; }; \
    layout(buffer_reference, std430, buffer_reference_align = size) buffer Write##kind { type at[]; };
ARRAYS(Words, uint, 4)
ARRAYS(Pairs, uvec2, 8)
ARRAYS(Quads, uvec4, 16)
#define ELEMENT(p, kind, size, i) p##_as(kind).at[(i) + p##_bias / size]

uvec2 moved_back(uvec2 address, uint nbytes) {
    return uvec2(address.x - nbytes, address.y - uint(address.x < nbytes));
}

// Without small storage types, a part of a word is read by shifting, and written by atomics that spare the rest.
uint load_part(uvec2 address, int offset, uint mask) {
    uint place = (address.x & 3u) + uint(offset);
    return (WriteWords(uvec2(address.x & ~3u, address.y)).at[place >> 2] >> (8u * (place & 3u))) & mask;
}
void store_part(uvec2 address, int offset, uint mask, uint value) {
    uint place = (address.x & 3u) + uint(offset), shift = 8u * (place & 3u);
    WriteWords words = WriteWords(uvec2(address.x & ~3u, address.y));
    atomicAnd(words.at[place >> 2], ~(mask << shift));
    atomicOr(words.at[place >> 2], (value & mask) << shift);
}

#ifdef STORAGE_8
ARRAYS(Bytes, uint8_t, 1)
#define LOAD_u8(p, i) uint(ELEMENT(p, Bytes, 1, i))
#define STORE_u8(p, i, v) ELEMENT(p, Bytes, 1, i) = uint8_t(v)
#else
#define LOAD_u8(p, i) load_part(p##_address, (i) + p##_bias, 0xffu)
#define STORE_u8(p, i, v) store_part(p##_address, (i) + p##_bias, 0xffu, v)
#endif
#ifdef STORAGE_16
ARRAYS(Shorts, uint16_t, 2)
#define LOAD_u16(p, i) uint(ELEMENT(p, Shorts, 2, i))
#define STORE_u16(p, i, v) ELEMENT(p, Shorts, 2, i) = uint16_t(v)
#else
#define LOAD_u16(p, i) load_part(p##_address, 2 * (i) + p##_bias, 0xffffu)
#define STORE_u16(p, i, v) store_part(p##_address, 2 * (i) + p##_bias, 0xffffu, v)
#endif
#define LOAD_u32(p, i) ELEMENT(p, Words, 4, i)
#define LOAD_u32x2(p, i) ELEMENT(p, Pairs, 8, i)
#define LOAD_u32x4(p, i) ELEMENT(p, Quads, 16, i)
#define LOAD_ONCE_u32x4(p, i) LOAD_u32x4(p, i)
#define STORE_u32(p, i, v) ELEMENT(p, Words, 4, i) = (v)
#define STORE_u32x2(p, i, v) ELEMENT(p, Pairs, 8, i) = (v)
#define STORE_u32x4(p, i, v) ELEMENT(p, Quads, 16, i) = (v)

// Between the groups of a launch: SEND, FENCE and COUNT in one, and then COUNT, FENCE and RECEIVE in another.
layout(buffer_reference, std430, buffer_reference_align = 4) coherent buffer CoherentWords { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) coherent buffer CoherentPairs { uvec2 at[]; };
#define RECEIVE_u32(p, i) CoherentWords(p##_first).at[i]
#define RECEIVE_u32x2(p, i) CoherentPairs(p##_first).at[i]
#define SEND_u32(p, i, v) RECEIVE_u32(p, i) = (v)
#define SEND_u32x2(p, i, v) RECEIVE_u32x2(p, i) = (v)
#define FENCE() memoryBarrierBuffer()
#define COUNT(p, i) atomicAdd(RECEIVE_u32(p, i), 1u)
