// A bias per column and an activation.
#include "common.cuh"

// One thread per element.
KERNEL void bias_forward(real *y, const float *bias, int rows, int columns, int activation) {
    long at = thread_index();
    if (at < (long)rows * columns) y[at] = activate(activation, y[at] + bias[at % columns]);
}

// A ColumnWalk that takes delta back through the activation and sums it.
KERNEL void bias_delta_sums(real *delta, const real *y, float *sums, int rows, int columns,
                            int slices, int activation) {
    ColumnWalk walk(slices);
    float sum = 0.f;
    if (walk.column < columns)
        for (long r = walk.first_row; r < rows; r += walk.row_step) {
            long at = r * columns + walk.column;
            delta[at] = delta[at] * slope(activation, y[at]);
            sum += delta[at];
        }
    walk.store(sum, sums, columns);
}

// One thread per column.
KERNEL void bias_gradients(const float *sums, float *bias_gradient, int columns, int slices) {
    int c = thread_index();
    if (c < columns) bias_gradient[c] = column_total(sums, c, columns, slices);
}
