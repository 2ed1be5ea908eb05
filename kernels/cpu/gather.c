// Makes a batch from a pool of rows as they are stored: `bytes`, or else `floats`.
#include "common.h"

typedef struct {
    const unsigned char *bytes;
    const float *floats, *mean, *deviation;
    int period;  // of the mean and deviation
    float clip;
} Source;

INLINE float stored(Source s, long at) { return s.bytes ? s.bytes[at] : s.floats[at]; }

// Normalises `count` numbers from `at` in the pool, as those from `index` in a row.
static void copy_run(real *restrict out, Source s, long at, int index, int count) {
    if (s.period == 1) {
        float mean = *s.mean, deviation = *s.deviation;
        for (int i = 0; i < count; i++) out[i] = narrowed(normalised(stored(s, at + i), mean, deviation, s.clip));
        return;
    }
    for (int done = 0, phase = index % s.period, run; done < count; done += run, phase = 0) {
        run = smaller(s.period - phase, count - done);
        for (int i = 0; i < run; i++)
            out[done + i] = narrowed(
                normalised(stored(s, at + done + i), s.mean[phase + i], s.deviation[phase + i], s.clip));
    }
}

static void move_image(real *out, Source s, const int *pick, int height, int width, int channels) {
    int line = width * channels, right = pick[RIGHT];
    int left = larger(right, 0), count = width - (right < 0 ? -right : right);
    int from = pick[FLIP] ? left : left - right;  // the first column that is kept
    for (int y = larger(pick[DOWN], 0); y < smaller(height + pick[DOWN], height) && count > 0; y++) {
        int index = (y - pick[DOWN]) * line + from * channels;
        real *run = out + y * line + left * channels;
        copy_run(run, s, (long)pick[SOURCE] * height * line + index, index, count * channels);
        for (real *a = run, *b = run + (count - 1) * channels; pick[FLIP] && a < b; b -= 2 * channels)
            for (int c = 0; c < channels; c++, a++, b++) {
                real swapped = *a;
                *a = *b, *b = swapped;
            }
    }
}

static void cut_out(real *out, const int *pick, int height, int width, int channels) {
    int left = larger(pick[CUT_LEFT], 0), right = smaller(pick[CUT_LEFT] + pick[CUT_SIDE], width);
    int top = larger(pick[CUT_TOP], 0), bottom = smaller(pick[CUT_TOP] + pick[CUT_SIDE], height);
    for (long y = top; y < bottom && left < right; y++)
        memset(out + (y * width + left) * channels, 0, (right - left) * channels * sizeof(real));
}

KERNEL void gather(const char *bytes, const float *floats, const int *picks, const float *mean,
                   const float *deviation, real *x, int rows, int height, int width, int channels,
                   int period, float clip) {
    long size = (long)height * width * channels;
    PARALLEL_FOR(rows * size)
    for (long r = 0; r < rows; r++) {
        const int *pick = picks + r * PICK_FIELDS;
        long scaling = (long)pick[SCALING] * period, row = pick[SOURCE] * size, next = pick[NEIGHBOUR] * size;
        Source s = {(const unsigned char *)bytes, floats, mean + scaling, deviation + scaling, period, clip};
        real *out = x + r * size;
        int delay = pick[DELAY], is_moved = pick[DOWN] || pick[RIGHT] || pick[FLIP];
        if (row < 0 || is_moved) memset(out, 0, size * sizeof(real));
        if (row < 0) continue;
        if (is_moved) {
            move_image(out, s, pick, height, width, channels);
        } else if (delay >= 0) {
            copy_run(out, s, next + size - delay, 0, delay);
            copy_run(out + delay, s, row, delay, size - delay);
        } else {
            copy_run(out, s, row - delay, 0, size + delay);
            copy_run(out + size + delay, s, next, size + delay, -delay);
        }
        cut_out(out, pick, height, width, channels);
    }
}
