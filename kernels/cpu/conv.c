// Direct convolution. Each tap, which is one place in the kernel, is a product between the pixels
// that it meets and its own weights. Those pixels are read where they lie, and the zeros round an
// image are skipped, which spares half of the work for 5 x 5 on 4 x 4.
#include "product.h"

// With fewer channels a tap's product is too short. A piece of the patch then takes its place, and
// is gathered for one block of windows at a time.
enum { FEW_CHANNELS = 16, PIECE = 128 };

// A small weight has too few blocks for the threads, so its gradient is summed in slices.
enum { SMALL_WEIGHT = 1 << 14, SLICES = 16 };

typedef struct {
    int count, windows[BLOCK_ROWS], pixels[BLOCK_ROWS];
} Pairs;

enum { BY_WINDOWS, BY_PIXELS };

INLINE int patch_size(Window w) { return w.kernel_height * w.kernel_width * w.channels; }
INLINE int window_count(Window w) { return w.images * w.out_height * w.out_width; }

// The first window that is at `offset` or beyond.
INLINE int window_from(int offset, int stride) {
    return offset <= 0 ? 0 : stride == 1 ? offset : (offset + stride - 1) / stride;
}

// Which window meets which pixel at a tap, for `count` windows or pixels. Those are numbered from
// `first`, and the others from 0.
static void pair_up(Pairs *pairs, Window w, int tap, int by, int first, int count) {
    int down = tap / w.kernel_width - w.top, right = tap % w.kernel_width - w.left;
    int height = by == BY_PIXELS ? w.height : w.out_height, width = by == BY_PIXELS ? w.width : w.out_width;
    int x = first % width, y = first / width % height, image = first / width / height, found = 0;
    int lowest = window_from(-right, w.stride_x);
    int highest = smaller(window_from(w.width - right, w.stride_x), w.out_width);
    for (int run; count > 0; count -= run, x = 0, image += ++y == height, y = y == height ? 0 : y) {
        run = smaller(width - x, count);
        int out_y = by == BY_PIXELS ? window_from(y - down, w.stride_y) : y, in_y = out_y * w.stride_y + down;
        if (in_y < 0 || in_y >= w.height || out_y >= w.out_height || (by == BY_PIXELS && in_y != y)) continue;
        int begin = larger(lowest, by == BY_PIXELS ? window_from(x - right, w.stride_x) : x);
        int end = smaller(highest, by == BY_PIXELS ? window_from(x + run - right, w.stride_x) : x + run);
        int window = (image * w.out_height + out_y) * w.out_width - (by == BY_WINDOWS) * first;
        int pixel = (image * w.height + in_y) * w.width + right - (by == BY_PIXELS) * first;
        for (int i = begin; i < end; i++, found++) {
            pairs->windows[found] = window + i;
            pairs->pixels[found] = pixel + i * w.stride_x;
        }
    }
    pairs->count = found;
}

// Numbers `from` to `from + size` of the patches of `count` windows. Lines are copied in whole
// vectors, since masked stores are slow. The next line, or the row's spare end, takes the excess.
static Rows gather_patches(const real *input, Window w, int first, int count, int from, int size) {
    static _Thread_local _Alignas(64) real patches[BLOCK_ROWS * (PIECE + LANES)];
    int line = w.kernel_width * w.channels, stride = (pieces(size, LANES) + 1) * LANES;
    int x = first % w.out_width, y = first / w.out_width % w.out_height, step = w.stride_x * w.channels;
    long image = first / w.out_width / w.out_height, row_size = w.width * w.channels;
    for (int r = 0, run; r < count; r += run, x = 0, image += ++y == w.out_height, y %= w.out_height) {
        run = smaller(w.out_width - x, count - r);
        for (int ky = from / line; ky * line < from + size; ky++) {
            int row = y * w.stride_y - w.top + ky, left = (x * w.stride_x - w.left) * w.channels;
            int least = larger(from - ky * line, 0), most = smaller(from + size - ky * line, line);
            long start = (image * w.height + row) * row_size, end = row < 0 || row >= w.height ? 0 : row_size;
            long readable = smaller(end, (long)w.images * w.height * row_size - start - LANES);
            const real *source = input + start;
            real *target = patches + r * stride + ky * line - from;
            for (int n = 0; n < run; n++, left += step, target += stride) {
                if (left + least >= 0 && left + most <= readable) {
                    for (int i = least; i < most; i += LANES) copy_lanes(target + i, source + left + i);
                    continue;
                }
                for (int i = least; i < most; i += LANES) store(target + i, all(0.f), LANES);
                for (int i = larger(least, -left); i < smaller(most, end - left); i++) target[i] = source[left + i];
            }
        }
    }
    return (Rows){patches, stride};
}

// One block of y or, by pixels, of dx: the sum over the taps.
static void sum_taps(Sums sums, const real *input, const real *weight, Window w, int filters,
                     int by, Block block) {
    long patch = patch_size(w);
    Pairs pairs;
    for (int r = 0; r < block.rows; r++) memset(sums.base + r * sums.stride, 0, block.columns * sizeof(float));
    for (int tap = 0; tap < w.kernel_height * w.kernel_width; tap++, weight += w.channels) {
        pair_up(&pairs, w, tap, by, block.first_row, block.rows);
        sums.index = by == BY_PIXELS ? pairs.pixels : pairs.windows;
        if (by == BY_PIXELS)
            multiply(sums, (Rows){input, filters, pairs.windows}, PLAIN,
                     (Rows){weight + block.first_column, patch}, PLAIN,
                     pairs.count, block.columns, filters, ADD);
        else
            multiply(sums, (Rows){input, w.channels, pairs.pixels}, PLAIN,
                     (Rows){weight + block.first_column * patch, patch}, TRANSPOSED,
                     pairs.count, block.columns, w.channels, ADD);
    }
}

INLINE long work(Window w, int filters) {
    return (long)window_count(w) * patch_size(w) * filters / PRODUCTS_PER_ELEMENT;
}

KERNEL void conv_forward(const real *x, const real *weight, real *y, Window w, int filters) {
    Grid grid = grid_of(window_count(w), filters, 1);
    long patch = patch_size(w);
    PARALLEL_FOR(work(w, filters))
    for (int index = 0; index < grid.count; index++) {
        Block block = block_at(grid, index);
        Sums sums = open_block(y, grid, block);
        if (w.channels >= FEW_CHANNELS) sum_taps(sums, x, weight, w, filters, BY_WINDOWS, block);
        for (int from = 0; w.channels < FEW_CHANNELS && from < patch; from += PIECE) {
            int size = smaller(PIECE, patch - from);
            multiply(sums, gather_patches(x, w, block.first_row, block.rows, from, size), PLAIN,
                     (Rows){weight + block.first_column * patch + from, patch}, TRANSPOSED,
                     block.rows, block.columns, size, from ? ADD : OVERWRITE);
        }
        close_block(y, grid, block);
    }
}

KERNEL void conv_input_gradient(const real *dy, const real *weight, real *dx, Window w, int filters) {
    Grid grid = grid_of(w.images * w.height * w.width, w.channels, 1);
    PARALLEL_FOR(work(w, filters))
    for (int index = 0; index < grid.count; index++) {
        Block block = block_at(grid, index);
        sum_taps(open_block(dx, grid, block), dy, weight, w, filters, BY_PIXELS, block);
        close_block(dx, grid, block);
    }
}

// What the windows from `first` on give to one block of one tap's gradient.
static void add_windows(float *gradient, const real *x, const real *dy, Window w, int filters,
                        int tap, Block block, int first, int mode) {
    long patch = patch_size(w);
    int count = smaller(BLOCK_ROWS, window_count(w) - first);
    Sums sums = {gradient + block.first_row * patch + tap * w.channels + block.first_column, patch};
    Rows deltas = {dy + (long)first * filters + block.first_row, filters}, inputs;
    Pairs pairs;
    if (w.channels < FEW_CHANNELS) {
        inputs = gather_patches(x, w, first, count, block.first_column, block.columns);
    } else {
        pair_up(&pairs, w, tap, BY_WINDOWS, first, count);
        count = pairs.count, deltas.index = pairs.windows;
        inputs = (Rows){x + block.first_column, w.channels, pairs.pixels};
    }
    multiply(sums, deltas, TRANSPOSED, inputs, PLAIN, block.rows, block.columns, count, mode);
}

// `scratch` has room for SLICES small weights.
KERNEL void conv_weight_gradient(const real *x, const real *dy, float *gradient, float *scratch,
                                 Window w, int filters) {
    _Static_assert((int)PIECE >= BLOCK_COLUMNS, "a block of the gradient is one piece");
    long size = (long)filters * patch_size(w);
    int taps = w.channels < FEW_CHANNELS ? 1 : w.kernel_height * w.kernel_width;
    int stretches = pieces(window_count(w), BLOCK_ROWS);
    int slices = size <= SMALL_WEIGHT ? smaller(SLICES, stretches) : 1;
    Grid grid = grid_of(filters, patch_size(w) / taps, taps * slices);
#pragma omp parallel if (work(w, filters) >= LEAST_SHARED_WORK)
    for (int round = 0; round < stretches; round += slices)
        // A static schedule gives a task to the same thread in each round, so none need wait.
#pragma omp for schedule(static, 1) nowait
        for (int task = 0; task < slices * taps * grid.count; task++) {
            int slice = task % slices, tap = task / slices % taps;
            if (round + slice < stretches)
                add_windows(slice ? scratch + slice * size : gradient, x, dy, w, filters, tap,
                            block_at(grid, task / slices / taps), (round + slice) * BLOCK_ROWS,
                            round ? ADD : OVERWRITE);
        }
    for (int slice = 1; slice < slices; slice++)
        for (long i = 0; i < size; i++) gradient[i] += scratch[slice * size + i];
}
