// Pooling, with no padding. `choices` records where each maximum was; without it, windows are
// averaged.
#include "common.cuh"

// One thread per output element.
KERNEL void pool_forward(const real *x, real *y, int *choices, Window w) {
    long at = thread_index();
    Pixel out(at, w.out_height, w.out_width, w.channels);
    if (out.image >= w.images) return;
    long corner = (out.image * w.height + out.y * w.stride_y) * w.width + out.x * w.stride_x;
    int places = w.kernel_height * w.kernel_width, choice = 0;
    float sum = 0.f, best = -INFINITY;
    for (int place = 0; place < places; place++) {
        long pixel = corner + place / w.kernel_width * w.width + place % w.kernel_width;
        float value = x[pixel * w.channels + out.channel];
        sum += value;
        if (value > best || value != value) best = value, choice = place;
    }
    y[at] = choices ? best : sum / places;
    if (choices) choices[at] = choice;
}

// One thread per input element.
KERNEL void pool_backward(const real *dy, real *dx, const int *choices, Window w) {
    long at = thread_index();
    Pixel in(at, w.height, w.width, w.channels);
    if (in.image >= w.images) return;
    float sum = 0.f;
    for_windows_over(in, w, [&](long window, int place) {
        long out = window * w.channels + in.channel;
        if (!choices || choices[out] == place) sum += dy[out];
    });
    dx[at] = choices ? sum : sum / (w.kernel_height * w.kernel_width);
}
