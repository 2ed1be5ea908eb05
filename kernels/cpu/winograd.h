// The transforms of Winograd's convolution (Lavin and Gray, 2016), for 4 x 4 outputs at a time.
//
// Along one axis, y[i] = sum of g[j] d[i + j] is the transpose of a product of two polynomials. So
// y = E^T ((E g) * (L^T d)), where E evaluates a polynomial at some points, and L interpolates one
// from its values there. The points are 0, pairs of +p and -p, and infinity. Every size is a
// constant where these functions are inlined, so the compiler works out the coefficients.
#pragma once
#include "common.h"

enum { SIDE = 4, MOST_POINTS = 8 };
enum { AHEAD_FLOATS = 32 };  // the processor does not follow a stream for each point by itself

#define UNROLLED _Pragma("GCC unroll 8") for

// Points near 1 keep the rounding errors small.
INLINE double point(int pair, int points) {
    return points == 6 ? (pair ? 1.5 : 0.625) : pair == 0 ? 0.5 : pair;
}

INLINE double power(double x, int exponent) {
    double result = 1;
    UNROLLED (int i = 0; i < exponent; i++) result *= x;
    return result;
}

// E: from `count` coefficients to the values at the points.
INLINE void evaluate(const Floats *in, Floats *out, int count, int points) {
    out[0] = in[0], out[points - 1] = in[count - 1];
    UNROLLED (int pair = 0; pair < points / 2 - 1; pair++) {
        double p = point(pair, points);
        Floats parts[2] = {in[0], (float)p * in[1]};  // of the even and the odd powers
        UNROLLED (int i = 2; i < count; i++) parts[i % 2] += (float)power(p, i) * in[i];
        out[2 * pair + 1] = parts[0] + parts[1], out[2 * pair + 2] = parts[0] - parts[1];
    }
}

// E^T
INLINE void collect(const Floats *in, Floats *out, int count, int points) {
    UNROLLED (int i = 0; i < count; i++) out[i] = i == 0 ? in[0] : i == count - 1 ? in[points - 1] : all(-0.f);
    UNROLLED (int pair = 0; pair < points / 2 - 1; pair++) {
        Floats plus = in[2 * pair + 1], minus = in[2 * pair + 2], parts[2] = {plus + minus, plus - minus};
        UNROLLED (int i = 0; i < count; i++) out[i] += (float)power(point(pair, points), i) * parts[i % 2];
    }
}

// Take the product of (x^2 - p^2) over all pairs but `left_out`, as a polynomial in x^2. This sums
// every second input times its coefficients, and divides by `divisor`.
INLINE Floats weighted(const Floats *in, int points, int left_out, double divisor) {
    double coefficients[MOST_POINTS / 2] = {1};
    UNROLLED (int pair = 0; pair < points / 2 - 1; pair++)
        UNROLLED (int i = points / 2 - 1; i >= 0; i--)
            if (pair != left_out)
                coefficients[i] = (i ? coefficients[i - 1] : 0) - power(point(pair, points), 2) * coefficients[i];
    Floats sum = (float)(coefficients[0] / divisor) * in[0];
    UNROLLED (int i = 1; i < points / 2 - (left_out >= 0); i++) sum += (float)(coefficients[i] / divisor) * in[2 * i];
    return sum;
}

// That product's value at `x`.
INLINE double value_at(double x, int points, int left_out) {
    double value = 1;
    UNROLLED (int pair = 0; pair < points / 2 - 1; pair++)
        if (pair != left_out) value *= x * x - power(point(pair, points), 2);
    return value;
}

// L^T: each output is the inputs times the coefficients of that point's Lagrange polynomial.
INLINE void spread(const Floats *in, Floats *out, int points) {
    out[0] = weighted(in, points, -1, value_at(0, points, -1));
    out[points - 1] = weighted(in + 1, points, -1, 1);
    UNROLLED (int pair = 0; pair < points / 2 - 1; pair++) {
        double p = point(pair, points), divisor = 2 * p * value_at(p, points, pair);
        Floats even = weighted(in + 2, points, pair, divisor * p), odd = weighted(in + 1, points, pair, divisor);
        out[2 * pair + 1] = even + odd, out[2 * pair + 2] = even - odd;
    }
}

// A square of vectors in memory. It is 0 outside its bounds, and is not written there.
typedef struct {
    float *base;
    long down, across;
    int top, bottom, left, right;
} Square;

INLINE Square whole_square(const float *base, long step, int side) {
    return (Square){(float *)base, side * step, step, 0, side, 0, side};
}

enum { EVALUATE, COLLECT, SPREAD };

INLINE void along_one_axis(int kind, const Floats *in, Floats *out, int count, int points) {
    if (kind == EVALUATE) evaluate(in, out, count, points);
    else if (kind == COLLECT) collect(in, out, count, points);
    else spread(in, out, points);
}

// Along both axes. One square has a side of `points`, and the other of `count`.
INLINE void transform(int kind, Square from, Square to, int count, int points) {
    int inputs = kind == COLLECT ? points : count, outputs = kind == COLLECT ? count : points;
    Floats halfway[MOST_POINTS][MOST_POINTS], in[MOST_POINTS], out[MOST_POINTS];
    for (int x = 0; x < inputs; x++) {
        if (x < from.left || x >= from.right) {
            UNROLLED (int y = 0; y < outputs; y++) halfway[y][x] = all(0.f);
            continue;
        }
        UNROLLED (int y = 0; y < inputs; y++) {
            const float *at = from.base + y * from.down + x * from.across;
            in[y] = y >= from.top && y < from.bottom ? load_floats(at, LANES) : all(0.f);
            if (kind == COLLECT) __builtin_prefetch(at + AHEAD_FLOATS);
        }
        along_one_axis(kind, in, out, count, points);
        UNROLLED (int y = 0; y < outputs; y++) halfway[y][x] = out[y];
    }
    for (int y = 0; y < smaller(outputs, to.bottom); y++) {
        along_one_axis(kind, halfway[y], out, count, points);
        UNROLLED (int x = 0; x < outputs; x++) {
            float *at = to.base + y * to.down + x * to.across;
            if (x < to.right) store_floats(at, out[x], LANES);
            if (kind != COLLECT) __builtin_prefetch(at + AHEAD_FLOATS, 1);
        }
    }
}
