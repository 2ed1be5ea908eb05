// Makes a batch from a pool of rows as they are stored: `bytes`, or else `floats`.
#include "common.cuh"

// One thread per element.
KERNEL void gather(const char *bytes, const float *floats, const int *picks, const float *mean,
                   const float *deviation, real *x, int rows, int height, int width, int channels,
                   int period, float clip) {
    int size = height * width * channels;
    long at = thread_index(), r = at / size;
    if (r >= rows) return;
    const int *pick = picks + r * PICK_FIELDS;
    int index = at - r * size, pixel = index / channels, row = pick[SOURCE];
    int y = pixel / width - pick[DOWN], column = pixel % width - pick[RIGHT];
    int down = pixel / width - pick[CUT_TOP], across = pixel % width - pick[CUT_LEFT];
    bool is_cut = 0 <= down && down < pick[CUT_SIDE] && 0 <= across && across < pick[CUT_SIDE];
    if (row < 0 || is_cut || y < 0 || y >= height || column < 0 || column >= width) {
        x[at] = 0.f;
        return;
    }
    index = (y * width + (pick[FLIP] ? width - 1 - column : column)) * channels + index % channels;
    int from = index - pick[DELAY];
    if (from < 0 || from >= size) row = pick[NEIGHBOUR], from += from < 0 ? size : -size;
    long stored = (long)row * size + from, scaling = (long)pick[SCALING] * period + index % period;
    float value = bytes ? (unsigned char)bytes[stored] : floats[stored];
    x[at] = normalised(value, mean[scaling], deviation[scaling], clip);
}
