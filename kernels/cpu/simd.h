// Vectors of LANES floats, and all that differs between instruction sets and precisions.
// A load or store touches only its first `count` lanes, and a load gives 0 in the rest.
#pragma once
#ifdef __AVX2__
#include <immintrin.h>
#endif

#if defined __AVX512F__
#define LANES 16
#elif defined __AVX2__
#define LANES 8
#else
#define LANES 4
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

INLINE Floats all(float x) { return x - (Floats){0}; }  // x + 0 would cost an addition, for -0

INLINE Floats choose(Ints where, Floats yes, Floats no) {
    return (Floats)((where & (Ints)yes) | (~where & (Ints)no));
}

#if LANES == 16
INLINE __mmask16 leading(int count) { return count < LANES ? (1u << count) - 1 : 0xffff; }
INLINE Floats load_floats(const void *x, int count) { return _mm512_maskz_loadu_ps(leading(count), x); }
INLINE void store_floats(void *x, Floats v, int count) { _mm512_mask_storeu_ps(x, leading(count), v); }
#elif LANES == 8
INLINE __m256i leading(int count) { return (__m256i)((Ints){0, 1, 2, 3, 4, 5, 6, 7} < count); }

INLINE Floats load_floats(const void *x, int count) {
    return count < LANES ? _mm256_maskload_ps(x, leading(count)) : _mm256_loadu_ps(x);
}

INLINE void store_floats(void *x, Floats v, int count) {
    count < LANES ? _mm256_maskstore_ps(x, leading(count), v) : _mm256_storeu_ps(x, v);
}
#else
INLINE Floats load_floats(const void *x, int count) {
    Floats whole, part = {0};
    if (count < LANES) return memcpy(&part, x, 4 * count), part;
    return memcpy(&whole, x, sizeof whole), whole;
}

INLINE void store_floats(void *x, Floats v, int count) {
    Floats part = v;  // so that `v` can stay in a register
    count < LANES ? memcpy(x, &part, 4 * count) : memcpy(x, &v, sizeof v);
}
#endif

#ifdef BFLOAT16  // built only with AVX-512
typedef unsigned short real;
INLINE float widened(real x) { return from_bfloat16(x); }
INLINE real narrowed(float x) { return to_bfloat16(x); }

// What a store and a load would make of `v`.
INLINE Floats rounded(Floats v) {
    Bits bits = ((Bits)v + 0x7fff + ((Bits)v >> 16 & 1)) & 0xffff0000;
    return choose(v == v, (Floats)bits, all(NAN));
}

INLINE Floats load(const real *x, int count) {
    return (Floats)((Bits)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(leading(count), x)) << 16);
}

INLINE void store(real *x, Floats v, int count) {
    __m256i halves = _mm512_cvtepi32_epi16((__m512i)((Bits)rounded(v) >> 16));
    _mm256_mask_storeu_epi16(x, leading(count), halves);
}
#else
typedef float real;
INLINE float widened(real x) { return x; }
INLINE real narrowed(float x) { return x; }
INLINE Floats rounded(Floats v) { return v; }
INLINE Floats load(const real *x, int count) { return load_floats(x, count); }
INLINE void store(real *x, Floats v, int count) { store_floats(x, v, count); }
#endif

INLINE void copy_lanes(real *target, const real *x) { memcpy(target, x, LANES * sizeof(real)); }

// Products work on words of 32 bits. A word is one float, or two neighbours along the inner axis
// where one instruction multiplies both. `load_words` counts numbers, not words.
#ifdef PAIRED
enum { PER_WORD = 2 };

INLINE Floats add_products(Floats sums, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

INLINE Floats load_words(const real *x, int count) {
    return (Floats)_mm512_maskz_loadu_epi16(count < 32 ? (1u << count) - 1 : ~0u, x);
}

INLINE Floats as_words(Floats first, Floats second) { return (Floats)((Bits)first >> 16 | (Bits)second); }
#else
enum { PER_WORD = 1 };
INLINE Floats add_products(Floats sums, Floats a, Floats b) { return sums + a * b; }
INLINE Floats load_words(const real *x, int count) { return load(x, count); }
INLINE Floats as_words(Floats first, Floats second) { return first; }
#endif

// LANES by LANES, in place: interleaving the two halves log2(LANES) times transposes.
INLINE void transpose(Floats *rows) {
    Ints low;
    for (int i = 0; i < LANES; i++) low[i] = i / 2 + i % 2 * LANES;
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        Floats next[LANES];
#pragma GCC unroll 16
        for (int r = 0; r < LANES; r++) {
            Floats upper = rows[r / 2], lower = rows[r / 2 + LANES / 2];
#ifdef __clang__  // which makes one shuffle of this loop
            for (int i = 0; i < LANES; i++) next[r][i] = (i % 2 ? lower : upper)[i / 2 + r % 2 * LANES / 2];
#else
            next[r] = __builtin_shuffle(upper, lower, low + r % 2 * LANES / 2);
#endif
        }
#pragma GCC unroll 16
        for (int r = 0; r < LANES; r++) rows[r] = next[r];
    }
}
