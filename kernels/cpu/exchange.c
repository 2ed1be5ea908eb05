// What the host does with pushes: 8-bit and 4-bit codes, and the step of the centre's optimiser.
//
// A block of numbers has one scale. In 4 bits, a byte holds a number of each half of its block.
// Counts are even.
#include "common.h"

enum { CODED_BLOCK = 256 };  // as in hpcdl/backends/reference/exchanges.py

INLINE float nearest(float x) { return x + 12582912.f - 12582912.f; }  // see vector_exp

INLINE void quantize_block(float *restrict x, float *restrict reference, float *scale,
                           signed char *restrict codes, int count, int bits, float alpha, int both) {
    _Alignas(64) float wanted[CODED_BLOCK];
    int top = 0;  // the bits of a float's magnitude sort as it does, with NaN last
    for (int i = 0; i < count; i++) {
        wanted[i] = alpha * (reference ? x[i] - reference[i] : x[i]);
        int magnitude = (FloatBits){.value = wanted[i]}.bits & 0x7fffffff;
        top = magnitude > top ? magnitude : top;
    }
    float unit = *scale = flushed((FloatBits){.bits = top}.value / ((1 << (bits - 1)) - 1));
    float inverse = unit > 0.f ? 1.f / unit : 0.f;
    for (int i = 0; i < count; i++) {
        wanted[i] = nearest(wanted[i] * inverse);
        if (reference) reference[i] += unit * wanted[i];
        if (both) x[i] -= unit * wanted[i];
    }
    if (bits == 8)
        for (int i = 0; i < count; i++) codes[i] = (int)wanted[i];
    else
        for (int i = 0; i < count / 2; i++) codes[i] = (int)(16.f * wanted[i] + wanted[count / 2 + i] + 8.f);
}

KERNEL void quantize(float *x, float *reference, float *scales, char *codes, long count, int bits,
                     float alpha, int both) {
    PARALLEL_FOR(count)
    for (long at = 0; at < count; at += CODED_BLOCK)
        quantize_block(x + at, reference ? reference + at : 0, scales + at / CODED_BLOCK,
                       (signed char *)codes + at * bits / 8, smaller(CODED_BLOCK, count - at), bits, alpha, both);
}

// `base` may be `out`, or null.
KERNEL void dequantize(const float *scales, const char *codes, const float *base, float *out,
                       long count, int bits) {
    static const float zeros[CODED_BLOCK];
    PARALLEL_FOR(count)
    for (long at = 0; at < count; at += CODED_BLOCK) {
        const signed char *own = (const signed char *)codes + at * bits / 8;
        const float *from = base ? base + at : zeros;
        float unit = scales[at / CODED_BLOCK], *to = out + at;
        int size = smaller(CODED_BLOCK, count - at), half = size / 2;
        if (bits == 8) {
#pragma omp simd
            for (int i = 0; i < size; i++) to[i] = from[i] + unit * own[i];
        } else {
#pragma omp simd
            for (int i = 0; i < half; i++) {
                to[i] = from[i] + unit * (own[i] >> 4);
                to[half + i] = from[half + i] + unit * ((own[i] & 15) - 8);
            }
        }
    }
}

KERNEL void outer_step(float *centre, float *velocity, float *base, float *pushed, long count,
                       float rate, float velocity_rate, float fresh, float stale, float kept) {
    FOR_STRETCHES(count) FOR_EACH(i, count) {
        float change = pushed[i] - base[i], step = change - stale * (centre[i] - base[i]);
        float moving = 0.f;
        if (velocity) moving = velocity[i] = flushed(velocity[i] + fresh * (step - velocity[i]));
        centre[i] += rate * step + velocity_rate * moving;
        base[i] = centre[i] + kept * change;
        pushed[i] -= base[i];
    }
}
