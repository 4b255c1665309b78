/* out[row, column] = the dot product of that row of a with row `column` of b, for a dense layer on few rows.
 * Both are read as they lie, where a GEMM would have to transpose one of them. */
#pragma once
#include "post_ops.h"

enum { DOT_ROWS = REGISTERS == 32 ? 5 : 3, MAX_DOT_ROWS = 48 };
enum { DOT_COLUMNS = CACHE_LINE }; /* Finished together. */

struct dot_parameters {
  struct post_op_parameters post_ops;
  int64_t rows, columns, depth;
  int64_t block_depth; /* Four rows of b stay in the L1 cache. */
};

/* Four rows of b over a block of the depth, and what follows them. */
struct dot_block {
  const f32 *b[4];
  isize depth, a_stride;
  uintptr_t ahead, pace;
};

INLINE quad fold_to_quad(vf32 v) {
  union {
    vf32 whole;
    quad parts[LANES / 4];
  } x = {v};
  quad sum = x.parts[0];
  UNROLL for (int i = 1; i < LANES / 4; i++) sum += x.parts[i];
  return sum;
}

INLINE quad add_halves(quad a, quad b) { return interleave(a, b, 0) + interleave(a, b, 1); }

INLINE void add_dots(vf32 sums[][4], const f32 *a, const struct dot_block *block, isize k, isize n,
                     const int rows) {
  vf32 x[DOT_ROWS];
  UNROLL for (int i = 0; i < rows; i++) x[i] = load_first(a + i * block->a_stride + k, n);
  UNROLL for (int j = 0; j < 4; j++) {
    vf32 w = load_first(block->b[j] + k, n);
    UNROLL for (int i = 0; i < rows; i++) sums[i][j] += x[i] * w;
  }
}

INLINE void dot_tile(float *totals, const f32 *a, struct dot_block *block, const int rows) {
  vf32 sums[DOT_ROWS][4];
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < 4; j++) sums[i][j] = splat(0);
  isize k = block->depth % LANES;
  if (k) add_dots(sums, a, block, block->depth - k, k, rows);
  for (k = 0; k + LANES <= block->depth; k += LANES, block->ahead += block->pace) {
    __builtin_prefetch((const void *)block->ahead, 0, 2);
    add_dots(sums, a, block, k, LANES, rows);
  }
  UNROLL for (int i = 0; i < rows; i++) {
    quad even = add_halves(fold_to_quad(sums[i][0]), fold_to_quad(sums[i][2]));
    quad odd = add_halves(fold_to_quad(sums[i][1]), fold_to_quad(sums[i][3]));
    *(quad *)(totals + i * DOT_COLUMNS) += add_halves(even, odd);
  }
}

/* Adds to `totals` the products of all rows with the four columns from `column` on. */
NOINLINE void dot_columns(float *totals, const struct call *call, isize column) {
  const struct dot_parameters *p = call->parameters;
  const f32 *b = call->tensors[B] + column * p->depth;
  /* Meanwhile the next four are fetched. */
  struct dot_block block = {.a_stride = p->depth, .ahead = (uintptr_t)b + 4 * (uintptr_t)p->depth * sizeof *b};
  block.pace = (uintptr_t)lesser(divide_up(4 * LANES, divide_up(p->rows, DOT_ROWS)), CACHE_LINE) * sizeof *b;
  for (isize k = 0; k < p->depth; k += p->block_depth) {
    block.depth = lesser(p->block_depth, p->depth - k);
    UNROLL for (int j = 0; j < 4; j++) block.b[j] = b + lesser(j, p->columns - 1 - column) * p->depth + k;
    const f32 *a = call->tensors[A] + k;
    isize row = 0;
    for (; row + DOT_ROWS <= p->rows; row += DOT_ROWS) {
      dot_tile(totals + row * DOT_COLUMNS, a + row * p->depth, &block, DOT_ROWS);
    }
    for (; row + 2 <= p->rows; row += 2) dot_tile(totals + row * DOT_COLUMNS, a + row * p->depth, &block, 2);
    if (row < p->rows) dot_tile(totals + row * DOT_COLUMNS, a + row * p->depth, &block, 1);
  }
}

static void dot_products_kernel(const struct call *call) {
  const struct dot_parameters *p = call->parameters;
  const struct post_ops f = post_ops_of(call);
  struct range own = share(call, p->columns, DOT_COLUMNS);
  for (isize column = own.first; column < own.end; column += DOT_COLUMNS) {
    _Alignas(64) float totals[MAX_DOT_ROWS * DOT_COLUMNS];
    isize columns = lesser(DOT_COLUMNS, own.end - column);
    memset(totals, 0, (size_t)p->rows * DOT_COLUMNS * sizeof *totals);
    for (isize row = 0; row < p->rows; row++) prefetch(f.out, row * p->columns + column);
    for (isize j = 0; j < columns; j += 4) dot_columns(totals + j, call, column + j);
    for (isize row = 0; row < p->rows; row++) {
      isize at = row * p->columns + column;
      FOR_VECTORS(j, n, 0, columns,
                  store_with_post_ops(&f, load(totals + row * DOT_COLUMNS + j), at + j, column + j, n));
    }
  }
}
