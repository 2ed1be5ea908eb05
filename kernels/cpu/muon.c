// Muon's element-wise work, on `count` matrices of `size` that begin at `starts` in the flat buffers.
#include "common.h"

KERNEL void muon_direction(const float *gradients, float *velocity, const float *scalars,
                           const long *starts, real *directions, int count, long size, float momentum) {
    float gradient_scale = scalars[GRADIENT_SCALE];
    for (int matrix = 0; matrix < count; matrix++, directions += size) {
        const float *gradient = gradients + starts[matrix];
        float *moving = velocity + starts[matrix], fresh = (1.f - momentum) * gradient_scale;
        enum { PARTS = 64 };
        double parts[PARTS], total = 0;
        PARALLEL_FOR(size)
        for (int part = 0; part < PARTS; part++) {
            float sum = 0.f;
#pragma omp simd reduction(+ : sum)
            for (long i = part * size / PARTS; i < (part + 1) * size / PARTS; i++) {
                moving[i] = flushed(momentum * moving[i] + fresh * gradient[i]);
                float ahead = momentum * moving[i] + fresh * gradient[i];
                sum += ahead * ahead;
            }
            parts[part] = sum;
        }
        for (int part = 0; part < PARTS; part++) total += parts[part];
        float inverse = 1.f / bounded(sqrt(total), LEAST_MUON_NORM, INFINITY);
        FOR_STRETCHES(size) FOR_EACH(i, size) {
            float direction = inverse * (momentum * moving[i] + fresh * gradient[i]);
            // A dead unit's would become denormal in the products.
            directions[i] = narrowed(fabsf(direction) < 1e-12f ? 0.f : direction);
        }
    }
}

KERNEL void matrix_quadratic(const real *x, real *squares, int count, int side, float constant,
                             float linear, float quadratic) {
    long size = (long)side * side;
    PARALLEL_FOR(count * size)
    for (long row = 0; row < (long)count * side; row++) {
        long first = row * side;
        int diagonal = row % side;
#pragma omp simd
        for (int c = 0; c < side; c++)
            squares[first + c] = narrowed(linear * widened(x[first + c]) + quadratic * widened(squares[first + c]) +
                                          (c == diagonal ? constant : 0.f));
    }
}

KERNEL void muon_update(float *parameters, const float *scalars, const long *starts,
                        const real *directions, short *halves, int count, long size, float gain,
                        float decay) {
    float kept = 1.f - scalars[RATE] * decay, step = scalars[RATE] * gain;
    for (int matrix = 0; matrix < count; matrix++, directions += size) {
        float *weights = parameters + starts[matrix];
        FOR_STRETCHES(size) {
            FOR_EACH(i, size) weights[i] = kept * weights[i] - step * widened(directions[i]);
            if (halves) {
                FOR_EACH(i, size) halves[starts[matrix] + i] = to_bfloat16(weights[i]);
            }
        }
    }
}
