// The plain convolution is a product with a matrix that has each window's patch as a row.
// The tuned one is cuDNN's, which wants its arrays padded.
#include "common.cuh"

// One thread per element of `patches`.
KERNEL void unfold(const real *x, real *patches, Window w) {
    long at = thread_index();
    Pixel place(at, w.kernel_height, w.kernel_width, w.channels);
    Pixel out(place.image, w.out_height, w.out_width, 1);
    if (out.image >= w.images) return;
    int y = out.y * w.stride_y - w.top + place.y, column = out.x * w.stride_x - w.left + place.x;
    bool inside = 0 <= y && y < w.height && 0 <= column && column < w.width;
    long pixel = (out.image * w.height + y) * w.width + column;
    patches[at] = inside ? x[pixel * w.channels + place.channel] : real(0.f);
}

// One thread per input element, which gathers, so that no two threads add to one place.
KERNEL void fold(const real *patches, real *dx, Window w) {
    long at = thread_index();
    Pixel in(at, w.height, w.width, w.channels);
    if (in.image >= w.images) return;
    float sum = 0.f;
    for_windows_over(in, w, [&](long window, int place) {
        sum += patches[(window * w.kernel_height * w.kernel_width + place) * w.channels + in.channel];
    });
    dx[at] = sum;
}

// Pads with zeros, or crops, at the far end of each axis. One thread per element of `target`.
KERNEL void repad(const real *source, real *target, int images, int height, int width, int channels,
                  int new_height, int new_width, int new_channels) {
    long at = thread_index();
    Pixel p(at, new_height, new_width, new_channels);
    if (p.image >= images) return;
    bool inside = p.y < height && p.x < width && p.channel < channels;
    target[at] = inside ? source[((p.image * height + p.y) * width + p.x) * channels + p.channel] : real(0.f);
}
