// Pooling, with no padding. `choices` records where each maximum was; without it, windows are
// averaged.
#include "common.h"

// Where in the input a window's top left pixel starts.
INLINE long corner_of(long window, Window w) {
    long x = window % w.out_width, y = window / w.out_width % w.out_height;
    long image = window / w.out_width / w.out_height;
    return ((image * w.height + y * w.stride_y) * w.width + x * w.stride_x) * w.channels;
}

KERNEL void pool_forward(const float *x, float *y, int *choices, Window w) {
    float share = 1.f / (w.kernel_height * w.kernel_width);
    for (long window = 0; window < (long)w.images * w.out_height * w.out_width; window++) {
        const float *corner = x + corner_of(window, w);
        float *out = y + window * w.channels;
        for (int c = 0; c < w.channels; c++) out[c] = choices ? -INFINITY : 0.f;
        for (int ky = 0, place = 0; ky < w.kernel_height; ky++)
            for (int kx = 0; kx < w.kernel_width; kx++, place++) {
                const float *in = corner + ((long)ky * w.width + kx) * w.channels;
                if (!choices) {
                    for (int c = 0; c < w.channels; c++) out[c] += share * in[c];
                    continue;
                }
                int *choice = choices + window * w.channels;
#pragma omp simd
                for (int c = 0; c < w.channels; c++) {
                    int wins = (place == 0) | (in[c] > out[c]) | (in[c] != in[c]);
                    out[c] = wins ? in[c] : out[c];
                    choice[c] = wins ? place : choice[c];
                }
            }
    }
}

KERNEL void pool_backward(const float *dy, float *dx, const int *choices, Window w) {
    float share = 1.f / (w.kernel_height * w.kernel_width);
    memset(dx, 0, sizeof(float) * w.images * w.height * w.width * w.channels);
    for (long window = 0; window < (long)w.images * w.out_height * w.out_width; window++) {
        float *corner = dx + corner_of(window, w);
        const float *out = dy + window * w.channels;
        for (int ky = 0, place = 0; ky < w.kernel_height; ky++)
            for (int kx = 0; kx < w.kernel_width; kx++, place++) {
                float *in = corner + ((long)ky * w.width + kx) * w.channels;
                if (!choices) {
                    for (int c = 0; c < w.channels; c++) in[c] += share * out[c];
                    continue;
                }
                const int *choice = choices + window * w.channels;
#pragma omp simd
                for (int c = 0; c < w.channels; c++) in[c] += out[c] * (choice[c] == place);
            }
    }
}
