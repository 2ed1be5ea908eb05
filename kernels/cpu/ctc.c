// CTC loss in log space, a lane at a time. `paths` is [lane][forward, backward][step][state]:
// the log probability of all paths up to, or on from, each state, its own class included.
#include "common.h"

INLINE float log_sum(float a, float b, float c) {
    float top = a > b ? a : b;
    top = top > c ? top : c;
    float sum = vector_exp(a - top) + vector_exp(b - top) + vector_exp(c - top);
    // The sum is from 1 to 3, where log(x) = log(sqrt 3) + 2 atanh(z) converges fast and vectorises.
    float z = (sum - 1.73205081f) / (sum + 1.73205081f), square = z * z;
    float series = 1.f / 7 + square * (1.f / 9 + square * (1.f / 11));
    series = 1.f + square * (1.f / 3 + square * (1.f / 5 + square * series));
    return top + (0.549306144f + 2.f * z * series);
}

// Rows of `log_probabilities` are `row_stride` apart.
static void walk(int backward, const float *log_probabilities, long row_stride, const int *labels,
                 int length, int states, float *paths) {
    int towards = backward ? 1 : -1, edge = backward ? states - 1 : 0;
    int classes[states];
    float skip_cost[states];
    for (int s = 0; s < states; s++) {
        classes[s] = state_class(labels, s);
        int target = backward ? s + 2 : s;
        skip_cost[s] = target < states && may_skip_to(labels, target) ? 0.f : LOG_ZERO;
    }
    for (int done = 0; done < length; done++) {
        long t = backward ? length - 1 - done : done;
        float *now = paths + t * states;
        const float *before = now + towards * states;
        if (done) {
            int begin = backward ? 0 : 2, end = begin + states - 2;
#pragma omp simd
            for (int s = begin; s < end; s++)
                now[s] = log_sum(before[s], before[s + towards], before[s + 2 * towards] + skip_cost[s]);
        } else {
            for (int s = 0; s < states; s++) now[s] = LOG_ZERO;
        }
        // The two states at the edge have fewer neighbours, and are where paths begin.
        now[edge] = done ? before[edge] : 0.f;
        if (states > 1)
            now[edge - towards] = done ? log_sum(before[edge], before[edge - towards], LOG_ZERO) : 0.f;
        for (int s = 0; s < states; s++) now[s] += log_probabilities[t * row_stride + classes[s]];
    }
}

static float lane_loss(const float *scores, const int *labels, int label_count, int length,
                       float weight, float *delta, float *paths, int steps, long row_stride,
                       int classes) {
    int states = 2 * label_count + 1;
    float *forward = paths, *backward = paths + (long)steps * states, total = LOG_ZERO;
    for (long t = 0; t < length; t++)
        log_softmax(scores + t * row_stride, delta + t * row_stride, classes);
    walk(0, delta, row_stride, labels, length, states, forward);
    walk(1, delta, row_stride, labels, length, states, backward);
    if (length) total = log_sum(backward[0], states > 1 ? backward[1] : LOG_ZERO, LOG_ZERO);
    if (total < LOG_ZERO / 2) length = 0;  // no path spells the labels

    for (long t = 0; t < length; t++, forward += states, backward += states) {
        float *row = delta + t * row_stride;
        // `forward` becomes the share of all paths that pass through each state.
        for (int s = 0; s < states; s++) forward[s] += backward[s] - row[state_class(labels, s)] - total;
        for (int s = 0; s < states; s++) forward[s] = weight * probability(forward[s]);
        for (int c = 0; c < classes; c++) row[c] = weight * probability(row[c]);
        for (int s = 0; s < states; s++) row[state_class(labels, s)] -= forward[s];
    }
    for (long t = length; t < steps; t++) memset(delta + t * row_stride, 0, classes * sizeof(float));
    return length ? -weight * total : 0.f;
}

KERNEL void ctc_loss(const float *scores, const int *labels, const int *label_counts,
                     const int *lengths, const float *weights, float *losses, float *delta,
                     float *paths, int steps, int lanes, int classes, int most_labels) {
    long row_stride = (long)lanes * classes, lane_room = 2L * steps * (2 * most_labels + 1);
    PARALLEL_FOR(steps * (row_stride + 8L * lanes * most_labels))
    for (long lane = 0; lane < lanes; lane++)
        losses[lane] = lane_loss(scores + lane * classes, labels + lane * most_labels,
                                 label_counts[lane], lengths[lane], weights[lane],
                                 delta + lane * classes, paths + lane * lane_room, steps, row_stride,
                                 classes);
}
