// Element-wise work on flat buffers, the elastic move among it.
#include "common.h"

KERNEL void elastic_move(float *moved, float *other, long count, float alpha) {
#pragma omp simd
    for (long i = 0; i < count; i++) {
        other[i] = alpha * (other[i] - moved[i]);
        moved[i] += other[i];
    }
}

KERNEL void add(float *x, const float *amount, long count, float factor) {
#pragma omp simd
    for (long i = 0; i < count; i++) x[i] += factor * amount[i];
}

KERNEL void narrow(const float *x, short *halves, long count) {
    for (long i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        bits += 0x7fff + (bits >> 16 & 1);              // to the nearest, and ties to even
        halves[i] = x[i] == x[i] ? bits >> 16 : 0x7fc0;  // the carry could make a number of a NaN
    }
}

KERNEL void widen(const short *halves, float *x, long count) {
    for (long i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)halves[i] << 16;
        memcpy(x + i, &bits, sizeof bits);
    }
}

KERNEL void clamp(float *x, long count, float limit) {
    for (long i = 0; i < count; i++) x[i] = bounded(x[i], -limit, limit);
}

KERNEL void dropout(const float *x, float *y, const int *key, long count, int salt, float rate) {
    unsigned salted = scrambled(*key ^ scrambled(salt));
    float gain = 1.f / (1.f - rate);
#pragma omp simd
    for (long i = 0; i < count; i++) y[i] = x[i] * (is_kept(salted, i, rate) ? gain : 0.f);
}

KERNEL void clear_padding(float *x, const int *lengths, int steps, int lanes, long step_size) {
    for (int lane = 0; lane < lanes; lane++)
        for (long t = lengths[lane]; t < steps; t++)
            memset(x + (t * lanes + lane) * step_size, 0, step_size * sizeof(float));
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
