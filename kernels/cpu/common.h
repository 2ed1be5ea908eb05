// Shared by the CPU kernels. They are plain loops that the compiler vectorises; setup.py builds
// them once per instruction set. Matrices are row-major, and no kernel allocates.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

// hpcdl reads each KERNEL's parameter types from its definition.
#define KERNEL __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))

#include "../shared.h"

// Column sums work on COLUMN_TILE columns at a time, so that their accumulators fit the stack.
// They add ROW_BLOCK rows in float and the blocks in double: fast, yet exact on tall matrices.
enum { COLUMN_TILE = 512, ROW_BLOCK = 128 };

INLINE int smaller(int a, int b) { return a < b ? a : b; }

// c = a b + kept c, with either factor transposed first. From blas.c.
enum { PLAIN, TRANSPOSED };
void multiply(const float *a, int a_form, const float *b, int b_form, float *c, int rows,
              int columns, int inner, float kept);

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

INLINE float vector_logistic(float x) { return 1.f / (1.f + vector_exp(-x)); }

INLINE float vector_tanh(float x) {
    float square = x * x;
    float near_zero = x + x * square * (-1.f / 3 + square * (2.f / 15));  // where the next cancels
    float elsewhere = 1.f - 2.f / (vector_exp(2.f * x) + 1.f);
    return square < 0.01f ? near_zero : elsewhere;
}

INLINE float activate(int activation, float x) {
    switch (activation) {
        case RELU: return x < 0.f ? 0.f : x;
        case LEAKY: return x < 0.f ? 0.1f * x : x;
        case TANH: return vector_tanh(x);
        case LOGISTIC: return vector_logistic(x);
        default: return x;
    }
}

// Calls an INLINE function with the activation as a constant, which takes the switch out of its
// loops.
#define WITH_ACTIVATION(activation, function, ...)             \
    switch (activation) {                                      \
        case RELU: function(RELU, __VA_ARGS__); break;         \
        case LEAKY: function(LEAKY, __VA_ARGS__); break;       \
        case TANH: function(TANH, __VA_ARGS__); break;         \
        case LOGISTIC: function(LOGISTIC, __VA_ARGS__); break; \
        default: function(LINEAR, __VA_ARGS__);                \
    }
