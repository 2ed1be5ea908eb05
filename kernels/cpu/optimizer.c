// Optimiser steps over the flat parameter buffer: clipping, decay and update in one pass.
#include "common.h"

// The moments of a dead unit decay into denormal numbers, which some processors take a hundred
// times longer over.
INLINE float flushed(float x) { return fabsf(x) < 1e-32f ? 0.f : x; }

KERNEL void clip_norm(const float *gradients, float *scalars, long count, float limit) {
    enum { BLOCK = 4096 };
    double total = 0;
    for (long first = 0; first < count; first += BLOCK) {
        long end = first + BLOCK < count ? first + BLOCK : count;
        float sum = 0.f;
#pragma omp simd reduction(+ : sum)
        for (long i = first; i < end; i++) sum += gradients[i] * gradients[i];
        total += sum;
    }
    scalars[GRADIENT_SCALE] = bounded(limit / (sqrt(total) + 1e-6), 0.f, 1.f);
}

KERNEL void sgd_step(float *parameters, const float *gradients, float *velocity,
                     const float *scalars, long count, float momentum, int nesterov, float decay) {
    float rate = scalars[RATE], gradient_scale = scalars[GRADIENT_SCALE];
#pragma omp simd
    for (long i = 0; i < count; i++) {
        float gradient = gradient_scale * gradients[i] + decay * parameters[i];
        float moving = flushed(momentum * velocity[i] + gradient);
        velocity[i] = moving;
        parameters[i] -= rate * (nesterov ? gradient + momentum * moving : moving);
    }
}

KERNEL void adam_step(float *parameters, const float *gradients, float *first, float *second,
                      const float *scalars, long count, float first_rate, float second_rate,
                      float epsilon, float decay, float decoupled_decay) {
    float step = scalars[RATE] / scalars[FIRST_CORRECTION];
    float unbias = 1.f / sqrtf(scalars[SECOND_CORRECTION]);
    float kept = 1.f - scalars[RATE] * decoupled_decay, gradient_scale = scalars[GRADIENT_SCALE];
#pragma omp simd
    for (long i = 0; i < count; i++) {
        float gradient = gradient_scale * gradients[i] + decay * parameters[i];
        float mean = flushed(first[i] + first_rate * (gradient - first[i]));
        float square = flushed(second[i] + second_rate * (gradient * gradient - second[i]));
        first[i] = mean;
        second[i] = square;
        parameters[i] = kept * parameters[i] - step * mean / (sqrtf(square) * unbias + epsilon);
    }
}
