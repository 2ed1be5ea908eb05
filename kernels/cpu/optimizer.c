// Optimiser steps over the flat parameter buffer: clipping, decay and update in one pass. That pass
// also writes the parameters' 16-bit copy to `halves`, unless it is null.
#include "common.h"

KERNEL void clip_norm(const float *gradients, float *scalars, long count, float limit) {
    enum { PARTS = 64 };
    double parts[PARTS] = {0}, total = 0;
    long stretches = pieces(count, STRETCH);
    PARALLEL_FOR(count)
    for (int part = 0; part < PARTS; part++)
        for (long s = part * stretches / PARTS; s < (part + 1) * stretches / PARTS; s++) {
            float sum = 0.f;
#pragma omp simd reduction(+ : sum)
            for (long i = s * STRETCH; i < smaller((s + 1) * STRETCH, count); i++)
                sum += gradients[i] * gradients[i];
            parts[part] += sum;
        }
    for (int part = 0; part < PARTS; part++) total += parts[part];
    scalars[GRADIENT_SCALE] = bounded(limit / (sqrt(total) + 1e-6), 0.f, 1.f);
}

KERNEL void sgd_step(float *parameters, const float *gradients, float *velocity,
                     const float *scalars, short *halves, long count, float momentum, int nesterov,
                     float decay) {
    float rate = scalars[RATE], gradient_scale = scalars[GRADIENT_SCALE];
    FOR_STRETCHES(count) {
        FOR_EACH(i, count) {
            float gradient = gradient_scale * gradients[i] + decay * parameters[i];
            float moving = flushed(momentum * velocity[i] + gradient);
            velocity[i] = moving;
            parameters[i] -= rate * (nesterov ? gradient + momentum * moving : moving);
        }
        if (halves) {
            FOR_EACH(i, count) halves[i] = to_bfloat16(parameters[i]);
        }
    }
}

KERNEL void adam_step(float *parameters, const float *gradients, float *means, float *squares,
                      const float *scalars, short *halves, long count, float first_rate,
                      float second_rate, float epsilon, float decay, float decoupled_decay) {
    float step = scalars[RATE] / scalars[FIRST_CORRECTION];
    float unbias = 1.f / sqrtf(scalars[SECOND_CORRECTION]);
    float kept = 1.f - scalars[RATE] * decoupled_decay, gradient_scale = scalars[GRADIENT_SCALE];
    FOR_STRETCHES(count) {
        FOR_EACH(i, count) {
            float gradient = gradient_scale * gradients[i] + decay * parameters[i];
            float mean = flushed(means[i] + first_rate * (gradient - means[i]));
            float square = flushed(squares[i] + second_rate * (gradient * gradient - squares[i]));
            means[i] = mean;
            squares[i] = square;
            parameters[i] = kept * parameters[i] - step * mean / (sqrtf(square) * unbias + epsilon);
        }
        if (halves) {
            FOR_EACH(i, count) halves[i] = to_bfloat16(parameters[i]);
        }
    }
}
