// Muon's element-wise work, on `count` matrices of `size` that begin at `starts` in the flat buffers.
#include "common.cuh"

INLINE float towards(float velocity, float gradient, const float *scalars, float momentum) {
    return momentum * velocity + (1.f - momentum) * scalars[GRADIENT_SCALE] * gradient;
}

// `parts` blocks for each matrix; each stores one partial sum.
KERNEL void muon_velocity(const float *gradients, float *velocity, const float *scalars,
                          const long *starts, float *sums, int parts, long size, float momentum) {
    long start = starts[blockIdx.x / parts];
    float sum = 0.f;
    for (long i = blockIdx.x % parts * BLOCK + threadIdx.x; i < size; i += parts * BLOCK) {
        velocity[start + i] = towards(velocity[start + i], gradients[start + i], scalars, momentum);
        float ahead = towards(velocity[start + i], gradients[start + i], scalars, momentum);
        sum += ahead * ahead;
    }
    sum = warp_sum(sum_across_warps(sum));
    if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// The same blocks.
KERNEL void muon_direction(const float *gradients, const float *velocity, const float *scalars,
                           const long *starts, const float *sums, real *directions, int parts,
                           long size, float momentum) {
    long matrix = blockIdx.x / parts, start = starts[matrix];
    float sum = 0.f;
    for (int part = lane_index(); part < parts; part += WARP) sum += sums[matrix * parts + part];
    float inverse = 1.f / bounded(sqrtf(warp_sum(sum)), LEAST_MUON_NORM, INFINITY);
    for (long i = blockIdx.x % parts * BLOCK + threadIdx.x; i < size; i += parts * BLOCK)
        directions[matrix * size + i] = inverse * towards(velocity[start + i], gradients[start + i], scalars, momentum);
}

// One thread per element.
KERNEL void matrix_quadratic(const real *x, real *squares, int count, int side, float constant,
                             float linear, float quadratic) {
    long at = thread_index(), row = at / side;
    if (row >= (long)count * side) return;
    squares[at] = linear * x[at] + quadratic * squares[at] + (at % side == row % side ? constant : 0.f);
}

// One thread per element.
KERNEL void muon_update(float *parameters, const float *scalars, const long *starts,
                        const real *directions, short *halves, int count, long size, float gain,
                        float decay) {
    long at = thread_index();
    if (at >= count * size) return;
    long i = starts[at / size] + at % size;
    parameters[i] -= scalars[RATE] * (decay * parameters[i] + gain * directions[at]);
    if (halves) halves[i] = to_bfloat16(parameters[i]);
}
