// A bias per column and an activation, in one pass each way.
#include "common.h"

INLINE void forward(int activation, float *restrict y, const float *restrict bias, int rows,
                    int columns) {
    for (int r = 0; r < rows; r++, y += columns)
        for (int c = 0; c < columns; c++) y[c] = activate(activation, y[c] + bias[c]);
}

KERNEL void bias_forward(float *y, const float *bias, int rows, int columns, int activation) {
    WITH_ACTIVATION(activation, forward, y, bias, rows, columns)
}

INLINE void backward(int activation, float *restrict delta, const float *restrict y,
                     float *restrict bias_gradient, int rows, int columns) {
    memset(bias_gradient, 0, columns * sizeof(float));
    for (int r = 0; r < rows; r++, delta += columns, y += columns)
        for (int c = 0; c < columns; c++) {
            delta[c] *= slope(activation, y[c]);
            bias_gradient[c] += delta[c];
        }
}

KERNEL void bias_backward(float *delta, const float *y, float *bias_gradient, int rows,
                          int columns, int activation) {
    WITH_ACTIVATION(activation, backward, delta, y, bias_gradient, rows, columns)
}
