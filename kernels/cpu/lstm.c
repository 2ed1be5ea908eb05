// One direction of an LSTM over all its steps: a recurrent product, then the fused gates, for each.
// The gates are input, forget, candidate and output, as in PyTorch. Lanes never meet, so each
// thread takes some of them from the first step to the last.
#include "product.h"

#define FOR_SHARES_OF_LANES(work)                                                            \
    PRAGMA(omp parallel if ((work) >= LEAST_SHARED_WORK))                                    \
    for (long first = (long)lanes * omp_get_thread_num() / omp_get_num_threads(),            \
              end = lanes * (omp_get_thread_num() + 1L) / omp_get_num_threads(), done = 0;   \
         first < end && done < steps; done++)

INLINE void step_lane(real *restrict gates, float *restrict sums, const float *restrict input_bias,
                      const float *restrict hidden_bias, float *restrict hidden,
                      float *restrict cell, real *restrict y, int size) {
    for (int c = 0; c < 4 * size; c++) sums[c] += widened(gates[c]) + input_bias[c] + hidden_bias[c];
#pragma omp simd
    for (int u = 0; u < size; u++) {
        float input = vector_logistic(sums[u]), forget = vector_logistic(sums[size + u]);
        float candidate = vector_tanh(sums[2 * size + u]), output = vector_logistic(sums[3 * size + u]);
        gates[u] = narrowed(input), gates[size + u] = narrowed(forget);
        gates[2 * size + u] = narrowed(candidate), gates[3 * size + u] = narrowed(output);
        cell[u] = forget * cell[u] + input * candidate;
        y[u] = narrowed(hidden[u] = output * vector_tanh(cell[u]));
    }
}

KERNEL void lstm_forward(real *gates, const real *weight, float *packed, float *recurrent,
                         const float *input_bias, const float *hidden_bias, float *hidden,
                         float *cell, real *old_hidden, float *old_cell, real *y,
                         const int *lengths, const int *reset, int steps, int lanes, int size,
                         int y_offset, int y_width, int reverse) {
    for (long lane = 0; lane < lanes; lane++)
        if (!reset || reset[lane]) {
            memset(hidden + lane * size, 0, size * sizeof(float));
            memset(cell + lane * size, 0, size * sizeof(float));
        }
    pack(packed, (Rows){weight, size}, TRANSPOSED, 4 * size, size);
    FOR_SHARES_OF_LANES(4L * steps * lanes * size) {
        long t = reverse ? steps - 1 - done : done;
        real *before = old_hidden + t * lanes * size;
        for (long lane = first; lane < end; lane++)
            for (long at = lane * size, is_real = t < lengths[lane]; at < (lane + 1) * size; at++)
                before[at] = narrowed(is_real ? hidden[at] : 0.f);
        multiply_packed((Sums){recurrent + first * 4 * size, 4 * size}, (Rows){before + first * size, size},
                        PLAIN, packed, end - first, 4 * size, size, OVERWRITE);
        for (long lane = first, row = t * lanes + first; lane < end; lane++, row++) {
            real *out = y + row * y_width + y_offset;
            if (t >= lengths[lane]) {
                memset(out, 0, size * sizeof(real));
                continue;
            }
            memcpy(old_cell + row * size, cell + lane * size, size * sizeof(float));
            step_lane(gates + row * 4 * size, recurrent + lane * 4 * size, input_bias, hidden_bias,
                      hidden + lane * size, cell + lane * size, out, size);
        }
    }
}

// A gradient that fades over many steps would end in slow denormal numbers.
INLINE float unless_tiny(float x) { return fabsf(x) < 1e-20f ? 0.f : x; }

INLINE void step_lane_backward(real *restrict gates, const float *restrict old_cell,
                               const float *restrict hidden_delta, float *restrict cell_delta,
                               const real *restrict dy, int size) {
#pragma omp simd
    for (int u = 0; u < size; u++) {
        float input = widened(gates[u]), forget = widened(gates[size + u]);
        float candidate = widened(gates[2 * size + u]), output = widened(gates[3 * size + u]);
        float squashed = vector_tanh(forget * old_cell[u] + input * candidate);
        float dh = unless_tiny(hidden_delta[u] + widened(dy[u]));
        float dc = unless_tiny(cell_delta[u] + dh * output * slope(TANH, squashed));
        gates[u] = narrowed(dc * candidate * slope(LOGISTIC, input));
        gates[size + u] = narrowed(dc * old_cell[u] * slope(LOGISTIC, forget));
        gates[2 * size + u] = narrowed(dc * input * slope(TANH, candidate));
        gates[3 * size + u] = narrowed(dh * squashed * slope(LOGISTIC, output));
        cell_delta[u] = dc * forget;
    }
}

// Replaces the gates by the gradient at their sums.
KERNEL void lstm_backward(real *gates, const real *weight, float *packed, const float *old_cell,
                          float *hidden_delta, float *cell_delta, const real *dy,
                          const int *lengths, int steps, int lanes, int size, int y_offset,
                          int y_width, int reverse) {
    memset(hidden_delta, 0, sizeof(float) * lanes * size);
    memset(cell_delta, 0, sizeof(float) * lanes * size);
    pack(packed, (Rows){weight, size}, PLAIN, size, 4 * size);
    FOR_SHARES_OF_LANES(4L * steps * lanes * size) {
        long t = reverse ? done : steps - 1 - done;
        for (long lane = first, row = t * lanes + first; lane < end; lane++, row++)
            if (t < lengths[lane])
                step_lane_backward(gates + row * 4 * size, old_cell + row * size,
                                   hidden_delta + lane * size, cell_delta + lane * size,
                                   dy + row * y_width + y_offset, size);
            else
                memset(gates + row * 4 * size, 0, 4 * size * sizeof(real));
        multiply_packed((Sums){hidden_delta + first * size, size},
                        (Rows){gates + (t * lanes + first) * 4 * size, 4 * size}, PLAIN, packed,
                        end - first, size, 4 * size, OVERWRITE);
    }
}
