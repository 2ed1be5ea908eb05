// Shared by the CPU kernels, which setup.py builds for each instruction set and precision.
// Matrices are row-major, and no kernel allocates. Work is cut up so that a result has the same
// bits on any number of threads.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

// hpcdl reads each KERNEL's parameter types from its definition.
#define KERNEL __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))

#include "../shared.h"
#include "simd.h"

// Shares out the loop that follows, unless waking threads would cost more than its `elements`.
enum { LEAST_SHARED_WORK = 1 << 15 };
#define PRAGMA(text) _Pragma(#text)
#define PARALLEL_FOR(elements) \
    PRAGMA(omp parallel for schedule(static) if ((elements) >= LEAST_SHARED_WORK))

INLINE long smaller(long a, long b) { return a < b ? a : b; }
INLINE long larger(long a, long b) { return a > b ? a : b; }
INLINE long pieces(long count, long size) { return (count + size - 1) / size; }

// Walks a flat buffer in stretches, which stay in the L1 cache, and then over one of those.
enum { STRETCH = 2048 };
#define FOR_STRETCHES(count) PARALLEL_FOR(count) for (long first = 0; first < count; first += STRETCH)
#define FOR_EACH(i, count) \
    _Pragma("omp simd") for (long i = first; i < smaller(first + STRETCH, count); i++)

// The moments of a dead unit decay into denormal numbers, which some processors take a hundred
// times longer over.
INLINE float flushed(float x) { return fabsf(x) < 1e-32f ? 0.f : x; }

// expf to 2e-7, in a form that vectorises: e^x = 2^n e^r with |r| <= ln(2) / 2.
INLINE float vector_exp(float x) {
    const float rounder = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
    x = bounded(x, -87.f, 88.f);
    float shifted = x * 1.44269504f + rounder;
    float n = shifted - rounder;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts
    float series = 1.f / 5040;
    series = series * r + 1.f / 720;
    series = series * r + 1.f / 120;
    series = series * r + 1.f / 24;
    series = series * r + 1.f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.f;
    series = series * r + 1.f;
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    float power_of_two;
    memcpy(&power_of_two, &bits, sizeof bits);
    return series * power_of_two;
}

// Cut off at 1e-20, or confident rows would feed slow denormal numbers to the products.
INLINE float probability(float logarithm) { return logarithm < -46.f ? 0.f : vector_exp(logarithm); }

INLINE void log_softmax(const float *restrict scores, float *restrict result, int columns) {
    float top = scores[0], sum = 0.f;
#pragma omp simd reduction(max : top)
    for (int c = 0; c < columns; c++) top = scores[c] > top ? scores[c] : top;
#pragma omp simd reduction(+ : sum)
    for (int c = 0; c < columns; c++) sum += vector_exp(scores[c] - top);
    float log_sum = logf(sum);
    for (int c = 0; c < columns; c++) result[c] = scores[c] - top - log_sum;
}

// From the nearer of 0 and 1, as the slope is taken from that distance.
INLINE float vector_logistic(float x) {
    float small = vector_exp(-fabsf(x)), distance = small / (1.f + small);
    return x > 0.f ? 1.f - distance : distance;
}

INLINE float vector_tanh(float x) {
    float square = x * x;
    float near_zero = x + x * square * (-1.f / 3 + square * (2.f / 15));  // where the next cancels
    float elsewhere = 1.f - 2.f / (vector_exp(2.f * x) + 1.f);
    return square < 0.01f ? near_zero : elsewhere;
}

INLINE Floats activated(int activation, Floats x) {
    if (activation == RELU) return choose(x < 0.f, all(0.f), x);
    if (activation == LEAKY) return choose(x < 0.f, 0.1f * x, x);
    if (activation == LINEAR) return x;
    float lanes[LANES];
    memcpy(lanes, &x, sizeof x);
#pragma omp simd
    for (int i = 0; i < LANES; i++)
        lanes[i] = activation == TANH ? vector_tanh(lanes[i]) : vector_logistic(lanes[i]);
    return load_floats(lanes, LANES);
}

// `slope`, for a vector.
INLINE Floats slopes(int activation, Floats y) {
    switch (activation) {
        case RELU: return choose(y > 0.f, all(1.f), all(0.f));
        case LEAKY: return choose(y > 0.f, all(1.f), all(0.1f));
        case TANH: return 1.f - y * y;
        case LOGISTIC: return y * (1.f - y);
        default: return all(1.f);
    }
}

// One step of max pooling. The first maximum wins, and so does NaN.
INLINE void keep_larger(Floats *best, Ints *choice, Floats value, int place) {
    Ints wins = (value > *best) | (value != value);
    *best = choose(wins, value, *best);
    *choice = (wins & place) | (~wins & *choice);
}
