// What the C and CUDA kernels must agree on. The includer defines INLINE.
//
// Both are built twice: `real`, the type of activations and of the products' inputs, is float in
// one build, and with BFLOAT16 defined it has 16 bits. Arithmetic is in float either way.
#pragma once

typedef union {
    float value;
    unsigned bits;
} FloatBits;

INLINE float from_bfloat16(unsigned short half) {
    FloatBits x;
    x.bits = (unsigned)half << 16;
    return x.value;
}

// To the nearest, and ties to even. The carry could make a number of a NaN.
INLINE unsigned short to_bfloat16(float value) {
    FloatBits x;
    x.value = value;
    return value == value ? (x.bits + 0x7fff + (x.bits >> 16 & 1)) >> 16 : 0x7fc0;
}

// Written with comparisons that let NaN through, which fminf and fmaxf do not.
INLINE float bounded(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

// In the order of hpcdl.native.backends.base.ACTIVATIONS.
enum { LINEAR, RELU, LEAKY, TANH, LOGISTIC };

// The activation's derivative, from its output.
INLINE float slope(int activation, float y) {
    switch (activation) {
        case RELU: return y > 0.f ? 1.f : 0.f;
        case LEAKY: return y > 0.f ? 1.f : 0.1f;
        case TANH: return 1.f - y * y;
        case LOGISTIC: return y * (1.f - y);
        default: return 1.f;
    }
}

// In the order of hpcdl.native.backends.base.POINTWISE_LOSSES.
enum { MSE, MAE, HUBER, BINARY };

typedef struct {
    float loss, slope;
} Pointwise;

INLINE Pointwise pointwise(int kind, float output, float target, float width) {
    float error = output - target;
    Pointwise at = {error * error, 2.f * error};
    if (kind == MAE) {
        at.loss = fabsf(error);
        at.slope = (error > 0.f) - (error < 0.f);
    } else if (kind == HUBER) {
        at.slope = bounded(error, -width, width);
        at.loss = at.slope * (error - 0.5f * at.slope);
    } else if (kind == BINARY) {
        // The log-odds of being wrong, whose exponential is taken only where it cannot overflow.
        float wrong = target > 0.f ? -output : output, weight = target > 0.f ? target : 1.f;
        float odds = fabsf(wrong) > 46.f ? 0.f : expf(-fabsf(wrong));
        at.loss = weight * ((wrong < 0.f ? 0.f : wrong) + log1pf(odds));
        at.slope = (target > 0.f ? -weight : weight) * (wrong < 0.f ? odds : 1.f) / (1.f + odds);
    }
    if (target != target) at.loss = at.slope = 0.f;
    return at;
}

// In the order of hpcdl.native.backends.base.StepScalars.
enum { RATE, FIRST_CORRECTION, SECOND_CORRECTION, GRADIENT_SCALE };

#define LEAST_MUON_NORM 1e-7f  // as in hpcdl.native.backends.base

// As hpcdl.native.backends.base.Window.
typedef struct {
    int images, height, width, channels;
    int kernel_height, kernel_width, stride_y, stride_x, top, left;
    int out_height, out_width;
} Window;

// A matrix of sequences has `repeat` rows for each lane of each step. Steps past a lane's length
// are padding. With no `lengths`, nothing is.
INLINE int is_real(int row, const int *lengths, int lanes, int repeat) {
    return !lengths || row / repeat / lanes < lengths[row / repeat % lanes];
}

INLINE int real_rows(int rows, const int *lengths, int lanes, int repeat) {
    if (!lengths) return rows;
    int steps = 0;
    for (int lane = 0; lane < lanes; lane++) steps += lengths[lane];
    return steps * repeat;
}

INLINE long first_real_row(const int *lengths, int lanes, int repeat) {
    for (int lane = 0; lengths && lane < lanes; lane++)
        if (lengths[lane]) return (long)lane * repeat;
    return 0;
}

// Pooling windows that abut cut each image into cells. Those at the far edges may be too small for
// a window, and then have no output. Without pooling, an image is one row and one cell.
typedef struct {
    long in, out;  // the rows of its first input and of its output, which is -1 if it has none
    int height, width, is_real;
} Cell;

INLINE int cells_down(Window w) { return (w.height + w.kernel_height - 1) / w.kernel_height; }
INLINE int cells_across(Window w) { return (w.width + w.kernel_width - 1) / w.kernel_width; }
INLINE int cell_count(Window w) { return w.images * cells_down(w) * cells_across(w); }

// `repeat` counts images.
INLINE Cell cell_at(int index, Window w, const int *lengths, int lanes, int repeat) {
    Cell cell = {index, index, 1, 1, 1};
    int image = index;
    if (w.height * w.width > 1) {
        int line = index / cells_across(w), x = index - line * cells_across(w);
        image = line / cells_down(w);
        int y = line - image * cells_down(w), top = y * w.kernel_height, left = x * w.kernel_width;
        cell.in = ((long)image * w.height + top) * w.width + left;
        cell.out = ((long)image * w.out_height + y) * w.out_width + x;
        if (y == w.out_height || x == w.out_width) cell.out = -1;
        cell.height = y < w.out_height ? w.kernel_height : w.height - top;
        cell.width = x < w.out_width ? w.kernel_width : w.width - left;
    }
    cell.is_real = is_real(image, lengths, lanes, repeat);
    return cell;
}

// In the order of hpcdl.native.backends.base.Pick.
enum { SOURCE, SCALING, NEIGHBOUR, DELAY, DOWN, RIGHT, FLIP, CUT_TOP, CUT_LEFT, CUT_SIDE, PICK_FIELDS };

INLINE float normalised(float x, float mean, float deviation, float clip) {
    x = (x - mean) / deviation;
    return clip > 0.f ? bounded(x, -clip, clip) : x;
}

INLINE int shortened_length(int length, int added, int stride) {
    return length > 0 && length + added > 0 ? (length + added) / stride : 0;
}

// MurmurHash3's finaliser.
INLINE unsigned scrambled(unsigned x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// A function of key and index alone, so every back end drops the same elements, both ways.
INLINE int is_kept(unsigned key, unsigned index, float rate) {
    return (int)(scrambled(scrambled(index) ^ key) >> 8) >= rate * (1 << 24);
}

// CTC's states are the labels with a blank, class 0, before, between and after them.
#define LOG_ZERO -1e30f

INLINE int state_class(const int *labels, int state) { return state % 2 ? labels[state / 2] : 0; }

// Whether a path may come to `state` straight from the label before, leaving out the blank.
INLINE int may_skip_to(const int *labels, int state) {
    return state % 2 && state > 1 && labels[state / 2] != labels[state / 2 - 1];
}
