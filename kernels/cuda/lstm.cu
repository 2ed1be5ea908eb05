// An LSTM's work between two recurrent products, one thread per unit of each lane. The gates are
// input, forget, candidate and output, as in PyTorch.
#include "common.cuh"

// Zeroes the state of each lane whose flag is set, or of all if there are no flags.
KERNEL void lstm_reset(float *hidden, float *cell, const int *reset, int lanes, int size) {
    int at = thread_index();
    if (at < lanes * size && (!reset || reset[at / size])) hidden[at] = cell[at] = 0.f;
}

KERNEL void lstm_step(float *gates, const float *recurrent, const float *input_bias,
                      const float *hidden_bias, float *hidden, float *cell, float *old_hidden,
                      float *old_cell, float *y, const int *lengths, int step, int lanes, int size,
                      int y_offset, int y_width) {
    int at = thread_index(), lane = at / size, unit = at % size;
    if (lane >= lanes) return;
    long row = (long)step * lanes + lane;
    y += row * y_width + y_offset + unit;
    if (step >= lengths[lane]) {
        *y = old_hidden[row * size + unit] = 0.f;
        return;
    }
    float gate[4];
    for (int g = 0, c = unit; g < 4; g++, c += size) {
        float *stored = gates + row * 4 * size + c;
        float sum = *stored + recurrent[lane * 4 * size + c] + input_bias[c] + hidden_bias[c];
        *stored = gate[g] = g == 2 ? tanhf(sum) : logistic(sum);
    }
    old_hidden[row * size + unit] = hidden[at];
    old_cell[row * size + unit] = cell[at];
    cell[at] = gate[1] * cell[at] + gate[0] * gate[2];
    *y = hidden[at] = gate[3] * tanhf(cell[at]);
}

// Replaces the step's gates by the gradient at their sums.
KERNEL void lstm_step_backward(float *gates, const float *old_cell, const float *hidden_delta,
                               float *cell_delta, const float *dy, const int *lengths, int step,
                               int lanes, int size, int y_offset, int y_width) {
    int at = thread_index(), lane = at / size, unit = at % size;
    if (lane >= lanes) return;
    long row = (long)step * lanes + lane;
    gates += row * 4 * size + unit;
    if (step >= lengths[lane]) {
        for (int g = 0; g < 4; g++) gates[g * size] = 0.f;
        return;
    }
    float input = gates[0], forget = gates[size], candidate = gates[2 * size];
    float output = gates[3 * size], before = old_cell[row * size + unit];
    float squashed = tanhf(forget * before + input * candidate);
    float dh = hidden_delta[at] + dy[row * y_width + y_offset + unit];
    float dc = cell_delta[at] + dh * output * slope(TANH, squashed);
    gates[0] = dc * candidate * slope(LOGISTIC, input);
    gates[size] = dc * before * slope(LOGISTIC, forget);
    gates[2 * size] = dc * input * slope(TANH, candidate);
    gates[3 * size] = dh * squashed * slope(LOGISTIC, output);
    cell_delta[at] = dc * forget;
}
