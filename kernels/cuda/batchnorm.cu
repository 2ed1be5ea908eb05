// Batch normalisation of each column, and the activation, in plain form. Each way is three launches:
// partial sums, a result per column, and a pass over the elements. Rows of padding are never
// read, and come out as 0.
#include "common.cuh"

// A ColumnWalk. Sums are taken about a row of the data, so a large mean does not cancel the
// variance.
KERNEL void batchnorm_moment_sums(const real *x, float *sums, float *square_sums,
                                  const int *lengths, int lanes, int repeat, int rows, int columns,
                                  int slices) {
    ColumnWalk walk(slices);
    const real *origin = x + first_real_row(lengths, lanes, repeat) * columns;
    float sum = 0.f, squares = 0.f;
    for (long r = walk.first_row; r < rows && walk.column < columns; r += walk.row_step) {
        if (!is_real(r, lengths, lanes, repeat)) continue;
        float offset = x[r * columns + walk.column] - origin[walk.column];
        sum += offset;
        squares += offset * offset;
    }
    walk.store(sum, sums, columns);
    walk.store(squares, square_sums, columns);
}

// One thread per column.
KERNEL void batchnorm_statistics(const real *x, const float *sums, const float *square_sums,
                                 float *running_mean, float *running_variance, float *mean,
                                 float *inverse_deviation, const int *lengths, int lanes,
                                 int repeat, int rows, int columns, int slices, int training,
                                 float momentum, float epsilon) {
    int c = thread_index();
    if (c >= columns) return;
    float centre = running_mean[c], variance = running_variance[c];
    if (training) {
        int count = real_rows(rows, lengths, lanes, repeat);
        double offset = column_total(sums, c, columns, slices) / count;
        double spread = column_total(square_sums, c, columns, slices) / count - offset * offset;
        centre = x[first_real_row(lengths, lanes, repeat) * columns + c] + offset;
        variance = spread < 0 ? 0 : spread;
        if (count > 1) {
            float unbiased = variance * count / (count - 1);
            running_mean[c] += momentum * (centre - running_mean[c]);
            running_variance[c] += momentum * (unbiased - running_variance[c]);
        }
    }
    mean[c] = centre;
    inverse_deviation[c] = 1.f / sqrtf(variance + epsilon);
}

// One thread per element.
KERNEL void batchnorm_normalise(const real *x, real *y, const float *scale, const float *shift,
                                const float *mean, const float *inverse_deviation,
                                const int *lengths, int lanes, int repeat, int rows, int columns,
                                int activation) {
    long at = thread_index(), r = at / columns;
    int c = at % columns;
    if (r >= rows) return;
    if (is_real(r, lengths, lanes, repeat))
        y[at] = activate(activation, (x[at] - mean[c]) * scale[c] * inverse_deviation[c] + shift[c]);
    else
        y[at] = 0.f;
}

// A ColumnWalk that takes delta back through the activation, and sums it alone and times the
// centred input.
KERNEL void batchnorm_delta_sums(real *delta, const real *x, const real *y, const float *mean,
                                 float *sums, float *product_sums, const int *lengths, int lanes,
                                 int repeat, int rows, int columns, int slices, int activation) {
    ColumnWalk walk(slices);
    float sum = 0.f, products = 0.f;
    for (long r = walk.first_row; r < rows && walk.column < columns; r += walk.row_step) {
        if (!is_real(r, lengths, lanes, repeat)) continue;
        long at = r * columns + walk.column;
        float through = rounded(delta[at] * slope(activation, y[at]));
        delta[at] = through;
        sum += through;
        products += through * (x[at] - mean[walk.column]);
    }
    walk.store(sum, sums, columns);
    walk.store(products, product_sums, columns);
}

// One thread per column. It also leaves the two gradients' means over the rows in the first slice.
KERNEL void batchnorm_gradients(float *sums, float *product_sums, const float *inverse_deviation,
                                float *scale_gradient, float *shift_gradient, const int *lengths,
                                int lanes, int repeat, int rows, int columns, int slices) {
    int c = thread_index(), count = real_rows(rows, lengths, lanes, repeat);
    if (c >= columns) return;
    shift_gradient[c] = column_total(sums, c, columns, slices);
    scale_gradient[c] = column_total(product_sums, c, columns, slices) * inverse_deviation[c];
    sums[c] = shift_gradient[c] / count;
    product_sums[c] = scale_gradient[c] / count;
}

// One thread per element.
KERNEL void batchnorm_input_delta(real *delta, const real *x, const float *scale,
                                  const float *mean, const float *inverse_deviation,
                                  const float *average, const float *trend, const int *lengths,
                                  int lanes, int repeat, int rows, int columns) {
    long at = thread_index(), r = at / columns;
    int c = at % columns;
    if (r >= rows) return;
    if (is_real(r, lengths, lanes, repeat)) {
        float explained = average[c] + (x[at] - mean[c]) * inverse_deviation[c] * trend[c];
        delta[at] = scale[c] * inverse_deviation[c] * (delta[at] - explained);
    } else {
        delta[at] = 0.f;
    }
}
