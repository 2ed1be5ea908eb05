// A bias per column and an activation, in one pass each way.
#include "columns.h"

// Calls an INLINE function with the activation as a constant, which takes the switch out of its
// loops.
#define WITH_ACTIVATION(activation, function, ...)             \
    switch (activation) {                                      \
        case RELU: function(RELU, __VA_ARGS__); break;         \
        case LEAKY: function(LEAKY, __VA_ARGS__); break;       \
        case TANH: function(TANH, __VA_ARGS__); break;         \
        case LOGISTIC: function(LOGISTIC, __VA_ARGS__); break; \
        default: function(LINEAR, __VA_ARGS__);                \
    }

INLINE void forward(int activation, real *row, const float *bias, int columns) {
    for (int c = 0, n = columns; n > 0; c += LANES, n -= LANES)
        store(row + c, activated(activation, load(row + c, n) + load_floats(bias + c, n)), n);
}

KERNEL void bias_forward(real *y, const float *bias, int rows, int columns, int activation) {
    PARALLEL_FOR((long)rows * columns)
    for (long r = 0; r < rows; r++) WITH_ACTIVATION(activation, forward, y + r * columns, bias, columns)
}

INLINE void backward(int activation, real *delta, const real *y, double *sums, long first, long end,
                     int columns) {
    for (; first < end; first += GROUP)
        for (int c = 0, n = columns; n > 0; c += LANES, n -= LANES) {
            Floats sum = {0};
            for (long r = first, at = r * columns + c; r < smaller(first + GROUP, end); r++, at += columns) {
                Floats through = rounded(load(delta + at, n) * slopes(activation, load(y + at, n)));
                if (activation != LINEAR) store(delta + at, through, n);
                sum += through;
            }
            add_lanes(sums + c, sum);
        }
}

KERNEL void bias_backward(real *delta, const real *y, float *bias_gradient, double *sums, int rows,
                          int columns, int activation) {
    PARALLEL_FOR((long)rows * columns)
    for (int slice = 0; slice < slice_count(rows); slice++) {
        clear_slice(sums, slice, columns);
        WITH_ACTIVATION(activation, backward, delta, y, slice_sums(sums, slice, 0, columns),
                        slice_start(slice, rows), slice_start(slice + 1, rows), columns)
    }
    add_slices(sums, slice_count(rows), columns);
    for (int c = 0; c < columns; c++) bias_gradient[c] = sums[c];
}
