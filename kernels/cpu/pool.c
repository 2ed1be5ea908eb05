// Pooling, with no padding. `choices` records where each maximum was; without it, windows are
// averaged.
#include "common.h"

KERNEL void pool_forward(const real *x, real *y, int *choices, Window w) {
    float share = 1.f / (w.kernel_height * w.kernel_width);
    PARALLEL_FOR((long)w.images * w.height * w.width * w.channels)
    for (int window = 0; window < w.images * w.out_height * w.out_width; window++) {
        int line = window / w.out_width, image = line / w.out_height;
        long top = (long)image * w.height + line % w.out_height * w.stride_y;
        const real *corner = x + (top * w.width + window % w.out_width * w.stride_x) * w.channels;
        for (int c = 0, n = w.channels; n > 0; c += LANES, n -= LANES) {
            Floats best = all(-INFINITY), sum = {0};
            Ints choice = {0};
            for (long ky = 0, place = 0; ky < w.kernel_height; ky++)
                for (int kx = 0; kx < w.kernel_width; kx++, place++) {
                    Floats value = load(corner + (ky * w.width + kx) * w.channels + c, n);
                    keep_larger(&best, &choice, value, place);
                    sum += value;
                }
            long out = (long)window * w.channels + c;
            store(y + out, choices ? best : sum * share, n);
            if (choices) store_floats(choices + out, (Floats)choice, n);
        }
    }
}

INLINE int first_window_over(int place, int kernel, int stride) {
    return place < kernel ? 0 : (place - kernel) / stride + 1;
}

// Each input gathers from the windows over it, so that no two threads add to one place.
KERNEL void pool_backward(const real *dy, real *dx, const int *choices, Window w) {
    float share = choices ? 1.f : 1.f / (w.kernel_height * w.kernel_width);
    PARALLEL_FOR((long)w.images * w.height * w.width * w.channels)
    for (int line = 0; line < w.images * w.height; line++) {
        int y = line % w.height, top = first_window_over(y, w.kernel_height, w.stride_y);
        int bottom = smaller(y / w.stride_y + 1, w.out_height);
        long image = line / w.height;
        for (int x = 0; x < w.width; x++) {
            int left = first_window_over(x, w.kernel_width, w.stride_x);
            int right = smaller(x / w.stride_x + 1, w.out_width);
            for (int c = 0, n = w.channels; n > 0; c += LANES, n -= LANES) {
                Floats sum = {0};
                for (int out_y = top; out_y < bottom; out_y++)
                    for (int out_x = left; out_x < right; out_x++) {
                        long out = ((image * w.out_height + out_y) * w.out_width + out_x) * w.channels + c;
                        int place = (y - out_y * w.stride_y) * w.kernel_width + x - out_x * w.stride_x;
                        Ints counts = choices ? (Ints)load_floats(choices + out, n) == place : ~(Ints){0};
                        sum += choose(counts, load(dy + out, n), all(0.f));
                    }
                store(dx + ((long)line * w.width + x) * w.channels + c, sum * share, n);
            }
        }
    }
}
