// Element-wise work on flat buffers, the elastic move among it. One thread per element.
#include "common.cuh"

KERNEL void elastic_move(float *moved, float *other, long count, float alpha) {
    long i = thread_index();
    if (i >= count) return;
    other[i] = alpha * (other[i] - moved[i]);
    moved[i] += other[i];
}

KERNEL void add(float *x, const float *amount, long count, float factor) {
    long i = thread_index();
    if (i < count) x[i] += factor * amount[i];
}

KERNEL void clamp(float *x, long count, float limit) {
    long i = thread_index();
    if (i < count) x[i] = bounded(x[i], -limit, limit);
}

KERNEL void dropout(const float *x, float *y, const int *key, long count, int salt, float rate) {
    long i = thread_index();
    unsigned salted = scrambled(*key ^ scrambled(salt));
    if (i < count) y[i] = x[i] * (is_kept(salted, i, rate) ? 1.f / (1.f - rate) : 0.f);
}

KERNEL void clear_padding(float *x, const int *lengths, int steps, int lanes, long step_size) {
    long i = thread_index(), row = i / step_size;
    if (row < (long)steps * lanes && !is_real(row, lengths, lanes, 1)) x[i] = 0.f;
}

KERNEL void shorten(const int *lengths, int *shortened, int lanes, int added, int stride) {
    int lane = thread_index();
    if (lane < lanes) shortened[lane] = shortened_length(lengths[lane], added, stride);
}
