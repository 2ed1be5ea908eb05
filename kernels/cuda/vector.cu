// Element-wise work on flat buffers, the elastic move among it. One thread per element.
#include "common.cuh"

#ifndef BFLOAT16
KERNEL void elastic_move(float *moved, float *other, long count, float alpha) {
    long i = thread_index();
    if (i >= count) return;
    other[i] = alpha * (other[i] - moved[i]);
    moved[i] += other[i];
}

KERNEL void narrow(const float *x, short *halves, long count) {
    long i = thread_index();
    if (i < count) halves[i] = to_bfloat16(x[i]);
}

KERNEL void widen(const short *halves, float *x, long count) {
    long i = thread_index();
    if (i < count) x[i] = from_bfloat16(halves[i]);
}
#endif

KERNEL void add(real *x, const real *amount, long count, float factor) {
    long i = thread_index();
    if (i < count) x[i] = x[i] + factor * amount[i];
}

KERNEL void clamp(real *x, long count, float limit) {
    long i = thread_index();
    if (i < count) x[i] = bounded(x[i], -limit, limit);
}

KERNEL void dropout(const real *x, real *y, const int *key, long count, int salt, float rate) {
    long i = thread_index();
    unsigned salted = scrambled(*key ^ scrambled(salt));
    if (i < count) y[i] = x[i] * (is_kept(salted, i, rate) ? 1.f / (1.f - rate) : 0.f);
}

KERNEL void clear_padding(real *x, const int *lengths, int steps, int lanes, long step_size) {
    long i = thread_index(), row = i / step_size;
    if (row < (long)steps * lanes && !is_real(row, lengths, lanes, 1)) x[i] = 0.f;
}

KERNEL void shorten(const int *lengths, int *shortened, int lanes, int added, int stride) {
    int lane = thread_index();
    if (lane < lanes) shortened[lane] = shortened_length(lengths[lane], added, stride);
}
