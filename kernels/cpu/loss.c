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

INLINE float pointwise_row(int kind, const float *outputs, const float *targets, float weight,
                           float *delta, int columns, float width) {
    float sum = 0.f;
#pragma omp simd reduction(+ : sum)
    for (int c = 0; c < columns; c++) {
        Pointwise at = pointwise(kind, outputs[c], targets[c], width);
        sum += at.loss;
        delta[c] = weight * at.slope;
    }
    return weight * sum;
}

KERNEL void pointwise_loss(const float *outputs, const float *targets, const float *weights,
                           float *losses, float *delta, int rows, int columns, int kind,
                           float width) {
    PARALLEL_FOR((long)rows * columns)
    for (long r = 0; r < rows; r++) {
        const float *output = outputs + r * columns, *target = targets + r * columns;
        float *row = delta + r * columns, weight = weights[r] / columns;
        if (weight == 0.f) {
            losses[r] = 0.f;
            memset(row, 0, columns * sizeof(float));
        } else if (kind == MSE) {  // as a constant, so that the usual loss is vectorised
            losses[r] = pointwise_row(MSE, output, target, weight, row, columns, width);
        } else {
            losses[r] = pointwise_row(kind, output, target, weight, row, columns, width);
        }
    }
}
