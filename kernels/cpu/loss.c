// Losses. Each writes every row's weighted loss, and the gradient of their sum. A row of weight 0
// is not read.
#include "common.h"

KERNEL void cross_entropy(const float *scores, const int *labels, const float *weights,
                          float *losses, float *delta, int rows, int columns, float smoothing) {
    PARALLEL_FOR((long)rows * columns)
    for (long r = 0; r < rows; r++) {
        float *row = delta + r * columns, weight = weights[r];
        if (weight == 0.f) {
            losses[r] = 0.f;
            memset(row, 0, columns * sizeof(float));
            continue;
        }
        log_softmax(scores + r * columns, row, columns);
        float spread = smoothing / columns, sum = 0.f;
        for (int c = 0; c < columns && smoothing; c++) sum += row[c];
        losses[r] = -weight * ((1.f - smoothing) * row[labels[r]] + spread * sum);
        for (int c = 0; c < columns; c++) row[c] = weight * (probability(row[c]) - spread);
        row[labels[r]] -= weight * (1.f - smoothing);
    }
}

KERNEL void squared_error(const float *outputs, const float *targets, const float *weights,
                          float *losses, float *delta, int rows, int columns) {
    PARALLEL_FOR((long)rows * columns)
    for (long r = 0; r < rows; r++) {
        float weight = weights[r] / columns, sum = 0.f;
#pragma omp simd reduction(+ : sum)
        for (long at = r * columns; at < (r + 1) * columns; at++) {
            float error = weight == 0.f ? 0.f : outputs[at] - targets[at];
            sum += error * error;
            delta[at] = 2.f * weight * error;
        }
        losses[r] = weight * sum;
    }
}
