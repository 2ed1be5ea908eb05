// What the host does with pushes: 8-bit and 4-bit codes, and the step of the centre's optimiser.
//
// A block of numbers has one scale. In 4 bits, a byte holds a number of each half of its block.
// Counts are even.
#include "common.h"

enum { CODED_BLOCK = 256 };  // as in hpcdl/native/backends/reference/exchanges.py
#define FOR_BLOCKS(at, count) PARALLEL_FOR(count) for (long at = 0; at < count; at += CODED_BLOCK)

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
    FOR_BLOCKS(at, count)
        quantize_block(x + at, reference ? reference + at : 0, scales + at / CODED_BLOCK,
                       (signed char *)codes + at * bits / 8, smaller(CODED_BLOCK, count - at), bits, alpha, both);
}

INLINE void dequantize_block(float unit, const signed char *codes, const float *from, float *to,
                             int count, int bits) {
    int half = count / 2;
    if (bits == 8) {
#pragma omp simd
        for (int i = 0; i < count; i++) to[i] = from[i] + unit * codes[i];
    } else {
#pragma omp simd
        for (int i = 0; i < half; i++) {
            to[i] = from[i] + unit * (codes[i] >> 4);
            to[half + i] = from[half + i] + unit * ((codes[i] & 15) - 8);
        }
    }
}

// `base` may be `out`, or null.
KERNEL void dequantize(const float *scales, const char *codes, const float *base, float *out,
                       long count, int bits) {
    static const float zeros[CODED_BLOCK];
    FOR_BLOCKS(at, count)
        dequantize_block(scales[at / CODED_BLOCK], (const signed char *)codes + at * bits / 8,
                         base ? base + at : zeros, out + at, smaller(CODED_BLOCK, count - at), bits);
}

typedef struct {
    float rate, velocity_rate, fresh, stale, kept;
} OuterStep;

INLINE void outer_block(float *restrict centre, float *restrict velocity, float *restrict base,
                        float *restrict pushed, int count, OuterStep how) {
    for (int i = 0; i < count; i++) {
        float change = pushed[i] - base[i], step = change - how.stale * (centre[i] - base[i]);
        float moving = 0.f;
        if (velocity) moving = velocity[i] = flushed(velocity[i] + how.fresh * (step - velocity[i]));
        centre[i] += how.rate * step + how.velocity_rate * moving;
        base[i] = centre[i] + how.kept * change;
        pushed[i] -= base[i];
    }
}

KERNEL void outer_step(float *centre, float *velocity, float *base, float *pushed, long count,
                       float rate, float velocity_rate, float fresh, float stale, float kept) {
    FOR_BLOCKS(at, count)
        outer_block(centre + at, velocity ? velocity + at : 0, base + at, pushed + at,
                    smaller(CODED_BLOCK, count - at), (OuterStep){rate, velocity_rate, fresh, stale, kept});
}

// The two below answer a whole push in one pass over memory.

KERNEL void coded_elastic_move(float *centre, float *base, float *scales, char *codes, long count,
                               int bits, float alpha) {
    FOR_BLOCKS(at, count) {
        signed char *own = (signed char *)codes + at * bits / 8;
        int size = smaller(CODED_BLOCK, count - at);
        dequantize_block(scales[at / CODED_BLOCK], own, base + at, base + at, size, bits);
        quantize_block(base + at, centre + at, scales + at / CODED_BLOCK, own, size, bits, alpha, 1);
    }
}

KERNEL void coded_outer_step(float *centre, float *velocity, float *base, float *scales, char *codes,
                             long count, int bits, float rate, float velocity_rate, float fresh,
                             float stale, float kept) {
    FOR_BLOCKS(at, count) {
        _Alignas(64) float pushed[CODED_BLOCK];
        signed char *own = (signed char *)codes + at * bits / 8;
        int size = smaller(CODED_BLOCK, count - at);
        dequantize_block(scales[at / CODED_BLOCK], own, base + at, pushed, size, bits);
        outer_block(centre + at, velocity ? velocity + at : 0, base + at, pushed, size,
                    (OuterStep){rate, velocity_rate, fresh, stale, kept});
        quantize_block(pushed, 0, scales + at / CODED_BLOCK, own, size, bits, 1.f, 1);
        for (int i = 0; i < size; i++) base[at + i] += pushed[i];
    }
}
