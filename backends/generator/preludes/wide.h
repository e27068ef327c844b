// The 64-bit types. The dialect defines wide_t, uwide_t, I64(), U64(), and, with FLOAT64, F64(), as_double(uwide_t),
// as_ulong(double) and F64_MATH(name), which names the library's function for doubles.

FUNCTION uwide_t from_words(uint low, uint high) { return U64(high) << 32 | U64(low); }
FUNCTION uwide_t from_pair(uint2 words) { return from_words(words.x, words.y); }
FUNCTION uint2 to_pair(uwide_t bits) { return UINT2(U32(bits), U32(bits >> 32)); }

#ifndef LOAD_u64
#define LOAD_u64(p, i) from_pair(LOAD_u32x2(p, i))
#define STORE_u64(p, i, v) STORE_u32x2(p, i, to_pair(v))
#endif
#define LOAD_i64(p, i) I64(LOAD_u64(p, i))
#define STORE_i64(p, i, v) STORE_u64(p, i, U64(v))

FUNCTION uwide_t u64_floordiv(uwide_t a, uwide_t b) { return b == U64(0) ? b : a / b; }
FUNCTION uwide_t u64_mod(uwide_t a, uwide_t b) { return b == U64(0) ? b : a % b; }
FUNCTION uwide_t i64_magnitude(wide_t a) { return a < I64(0) ? U64(0) - U64(a) : U64(a); }
FUNCTION wide_t i64_floordiv(wide_t a, wide_t b) {
    uwide_t top = i64_magnitude(a), bottom = i64_magnitude(b);
    bool negative = (a < I64(0)) != (b < I64(0));
    uwide_t quotient = u64_floordiv(negative ? top + bottom - U64(1) : top, bottom);
    return I64(negative ? U64(0) - quotient : quotient);
}
FUNCTION wide_t i64_mod(wide_t a, wide_t b) { return b == I64(0) ? b : I64(U64(a) - U64(i64_floordiv(a, b)) * U64(b)); }

#ifdef FLOAT64
#define LOAD_f64(p, i) as_double(LOAD_u64(p, i))
#define STORE_f64(p, i, v) STORE_u64(p, i, as_ulong(v))

FUNCTION bool f64_is_nan(double x) { return as_ulong(x) << 1 > from_words(0u, 0xffe00000u); }
FUNCTION double f64_max(double a, double b) { return a > b || f64_is_nan(a) ? a : b; }
FUNCTION double f64_min(double a, double b) { return a < b || f64_is_nan(a) ? a : b; }

// A float that rounds to a narrower type as x itself does: its last bit records that something was cut off.
FUNCTION float rounded_to_odd(double x) {
    EXACT float nearest = F32(x);
    EXACT double back = F64(nearest);
    uint toward_zero = as_uint(nearest) - (F64_MATH(fabs)(back) > F64_MATH(fabs)(x) ? 1u : 0u);
    return back == x || f64_is_nan(x) ? nearest : as_float(toward_zero | 1u);
}
#endif

// As fold_pair, on the bits of 64-bit values.
FUNCTION uwide_t fold_wide_pair(int kind, uwide_t a, uwide_t b) {
#ifdef FLOAT64
    if (kind == FOLD_SUM) {
        EXACT double sum = as_double(a) + as_double(b);
        return as_ulong(sum);
    }
    if (kind == FOLD_MAX_OR_NAN) return as_ulong(f64_max(as_double(a), as_double(b)));
    if (kind == FOLD_MIN_OR_NAN) return as_ulong(f64_min(as_double(a), as_double(b)));
#endif
    if (kind == FOLD_INT_SUM) return a + b;
    if (kind == FOLD_INT_MAX) return I64(a) > I64(b) ? a : b;
    if (kind == FOLD_INT_MIN) return I64(a) < I64(b) ? a : b;
    if (kind == FOLD_UINT_MIN) return a < b ? a : b;
    return a > b ? a : b;
}
