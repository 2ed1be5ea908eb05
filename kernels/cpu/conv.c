// Convolution as products with a matrix that has each window's patch as a row. That matrix is
// many times the input's size, so it is built `tile` rows at a time, which stay in the cache.
#include "common.h"

enum { UNFOLD, FOLD };

// Copies the patches of `rows` windows out of the image, or adds them back into it.
INLINE void move_patches(int way, float *restrict image, float *restrict patches, Window w,
                         long first, int rows) {
    int line = w.kernel_width * w.channels;
    int x = first % w.out_width, y = first / w.out_width % w.out_height;
    long index = first / w.out_width / w.out_height;
    for (int r = 0; r < rows; r++) {
        // In each line of the window, floats `begin` to `end` lie inside the image.
        int left = x * w.stride_x - w.left;
        int begin = left < 0 ? -left * w.channels : 0;
        int end = smaller(line, (w.width - left) * w.channels);
        for (int ky = 0; ky < w.kernel_height; ky++, patches += line) {
            int row = y * w.stride_y - w.top + ky, inside = 0 <= row && row < w.height;
            long at = ((index * w.height + row) * w.width + left) * w.channels;
            if (way == UNFOLD && (!inside || end - begin < line))
                memset(patches, 0, line * sizeof(float));
            if (!inside || end <= begin) continue;
            if (way == UNFOLD)
                memcpy(patches + begin, image + at + begin, (end - begin) * sizeof(float));
            else
                for (int i = begin; i < end; i++) image[at + i] += patches[i];
        }
        if (++x == w.out_width) x = 0, y++;
        if (y == w.out_height) y = 0, index++;
    }
}

KERNEL void conv_forward(float *x, const float *weight, float *y, float *patches, Window w,
                         int filters, int tile) {
    long windows = (long)w.images * w.out_height * w.out_width;
    int patch = w.kernel_height * w.kernel_width * w.channels;
    for (long first = 0; first < windows; first += tile) {
        int rows = first + tile < windows ? tile : windows - first;
        move_patches(UNFOLD, x, patches, w, first, rows);
        multiply(patches, PLAIN, weight, TRANSPOSED, y + first * filters, rows, filters, patch, 0.f);
    }
}

KERNEL void conv_backward(float *x, const float *weight, const float *dy, float *weight_gradient,
                          float *dx, float *patches, Window w, int filters, int tile) {
    long windows = (long)w.images * w.out_height * w.out_width;
    int patch = w.kernel_height * w.kernel_width * w.channels;
    if (dx) memset(dx, 0, sizeof(float) * w.images * w.height * w.width * w.channels);
    for (long first = 0; first < windows; first += tile, dy += (long)tile * filters) {
        int rows = first + tile < windows ? tile : windows - first;
        move_patches(UNFOLD, x, patches, w, first, rows);
        multiply(dy, TRANSPOSED, patches, PLAIN, weight_gradient, filters, patch, rows, first > 0);
        if (!dx) continue;
        multiply(dy, PLAIN, weight, PLAIN, patches, rows, patch, filters, 0.f);
        move_patches(FOLD, dx, patches, w, first, rows);
    }
}
