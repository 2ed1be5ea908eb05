// One direction of an LSTM. The gates are input, forget, candidate and output, as in PyTorch.
// The plain form is a product and a launch for each step. The tuned one is a launch for all steps.
#include "common.cuh"

// One unit's step. Pointers are at the unit's first gate, and `recurrent` has its four products.
INLINE void advance(real *gates, const float (&recurrent)[4], const float *input_bias,
                    const float *hidden_bias, float &hidden, float &cell, int size) {
    float gate[4];
    for (int g = 0, c = 0; g < 4; g++, c += size) {
        float sum = gates[c] + recurrent[g] + input_bias[c] + hidden_bias[c];
        gates[c] = gate[g] = g == 2 ? tanhf(sum) : logistic(sum);
    }
    cell = gate[1] * cell + gate[0] * gate[2];
    hidden = gate[3] * tanhf(cell);
}

// Replaces one unit's gates by the gradient at their sums.
INLINE void retreat(real *gates, float old_cell, float dh, float &cell_delta, int size) {
    float input = gates[0], forget = gates[size], candidate = gates[2 * size], output = gates[3 * size];
    float squashed = tanhf(forget * old_cell + input * candidate);
    float dc = cell_delta + dh * output * slope(TANH, squashed);
    gates[0] = dc * candidate * slope(LOGISTIC, input);
    gates[size] = dc * old_cell * slope(LOGISTIC, forget);
    gates[2 * size] = dc * input * slope(TANH, candidate);
    gates[3 * size] = dh * squashed * slope(LOGISTIC, output);
    cell_delta = dc * forget;
}

// Zeroes the state of each lane whose flag is set, or of all if there are no flags.
KERNEL void lstm_reset(float *hidden, float *cell, const int *reset, int lanes, int size) {
    int at = thread_index();
    if (at < lanes * size && (!reset || reset[at / size])) hidden[at] = cell[at] = 0.f;
}

// One thread per unit of each lane, as in the next.
KERNEL void lstm_step(real *gates, const float *recurrent, const float *input_bias,
                      const float *hidden_bias, float *hidden, float *cell, real *old_hidden,
                      float *old_cell, real *y, const int *lengths, int step, int lanes, int size,
                      int y_offset, int y_width) {
    int at = thread_index(), lane = at / size, unit = at % size;
    if (lane >= lanes) return;
    long row = (long)step * lanes + lane;
    y += row * y_width + y_offset + unit;
    if (step >= lengths[lane]) {
        *y = old_hidden[row * size + unit] = 0.f;
        return;
    }
    old_hidden[row * size + unit] = hidden[at];
    old_cell[row * size + unit] = cell[at];
    float products[4];
    for (int g = 0; g < 4; g++) products[g] = recurrent[(lane * 4 + g) * size + unit];
    advance(gates + row * 4 * size + unit, products, input_bias + unit, hidden_bias + unit, hidden[at], cell[at], size);
    *y = hidden[at];
}

KERNEL void lstm_step_backward(real *gates, const float *old_cell, const float *hidden_delta,
                               float *cell_delta, const real *dy, const int *lengths, int step,
                               int lanes, int size, int y_offset, int y_width) {
    int at = thread_index(), lane = at / size, unit = at % size;
    if (lane >= lanes) return;
    long row = (long)step * lanes + lane;
    gates += row * 4 * size + unit;
    if (step < lengths[lane])
        retreat(gates, old_cell[row * size + unit], hidden_delta[at] + dy[row * y_width + y_offset + unit],
                cell_delta[at], size);
    else
        for (int g = 0; g < 4; g++) gates[g * size] = 0.f;
}

// A vector times a matrix of at most 4 BLOCK columns, by a whole block. Threads take four columns
// each, and those left over split the rows. The matrix stays in the cache from step to step.
struct BlockProduct {
    float vector[4 * BLOCK], parts[4 * BLOCK];

    __device__ static int splits(int columns) { return 4 * BLOCK / columns; }

    // All threads must call this, once they have written `vector`.
    __device__ void multiply(const real *matrix, int rows, int columns) {
        int column = 4 * threadIdx.x % columns, split = 4 * threadIdx.x / columns, step = splits(columns);
        float sums[4] = {};
        __syncthreads();
#pragma unroll 8
        for (int r = split < step ? split : rows; r < rows; r += step) {
            Four<real> weights = load_four(matrix + r * columns + column);
            for (int i = 0; i < 4; i++) sums[i] += vector[r] * weights.at[i];
        }
        for (int i = 0; i < 4; i++) parts[4 * threadIdx.x + i] = sums[i];
        __syncthreads();
    }

    __device__ float result(int column, int columns) const {
        float sum = 0.f;
        for (int split = 0; split < splits(columns); split++) sum += parts[split * columns + column];
        return sum;
    }
};

// One block per lane and one thread per unit, as in the next. `size` is a multiple of 4.
KERNEL void lstm_forward(real *gates, const real *transposed, const float *input_bias,
                         const float *hidden_bias, float *hidden, float *cell, real *old_hidden,
                         float *old_cell, real *y, const int *lengths, const int *reset, int steps,
                         int lanes, int size, int y_offset, int y_width, int reverse) {
    __shared__ BlockProduct product;
    int lane = blockIdx.x, unit = threadIdx.x, length = lengths[lane], at = lane * size + unit;
    bool is_unit = unit < size, is_carried = is_unit && reset && !reset[lane];
    float h = is_carried ? hidden[at] : 0.f, c = is_carried ? cell[at] : 0.f;
    for (int done = 0; done < length; done++) {
        long row = (long)(reverse ? length - 1 - done : done) * lanes + lane;
        if (is_unit) product.vector[unit] = rounded(h);
        product.multiply(transposed, size, 4 * size);
        if (!is_unit) continue;
        old_hidden[row * size + unit] = h, old_cell[row * size + unit] = c;
        float products[4];
        for (int g = 0; g < 4; g++) products[g] = product.result(g * size + unit, 4 * size);
        advance(gates + row * 4 * size + unit, products, input_bias + unit, hidden_bias + unit, h, c, size);
        y[row * y_width + y_offset + unit] = h;
    }
    if (!is_unit) return;
    hidden[at] = h, cell[at] = c;
    for (long row = (long)length * lanes + lane; row < (long)steps * lanes; row += lanes)
        y[row * y_width + y_offset + unit] = old_hidden[row * size + unit] = 0.f;
}

KERNEL void lstm_backward(real *gates, const real *weight, const float *old_cell, const real *dy,
                          const int *lengths, int steps, int lanes, int size, int y_offset,
                          int y_width, int reverse) {
    __shared__ BlockProduct product;
    int lane = blockIdx.x, unit = threadIdx.x, length = lengths[lane];
    float hidden_delta = 0.f, cell_delta = 0.f;
    for (int done = 0; done < length; done++) {
        long row = (long)(reverse ? done : length - 1 - done) * lanes + lane;
        if (unit < size) {
            real *own = gates + row * 4 * size + unit;
            retreat(own, old_cell[row * size + unit], hidden_delta + dy[row * y_width + y_offset + unit],
                    cell_delta, size);
            for (int g = 0; g < 4; g++) product.vector[g * size + unit] = own[g * size];
        }
        product.multiply(weight, 4 * size, size);
        if (unit < size) hidden_delta = product.result(unit, size);
    }
    for (long row = (long)length * lanes + lane; unit < size && row < (long)steps * lanes; row += lanes)
        for (int g = 0; g < 4; g++) gates[(row * 4 + g) * size + unit] = 0.f;
}
