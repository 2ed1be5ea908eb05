// Shared by the CPU kernels. They are plain loops that the compiler vectorises; setup.py builds
// them once per instruction set. Matrices are row-major, and no kernel allocates.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

// hpcdl reads each KERNEL's parameter types from its definition.
#define KERNEL __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))

// Column sums work on COLUMN_TILE columns at a time, so that their accumulators fit the stack.
// They add ROW_BLOCK rows in float and the blocks in double: fast, yet exact on tall matrices.
enum { COLUMN_TILE = 512, ROW_BLOCK = 128 };

INLINE int smaller(int a, int b) { return a < b ? a : b; }

// Written with comparisons that let NaN through, which fminf and fmaxf do not.
INLINE float bounded(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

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

INLINE float vector_logistic(float x) { return 1.f / (1.f + vector_exp(-x)); }

INLINE float vector_tanh(float x) {
    float square = x * x;
    float near_zero = x + x * square * (-1.f / 3 + square * (2.f / 15));  // where the next cancels
    float elsewhere = 1.f - 2.f / (vector_exp(2.f * x) + 1.f);
    return square < 0.01f ? near_zero : elsewhere;
}

// In the order of hpcdl.backends.base.ACTIVATIONS.
enum { LINEAR, RELU, LEAKY, TANH, LOGISTIC };

INLINE float activate(int activation, float x) {
    switch (activation) {
        case RELU: return x < 0.f ? 0.f : x;
        case LEAKY: return x < 0.f ? 0.1f * x : x;
        case TANH: return vector_tanh(x);
        case LOGISTIC: return vector_logistic(x);
        default: return x;
    }
}

// The activation's derivative, from its output.
INLINE float slope(int activation, float y) {
    switch (activation) {
        case RELU: return y > 0.f ? 1.f : 0.f;
        case LEAKY: return y > 0.f ? 1.f : 0.1f;
        case TANH: return 1.f - y * y;
        case LOGISTIC: return y * (1.f - y);
        default: return 1.f;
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
