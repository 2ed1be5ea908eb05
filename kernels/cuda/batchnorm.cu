// Batch normalisation of each column, fused with the activation. Each way is three launches:
// partial sums, a result per column, and a pass over the elements.
#include "common.cuh"

// A ColumnWalk. Sums are taken about the first row, so a large mean does not cancel the variance.
KERNEL void batchnorm_moment_sums(const float *x, float *sums, float *square_sums, int rows,
                                  int columns, int slices) {
    ColumnWalk walk(slices);
    float sum = 0.f, squares = 0.f;
    if (walk.column < columns)
        for (long r = walk.first_row; r < rows; r += walk.row_step) {
            float offset = x[r * columns + walk.column] - x[walk.column];
            sum += offset;
            squares += offset * offset;
        }
    walk.store(sum, sums, columns);
    walk.store(squares, square_sums, columns);
}

// One thread per column.
KERNEL void batchnorm_statistics(const float *x, const float *sums, const float *square_sums,
                                 float *running_mean, float *running_variance, float *mean,
                                 float *inverse_deviation, int rows, int columns, int slices,
                                 int training, float momentum, float epsilon) {
    int c = thread_index();
    if (c >= columns) return;
    float centre = running_mean[c], variance = running_variance[c];
    if (training) {
        double offset = column_total(sums, c, columns, slices) / rows;
        double spread = column_total(square_sums, c, columns, slices) / rows - offset * offset;
        centre = x[c] + offset;
        variance = spread < 0 ? 0 : spread;
        if (rows > 1) {
            float unbiased = variance * rows / (rows - 1);
            running_mean[c] += momentum * (centre - running_mean[c]);
            running_variance[c] += momentum * (unbiased - running_variance[c]);
        }
    }
    mean[c] = centre;
    inverse_deviation[c] = 1.f / sqrtf(variance + epsilon);
}

// One thread per element.
KERNEL void batchnorm_normalise(const float *x, float *y, const float *scale, const float *shift,
                                const float *mean, const float *inverse_deviation, int rows,
                                int columns, int activation) {
    long at = thread_index();
    if (at >= (long)rows * columns) return;
    int c = at % columns;
    y[at] = activate(activation, (x[at] - mean[c]) * (scale[c] * inverse_deviation[c]) + shift[c]);
}

// A ColumnWalk that takes delta back through the activation, and sums it alone and times the
// centred input.
KERNEL void batchnorm_delta_sums(float *delta, const float *x, const float *y, const float *mean,
                                 float *sums, float *product_sums, int rows, int columns,
                                 int slices, int activation) {
    ColumnWalk walk(slices);
    float sum = 0.f, products = 0.f;
    if (walk.column < columns)
        for (long r = walk.first_row; r < rows; r += walk.row_step) {
            long at = r * columns + walk.column;
            float through = delta[at] * slope(activation, y[at]);
            delta[at] = through;
            sum += through;
            products += through * (x[at] - mean[walk.column]);
        }
    walk.store(sum, sums, columns);
    walk.store(products, product_sums, columns);
}

// One thread per column.
KERNEL void batchnorm_gradients(const float *sums, const float *product_sums,
                                const float *inverse_deviation, float *scale_gradient,
                                float *shift_gradient, int columns, int slices) {
    int c = thread_index();
    if (c >= columns) return;
    shift_gradient[c] = column_total(sums, c, columns, slices);
    scale_gradient[c] = column_total(product_sums, c, columns, slices) * inverse_deviation[c];
}

// One thread per element.
KERNEL void batchnorm_input_delta(float *delta, const float *x, const float *scale,
                                  const float *mean, const float *inverse_deviation,
                                  const float *scale_gradient, const float *shift_gradient,
                                  int rows, int columns) {
    long at = thread_index();
    if (at >= (long)rows * columns) return;
    int c = at % columns;
    float normalised = (x[at] - mean[c]) * inverse_deviation[c];
    float explained = (shift_gradient[c] + normalised * scale_gradient[c]) / rows;
    delta[at] = scale[c] * inverse_deviation[c] * (delta[at] - explained);
}
