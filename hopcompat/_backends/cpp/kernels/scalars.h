// Functions of single elements. None branches, so that loops around them vectorize.

typedef unsigned char byte;
typedef unsigned short bfloat16;
struct Bytes16 { long low, high; };

template <class To, class From> INLINE To bits(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

INLINE float widened(bfloat16 x) { return bits<float>((unsigned)x << 16); }
INLINE bfloat16 narrowed(float x) {
    unsigned word = bits<unsigned>(x);
    return x != x ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
}

// VECTOR_name is defined as 1 where the C library has a vector form of the function.
#define IN_VECTORS_0
#define IN_VECTORS_1 __attribute__((simd("notinbranch")))
#define PASTE(a, b) a##b
#define IN_VECTORS(flag) PASTE(IN_VECTORS_, flag)
#define DECLARE(name) extern "C" IN_VECTORS(VECTOR_##name) __attribute__((const, nothrow))
#define LIBRARY(name)                   \
    DECLARE(name) double name(double);  \
    DECLARE(name) float name##f(float);
#define UNARY(name) LIBRARY(name) INLINE float name(float x) { return name##f(x); }
#define BINARY(name)                           \
    DECLARE(name) double name(double, double); \
    DECLARE(name) float name##f(float, float); \
    INLINE float name(float x, float y) { return name##f(x, y); }
#define BUILTIN(name)                                            \
    INLINE float name##_(float x) { return __builtin_##name##f(x); } \
    INLINE double name##_(double x) { return __builtin_##name(x); }

LIBRARY(exp) LIBRARY(tanh)
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(cos) UNARY(cosh) UNARY(erf)
UNARY(erfc) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(sin) UNARY(sinh) UNARY(tan)
BINARY(atan2) BINARY(fmod) BINARY(hypot) BINARY(pow)
BUILTIN(ceil) BUILTIN(fabs) BUILTIN(floor) BUILTIN(rint) BUILTIN(sqrt) BUILTIN(trunc)

INLINE float copysign_(float x, float y) { return __builtin_copysignf(x, y); }
INLINE double copysign_(double x, double y) { return __builtin_copysign(x, y); }

// The compiler may not fuse on its own: a value that backward computes again must come out the same.
INLINE float fused(float a, float b, float c) {
#if defined(__FMA__) || defined(__aarch64__)
    return __builtin_fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

INLINE float horner(float x, float c0, float c1, float c2, float c3, float c4) {
    return fused(fused(fused(fused(c4, x, c3), x, c2), x, c1), x, c0);
}

// x is power * log(2) + rest, and |rest| is at most log(2) / 2.
struct Reduced {
    int power;
    float rest;
};

INLINE Reduced reduced(float x) {
    const float shift = 12582912.f;  // 1.5 * 2^23: a sum with it has the nearest integer in its lowest bits
    float shifted = fused(x, 1.44269504f, shift), power = shifted - shift;
    return {bits<int>(shifted) - bits<int>(shift), fused(power, -1.42860677e-6f, fused(power, -0.693145752f, x))};
}

INLINE float power_of_two(int power) { return bits<float>((unsigned)(power + 127) << 23); }

// Outside their range these compute nonsense, and drop it. NaN fails each comparison, and so passes through.
INLINE float exp(float x) {
    auto [power, r] = reduced(x < -104.f ? 0.f : 89.f < x ? 89.f : x);  // A product that underflows would be slow.
    // (exp(r) - 1 - r) / r^2, interpolated at Chebyshev nodes
    float series = horner(r, 0.5f, 0.166665767f, 0.0416665512f, 0.00836323288f, 0.00139264496f);
    // The power in two factors, for each must be a normal number.
    unsigned half = (unsigned)(power + 254) << 22, first = half & 0x7F800000;
    float result = fused(fused(series, r, 1.f), r, 1.f) * bits<float>(first) * bits<float>(2 * half - first);
    return x < -104.f ? 0.f : result;
}

// A rational function, fitted for the least relative error up to 9, from where on tanh rounds to 1.
INLINE float tanh(float x) {
    float s = x * x;
    float above = horner(s, 1.f, 0.133839804f, 0.00349899624f, 2.06612654e-5f, 1.34198259e-8f);
    float below = horner(s, 1.f, 0.467173019f, 0.025890207f, 0.000329103865f, 7.80473099e-7f);
    float ratio = x * above / below;
    return (s > 81.f) | (fabs_(ratio) > 1.f) ? copysign_(1.f, x) : ratio;
}

INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// exp(r) is (even + r * odd) / (even - r * odd), after Pade, so one division does for both.
INLINE float sigmoid(float x) {
    auto [power, r] = reduced(-x);
    float even = fused(r * r, 0.1f, 1.f), odd = fused(r * r, 1.f / 120, 0.5f), below = fused(-r, odd, even);
    float result = below / fused(fused(r, odd, even), power_of_two(power), below);
    return x > 30.f ? 1.f : x < -88.f ? 0.f : result;
}

// Integers in the order of the floats. A NaN is the greatest of all, or else the least.
template <class T> INLINE T turned(T word) { return word < 0 ? word ^ ~(T(1) << (8 * sizeof(T) - 1)) : word; }
template <bool UP> INLINE int as_key(float x) { return x != x ? (UP ? __INT_MAX__ : ~__INT_MAX__) : turned(bits<int>(x)); }
template <bool UP> INLINE long as_key(double x) { return x != x ? (UP ? __LONG_MAX__ : ~__LONG_MAX__) : turned(bits<long>(x)); }
INLINE float from_key(int key) { return bits<float>(turned(key)); }
INLINE double from_key(long key) { return bits<double>(turned(key)); }

// These take vectors too.
template <class T> INLINE T sum(T a, T b) { return a + b; }
template <class T> INLINE T product(T a, T b) { return a * b; }
template <class T> INLINE T maximum(T a, T b) { return a != a ? a : a > b ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a != a ? a : a < b ? a : b; }

template <class T, class Vector, class Fold> INLINE T across_lanes(Vector lanes, Fold fold) {
    if constexpr (sizeof lanes == 2 * sizeof(T)) {
        return fold(lanes[0], lanes[1]);
    } else {
        typedef T Half __attribute__((vector_size(sizeof lanes / 2)));
        Half halves[2];
        __builtin_memcpy(halves, &lanes, sizeof lanes);
        return across_lanes<T>(fold(halves[0], halves[1]), fold);
    }
}

// How many of `most` lanes a block has. More than one vector would not stay in registers.
constexpr int block_width(int most) { return most < VECTOR_BYTES / 4 ? most : VECTOR_BYTES / 4; }

// One for each lane of a block
template <class T, int LANES> struct Totals {
    T of[LANES];

    __attribute__((always_inline)) explicit Totals(T start) {
#pragma omp simd
        for (int lane = 0; lane < LANES; ++lane) of[lane] = start;
    }

    template <class Fold> __attribute__((always_inline)) T folded(Fold fold) const {
        constexpr int PARTS = sizeof of > VECTOR_BYTES ? sizeof of / VECTOR_BYTES : 1;
        typedef T Vector __attribute__((vector_size(sizeof of / PARTS), aligned(sizeof(T))));
        const Vector* parts = (const Vector*)of;
        if constexpr (PARTS == 1) return across_lanes<T>(parts[0], fold);
        else return across_lanes<T>(fold(parts[0], parts[1]), fold);
    }
};

// Folds one term or more. The compiler's own reductions keep their totals in memory, and take three times as long.
template <class T, class Fold> INLINE T folded(const T* terms, long count, Fold fold) {
    typedef T Vector __attribute__((vector_size(VECTOR_BYTES < 32 ? VECTOR_BYTES : 32), aligned(sizeof(T))));
    constexpr long LANES = sizeof(Vector) / sizeof(T);
    T total = terms[0];
    if (count >= LANES) {
        Vector totals = *(const Vector*)terms;
        for (long i = 1; i < count / LANES; ++i) totals = fold(totals, ((const Vector*)terms)[i]);
        total = across_lanes<T>(totals, fold);
    }
    for (long i = greater(count - count % LANES, 1L); i < count; ++i) total = fold(total, terms[i]);
    return total;
}

// An integer divisor has been checked against zero. The least integer over -1 would trap.
template <class T> INLINE T truncated_quotient(T a, T b) { return b == -1 ? T(0 - a) : T(a / b); }
template <class T> INLINE T truncated_rest(T a, T b) { return b == -1 ? T(0) : T(a % b); }
INLINE float truncated_quotient(float a, float b) { return trunc_(a / b); }
INLINE double truncated_quotient(double a, double b) { return trunc_(a / b); }
INLINE float truncated_rest(float a, float b) { return fmod(a, b); }
INLINE double truncated_rest(double a, double b) { return fmod(a, b); }

template <class T> INLINE bool signs_differ(T rest, T b) { return rest != 0 && (rest < 0) != (b < 0); }

template <class T> INLINE T floored_rest(T a, T b) {
    T rest = truncated_rest(a, b);
    return signs_differ(rest, b) ? T(rest + b) : rest;
}

template <class T> INLINE T floored_quotient(T a, T b) {
    return truncated_quotient(a, b) - signs_differ(truncated_rest(a, b), b);
}

template <class T> INLINE T shifted_left(T a, T b) {
    return (unsigned long)b < 8 * sizeof(T) ? T((unsigned long)a << b) : T(0);
}

template <class T> INLINE T shifted_right(T a, T b) {
    return (unsigned long)b < 8 * sizeof(T) ? T(a >> b) : T(a < 0 ? -1 : 0);
}
