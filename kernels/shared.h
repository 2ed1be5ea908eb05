// What the C and CUDA kernels must agree on. The includer defines INLINE.
#pragma once

// Written with comparisons that let NaN through, which fminf and fmaxf do not.
INLINE float bounded(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

// In the order of hpcdl.backends.base.ACTIVATIONS.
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

// In the order of hpcdl.backends.base.StepScalars.
enum { RATE, FIRST_CORRECTION, SECOND_CORRECTION, GRADIENT_SCALE };

// As hpcdl.backends.base.Window.
typedef struct {
    int images, height, width, channels;
    int kernel_height, kernel_width, stride_y, stride_x, top, left;
    int out_height, out_width;
} Window;

// A matrix of sequences has `repeat` rows for each lane of each step. Steps past a lane's length
// are padding. With no `lengths`, nothing is.
INLINE int is_real(long row, const int *lengths, int lanes, int repeat) {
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
