// Sums down the columns of a tall matrix. Its rows are cut into slices, which threads share out.
// A group of rows is summed in float and the groups in double: fast, yet exact on tall matrices.
#pragma once
#include "common.h"

enum { GROUP = 8, MOST_SLICES = 32 };

INLINE int slice_count(int rows) { return smaller(pieces(rows, 64), MOST_SLICES); }

INLINE int slice_start(int slice, int rows) {
    return smaller(slice * pieces(rows, GROUP) / slice_count(rows) * GROUP, rows);
}

// One slice's sums of one kind, in an array of [MOST_SLICES][2][columns rounded up to 16].
INLINE double *slice_sums(double *sums, int slice, int kind, int columns) {
    return sums + (2 * slice + kind) * pieces(columns, 16) * 16;
}

INLINE void clear_slice(double *sums, int slice, int columns) {
    memset(slice_sums(sums, slice, 0, columns), 0, 2 * pieces(columns, 16) * 16 * sizeof(double));
}

INLINE void add_lanes(double *sums, Floats x) {
    typedef double Doubles __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
    *(Doubles *)sums += __builtin_convertvector(x, Doubles);
}

// Leaves the totals in the first slice.
INLINE void add_slices(double *sums, int slices, int columns) {
    long size = slice_sums(sums, 1, 0, columns) - sums;
    for (int slice = 1; slice < slices; slice++)
        for (long i = 0; i < size; i++) sums[i] += sums[slice * size + i];
}
