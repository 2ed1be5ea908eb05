// Batch normalisation fused with the activation and, given `choices`, with max pooling.
//
// A block owns 32 channels of one of `slices` interleaved sets of cells, and a thread four of those
// channels. With one slice, one launch does both phases. Otherwise the first stores each block's
// sums, and in the second each block adds them all up for itself.
#include "common.cuh"

enum { SUM = 1, APPLY = 2 };
constexpr int ACROSS = 8, DOWNWARDS = BLOCK / ACROSS;  // a block's threads

struct Strip {
    int channel, slice, slices, depth, channels;
    bool is_busy;

    __device__ Strip(int slices, int channels)
        : channel((blockIdx.x / slices * ACROSS + threadIdx.x % ACROSS) * 4),
          slice(blockIdx.x % slices),
          slices(slices),
          depth(threadIdx.x / ACROSS),
          channels(channels),
          is_busy(channel < channels) {}

    // True in one thread for each channel.
    __device__ bool leads() const { return is_busy && slice == 0 && depth == 0; }

    // Gives each thread its channels' totals over the block. All threads must call this.
    __device__ void add_up(float (&sums)[8]) const {
        __shared__ float parts[WARPS][8][ACROSS];
        for (int i = 0; i < 8; i++) {
            for (int step = ACROSS; step < WARP; step *= 2) sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], step);
            if (lane_index() < ACROSS) parts[warp_index()][i][lane_index()] = sums[i];
        }
        __syncthreads();
        for (int i = 0; i < 8; i++) {
            sums[i] = 0.f;
            for (int warp = 0; warp < WARPS; warp++) sums[i] += parts[warp][i][threadIdx.x % ACROSS];
        }
    }

    // From each thread's own sums to the totals. False if this launch ends here.
    __device__ bool total(float (&sums)[8], float *partials, int phases) const {
        partials += 2 * channel;
        for (long s = depth; phases == APPLY && is_busy && s < slices; s += DOWNWARDS)
            for (int i = 0; i < 8; i++) sums[i] += partials[2 * s * channels + i];
        add_up(sums);
        if (phases == SUM && is_busy && depth == 0)
            for (int i = 0; i < 8; i++) partials[2L * slice * channels + i] = sums[i];
        return phases != SUM && is_busy;
    }

    template <class Visit>
    __device__ void for_cells(Window w, const int *lengths, int lanes, int repeat, Visit visit) const {
        for (int i = slice * DOWNWARDS + depth, end = cell_count(w); is_busy && i < end; i += slices * DOWNWARDS)
            visit(cell_at(i, w, lengths, lanes, repeat));
    }

    // Calls visit(where in the array, place in the window) for each of a cell's inputs.
    template <class Visit>
    __device__ void for_places(Cell cell, Window w, Visit visit) const {
        for (int y = 0; y < cell.height; y++)
            for (int x = 0; x < cell.width; x++)
                visit((cell.in + y * w.width + x) * channels + channel, y * cell.width + x);
    }
};

INLINE float real_inputs(Window w, const int *lengths, int lanes, int repeat) {
    return (float)real_rows(w.images, lengths, lanes, repeat) * w.height * w.width;
}

// Sums are taken about a row of the data, so a large mean does not cancel the variance.
KERNEL void batchnorm_forward(const real *x, real *y, int *choices, const float *scale,
                              const float *shift, float *running_mean, float *running_variance,
                              float *mean, float *inverse_deviation, float *partials,
                              const int *lengths, int lanes, int repeat, Window w, int activation,
                              int training, float momentum, float epsilon, int slices, int phases) {
    Strip strip(slices, w.channels);
    float sums[8] = {}, centre[4] = {}, gain[4], offset[4];
    long origin = first_real_row(lengths, lanes, repeat) * w.height * w.width * w.channels;
    for (int i = 0; i < 4 && training && strip.is_busy; i++) centre[i] = x[origin + strip.channel + i];
    if (phases & SUM)
        strip.for_cells(w, lengths, lanes, repeat, [&](Cell cell) {
            if (cell.is_real) strip.for_places(cell, w, [&](long at, int) {
                Four<real> in = load_four(x + at);
                for (int i = 0; i < 4; i++) {
                    float distance = in.at[i] - centre[i];
                    sums[i] += distance, sums[4 + i] += distance * distance;
                }
            });
        });
    if (training ? !strip.total(sums, partials, phases) : !strip.is_busy) return;

    float count = real_inputs(w, lengths, lanes, repeat);
    for (int i = 0, c = strip.channel; i < 4; i++, c++) {
        float moved = sums[i] / count, variance = bounded(sums[4 + i] / count - moved * moved, 0.f, INFINITY);
        if (training) centre[i] += moved;
        else centre[i] = running_mean[c], variance = running_variance[c];
        float inverse = 1.f / sqrtf(variance + epsilon);
        gain[i] = scale[c] * inverse, offset[i] = shift[c];
        if (!strip.leads()) continue;
        mean[c] = centre[i], inverse_deviation[c] = inverse;
        if (training && count > 1) {
            running_mean[c] += momentum * (centre[i] - running_mean[c]);
            running_variance[c] += momentum * (variance * count / (count - 1) - running_variance[c]);
        }
    }
    strip.for_cells(w, lengths, lanes, repeat, [&](Cell cell) {
        if (cell.out < 0) return;
        Four<real> best;
        Four<int> choice = {};
        for (int i = 0; i < 4; i++) best.at[i] = cell.is_real ? -INFINITY : 0.f;
        if (cell.is_real) strip.for_places(cell, w, [&](long at, int place) {
            Four<real> in = load_four(x + at);
            for (int i = 0; i < 4; i++) {
                real value = activate(activation, (in.at[i] - centre[i]) * gain[i] + offset[i]);
                if (value > best.at[i] || value != value) best.at[i] = value, choice.at[i] = place;
            }
        });
        store_four(y + cell.out * w.channels + strip.channel, best);
        if (choices) store_four(choices + cell.out * w.channels + strip.channel, choice);
    });
}

// A cell's delta, taken back through the activation, and which place gets it.
struct Through {
    float delta[4] = {};
    Four<int> choice = {};

    __device__ Through(const real *dy, const real *y, const int *choices, Cell cell, Strip strip, int activation) {
        if (!cell.is_real || cell.out < 0) return;
        long at = cell.out * strip.channels + strip.channel;
        Four<real> given = load_four(dy + at), out = load_four(y + at);
        for (int i = 0; i < 4; i++) delta[i] = rounded(given.at[i] * slope(activation, out.at[i]));
        if (choices) choice = load_four(choices + at);
    }

    __device__ float operator()(int i, int place) const { return choice.at[i] == place ? delta[i] : 0.f; }
};

// `dx` may be `x` or, without pooling, `dy`.
KERNEL void batchnorm_backward(real *dx, const real *dy, const real *x, const real *y,
                               const int *choices, const float *scale, const float *mean,
                               const float *inverse_deviation, float *scale_gradient,
                               float *shift_gradient, float *partials, const int *lengths, int lanes,
                               int repeat, Window w, int activation, int slices, int phases) {
    Strip strip(slices, w.channels);
    float sums[8] = {}, centre[4] = {}, gain[4], average[4], trend[4];
    for (int i = 0; i < 4 && strip.is_busy; i++) centre[i] = mean[strip.channel + i];
    if (phases & SUM)
        strip.for_cells(w, lengths, lanes, repeat, [&](Cell cell) {
            Through through(dy, y, choices, cell, strip, activation);
            if (cell.is_real) strip.for_places(cell, w, [&](long at, int place) {
                Four<real> in = load_four(x + at);
                for (int i = 0; i < 4; i++)
                    sums[i] += through(i, place), sums[4 + i] += through(i, place) * (in.at[i] - centre[i]);
            });
        });
    if (!strip.total(sums, partials, phases)) return;

    float count = real_inputs(w, lengths, lanes, repeat);
    for (int i = 0, c = strip.channel; i < 4; i++, c++) {
        float inverse = inverse_deviation[c];
        gain[i] = scale[c] * inverse;
        average[i] = sums[i] / count, trend[i] = sums[4 + i] * inverse * inverse / count;
        if (strip.leads()) shift_gradient[c] = sums[i], scale_gradient[c] = sums[4 + i] * inverse;
    }
    strip.for_cells(w, lengths, lanes, repeat, [&](Cell cell) {
        Through through(dy, y, choices, cell, strip, activation);
        strip.for_places(cell, w, [&](long at, int place) {
            Four<real> values = load_four(x + at);
            for (int i = 0; i < 4; i++) {
                float explained = average[i] + (values.at[i] - centre[i]) * trend[i];
                values.at[i] = cell.is_real ? gain[i] * (through(i, place) - explained) : 0.f;
            }
            store_four(dx + at, values);
        });
    });
}
