// Batch normalisation of each column, fused with the activation: two passes each way.
// Rows of padding are never read, and come out as 0.
#include "common.h"

// `width` columns of a matrix whose rows are `stride` apart.
typedef struct {
    int rows, width;
    long stride;
    const int *lengths;
    int lanes, repeat;
} Tile;

INLINE int has_row(Tile tile, int row) { return is_real(row, tile.lengths, tile.lanes, tile.repeat); }

// Sums are taken about a row of the data, so a large mean does not cancel the variance.
INLINE void moments(const float *restrict x, float *restrict mean, float *restrict variance,
                    Tile tile, int count) {
    const float *origin = x + first_real_row(tile.lengths, tile.lanes, tile.repeat) * tile.stride;
    double total[COLUMN_TILE] = {0}, total_squares[COLUMN_TILE] = {0};
    for (int first = 0; first < tile.rows; first += ROW_BLOCK) {
        float sum[COLUMN_TILE] = {0}, squares[COLUMN_TILE] = {0};
        for (int r = first; r < smaller(first + ROW_BLOCK, tile.rows); r++) {
            if (!has_row(tile, r)) continue;
            for (int c = 0; c < tile.width; c++) {
                float offset = x[r * tile.stride + c] - origin[c];
                sum[c] += offset;
                squares[c] += offset * offset;
            }
        }
        for (int c = 0; c < tile.width; c++) total[c] += sum[c], total_squares[c] += squares[c];
    }
    for (int c = 0; c < tile.width; c++) {
        double offset = total[c] / count, spread = total_squares[c] / count - offset * offset;
        mean[c] = origin[c] + offset;
        variance[c] = spread < 0 ? 0 : spread;
    }
}

INLINE void normalise(int activation, const float *restrict x, float *restrict y,
                      const float *restrict mean, const float *restrict gain,
                      const float *restrict shift, Tile tile) {
    for (int r = 0; r < tile.rows; r++, x += tile.stride, y += tile.stride)
        if (has_row(tile, r))
            for (int c = 0; c < tile.width; c++)
                y[c] = activate(activation, (x[c] - mean[c]) * gain[c] + shift[c]);
        else
            memset(y, 0, tile.width * sizeof(float));
}

KERNEL void batchnorm_forward(const float *x, float *y, const float *scale, const float *shift,
                              float *running_mean, float *running_variance, float *mean,
                              float *inverse_deviation, const int *lengths, int lanes, int repeat,
                              int rows, int columns, int activation, int training, float momentum,
                              float epsilon) {
    int count = real_rows(rows, lengths, lanes, repeat);
    for (int first = 0; first < columns; first += COLUMN_TILE) {
        Tile tile = {rows, smaller(COLUMN_TILE, columns - first), columns, lengths, lanes, repeat};
        float variance[COLUMN_TILE], gain[COLUMN_TILE];
        if (training) {
            moments(x + first, mean + first, variance, tile, count);
        } else {
            memcpy(mean + first, running_mean + first, tile.width * sizeof(float));
            memcpy(variance, running_variance + first, tile.width * sizeof(float));
        }
        if (training && count > 1)
            for (int i = 0, c = first; i < tile.width; i++, c++) {
                float unbiased = variance[i] * count / (count - 1);
                running_mean[c] += momentum * (mean[c] - running_mean[c]);
                running_variance[c] += momentum * (unbiased - running_variance[c]);
            }
        for (int i = 0, c = first; i < tile.width; i++, c++) {
            inverse_deviation[c] = 1.f / sqrtf(variance[i] + epsilon);
            gain[i] = scale[c] * inverse_deviation[c];
        }
        WITH_ACTIVATION(activation, normalise, x + first, y + first, mean + first, gain,
                        shift + first, tile)
    }
}

// Takes delta back through the activation, and sums it alone and times the centred input.
INLINE void delta_sums(int activation, float *restrict delta, const float *restrict x,
                       const float *restrict y, const float *restrict mean,
                       double *restrict total, double *restrict total_products, Tile tile) {
    for (int first = 0; first < tile.rows; first += ROW_BLOCK) {
        float sum[COLUMN_TILE] = {0}, products[COLUMN_TILE] = {0};
        for (int r = first; r < smaller(first + ROW_BLOCK, tile.rows); r++) {
            if (!has_row(tile, r)) continue;
            for (int c = 0; c < tile.width; c++) {
                long at = r * tile.stride + c;
                delta[at] *= slope(activation, y[at]);
                sum[c] += delta[at];
                products[c] += delta[at] * (x[at] - mean[c]);
            }
        }
        for (int c = 0; c < tile.width; c++) total[c] += sum[c], total_products[c] += products[c];
    }
}

INLINE void input_delta(float *restrict delta, const float *restrict x, const float *restrict mean,
                        const float *restrict gain, const float *restrict average,
                        const float *restrict trend, Tile tile) {
    for (int r = 0; r < tile.rows; r++, delta += tile.stride, x += tile.stride)
        if (has_row(tile, r))
            for (int c = 0; c < tile.width; c++)
                delta[c] = gain[c] * (delta[c] - average[c] - (x[c] - mean[c]) * trend[c]);
        else
            memset(delta, 0, tile.width * sizeof(float));
}

KERNEL void batchnorm_backward(float *delta, const float *x, const float *y, const float *scale,
                               const float *mean, const float *inverse_deviation,
                               float *scale_gradient, float *shift_gradient, const int *lengths,
                               int lanes, int repeat, int rows, int columns, int activation) {
    int count = real_rows(rows, lengths, lanes, repeat);
    for (int first = 0; first < columns; first += COLUMN_TILE) {
        Tile tile = {rows, smaller(COLUMN_TILE, columns - first), columns, lengths, lanes, repeat};
        double total[COLUMN_TILE] = {0}, total_products[COLUMN_TILE] = {0};
        WITH_ACTIVATION(activation, delta_sums, delta + first, x + first, y + first, mean + first,
                        total, total_products, tile)
        float gain[COLUMN_TILE], average[COLUMN_TILE], trend[COLUMN_TILE];
        for (int i = 0, c = first; i < tile.width; i++, c++) {
            shift_gradient[c] = total[i];
            scale_gradient[c] = total_products[i] * inverse_deviation[c];
            gain[i] = scale[c] * inverse_deviation[c];
            average[i] = shift_gradient[c] / count;
            trend[i] = scale_gradient[c] * inverse_deviation[c] / count;
        }
        input_delta(delta + first, x + first, mean + first, gain, average, trend, tile);
    }
}
