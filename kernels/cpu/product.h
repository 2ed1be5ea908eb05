// The one matrix product, on which connected layers, convolutions and LSTMs are built.
#pragma once
#include <omp.h>

#include "common.h"

// Rows that lie `stride` apart. With an `index`, only those that it lists, in its order.
typedef struct {
    const real *base;
    long stride;
    const int *index;
} Rows;

typedef struct {
    float *base;
    long stride;
    const int *index;
} Sums;

enum { PLAIN, TRANSPOSED };
enum { OVERWRITE, ADD };

// A thread takes a block of the result at a time, which stays in its L2 cache.
enum { BLOCK_ROWS = 512, BLOCK_COLUMNS = 128 };

#if LANES == 16 || defined __aarch64__
enum { TILE_VECTORS = 4 };  // with 32 registers
#else
enum { TILE_VECTORS = 2 };
#endif
enum { PANEL = TILE_VECTORS * LANES };
enum { DEPTH = 256, CHUNK = DEPTH * PER_WORD };  // of the inner axis at a time, in words and numbers

// c = a b, or c += a b, on the calling thread, for at most BLOCK_COLUMNS.
void multiply(Sums c, Rows a, int a_form, Rows b, int b_form, int rows, int columns, int inner,
              int mode);

// The same in two steps and for any width, where one b meets many a. `packed` is aligned, and has
// room for inner by columns words, both rounded up to 64.
void pack(float *packed, Rows b, int form, int columns, int inner);
void multiply_packed(Sums c, Rows a, int form, const float *packed, int rows, int columns,
                     int inner, int mode);

// Where `pack` puts the float32 at row `k` of a panel's first column.
INLINE long packed_at(long k, long column, int columns, int inner) {
    long chunk = k / DEPTH * DEPTH;
    return chunk * pieces(columns, PANEL) * PANEL + column * smaller(DEPTH, inner - chunk) + (k - chunk) * PANEL;
}

typedef struct {
    int first_row, rows, first_column, columns;
} Block;

// A matrix cut into blocks.
typedef struct {
    int rows, columns, block_rows, block_columns, count;
} Grid;

// Blocks get smaller until the threads have enough of them, over `repeats` such matrices.
Grid grid_of(int rows, int columns, int repeats);

INLINE Block block_at(Grid grid, int index) {
    int across = pieces(grid.columns, grid.block_columns);
    int row = index / across * grid.block_rows, column = index % across * grid.block_columns;
    return (Block){row, smaller(grid.block_rows, grid.rows - row), column,
                   smaller(grid.block_columns, grid.columns - column)};
}

// Where to sum a block of `result`, and how to finish it. A 16-bit one is rounded only at the end.
Sums open_block(real *result, Grid grid, Block block);
void close_block(real *result, Grid grid, Block block);

#define PRODUCTS_PER_ELEMENT 16  // that take as long as one element of other work
