// Batch normalisation of each channel, fused with the activation and, given `choices`, with max
// pooling: two passes each way. Padding is never read, and comes out as 0.
#include "columns.h"

enum { AHEAD = 16 << 10 };  // bytes

typedef struct {
    Window w;
    const int *lengths;
    int lanes, repeat;
    int side;  // of all cells, where that is known at compile time
} Layout;

// Calls an INLINE function, in the usual cases with the activation and the cells' side as
// constants, which unrolls their loops. Those cases also have whole vectors of channels.
#define SPECIALISED(function, ...)                              \
    if (activation == RELU && has_cells_of(1, w))               \
        function(RELU, with_side(l, 1), slice, __VA_ARGS__);    \
    else if (activation == RELU && has_cells_of(2, w))          \
        function(RELU, with_side(l, 2), slice, __VA_ARGS__);    \
    else function(activation, with_side(l, 0), slice, __VA_ARGS__);

INLINE int has_cells_of(int side, Window w) {
    int is_even = w.height % side + w.width % side + w.channels % LANES == 0;
    return is_even && w.kernel_height == side && w.kernel_width == side;
}

INLINE Layout with_side(Layout l, int side) { return l.side = side, l; }

// A few cells, which stay in the cache while their channels are walked a vector at a time. Their
// `in` and `out` count numbers, not rows.
typedef struct {
    int count;
    Cell cells[GROUP];
} Group;

INLINE int fill_group(Group *group, Layout l, int first, int slice) {
    group->count = smaller(GROUP, slice_start(slice + 1, cell_count(l.w)) - first);
    for (int i = 0; i < group->count; i++) {
        group->cells[i] = cell_at(first + i, l.w, l.lengths, l.lanes, l.repeat);
        group->cells[i].in *= l.w.channels, group->cells[i].out *= l.w.channels;
    }
    return group->count > 0;
}

#define FOR_SLICES(l)                                                        \
    PARALLEL_FOR((long)l.w.images * l.w.height * l.w.width * l.w.channels) \
    for (int slice = 0; slice < slice_count(cell_count(l.w)); slice++)

// Over a slice's groups, and in each over the channels from `c` on, of which `n` are left.
#define FOR_VECTORS(l)                                                                            \
    Group group;                                                                                  \
    for (int first = slice_start(slice, cell_count(l.w)); fill_group(&group, l, first, slice); first += GROUP) \
        for (int c = 0, n; n = l.side ? LANES : l.w.channels - c, c < l.w.channels; c += LANES)

#define FOR_CELLS for (const Cell *cell = group.cells; cell < group.cells + group.count; cell++)

#define HAS_OUTPUT (l.side || cell->out >= 0)

// Over a cell's inputs, each at `at` in the array and at `place` in the window.
#define FOR_PLACES(l)                                                                       \
    for (long line = 0, width = l.side ?: cell->width; line < (l.side ?: cell->height); line++) \
        for (long x_in = 0, place = line * width, at = cell->in + line * l.w.width * l.w.channels + c; \
             x_in < width; x_in++, place++, at += l.w.channels)

// The processor does not foresee this walk, so each load asks for what a later group will read.
INLINE Floats load_ahead(const real *x, int count) {
    __builtin_prefetch((const char *)x + AHEAD, 0, 2);
    return load(x, count);
}

INLINE void *ahead_for_writing(void *x) {
    __builtin_prefetch((const char *)x + AHEAD / 4, 1, 3);
    return x;
}

INLINE double real_inputs(Layout l) {
    return (double)real_rows(l.w.images, l.lengths, l.lanes, l.repeat) * l.w.height * l.w.width;
}

// Sums are taken about a row of the data, so a large mean does not cancel the variance.
INLINE void sum_moments(int activation, Layout l, int slice, const real *x, const real *origin, double *sums) {
    clear_slice(sums, slice, l.w.channels);
    FOR_VECTORS(l) {
        Floats centre = load(origin + c, n), sum = {0}, squares = {0};
        FOR_CELLS if (cell->is_real) FOR_PLACES(l) {
            Floats offset = load_ahead(x + at, n) - centre;
            sum += offset;
            squares += offset * offset;
        }
        add_lanes(slice_sums(sums, slice, 0, l.w.channels) + c, sum);
        add_lanes(slice_sums(sums, slice, 1, l.w.channels) + c, squares);
    }
}

INLINE void normalise(int activation, Layout l, int slice, const real *x, real *y, int *choices,
                      const float *scale, const float *shift, const float *mean,
                      const float *inverse_deviation) {
    FOR_VECTORS(l) {
        Floats centre = load_floats(mean + c, n), offset = load_floats(shift + c, n);
        Floats gain = load_floats(scale + c, n) * load_floats(inverse_deviation + c, n);
        FOR_CELLS if (HAS_OUTPUT) {
            Floats best = all(cell->is_real ? -INFINITY : 0.f);
            Ints choice = {0};
            if (cell->is_real) FOR_PLACES(l) {
                Floats value = activated(activation, (load_ahead(x + at, n) - centre) * gain + offset);
                keep_larger(&best, &choice, rounded(value), place);
            }
            store(ahead_for_writing(y + cell->out + c), best, n);
            if (choices) store_floats(ahead_for_writing(choices + cell->out + c), (Floats)choice, n);
        }
    }
}

KERNEL void batchnorm_forward(const real *x, real *y, int *choices, const float *scale,
                              const float *shift, float *running_mean, float *running_variance,
                              float *mean, float *inverse_deviation, double *sums,
                              const int *lengths, int lanes, int repeat, Window w, int activation,
                              int training, float momentum, float epsilon) {
    Layout l = {w, lengths, lanes, repeat};
    const real *origin = x + first_real_row(lengths, lanes, repeat) * w.height * w.width * w.channels;
    if (training) {
        FOR_SLICES(l) SPECIALISED(sum_moments, x, origin, sums)
        add_slices(sums, slice_count(cell_count(w)), w.channels);
    }
    double count = real_inputs(l), share = 1 / count, unbias = count / (count - 1);
    const double *squares = slice_sums(sums, 0, 1, w.channels);
#pragma omp simd
    for (int c = 0; c < w.channels; c++) {
        float centre = running_mean[c], variance = running_variance[c];
        if (training) {
            double offset = sums[c] * share, spread = squares[c] * share - offset * offset;
            centre = widened(origin[c]) + offset;
            variance = spread < 0 ? 0 : spread;
        }
        if (training && count > 1) {
            running_mean[c] += momentum * (centre - running_mean[c]);
            running_variance[c] += momentum * (variance * unbias - running_variance[c]);
        }
        mean[c] = centre;
        inverse_deviation[c] = 1.f / sqrtf(variance + epsilon);
    }
    FOR_SLICES(l) SPECIALISED(normalise, x, y, choices, scale, shift, mean, inverse_deviation)
}

INLINE Ints choices_at(const int *choices, long at, int count) {
    if (!choices) return (Ints){0};
    __builtin_prefetch((const char *)(choices + at) + AHEAD, 0, 2);
    return (Ints)load_floats(choices + at, count);
}

// Takes dy back through the activation, and sums it alone and times the centred input.
INLINE void sum_deltas(int activation, Layout l, int slice, real *dy, const real *x, const real *y,
                       const int *choices, const float *mean, double *sums) {
    clear_slice(sums, slice, l.w.channels);
    FOR_VECTORS(l) {
        Floats centre = load_floats(mean + c, n), sum = {0}, products = {0};
        FOR_CELLS if (cell->is_real && HAS_OUTPUT) {
            long out = cell->out + c;
            Floats through = rounded(load_ahead(dy + out, n) * slopes(activation, load_ahead(y + out, n))), chosen = {0};
            Ints choice = choices_at(choices, out, n);
            FOR_PLACES(l) chosen = choose(choice == (int)place, load_ahead(x + at, n), chosen);
            store(dy + out, through, n);
            sum += through;
            products += through * (chosen - centre);
        }
        add_lanes(slice_sums(sums, slice, 0, l.w.channels) + c, sum);
        add_lanes(slice_sums(sums, slice, 1, l.w.channels) + c, products);
    }
}

INLINE void input_deltas(int activation, Layout l, int slice, real *dx, const real *dy, const real *x,
                         const int *choices, const float *scale, const float *mean,
                         const float *inverse_deviation, const float *scale_gradient,
                         const float *shift_gradient) {
    float share = 1 / real_inputs(l);
    FOR_VECTORS(l) {
        Floats centre = load_floats(mean + c, n), inverse = load_floats(inverse_deviation + c, n);
        Floats gain = load_floats(scale + c, n) * inverse;
        Floats average = load_floats(shift_gradient + c, n) * share;
        Floats trend = load_floats(scale_gradient + c, n) * inverse * share;
        FOR_CELLS {
            if (!cell->is_real) {
                FOR_PLACES(l) store(dx + at, all(0.f), n);
                continue;
            }
            long out = cell->out + c;
            Floats through = HAS_OUTPUT ? load_ahead(dy + out, n) : all(0.f);
            Ints choice = choices_at(HAS_OUTPUT ? choices : NULL, out, n);
            FOR_PLACES(l) {
                Floats own = choose(choice == (int)place, through, all(0.f));
                store(dx + at, gain * (own - average - (load_ahead(x + at, n) - centre) * trend), n);
            }
        }
    }
}

// `dx` may be `x` or, without pooling, `dy`.
KERNEL void batchnorm_backward(real *dx, real *dy, const real *x, const real *y, const int *choices,
                               const float *scale, const float *mean, const float *inverse_deviation,
                               float *scale_gradient, float *shift_gradient, double *sums,
                               const int *lengths, int lanes, int repeat, Window w, int activation) {
    Layout l = {w, lengths, lanes, repeat};
    FOR_SLICES(l) SPECIALISED(sum_deltas, dy, x, y, choices, mean, sums)
    add_slices(sums, slice_count(cell_count(w)), w.channels);
    for (int c = 0; c < w.channels; c++) {
        shift_gradient[c] = sums[c];
        scale_gradient[c] = slice_sums(sums, 0, 1, w.channels)[c] * inverse_deviation[c];
    }
    FOR_SLICES(l)
        SPECIALISED(input_deltas, dx, dy, x, choices, scale, mean, inverse_deviation, scale_gradient, shift_gradient)
}
