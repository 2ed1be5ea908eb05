// Losses. Each writes every row's loss, and the gradient of their mean.
#include "common.h"

KERNEL void cross_entropy(const float *scores, const int *labels, float *losses, float *delta,
                          int rows, int columns) {
    for (int r = 0; r < rows; r++, scores += columns, delta += columns) {
        float top = scores[0], sum = 0.f;
#pragma omp simd reduction(max : top)
        for (int c = 0; c < columns; c++) top = scores[c] > top ? scores[c] : top;
#pragma omp simd reduction(+ : sum)
        for (int c = 0; c < columns; c++) {
            delta[c] = vector_exp(scores[c] - top);
            sum += delta[c];
        }
        losses[r] = logf(sum) + (top - scores[labels[r]]);
        float weight = 1.f / (sum * rows);
        // Confident rows would otherwise feed denormal numbers to the products, which are slow.
        for (int c = 0; c < columns; c++) delta[c] = delta[c] < 1e-20f ? 0.f : delta[c] * weight;
        delta[labels[r]] -= 1.f / rows;
    }
}

KERNEL void squared_error(const float *outputs, const float *targets, float *losses, float *delta,
                          int rows, int columns) {
    float weight = 2.f / ((float)rows * columns);
    for (int r = 0; r < rows; r++, outputs += columns, targets += columns, delta += columns) {
        float sum = 0.f;
#pragma omp simd reduction(+ : sum)
        for (int c = 0; c < columns; c++) {
            float error = outputs[c] - targets[c];
            sum += error * error;
            delta[c] = weight * error;
        }
        losses[r] = sum / columns;
    }
}
