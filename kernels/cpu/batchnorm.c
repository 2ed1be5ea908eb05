// Batch normalisation of each column, fused with the activation: two passes each way.
// The helpers work on `width` columns of a matrix whose rows are `stride` apart.
#include "common.h"

// Sums are taken about the first row, so a large mean does not cancel the variance.
INLINE void moments(const float *restrict x, float *restrict mean, float *restrict variance,
                    int rows, int width, long stride) {
    double total[COLUMN_TILE] = {0}, total_squares[COLUMN_TILE] = {0};
    for (int first = 0; first < rows; first += ROW_BLOCK) {
        float sum[COLUMN_TILE] = {0}, squares[COLUMN_TILE] = {0};
        for (int r = first; r < smaller(first + ROW_BLOCK, rows); r++)
            for (int c = 0; c < width; c++) {
                float offset = x[r * stride + c] - x[c];
                sum[c] += offset;
                squares[c] += offset * offset;
            }
        for (int c = 0; c < width; c++) total[c] += sum[c], total_squares[c] += squares[c];
    }
    for (int c = 0; c < width; c++) {
        double offset = total[c] / rows, spread = total_squares[c] / rows - offset * offset;
        mean[c] = x[c] + offset;
        variance[c] = spread < 0 ? 0 : spread;
    }
}

INLINE void normalise(int activation, const float *restrict x, float *restrict y,
                      const float *restrict mean, const float *restrict gain,
                      const float *restrict shift, int rows, int width, long stride) {
    for (int r = 0; r < rows; r++, x += stride, y += stride)
        for (int c = 0; c < width; c++)
            y[c] = activate(activation, (x[c] - mean[c]) * gain[c] + shift[c]);
}

KERNEL void batchnorm_forward(const float *x, float *y, const float *scale, const float *shift,
                              float *running_mean, float *running_variance, float *mean,
                              float *inverse_deviation, int rows, int columns, int activation,
                              int training, float momentum, float epsilon) {
    for (int first = 0; first < columns; first += COLUMN_TILE) {
        int width = smaller(COLUMN_TILE, columns - first);
        float variance[COLUMN_TILE], gain[COLUMN_TILE];
        if (training) {
            moments(x + first, mean + first, variance, rows, width, columns);
        } else {
            memcpy(mean + first, running_mean + first, width * sizeof(float));
            memcpy(variance, running_variance + first, width * sizeof(float));
        }
        if (training && rows > 1)
            for (int i = 0, c = first; i < width; i++, c++) {
                float unbiased = variance[i] * rows / (rows - 1);
                running_mean[c] += momentum * (mean[c] - running_mean[c]);
                running_variance[c] += momentum * (unbiased - running_variance[c]);
            }
        for (int i = 0, c = first; i < width; i++, c++) {
            inverse_deviation[c] = 1.f / sqrtf(variance[i] + epsilon);
            gain[i] = scale[c] * inverse_deviation[c];
        }
        WITH_ACTIVATION(activation, normalise, x + first, y + first, mean + first, gain,
                        shift + first, rows, width, columns)
    }
}

// Takes delta back through the activation, and sums it alone and times the centred input.
INLINE void delta_sums(int activation, float *restrict delta, const float *restrict x,
                       const float *restrict y, const float *restrict mean,
                       double *restrict total, double *restrict total_products, int rows,
                       int width, long stride) {
    for (int first = 0; first < rows; first += ROW_BLOCK) {
        float sum[COLUMN_TILE] = {0}, products[COLUMN_TILE] = {0};
        for (int r = first; r < smaller(first + ROW_BLOCK, rows); r++)
            for (int c = 0; c < width; c++) {
                long at = r * stride + c;
                delta[at] *= slope(activation, y[at]);
                sum[c] += delta[at];
                products[c] += delta[at] * (x[at] - mean[c]);
            }
        for (int c = 0; c < width; c++) total[c] += sum[c], total_products[c] += products[c];
    }
}

KERNEL void batchnorm_backward(float *delta, const float *x, const float *y, const float *scale,
                               const float *mean, const float *inverse_deviation,
                               float *scale_gradient, float *shift_gradient, int rows,
                               int columns, int activation) {
    for (int first = 0; first < columns; first += COLUMN_TILE) {
        int width = smaller(COLUMN_TILE, columns - first);
        double total[COLUMN_TILE] = {0}, total_products[COLUMN_TILE] = {0};
        WITH_ACTIVATION(activation, delta_sums, delta + first, x + first, y + first, mean + first,
                        total, total_products, rows, width, columns)
        float gain[COLUMN_TILE], average[COLUMN_TILE], trend[COLUMN_TILE];
        for (int i = 0, c = first; i < width; i++, c++) {
            shift_gradient[c] = total[i];
            scale_gradient[c] = total_products[i] * inverse_deviation[c];
            gain[i] = scale[c] * inverse_deviation[c];
            average[i] = shift_gradient[c] / rows;
            trend[i] = scale_gradient[c] * inverse_deviation[c] / rows;
        }
        for (long row = first; row < (long)rows * columns; row += columns) {
#pragma omp simd
            for (int i = 0; i < width; i++) {
                float centred = x[row + i] - mean[first + i];
                delta[row + i] = gain[i] * (delta[row + i] - average[i] - centred * trend[i]);
            }
        }
    }
}
