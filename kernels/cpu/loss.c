// Losses. Each writes every row's weighted loss, and the gradient of their sum. A row of weight 0
// is not read.
#include "common.h"

KERNEL void cross_entropy(const float *scores, const int *labels, const float *weights,
                          float *losses, float *delta, int rows, int columns) {
    for (int r = 0; r < rows; r++, scores += columns, delta += columns) {
        if (weights[r] == 0.f) {
            losses[r] = 0.f;
            memset(delta, 0, columns * sizeof(float));
            continue;
        }
        log_softmax(scores, delta, columns);
        losses[r] = -weights[r] * delta[labels[r]];
        float weight = weights[r];
        for (int c = 0; c < columns; c++) delta[c] = weight * probability(delta[c]);
        delta[labels[r]] -= weight;
    }
}

KERNEL void squared_error(const float *outputs, const float *targets, const float *weights,
                          float *losses, float *delta, int rows, int columns) {
    for (int r = 0; r < rows; r++, outputs += columns, targets += columns, delta += columns) {
        float weight = weights[r] / columns, sum = 0.f;
#pragma omp simd reduction(+ : sum)
        for (int c = 0; c < columns; c++) {
            float error = weight == 0.f ? 0.f : outputs[c] - targets[c];
            sum += error * error;
            delta[c] = 2.f * weight * error;
        }
        losses[r] = weight * sum;
    }
}
