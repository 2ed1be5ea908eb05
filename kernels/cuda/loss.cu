// Losses, one warp per row. Each writes every row's weighted loss, and the gradient of their sum.
// A row of weight 0 is not read.
#include "common.cuh"

INLINE void clear_row(float *loss, float *delta, int columns) {
    for (int c = lane_index(); c < columns; c += WARP) delta[c] = 0.f;
    if (lane_index() == 0) *loss = 0.f;
}

KERNEL void cross_entropy(const float *scores, const int *labels, const float *weights,
                          float *losses, float *delta, int rows, int columns, float smoothing) {
    long r = thread_index() / WARP;
    if (r >= rows) return;
    scores += r * columns;
    delta += r * columns;
    if (weights[r] == 0.f) return clear_row(losses + r, delta, columns);
    LogSoftmax log_softmax(scores, columns);
    float sum = 0.f;
    for (int c = lane_index(); c < columns; c += WARP) {
        float target = (1.f - smoothing) * (c == labels[r]) + smoothing / columns;
        delta[c] = weights[r] * (expf(log_softmax(scores[c])) - target);
        if (target > 0.f) sum += target * log_softmax(scores[c]);
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) losses[r] = -weights[r] * sum;
}

KERNEL void pointwise_loss(const float *outputs, const float *targets, const float *weights,
                           float *losses, float *delta, int rows, int columns, int kind,
                           float width) {
    long r = thread_index() / WARP;
    if (r >= rows) return;
    if (weights[r] == 0.f) return clear_row(losses + r, delta + r * columns, columns);
    float weight = weights[r] / columns, sum = 0.f;
    for (long at = r * columns + lane_index(); at < (r + 1) * columns; at += WARP) {
        Pointwise own = pointwise(kind, outputs[at], targets[at], width);
        sum += own.loss;
        delta[at] = weight * own.slope;
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) losses[r] = weight * sum;
}
