// Convolution is a cuBLAS product with a matrix that has each window's patch as a row.
#include "common.cuh"

// One thread per element of `patches`.
KERNEL void unfold(const float *x, float *patches, Window w) {
    long at = thread_index();
    Pixel place(at, w.kernel_height, w.kernel_width, w.channels);
    Pixel out(place.image, w.out_height, w.out_width, 1);
    if (out.image >= w.images) return;
    int y = out.y * w.stride_y - w.top + place.y, column = out.x * w.stride_x - w.left + place.x;
    bool inside = 0 <= y && y < w.height && 0 <= column && column < w.width;
    long pixel = (out.image * w.height + y) * w.width + column;
    patches[at] = inside ? x[pixel * w.channels + place.channel] : 0.f;
}

// One thread per input element, which gathers, so that no two threads add to one place.
KERNEL void fold(const float *patches, float *dx, Window w) {
    long at = thread_index();
    Pixel in(at, w.height, w.width, w.channels);
    if (in.image >= w.images) return;
    float sum = 0.f;
    for_windows_over(in, w, [&](long window, int place) {
        sum += patches[(window * w.kernel_height * w.kernel_width + place) * w.channels + in.channel];
    });
    dx[at] = sum;
}
