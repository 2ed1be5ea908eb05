// Element-wise work on flat buffers, the elastic move among it.
#include "common.h"

KERNEL void elastic_move(float *moved, float *other, long count, float alpha) {
    FOR_STRETCHES(count) FOR_EACH(i, count) {
        other[i] = alpha * (other[i] - moved[i]);
        moved[i] += other[i];
    }
}

KERNEL void add(real *x, const real *amount, long count, float factor) {
    FOR_STRETCHES(count) FOR_EACH(i, count) x[i] = narrowed(widened(x[i]) + factor * widened(amount[i]));
}

KERNEL void narrow(const float *x, short *halves, long count) {
    FOR_STRETCHES(count) FOR_EACH(i, count) halves[i] = to_bfloat16(x[i]);
}

KERNEL void widen(const short *halves, float *x, long count) {
    FOR_STRETCHES(count) FOR_EACH(i, count) x[i] = from_bfloat16(halves[i]);
}

KERNEL void clamp(real *x, long count, float limit) {
    FOR_STRETCHES(count) FOR_EACH(i, count) x[i] = narrowed(bounded(widened(x[i]), -limit, limit));
}

KERNEL void dropout(const real *x, real *y, const int *key, long count, int salt, float rate) {
    unsigned salted = scrambled(*key ^ scrambled(salt));
    float gain = 1.f / (1.f - rate);
    FOR_STRETCHES(count) FOR_EACH(i, count)
        y[i] = narrowed(widened(x[i]) * (is_kept(salted, i, rate) ? gain : 0.f));
}

KERNEL void clear_padding(real *x, const int *lengths, int steps, int lanes, long step_size) {
    for (int lane = 0; lane < lanes; lane++)
        for (long t = lengths[lane]; t < steps; t++)
            memset(x + (t * lanes + lane) * step_size, 0, step_size * sizeof(real));
}

KERNEL void shorten(const int *lengths, int *shortened, int lanes, int added, int stride) {
    for (int lane = 0; lane < lanes; lane++)
        shortened[lane] = shortened_length(lengths[lane], added, stride);
}

KERNEL int all_finite(const float *x, long count) {
    int finite = 1;
    for (long i = 0; i < count; i++) finite &= fabsf(x[i]) < INFINITY;
    return finite;
}
