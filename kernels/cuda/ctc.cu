// CTC loss in log space, in three launches. `paths` is [lane][forward, backward][step][state]:
// the log probability of all paths up to, or on from, each state, its own class included.
#include "common.cuh"

INLINE float log_sum(float a, float b, float c) {
    float top = fmaxf(a, fmaxf(b, c));
    return top + logf(expf(a - top) + expf(b - top) + expf(c - top));
}

// One warp per row.
KERNEL void ctc_log_softmax(const float *scores, float *log_probabilities, int rows, int classes) {
    long r = thread_index() / WARP;
    if (r >= rows) return;
    LogSoftmax log_softmax(scores + r * classes, classes);
    for (long at = r * classes + lane_index(); at < (r + 1) * classes; at += WARP)
        log_probabilities[at] = log_softmax(scores[at]);
}

// One block for each direction of each lane.
KERNEL void ctc_paths(const float *log_probabilities, const int *labels, const int *label_counts,
                      const int *lengths, float *paths, int steps, int lanes, int classes,
                      int most_labels) {
    int lane = blockIdx.x / 2, backward = blockIdx.x % 2, towards = backward ? 1 : -1;
    int length = lengths[lane], states = 2 * label_counts[lane] + 1, stride = 2 * most_labels + 1;
    labels += lane * most_labels;
    paths += (long)blockIdx.x * steps * stride;
    for (int done = 0; done < length; done++) {
        long t = backward ? length - 1 - done : done;
        const float *before = paths + (t + towards) * stride;
        for (int s = threadIdx.x; s < states; s += BLOCK) {
            int depth = backward ? states - 1 - s : s;
            float sum = depth < 2 ? 0.f : LOG_ZERO;
            if (done) {
                bool skips = depth > 1 && may_skip_to(labels, backward ? s + 2 : s);
                sum = log_sum(before[s], depth ? before[s + towards] : LOG_ZERO,
                              skips ? before[s + 2 * towards] : LOG_ZERO);
            }
            long emitted = (t * lanes + lane) * classes + state_class(labels, s);
            paths[t * stride + s] = sum + log_probabilities[emitted];
        }
        __syncthreads();
    }
}

// One thread per element of `delta`, which comes in holding the log probabilities.
KERNEL void ctc_gradient(float *delta, const int *labels, const int *label_counts,
                         const int *lengths, const float *weights, const float *paths,
                         float *losses, int steps, int lanes, int classes, int most_labels) {
    long at = thread_index(), t = at / classes / lanes;
    int c = at % classes, lane = at / classes % lanes;
    if (t >= steps) return;
    int states = 2 * label_counts[lane] + 1, stride = 2 * most_labels + 1;
    const float *forward = paths + 2L * lane * steps * stride;
    const float *backward = forward + (long)steps * stride;
    float total = LOG_ZERO;
    if (lengths[lane]) total = log_sum(backward[0], states > 1 ? backward[1] : LOG_ZERO, LOG_ZERO);
    bool impossible = total < LOG_ZERO / 2;
    if (t == 0 && c == 0) losses[lane] = impossible ? 0.f : -weights[lane] * total;
    if (impossible || t >= lengths[lane]) {
        delta[at] = 0.f;
        return;
    }
    float share = 0.f;  // of all paths, those that emit c at t
    for (int s = c ? 1 : 0; s < states; s += 2)
        if (state_class(labels + lane * most_labels, s) == c)
            share += expf(forward[t * stride + s] + backward[t * stride + s] - delta[at] - total);
    delta[at] = weights[lane] * (expf(delta[at]) - share);
}
