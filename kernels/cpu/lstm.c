// One direction of an LSTM over all its steps: a recurrent product, then the fused gates, for each.
// The gates are input, forget, candidate and output, as in PyTorch.
#include "common.h"

INLINE void step_lane(float *restrict gates, const float *restrict recurrent,
                      const float *restrict input_bias, const float *restrict hidden_bias,
                      float *restrict hidden, float *restrict cell, float *restrict y, int size) {
    for (int c = 0; c < 4 * size; c++) gates[c] += recurrent[c] + input_bias[c] + hidden_bias[c];
#pragma omp simd
    for (int u = 0; u < size; u++) {
        float input = gates[u] = vector_logistic(gates[u]);
        float forget = gates[size + u] = vector_logistic(gates[size + u]);
        float candidate = gates[2 * size + u] = vector_tanh(gates[2 * size + u]);
        float output = gates[3 * size + u] = vector_logistic(gates[3 * size + u]);
        cell[u] = forget * cell[u] + input * candidate;
        y[u] = hidden[u] = output * vector_tanh(cell[u]);
    }
}

INLINE void transpose(const float *restrict x, float *restrict result, int rows, int columns) {
    enum { STRIP = 4 };  // 4 size divides by it, and a strip's reads stay in the L1 cache
    for (long r = 0; r < rows; r += STRIP)
        for (long c = 0; c < columns; c++)
            for (int i = 0; i < STRIP; i++) result[c * rows + r + i] = x[(r + i) * columns + c];
}

KERNEL void lstm_forward(float *gates, const float *weight, float *transposed, float *recurrent,
                         const float *input_bias, const float *hidden_bias, float *hidden,
                         float *cell, float *old_hidden, float *old_cell, float *y,
                         const int *lengths, const int *reset, int steps, int lanes, int size,
                         int y_offset, int y_width, int reverse) {
    size_t bytes = size * sizeof(float);
    for (int lane = 0; lane < lanes; lane++)
        if (!reset || reset[lane]) {
            memset(hidden + lane * size, 0, bytes);
            memset(cell + lane * size, 0, bytes);
        }
    // Given the weight to transpose, BLAS would repack it at every step, at five times the cost.
    transpose(weight, transposed, 4 * size, size);
    for (int done = 0; done < steps; done++) {
        long t = reverse ? steps - 1 - done : done;
        multiply(hidden, PLAIN, transposed, PLAIN, recurrent, lanes, 4 * size, size, 0.f);
        for (long lane = 0, row = t * lanes; lane < lanes; lane++, row++) {
            float *out = y + row * y_width + y_offset;
            if (t >= lengths[lane]) {
                memset(out, 0, bytes);
                memset(old_hidden + row * size, 0, bytes);
                continue;
            }
            memcpy(old_hidden + row * size, hidden + lane * size, bytes);
            memcpy(old_cell + row * size, cell + lane * size, bytes);
            step_lane(gates + row * 4 * size, recurrent + lane * 4 * size, input_bias, hidden_bias,
                      hidden + lane * size, cell + lane * size, out, size);
        }
    }
}

// A gradient that fades over many steps would end in slow denormal numbers.
INLINE float unless_tiny(float x) { return fabsf(x) < 1e-20f ? 0.f : x; }

INLINE void step_lane_backward(float *restrict gates, const float *restrict old_cell,
                               const float *restrict hidden_delta, float *restrict cell_delta,
                               const float *restrict dy, int size) {
#pragma omp simd
    for (int u = 0; u < size; u++) {
        float input = gates[u], forget = gates[size + u];
        float candidate = gates[2 * size + u], output = gates[3 * size + u];
        float squashed = vector_tanh(forget * old_cell[u] + input * candidate);
        float dh = unless_tiny(hidden_delta[u] + dy[u]);
        float dc = unless_tiny(cell_delta[u] + dh * output * slope(TANH, squashed));
        gates[u] = dc * candidate * slope(LOGISTIC, input);
        gates[size + u] = dc * old_cell[u] * slope(LOGISTIC, forget);
        gates[2 * size + u] = dc * input * slope(TANH, candidate);
        gates[3 * size + u] = dh * squashed * slope(LOGISTIC, output);
        cell_delta[u] = dc * forget;
    }
}

// Replaces the gates by the gradient at their sums.
KERNEL void lstm_backward(float *gates, const float *weight, const float *old_cell,
                          float *hidden_delta, float *cell_delta, const float *dy,
                          const int *lengths, int steps, int lanes, int size, int y_offset,
                          int y_width, int reverse) {
    memset(hidden_delta, 0, sizeof(float) * lanes * size);
    memset(cell_delta, 0, sizeof(float) * lanes * size);
    for (int done = 0; done < steps; done++) {
        long t = reverse ? done : steps - 1 - done;
        for (long lane = 0, row = t * lanes; lane < lanes; lane++, row++)
            if (t < lengths[lane])
                step_lane_backward(gates + row * 4 * size, old_cell + row * size,
                                   hidden_delta + lane * size, cell_delta + lane * size,
                                   dy + row * y_width + y_offset, size);
            else
                memset(gates + row * 4 * size, 0, 4 * size * sizeof(float));
        const float *step = gates + t * lanes * 4 * size;
        multiply(step, PLAIN, weight, PLAIN, hidden_delta, lanes, size, 4 * size, 0.f);
    }
}
