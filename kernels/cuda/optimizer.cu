// Optimiser steps over the flat parameter buffer. What changes from step to step is read from
// `scalars` in device memory, because a graph freezes a kernel's arguments. A step also writes the
// parameters' 16-bit copy to `halves`, unless it is null.
#include "common.cuh"

// Any number of blocks; each stores one partial sum.
KERNEL void square_sums(const float *gradients, float *sums, long count) {
    float sum = 0.f;
    for (long i = thread_index(); i < count; i += (long)gridDim.x * BLOCK)
        sum += gradients[i] * gradients[i];
    sum = warp_sum(sum_across_warps(sum));
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// One block.
KERNEL void clip_scale(const float *sums, float *scalars, int count, float limit) {
    float sum = 0.f;
    for (int i = threadIdx.x; i < count; i += BLOCK) sum += sums[i];
    sum = warp_sum(sum_across_warps(sum));
    if (threadIdx.x == 0) scalars[GRADIENT_SCALE] = bounded(limit / (sqrtf(sum) + 1e-6f), 0.f, 1.f);
}

// One thread per parameter.
KERNEL void sgd_step(float *parameters, const float *gradients, float *velocity,
                     const float *scalars, short *halves, long count, float momentum, int nesterov,
                     float decay) {
    long i = thread_index();
    if (i >= count) return;
    float gradient = scalars[GRADIENT_SCALE] * gradients[i] + decay * parameters[i];
    float moving = momentum * velocity[i] + gradient;
    velocity[i] = moving;
    parameters[i] -= scalars[RATE] * (nesterov ? gradient + momentum * moving : moving);
    if (halves) halves[i] = to_bfloat16(parameters[i]);
}

// One thread per parameter.
KERNEL void adam_step(float *parameters, const float *gradients, float *first, float *second,
                      const float *scalars, short *halves, long count, float first_rate,
                      float second_rate, float epsilon, float decay, float decoupled_decay) {
    long i = thread_index();
    if (i >= count) return;
    float gradient = scalars[GRADIENT_SCALE] * gradients[i] + decay * parameters[i];
    float mean = first[i] + first_rate * (gradient - first[i]);
    float square = second[i] + second_rate * (gradient * gradient - second[i]);
    first[i] = mean;
    second[i] = square;
    float deviation = sqrtf(square / scalars[SECOND_CORRECTION]) + epsilon;
    float direction = mean / scalars[FIRST_CORRECTION] / deviation;
    parameters[i] -= scalars[RATE] * (decoupled_decay * parameters[i] + direction);
    if (halves) halves[i] = to_bfloat16(parameters[i]);
}
