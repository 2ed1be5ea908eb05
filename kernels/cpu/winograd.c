// Convolutions of 3 x 3 or 5 x 5 with a stride of 1, by Winograd's method: 36 or 64 products for a
// tile of 4 x 4 outputs, in place of 144 or 400. Channels and filters come in multiples of 16.
//
// Inputs and weights are transformed, multiplied as one matrix product for each point, and
// transformed back. That is done for `tiles` tiles and `columns` outputs at a time, so that the
// three arrays in between stay in the cache. Each has a padded matrix for each point.
#ifndef BFLOAT16  // whose 8 bits would not survive the transforms
#include "product.h"
#include "winograd.h"

#define WITH_KERNEL(side, function, ...) (side == 3 ? function(3, __VA_ARGS__) : function(5, __VA_ARGS__))

// From one point's matrix to the next. The spare line keeps them in different sets of the cache.
INLINE long point_step(long rows, long columns) { return rows * pieces(columns, 64) * 64 + 16; }

// Images, and where their tiles lie.
typedef struct {
    const float *base;
    int height, width, channels, top, left, tiles_down, tiles_across;
} Tiled;

INLINE Tiled inputs_of(const float *x, Window w) {
    return (Tiled){x, w.height, w.width, w.channels, w.top, w.left,
                   pieces(w.out_height, SIDE), pieces(w.out_width, SIDE)};
}

INLINE Tiled outputs_of(const float *y, Window w, int filters) {
    return (Tiled){y, w.out_height, w.out_width, filters, 0, 0,
                   pieces(w.out_height, SIDE), pieces(w.out_width, SIDE)};
}

INLINE int tile_count(Window w) { return w.images * pieces(w.out_height, SIDE) * pieces(w.out_width, SIDE); }

INLINE Square tile_at(Tiled t, int tile) {
    long line = tile / t.tiles_across, image = line / t.tiles_down;
    int y = line % t.tiles_down * SIDE - t.top, x = tile % t.tiles_across * SIDE - t.left;
    float *corner = (float *)t.base + ((image * t.height + y) * t.width + x) * t.channels;
    return (Square){corner, (long)t.width * t.channels, t.channels, -y, t.height - y, -x, t.width - x};
}

INLINE Square moved(Square square, long by) { return square.base += by, square; }

// `count` tiles from `first` on, and `columns` of their channels, to or from rows of `matrices`.
INLINE void transform_tiles(int kernel, int kind, Tiled images, int first, int count, int columns,
                            float *matrices, long step) {
    int points = kernel + SIDE - 1;
#pragma omp for schedule(static)
    for (long row = 0; row < count; row++) {
        Square tile = tile_at(images, first + row), values = whole_square(matrices + row * columns, step, points);
        for (int c = 0; c < columns; c += LANES)
            if (kind == COLLECT) transform(kind, moved(values, c), moved(tile, c), SIDE, points);
            else transform(kind, moved(tile, c), moved(values, c), kind == SPREAD ? points : SIDE, points);
    }
}

// Each point's matrix comes out as `pack` would leave it. If `form` is PLAIN, the weight's rows are
// the inner axis, and the kernel is turned round: the input's gradient is that convolution of dy.
INLINE void transform_weights(int kernel, Rows weight, int form, int columns, int inner, float *packed, long step) {
    enum { SLAB = 32 };
    static _Thread_local _Alignas(64) float taps[25 * (SLAB * PANEL + 16)];
    int points = kernel + SIDE - 1, count = kernel * kernel, chunks = pieces(inner, SLAB);
#pragma omp for schedule(static)
    for (int task = 0; task < pieces(columns, PANEL) * chunks; task++) {
        int column = task / chunks * PANEL, width = smaller(PANEL, columns - column);
        int first = task % chunks * SLAB, depth = smaller(SLAB, inner - first);
        long corner = form == PLAIN ? first * weight.stride + column : column * weight.stride + first;
        for (int tap = 0; tap < count; tap++) {
            Rows part = {weight.base + corner + tap * (weight.stride / count), weight.stride};
            pack(taps + (form == PLAIN ? count - 1 - tap : tap) * (SLAB * PANEL + 16), part, form, width, depth);
        }
        float *out = packed + packed_at(first, column, columns, inner);
        for (int k = 0; k < depth; k++)
            for (int at = k * PANEL; at < k * PANEL + width; at += LANES)
                transform(EVALUATE, whole_square(taps + at, SLAB * PANEL + 16, kernel),
                          whole_square(out + at, step, points), kernel, points);
    }
}

INLINE void convolve(int kernel, const float *x, Rows weight, int form, float *y, float *inputs,
                     float *weights, float *outputs, Window w, int filters, int tiles, int columns) {
    int points = kernel + SIDE - 1, inner = w.channels;
    long in_step = point_step(tiles, inner), weight_step = point_step(inner, columns);
    long out_step = point_step(tiles, columns);
    for (int column = 0; column < filters; column += columns) {
        int width = smaller(columns, filters - column);
        Rows part = {weight.base + column * (form == PLAIN ? 1 : weight.stride), weight.stride};
        transform_weights(kernel, part, form, width, inner, weights, weight_step);
        for (int first = 0; first < tile_count(w); first += tiles) {
            int count = smaller(tiles, tile_count(w) - first);
            if (!column || tiles < tile_count(w))
                transform_tiles(kernel, SPREAD, inputs_of(x, w), first, count, inner, inputs, in_step);
#pragma omp for schedule(static)
            for (int p = 0; p < points * points; p++)
                multiply_packed((Sums){outputs + p * out_step, width}, (Rows){inputs + p * in_step, inner},
                                PLAIN, weights + p * weight_step, count, width, inner, OVERWRITE);
            transform_tiles(kernel, COLLECT, outputs_of(y + column, w, filters), first, count, width, outputs, out_step);
        }
    }
}

// The forward pass or, with `is_backward`, the input's gradient. Then x is dy, and `w` slides over it.
KERNEL void winograd_convolve(const float *x, const float *weight, float *y, float *inputs, float *weights,
                              float *outputs, Window w, int filters, int tiles, int columns, int is_backward) {
    Rows rows = {weight, (long)w.kernel_height * w.kernel_width * (is_backward ? filters : w.channels)};
#pragma omp parallel
    WITH_KERNEL(w.kernel_height, convolve, x, rows, is_backward ? PLAIN : TRANSPOSED, y, inputs, weights,
                outputs, w, filters, tiles, columns);
}

INLINE void weight_gradient(int kernel, const float *x, const float *dy, float *gradient, float *inputs,
                            float *weights, float *outputs, Window w, int filters, int tiles, int columns) {
    int points = kernel + SIDE - 1, channels = w.channels;
    long in_step = point_step(tiles, channels), weight_step = point_step(channels, columns);
    long out_step = point_step(tiles, columns);
    for (int filter = 0; filter < filters; filter += columns) {
        int height = smaller(columns, filters - filter);
        for (int first = 0; first < tile_count(w); first += tiles) {
            int count = smaller(tiles, tile_count(w) - first);
            if (!filter || tiles < tile_count(w))
                transform_tiles(kernel, SPREAD, inputs_of(x, w), first, count, channels, inputs, in_step);
            transform_tiles(kernel, EVALUATE, outputs_of(dy + filter, w, filters), first, count, height, outputs, out_step);
#pragma omp for schedule(static)
            for (int p = 0; p < points * points; p++)
                for (int c = 0; c < channels; c += BLOCK_COLUMNS)
                    multiply((Sums){weights + p * weight_step + c, channels}, (Rows){outputs + p * out_step, height},
                             TRANSPOSED, (Rows){inputs + p * in_step + c, channels}, PLAIN, height,
                             smaller(BLOCK_COLUMNS, channels - c), count, first ? ADD : OVERWRITE);
        }
#pragma omp for schedule(static)
        for (long f = 0; f < height; f++)
            for (int c = 0; c < channels; c += LANES)
                transform(COLLECT, whole_square(weights + f * channels + c, weight_step, points),
                          whole_square(gradient + (filter + f) * kernel * kernel * channels + c, channels, kernel),
                          kernel, points);
    }
}

KERNEL void winograd_weight_gradient(const float *x, const float *dy, float *gradient, float *inputs,
                                     float *weights, float *outputs, Window w, int filters, int tiles,
                                     int columns) {
#pragma omp parallel
    WITH_KERNEL(w.kernel_height, weight_gradient, x, dy, gradient, inputs, weights, outputs, w, filters, tiles, columns);
}
#endif
