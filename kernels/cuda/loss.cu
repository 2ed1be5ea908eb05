// Losses, one warp per row. Each writes every row's loss, and the gradient of their mean.
#include "common.cuh"

KERNEL void cross_entropy(const float *scores, const int *labels, float *losses, float *delta,
                          int rows, int columns) {
    long r = thread_index() / WARP;
    if (r >= rows) return;
    scores += r * columns;
    delta += r * columns;
    float top = scores[0], sum = 0.f;
    for (int c = lane_index(); c < columns; c += WARP) top = fmaxf(top, scores[c]);
    top = warp_max(top);
    for (int c = lane_index(); c < columns; c += WARP) sum += expf(scores[c] - top);
    sum = warp_sum(sum);
    for (int c = lane_index(); c < columns; c += WARP)
        delta[c] = (expf(scores[c] - top) / sum - (c == labels[r])) / rows;
    if (lane_index() == 0) losses[r] = logf(sum) + (top - scores[labels[r]]);
}

KERNEL void squared_error(const float *outputs, const float *targets, float *losses, float *delta,
                          int rows, int columns) {
    long r = thread_index() / WARP;
    if (r >= rows) return;
    float weight = 2.f / ((float)rows * columns), sum = 0.f;
    for (long at = r * columns + lane_index(); at < (r + 1) * columns; at += WARP) {
        float error = outputs[at] - targets[at];
        sum += error * error;
        delta[at] = weight * error;
    }
    sum = warp_sum(sum);
    if (lane_index() == 0) losses[r] = sum / columns;
}
