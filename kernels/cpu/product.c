// Matrix products. The right factor is packed into panels of whole vectors. The left one is read
// in strips, a word at a time, and a tile of the result is summed in registers.
#include "product.h"

enum { TILE_ROWS = 6, STRIP = 16 };

typedef float Word __attribute__((may_alias, aligned(2)));

INLINE const real *row_of(Rows x, int r) { return x.base + (x.index ? x.index[r] : r) * x.stride; }

INLINE Rows from_row(Rows x, int r) {
    return x.index ? (Rows){x.base, x.stride, x.index + r} : (Rows){x.base + r * x.stride, x.stride};
}

INLINE Rows from_column(Rows x, int c) { return (Rows){x.base + c, x.stride, x.index}; }

INLINE void tile(int rows, int vectors, const Word *const *a, long a_step, const Floats *b,
                 int depth, float *const *c, int column, int last_count, int mode) {
    Floats sums[TILE_ROWS][TILE_VECTORS];
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) {
            sums[r][v] = all(0.f);
            __builtin_prefetch(c[r] + column + v * LANES, 1);
        }
#pragma GCC unroll 2
    for (long at = 0; at != depth * a_step; at += a_step, b += TILE_VECTORS)
#pragma GCC unroll 6
        for (int r = 0; r < rows; r++) {
            Floats word = all(a[r][at]);
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++) sums[r][v] = add_products(sums[r][v], word, b[v]);
        }
#pragma GCC unroll 6
    for (int r = 0; r < rows; r++) {
        float *out = c[r] + column;
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++, out += LANES) {
            int count = v < vectors - 1 ? LANES : last_count;
            store_floats(out, mode == ADD ? sums[r][v] + load_floats(out, count) : sums[r][v], count);
        }
    }
}

// The registers are laid out at compile time, so each size is a copy of `tile`.
static void any_tile(int rows, int columns, const Word *const *a, long a_step, const Floats *b,
                     int depth, float *const *c, int column, int mode) {
    int vectors = pieces(columns, LANES), last_count = columns - (vectors - 1) * LANES;
#define SIZE(R, V)                                                           \
    case R * 8 + V:                                                          \
        if (V <= TILE_VECTORS)                                               \
            tile(R, V, a, a_step, b, depth, c, column, last_count, mode);    \
        break;
#define SIZES(R) SIZE(R, 1) SIZE(R, 2) SIZE(R, 3) SIZE(R, 4)
    switch (rows * 8 + vectors) { SIZES(1) SIZES(2) SIZES(3) SIZES(4) SIZES(5) SIZES(6) }
}

// x[inner][columns] becomes panels of [word][width].
INLINE void pack_rows(float *packed, int width, Rows x, int columns, int inner) {
    long panel_size = pieces(inner, PER_WORD) * width;
    for (int c = 0; c < columns; c += LANES) {
        float *out = packed + c / width * panel_size + c % width;
        for (int k = 0; k < inner; k += PER_WORD, out += width) {
            Floats other = PER_WORD == 2 && k + 1 < inner ? load(row_of(x, k + 1) + c, columns - c) : all(0.f);
            store_floats(out, as_words(load(row_of(x, k) + c, columns - c), other), LANES);
        }
    }
}

// x[columns][inner] becomes panels of [word][PANEL].
static void pack_columns(float *packed, Rows x, int columns, int inner) {
    int depth = pieces(inner, PER_WORD);
    for (int c = 0; c < columns; c += LANES) {
        const real *rows[LANES];
        for (int i = 0; i < LANES; i++) rows[i] = row_of(x, smaller(c + i, columns - 1));
        float *out = packed + c / PANEL * depth * PANEL + c % PANEL;
        for (int word = 0, k = 0; word < depth; word += LANES, k += LANES * PER_WORD) {
            Floats square[LANES];
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++) square[i] = load_words(rows[i] + k, inner - k);
            transpose(square);
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++)
                if (word + i < depth) store_floats(out + (word + i) * PANEL, square[i], LANES);
        }
    }
}

void pack(float *packed, Rows b, int form, int columns, int inner) {
    for (int k = 0; k < inner; k += CHUNK, packed += DEPTH * pieces(columns, PANEL) * PANEL)
        if (form == PLAIN) pack_rows(packed, PANEL, from_row(b, k), columns, smaller(CHUNK, inner - k));
        else pack_columns(packed, from_column(b, k), columns, smaller(CHUNK, inner - k));
}

// Points `starts` at each row's first word, and returns the step to its next.
INLINE long open_strip(const Word **starts, float *copy, Rows a, int form, int rows, int inner) {
    if (form == TRANSPOSED) {
        pack_rows(copy, STRIP, a, rows, inner);
        for (int r = 0; r < rows; r++) starts[r] = copy + r;
        return STRIP;
    }
    int is_words = sizeof(real) * PER_WORD == sizeof(Word) && inner % PER_WORD == 0;
    for (int r = 0; r < rows; r++) {
        const real *row = row_of(a, r);
        starts[r] = is_words ? (const Word *)row : copy + r * DEPTH;
        for (int k = 0; k < inner && !is_words; k += LANES * PER_WORD)
            store_floats(copy + r * DEPTH + k / PER_WORD, load_words(row + k, inner - k), LANES);
    }
    return 1;
}

static void multiply_chunk(Sums c, Rows a, int form, const float *packed, int rows, int columns,
                           int inner, int mode) {
    enum { MOST = 3 * TILE_ROWS };
    _Alignas(64) float copy[MOST * DEPTH];
    const Word *starts[MOST];
    float *results[MOST];
    int depth = pieces(inner, PER_WORD), strip = form == PLAIN ? MOST : STRIP;
    for (int first = 0; first < rows; first += strip) {
        int count = smaller(strip, rows - first);
        Rows part = form == PLAIN ? from_row(a, first) : from_column(a, first);
        long step = open_strip(starts, copy, part, form, count, inner);
        for (int r = 0; r < count; r++)
            results[r] = c.base + (c.index ? c.index[first + r] : first + r) * c.stride;
        for (int column = 0; column < columns; column += PANEL)
            for (int r = 0, left = pieces(count, TILE_ROWS), size; left; r += size, left--) {
                size = left == 1 ? count - r : left == 2 ? (count - r) / 2 : (count - r) / 3;
                any_tile(size, smaller(PANEL, columns - column), starts + r, step,
                         (const Floats *)(packed + (long)column * depth), depth, results + r, column, mode);
            }
    }
}

void multiply_packed(Sums c, Rows a, int form, const float *packed, int rows, int columns,
                     int inner, int mode) {
    for (int k = 0; k < inner || !k; k += CHUNK, packed += DEPTH * pieces(columns, PANEL) * PANEL)
        multiply_chunk(c, form == PLAIN ? from_column(a, k) : from_row(a, k), form, packed, rows,
                       columns, smaller(CHUNK, inner - k), k ? ADD : mode);
}

void multiply(Sums c, Rows a, int a_form, Rows b, int b_form, int rows, int columns, int inner,
              int mode) {
    static _Thread_local _Alignas(64) float packed[DEPTH * BLOCK_COLUMNS];
    int chunk = inner ? pieces(pieces(inner, pieces(inner, CHUNK)), 32) * 32 : 1;  // of even sizes
    for (int k = 0; rows && (k < inner || !k); k += chunk) {
        int size = smaller(chunk, inner - k);
        pack(packed, b_form == PLAIN ? from_row(b, k) : from_column(b, k), b_form, columns, size);
        multiply_chunk(c, a_form == PLAIN ? from_column(a, k) : from_row(a, k), a_form, packed, rows,
                       columns, size, k ? ADD : mode);
    }
}

Grid grid_of(int rows, int columns, int repeats) {
    int threads = omp_get_max_threads(), down = pieces(rows, BLOCK_ROWS), width = BLOCK_COLUMNS;
    for (;;) {
        int height = pieces(pieces(rows, down), STRIP) * STRIP;
        Grid grid = {rows, columns, height, width, pieces(rows, height) * pieces(columns, width)};
        long tasks = (long)grid.count * repeats;
        if (tasks % threads == 0 || tasks >= 6 * threads) return grid;
        if (height > width && height > 2 * STRIP) down++;
        else if (width > 64) width = 64;
        else return grid;
    }
}

#ifdef BFLOAT16
static _Thread_local _Alignas(64) float block_sums[BLOCK_ROWS * BLOCK_COLUMNS];

Sums open_block(real *result, Grid grid, Block block) {
    return (Sums){block_sums, pieces(block.columns, LANES) * LANES};
}

void close_block(real *result, Grid grid, Block block) {
    const float *sums = block_sums;
    result += (long)block.first_row * grid.columns + block.first_column;
    for (int r = 0; r < block.rows; r++, result += grid.columns)
        for (int c = 0; c < block.columns; c += LANES, sums += LANES)
            store(result + c, load_floats(sums, LANES), block.columns - c);
}
#else
Sums open_block(real *result, Grid grid, Block block) {
    return (Sums){result + (long)block.first_row * grid.columns + block.first_column, grid.columns};
}

void close_block(real *result, Grid grid, Block block) {}
#endif

// The result goes to `out` or, if that is null, unrounded to `sums`.
KERNEL void matmul(const real *a, const real *b, real *out, float *sums, int rows, int columns,
                   int inner, int a_form, int b_form) {
    Rows left = {a, a_form == PLAIN ? inner : rows}, right = {b, b_form == PLAIN ? columns : inner};
    Grid grid = grid_of(rows, columns, 1);
    PARALLEL_FOR((long)rows * columns * inner / PRODUCTS_PER_ELEMENT)
    for (int index = 0; index < grid.count; index++) {
        Block block = block_at(grid, index);
        int row = block.first_row, column = block.first_column;
        Sums c = out ? open_block(out, grid, block) : (Sums){sums + (long)row * columns + column, columns};
        multiply(c, a_form == PLAIN ? from_row(left, row) : from_column(left, row), a_form,
                 b_form == PLAIN ? from_column(right, column) : from_row(right, column), b_form,
                 block.rows, block.columns, inner, OVERWRITE);
        if (out) close_block(out, grid, block);
    }
}

// x x^T or, if x is TRANSPOSED, x^T x. It is symmetric, so only one triangle is multiplied out.
KERNEL void gram(const real *x, real *out, int side, int inner, int form) {
    enum { WIDTH = 64, TILE = 16 };
    Rows both = {x, form == PLAIN ? inner : side};
    Grid grid = {side, side};
    int is_shared = (long)side * side * inner / PRODUCTS_PER_ELEMENT >= LEAST_SHARED_WORK;
#pragma omp parallel for schedule(dynamic) if (is_shared)
    for (int column = 0; column < side; column += WIDTH)
        for (int row = column; row < side; row += BLOCK_ROWS) {
            Block block = {row, smaller(BLOCK_ROWS, side - row), column, smaller(WIDTH, side - column)};
            multiply(open_block(out, grid, block),
                     form == PLAIN ? from_row(both, row) : from_column(both, row), form,
                     form == PLAIN ? from_row(both, column) : from_column(both, column), !form,
                     block.rows, block.columns, inner, OVERWRITE);
            close_block(out, grid, block);
            for (long top = larger(row, column + WIDTH); top < row + block.rows; top += TILE)
                for (long c = column; c < column + WIDTH; c++)
                    for (long r = top; r < smaller(top + TILE, side); r++) out[c * side + r] = out[r * side + c];
        }
}
