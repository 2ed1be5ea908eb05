// Element-wise work on flat buffers, the elastic move among it. One thread per element.
#include "common.cuh"

KERNEL void elastic_move(float *moved, float *other, long count, float alpha) {
    long i = thread_index();
    if (i >= count) return;
    other[i] = alpha * (other[i] - moved[i]);
    moved[i] += other[i];
}

KERNEL void subtract(float *x, const float *amount, long count) {
    long i = thread_index();
    if (i < count) x[i] -= amount[i];
}

KERNEL void clamp(float *x, long count, float limit) {
    long i = thread_index();
    if (i < count) x[i] = bounded(x[i], -limit, limit);
}
