/* Matmuls and lookups on a stored weight, which is decoded a panel at a time and never held as floats.
 *
 * A command covers a span of the weight's rows, so that their pages can be evicted before the next is read.
 */
#pragma once
#include "decoders.h"
#include "gemm.h"
#include "indexing.h"

enum { STORED_SCALES = KEEP + 1, STORED_ZERO_POINTS, STORED_LIVE };
/* A panel is as wide as a tile of DENSE_ROWS. A strip holds whole panels and whole units. */
enum {
  STORED_WIDTH = (REGISTERS == 32 ? 4 : 2) * LANES,
  STORED_STRIP = STORED_WIDTH > UNIT ? STORED_WIDTH : UNIT
};
enum {
  STORED_DEPTH = SMALL_STACK ? UNIT
  : STORED_STRIP > UNIT      ? 128
                             : 256,
  STORED_ROWS = SMALL_STACK ? 48 : 384
};
/* An odd number of cache lines, so that the rows of one panel in a strip use all the sets of the cache. */
enum { STRIP_STRIDE = STORED_STRIP + (STORED_WIDTH < UNIT ? CACHE_LINE : 0) };
enum { DENSE_ROWS = 6, FEW_ROWS = 8, QUAD = 4 };

struct stored_parameters {
  struct post_op_parameters post_ops;
  struct matrix_layout layout;
  int64_t first, end;           /* The rows of the weight that take part, */
  int64_t span_first, span_end; /* and those of them that this command reads. */
  int64_t count;                /* Of the rows of the other factor, or of the indices. */
  int64_t index_element;
};

INLINE struct matrix matrix_of(const struct call *call) {
  const struct stored_parameters *p = call->parameters;
  return (struct matrix){p->layout, (const void *)call->tensors[B],
                         (const void *)call->tensors[STORED_SCALES],
                         (const void *)call->tensors[STORED_ZERO_POINTS]};
}

INLINE isize live_rows(const struct call *call) {
  const struct stored_parameters *p = call->parameters;
  const void *live = call->tensors[STORED_LIVE];
  return live ? lesser(p->count, word_at(live)) : p->count;
}

/* The depth of equal blocks, in whole units. */
INLINE isize even_depth(isize depth) {
  return divide_up(divide_up(depth, divide_up(depth, STORED_DEPTH)), UNIT) * UNIT;
}

INLINE struct post_ops post_ops_for_part(struct post_ops f, bool is_first, bool is_last) {
  if (!is_first) f.bias = NULL, f.addend = f.out;
  if (!is_last) f.clips = false, f.mask = NULL;
  return f;
}

/* Asks for the bytes of a piece. The weight comes from main memory, as each step reads all of them. */
INLINE void prefetch_piece(const struct matrix *m, isize row, isize rows, isize column, isize columns) {
  isize row_bytes = m->layout.row_bytes, all = m->layout.columns;
  isize first = column * row_bytes / all, end = (column + columns) * row_bytes / all + 63;
  for (isize i = row; i < lesser(row + rows, m->layout.rows); i++) {
    for (isize at = first; at < end; at += 64) prefetch((const f32 *)(m->data + i * row_bytes), at / 4);
  }
}

/* The tables that gemm.h's tiles read, for a block of dense rows against decoded panels. */
struct dense_block {
  struct block block;
  struct lookahead nothing;
  isize a_rows[STORED_ROWS + MAX_TILE_ROWS], out_rows[STORED_ROWS + MAX_TILE_ROWS];
  isize a_depth[STORED_DEPTH], b_depth[STORED_DEPTH];
};

static void start_block(struct dense_block *d, isize row, isize rows, isize a_stride, isize out_stride,
                        isize panel_stride) {
  for (isize i = 0; i < rows + MAX_TILE_ROWS; i++) {
    d->a_rows[i] = (row + lesser(i, rows - 1)) * a_stride;
    d->out_rows[i] = (row + lesser(i, rows - 1)) * out_stride;
  }
  for (isize k = 0; k < STORED_DEPTH; k++) d->a_depth[k] = k, d->b_depth[k] = k * panel_stride;
  d->nothing.left = 0;
  d->block = (struct block){.a_rows = d->a_rows,
                            .out_rows = d->out_rows,
                            .a_depth = d->a_depth,
                            .b_depth = d->b_depth,
                            .rows = rows,
                            .next = &d->nothing};
}

/* gemm.h's tile for the usual case, which needs no tables of depths. */
INLINE void dense_tile(const struct block *block, isize row, const int rows, const int stride) {
  const int vectors = STORED_WIDTH / LANES;
  const struct post_ops *f = &block->post_ops;
  const f32 *a[MAX_TILE_ROWS], *panel = block->b;
  vf32 sums[MAX_TILE_ROWS][TILE_VECTORS];
  UNROLL for (int i = 0; i < rows; i++) {
    a[i] = block->a + block->a_rows[row + i] + block->depth;
    __asm__("" : "+r"(a[i]));
    UNROLL for (int j = 0; j < STORED_WIDTH; j += CACHE_LINE) {
      prefetch(f->addend ? f->addend : f->out, block->origin + block->out_rows[row + i] + j);
    }
  }
  EACH_ACCUMULATOR sums[i][j] = splat(0);
  /* The rows of a are too short for the hardware to see streams in them. After its own, a tile asks for the
   * next's. */
  const isize distance = 2 * CACHE_LINE,
              to_next = DENSE_ROWS * (block->a_rows[1] - block->a_rows[0]) - block->depth;
  for (isize k = -block->depth; k != 0;) {
    isize ahead = k + distance + (k + distance < 0 ? 0 : to_next), stop = k + CACHE_LINE;
    UNROLL for (int i = 0; i < rows; i++) prefetch(a[i], ahead);
    /* Unrolled, it spills accumulators. */
    PRAGMA(GCC unroll 1)
    for (; k != stop; k++, panel += stride) multiply_add(sums, a, k, panel, rows, vectors);
  }
  isize at[MAX_TILE_ROWS];
  UNROLL for (int i = 0; i < rows; i++) at[i] = block->origin + block->out_rows[row + i];
  if (f->addend) EACH_ACCUMULATOR sums[i][j] += load(f->addend + at[i] + j * LANES);
  float *out = f->out;
  EACH_ACCUMULATOR store(out + at[i] + j * LANES, sums[i][j]);
}

INLINE void multiply_panel(struct block *block, const float *panel, const int stride, isize column,
                           isize columns) {
  const struct post_ops *f = &block->post_ops;
  block->b = panel;
  block->origin = block->channel = column;
  if (columns == STORED_WIDTH && block->depth % CACHE_LINE == 0 && !f->bias && !f->clips && !f->mask) {
    isize row = 0;
    for (; block->rows - row > 4; row += DENSE_ROWS) dense_tile(block, row, DENSE_ROWS, stride);
    if (block->rows > row) dense_tile(block, row, 4, stride);
  } else if (columns % LANES) {
    multiply_through_spill(block, columns, 0);
  } else {
    multiply_block(block, columns);
  }
}

/* Decodes up to four rows, STORED_DEPTH apart, and fills the others with zeros. */
INLINE void decode_quad(const struct matrix *m, float *to, isize row, isize rows, isize k, isize depth) {
  rows = greater(0, lesser(rows, QUAD));
  if (rows) decode_piece(m, (struct piece){to, STORED_DEPTH, row, rows, k, depth});
  if (rows < QUAD) memset(to + rows * STORED_DEPTH, 0, (size_t)(QUAD - rows) * STORED_DEPTH * sizeof *to);
}

/* Decodes rows of the weight into the columns of a panel. */
NOINLINE void decode_transposed(const struct matrix *m, float *panel, isize row, isize rows, isize k,
                                isize depth) {
  _Alignas(64) float quad_rows[QUAD * STORED_DEPTH];
  const isize starts[QUAD] = {0, STORED_DEPTH, 2 * STORED_DEPTH, 3 * STORED_DEPTH};
  for (isize j = 0; j < divide_up(rows, LANES) * LANES; j += QUAD) {
    prefetch_piece(m, row + j + STORED_WIDTH, QUAD, k, depth);
    decode_quad(m, quad_rows, row + j, rows - j, k, depth);
    for (isize i = 0; i < depth; i += QUAD) {
      transpose_quads(panel + i * STORED_WIDTH + j, STORED_WIDTH, quad_rows + i, starts);
    }
  }
}

INLINE void add_dot_products(vf32 (*totals)[QUAD], const f32 *a, isize a_stride, const float *quad_rows,
                             isize depth, const int rows) {
  const int vectors = QUAD;
  vf32 sums[2][QUAD];
  EACH_ACCUMULATOR sums[i][j] = totals[i][j];
  FOR_VECTORS(k, n, 0, depth, {
    EACH_ACCUMULATOR sums[i][j] +=
        load_first(a + i * a_stride + k, n) * load_first(quad_rows + j * STORED_DEPTH + k, n);
  });
  EACH_ACCUMULATOR totals[i][j] = sums[i][j];
}

/* With few rows, as in generation, transposing a panel would cost more than using it. */
NOINLINE void multiply_few_rows(const struct call *call, isize rows, struct range own) {
  const struct stored_parameters *p = call->parameters;
  const struct matrix m = matrix_of(call);
  const struct post_ops f = post_ops_of(call);
  isize length = m.layout.columns, block_depth = even_depth(length);
  _Alignas(64) float quad_rows[QUAD * STORED_DEPTH];
  for (isize row = own.first; row < own.end; row += QUAD) {
    vf32 totals[FEW_ROWS][QUAD];
    for (isize i = 0; i < rows; i++) UNROLL for (int j = 0; j < QUAD; j++) totals[i][j] = splat(0);
    for (isize k = 0; k < length; k += block_depth) {
      isize depth = lesser(block_depth, length - k), i = 0;
      const f32 *a = call->tensors[A] + k;
      prefetch_piece(&m, row + 2 * QUAD, QUAD, k, depth);
      decode_quad(&m, quad_rows, row, own.end - row, k, depth);
      for (; i + 2 <= rows; i += 2) add_dot_products(totals + i, a + i * length, length, quad_rows, depth, 2);
      if (i < rows) add_dot_products(totals + i, a + i * length, length, quad_rows, depth, 1);
    }
    for (isize i = 0, column = row - p->first; i < rows; i++) {
      vf32 sums = {0};
      UNROLL for (int j = 0; j < QUAD; j++) sums[j] = lane_sum(totals[i][j]);
      store_with_post_ops(&f, sums, i * (p->end - p->first) + column, column, lesser(QUAD, own.end - row));
    }
  }
}

/* out = a times the transpose of the weight. Each thread decodes rows of its own. */
static void stored_matmul_transposed_kernel(const struct call *call) {
  const struct stored_parameters *p = call->parameters;
  struct range own = share(call, p->span_end - p->span_first, STORED_WIDTH);
  own = (struct range){own.first + p->span_first, own.end + p->span_first};
  isize rows = live_rows(call), length = p->layout.columns, block_depth = even_depth(length);
  if (rows <= FEW_ROWS) {
    if (rows > 0) multiply_few_rows(call, rows, own);
    return;
  }
  const struct matrix m = matrix_of(call);
  struct dense_block d;
  _Alignas(64) float panel[STORED_DEPTH * STORED_WIDTH];
  isize block_rows = divide_up(rows, divide_up(rows, STORED_ROWS));
  for (isize row = 0; row < rows; row += block_rows) {
    start_block(&d, row, lesser(block_rows, rows - row), length, p->end - p->first, STORED_WIDTH);
    for (isize k = 0; k < length; k += block_depth) {
      d.block.a = call->tensors[A] + k;
      d.block.depth = lesser(block_depth, length - k);
      d.block.post_ops = post_ops_for_part(post_ops_of(call), k == 0, k + block_depth >= length);
      for (isize j = own.first; j < own.end; j += STORED_WIDTH) {
        isize columns = lesser(STORED_WIDTH, own.end - j);
        decode_transposed(&m, panel, j, columns, k, d.block.depth);
        multiply_panel(&d.block, panel, STORED_WIDTH, j - p->first, columns);
      }
    }
  }
}

/* out = a times the weight. Each thread decodes columns of its own. */
static void stored_matmul_kernel(const struct call *call) {
  const struct stored_parameters *p = call->parameters;
  const struct matrix m = matrix_of(call);
  struct range own = share(call, m.layout.columns, STORED_STRIP);
  isize rows = live_rows(call), block_depth = even_depth(p->span_end - p->span_first);
  if (rows <= 0) return;
  struct dense_block d;
  _Alignas(64) float strip[STORED_DEPTH * STRIP_STRIDE];
  isize block_rows = divide_up(rows, divide_up(rows, STORED_ROWS));
  for (isize row = 0; row < rows; row += block_rows) {
    start_block(&d, row, lesser(block_rows, rows - row), p->end - p->first, m.layout.columns, STRIP_STRIDE);
    for (isize k = p->span_first; k < p->span_end; k += block_depth) {
      isize depth = d.block.depth = lesser(block_depth, p->span_end - k);
      d.block.a = call->tensors[A] + k - p->first;
      d.block.post_ops = post_ops_for_part(post_ops_of(call), k == p->first, k + depth == p->end);
      for (isize column = own.first; column < own.end; column += STORED_STRIP) {
        isize columns = lesser(STORED_STRIP, own.end - column);
        /* Each strip asks for its share of the next block's rows. */
        isize breadth = own.end - own.first, ahead = divide_up(depth * STORED_STRIP, breadth);
        prefetch_piece(&m, k + depth + (column - own.first) / STORED_STRIP * ahead, ahead, own.first,
                       breadth);
        decode_piece(&m, (struct piece){strip, STRIP_STRIDE, k, depth, column, columns});
        for (isize j = 0; j < columns; j += STORED_WIDTH) {
          multiply_panel(&d.block, strip + j, STRIP_STRIDE, column + j, lesser(STORED_WIDTH, columns - j));
        }
      }
    }
  }
}

static void decode_row(const struct matrix *m, f32 *to, isize row) {
  isize rest = m->layout.columns % UNIT, whole = m->layout.columns - rest;
  decode_piece(m, (struct piece){to, 0, row, 1, 0, whole});
  if (rest) {
    float last[UNIT];
    decode_piece(m, (struct piece){last, 0, row, 1, whole, rest});
    memcpy(to + whole, last, (size_t)rest * sizeof *to);
  }
}

static void decode_kernel(const struct call *call) {
  const struct stored_parameters *p = call->parameters;
  const struct matrix m = matrix_of(call);
  struct range own = share(call, p->span_end - p->span_first, 1);
  for (isize row = p->span_first + own.first; row < p->span_first + own.end; row++) {
    decode_row(&m, call->tensors[OUT] + row * m.layout.columns, row);
  }
}

static void stored_gather_kernel(const struct call *call) {
  const struct stored_parameters *p = call->parameters;
  const struct matrix m = matrix_of(call);
  struct range own = share(call, p->count, 1);
  for (isize at = own.first; at < own.end; at++) {
    float *out = call->tensors[OUT] + at * m.layout.columns;
    isize row = checked_row(call, read_number(call->tensors[A], at, p->index_element).whole, m.layout.rows);
    if (row < 0) memset(out, 0, (size_t)m.layout.columns * sizeof *out);
    if (p->span_first <= row && row < p->span_end) decode_row(&m, out, row);
  }
}
