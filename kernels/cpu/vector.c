// Element-wise work on flat buffers, the elastic move among it.
#include "common.h"

KERNEL void elastic_move(float *moved, float *other, long count, float alpha) {
#pragma omp simd
    for (long i = 0; i < count; i++) {
        other[i] = alpha * (other[i] - moved[i]);
        moved[i] += other[i];
    }
}

KERNEL void subtract(float *x, const float *amount, long count) {
#pragma omp simd
    for (long i = 0; i < count; i++) x[i] -= amount[i];
}

KERNEL void clamp(float *x, long count, float limit) {
    for (long i = 0; i < count; i++) x[i] = bounded(x[i], -limit, limit);
}

KERNEL int all_finite(const float *x, long count) {
    int finite = 1;
    for (long i = 0; i < count; i++) finite &= fabsf(x[i]) < INFINITY;
    return finite;
}
