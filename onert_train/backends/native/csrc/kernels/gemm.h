/* out[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].
 *
 * Each of the four indices is a strided loop, so this is every matmul and all three passes of a
 * convolution. Elements of a are broadcast from where they lie; b is read a panel of columns at a time. */
#pragma once
#include "post_ops.h"

/* The accumulators, one row of b and one broadcast must fit in the registers. */
#define TILE_ROWS(vectors) (REGISTERS == 32 ? ((vectors) < 4 ? 8 : 6) : (vectors) == 1 ? 8 : 12 / (vectors))

enum { MAX_TILE_ROWS = 8, MAX_WIDTH = TILE_VECTORS * LANES, MAX_BLOCK_ROWS = 384, MAX_BLOCK_DEPTH = 256 };
enum { SPILL_ROWS = 48 };                          /* A multiple of every tile's rows, and of LANES. */
/* In floats. */
enum { PANEL_SIZE = MAX_BLOCK_DEPTH * MAX_WIDTH < 6144 ? MAX_BLOCK_DEPTH * MAX_WIDTH : 6144 };
enum { STAGED_A_SIZE = SMALL_STACK ? 1 : 18432 };
enum { STEPS_PER_FETCH = 6 }; /* Of the depth, for each row of the next panel that is fetched. */
enum source { IN_PLACE, STAGED, PACKED };
enum split { BY_BATCH, BY_ROWS, BY_COLUMNS };

struct gemm_parameters {
  struct post_op_parameters post_ops;
  int64_t width, block_rows, block_depth, source;
  int64_t stages_a;   /* Only if a is contiguous along the rows. */
  int64_t prefetches; /* Whether b is too large to be in the cache. */
  int64_t split;
  int64_t transposed; /* The output, and the bias, are contiguous along the rows and not the columns. */
  int64_t bias_step;  /* From one batch index to the next. */
  int64_t loops[];    /* Batch, rows, columns, depth. */
};

/* A block of rows against one panel of b, over a block of the depth. */
struct block {
  const f32 *a, *b;
  const isize *a_rows, *out_rows, *a_depth, *b_depth;
  isize rows, depth, origin, channel;
  struct post_ops post_ops;
  struct lookahead *next;
};

/* The rows of the next panel of b that are still to be fetched. */
struct lookahead {
  const f32 *b;
  const isize *b_depth;
  isize left;
};

#define EACH_ACCUMULATOR UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++)

INLINE void multiply_add(vf32 sums[][TILE_VECTORS], const f32 *const *a, isize a_at, const f32 *b_row,
                         const int rows, const int vectors) {
  vf32 b[TILE_VECTORS];
  UNROLL for (int j = 0; j < vectors; j++) b[j] = load(b_row + j * LANES);
  EACH_ACCUMULATOR sums[i][j] += a[i][a_at] * b[j];
}

/* Rows beyond the block repeat its last row. They store the same values again, since all loads come first. */
INLINE void tile(const struct block *block, isize row, const int rows, const int vectors) {
  const struct post_ops *f = &block->post_ops;
  const f32 *a[MAX_TILE_ROWS];
  vf32 sums[MAX_TILE_ROWS][TILE_VECTORS];
  UNROLL for (int i = 0; i < rows; i++) {
    a[i] = block->a + block->a_rows[row + i];
    /* Hides the common base, or the compiler adds it again for every broadcast. */
    __asm__("" : "+r"(a[i]));
  }
  UNROLL for (int j = 0; j < vectors; j++) {
    vf32 bias = f->bias ? load(f->bias + block->channel + j * LANES) : splat(0);
    UNROLL for (int i = 0; i < rows; i++) sums[i][j] = bias;
  }
  /* Accumulators are seldom in the cache, and the loop below has time to fetch them. */
  const f32 *cold = f->addend ? f->addend : f->out;
  UNROLL for (int i = 0; i < rows; i++) {
    prefetch(cold, block->origin + block->out_rows[row + i] + vectors * LANES - 1);
  }
  const isize *a_depth = block->a_depth + block->depth, *b_depth = block->b_depth + block->depth;
  const f32 *panel = block->b;
  isize k = -block->depth;
  struct lookahead *next = block->next;
  if (next->left) {
    /* Spread among the arithmetic, since a burst of fetches stalls the core. */
    isize count = lesser(next->left, block->depth / STEPS_PER_FETCH);
    const isize *row_ahead = next->b_depth, *end = next->b_depth += count;
    next->left -= count;
    for (const f32 *ahead = next->b; row_ahead != end; row_ahead++) {
      UNROLL for (int j = 0; j < vectors * LANES; j += CACHE_LINE) prefetch(ahead, *row_ahead + j);
      for (isize stop = k + STEPS_PER_FETCH; k != stop; k++) {
        multiply_add(sums, a, a_depth[k], panel + b_depth[k], rows, vectors);
      }
    }
  }
  for (; k != 0; k++) multiply_add(sums, a, a_depth[k], panel + b_depth[k], rows, vectors);
  isize at[MAX_TILE_ROWS];
  UNROLL for (int i = 0; i < rows; i++) at[i] = block->origin + block->out_rows[row + i];
  if (f->addend) EACH_ACCUMULATOR sums[i][j] += load(f->addend + at[i] + j * LANES);
  if (f->clips) EACH_ACCUMULATOR sums[i][j] = clamp(sums[i][j], f->low, f->high);
  if (f->mask) EACH_ACCUMULATOR sums[i][j] = masked(f, sums[i][j], at[i] + j * LANES, LANES);
  float *out = f->out;
  EACH_ACCUMULATOR store(out + at[i] + j * LANES, sums[i][j]);
}

INLINE void tiles(const struct block *block, const int vectors) {
  isize row = 0;
  for (; block->rows - row > 4; row += TILE_ROWS(vectors)) tile(block, row, TILE_ROWS(vectors), vectors);
  if (block->rows - row > 2) {
    tile(block, row, 4, vectors);
  } else if (block->rows > row) {
    tile(block, row, 2, vectors);
  }
}

NOINLINE void multiply_block(const struct block *block, isize columns) {
  switch (divide_up(columns, LANES)) {
    case 1: tiles(block, 1); break;
    case 2: tiles(block, 2); break;
    case 3: tiles(block, 3); break;
    default: tiles(block, TILE_VECTORS);
  }
}

/* For outputs that are not rows of whole vectors. `column_step` is 0 unless the output is transposed. */
NOINLINE void multiply_through_spill(const struct block *block, isize columns, isize column_step) {
  _Alignas(64) float spill[SPILL_ROWS * MAX_WIDTH];
  isize spill_rows[SPILL_ROWS];
  for (isize i = 0; i < SPILL_ROWS; i++) spill_rows[i] = i * MAX_WIDTH;
  const struct post_ops f = block->post_ops;
  struct block part = *block;
  part.post_ops = (struct post_ops){.out = spill};
  part.out_rows = spill_rows;
  part.origin = 0;
  for (isize row = 0; row < block->rows; row += SPILL_ROWS) {
    part.a_rows = block->a_rows + row;
    part.rows = lesser(SPILL_ROWS, block->rows - row);
    multiply_block(&part, columns);
    for (isize first = 0; column_step && first < columns; first += 4) {
      _Alignas(64) float turned[4][SPILL_ROWS];
      for (isize i = 0; i < part.rows; i += 4)
        transpose_quads(&turned[0][i], SPILL_ROWS, spill + first, spill_rows + i);
      for (isize j = first; j < lesser(first + 4, columns); j++) {
        isize at = block->origin + block->out_rows[row] + j * column_step, channel = block->channel + row;
        FOR_VECTORS(i, n, 0, part.rows,
                    store_with_post_ops(&f, load_first(turned[j - first] + i, n), at + i, channel + i, n));
      }
    }
    for (isize i = 0; !column_step && i < part.rows; i++) {
      isize at = block->origin + block->out_rows[row + i];
      FOR_VECTORS(j, n, 0, columns,
                  store_with_post_ops(&f, load(spill + i * MAX_WIDTH + j), at + j, block->channel + j, n));
    }
  }
}

INLINE bool consecutive(const isize *offsets, isize count) {
  isize differences = 0;
  for (isize i = 1; i < count; i++) differences |= offsets[i] - offsets[0] - i;
  return differences == 0;
}

/* Copies a panel of b into rows `width` apart, filling the last vector of each with zeros. */
NOINLINE void stage(float *panel, isize width, const f32 *b, const isize *b_depth, isize depth,
                    const isize *b_columns, isize columns) {
  if (columns % LANES == 0 && consecutive(b_columns, columns)) {
    /* Whole rows, since a second visit to a row would miss the cache again. */
    for (isize k = 0; k < depth; k++) {
      const f32 *from = b + b_columns[0] + b_depth[k];
      UNROLL for (int j = 0; j < MAX_WIDTH; j += LANES) {
        if (j < columns) store(panel + k * width + j, load(from + j));
      }
    }
    return;
  }
  isize quads = consecutive(b_depth, depth) ? depth / 4 * 4 : 0;
  FOR_VECTORS(j, n, 0, columns, {
    if (consecutive(b_columns + j, n)) {
      const f32 *from = b + b_columns[j];
      for (isize k = 0; k < depth; k++) store(panel + k * width + j, load_first(from + b_depth[k], n));
    } else {
      isize k = 0;
      for (; n == LANES && k < quads; k += 4) {
        UNROLL for (int i = 0; i < LANES; i += 4) {
          transpose_quads(panel + k * width + j + i, width, b + b_depth[k], b_columns + j + i);
        }
      }
      for (; k < depth; k++) {
        const f32 *from = b + b_depth[k];
        vf32 v = {0};
        UNROLL for (int lane = 0; lane < LANES; lane++) v[lane] = lane < n ? from[b_columns[j + lane]] : 0;
        store(panel + k * width + j, v);
      }
    }
  });
}

/* One thread's view of a GEMM. */
struct gemm {
  const struct gemm_parameters *p;
  const struct loop *batch, *rows, *columns, *depth;
  struct range own_rows, own_columns;
  isize a_rows[MAX_BLOCK_ROWS + MAX_TILE_ROWS], out_rows[MAX_BLOCK_ROWS + MAX_TILE_ROWS];
  isize a_depth[MAX_BLOCK_DEPTH], b_depth[MAX_BLOCK_DEPTH], panel_depth[MAX_BLOCK_DEPTH];
  _Alignas(64) float panel[PANEL_SIZE], staged_a[STAGED_A_SIZE];
};

INLINE void copy_strips(float *to, const f32 *a, const isize *a_depth, isize depth, isize rows,
                        const int strip) {
  for (isize k = 0; k < depth; k++) {
    const f32 *from = a + a_depth[k];
    for (isize row = 0; row < rows; row += CACHE_LINE) prefetch(a, a_depth[lesser(k + 8, depth - 1)] + row);
    isize row = 0;
    for (; row + strip <= rows; row += strip) {
      memcpy(to + row * depth + k * strip, from + row, (size_t)strip * sizeof(float));
    }
    for (isize i = 0; row + i < rows; i++) to[row * depth + k * strip + i] = from[row + i];
  }
}

/* Copies a block of a into strips as high as a tile, which then reads its elements in order. */
NOINLINE void stage_a(struct gemm *s, struct block *block, const f32 *a, isize k) {
  isize strip = TILE_ROWS(s->p->width / LANES), depth = block->depth;
  list_offsets(s->depth, k, depth, A, s->a_depth);
  switch (strip) {
    case 4: copy_strips(s->staged_a, a, s->a_depth, depth, block->rows, 4); break;
    case 6: copy_strips(s->staged_a, a, s->a_depth, depth, block->rows, 6); break;
    default: copy_strips(s->staged_a, a, s->a_depth, depth, block->rows, 8);
  }
  for (isize i = 0; i < depth; i++) s->a_depth[i] = i * strip;
  for (isize row = 0; row < block->rows; row += strip) {
    for (isize i = 0; i < strip; i++) s->a_rows[row + i] = row * depth + i;
  }
  block->a = s->staged_a;
}

/* Has the block's tiles fetch the panel at `column` while they work on their own. */
INLINE void plan_lookahead(struct gemm *s, struct block *block, const f32 *b, isize k, isize column) {
  const struct gemm_parameters *p = s->p;
  bool packed = p->source == PACKED;
  *block->next = (struct lookahead){
      .b = b + (packed ? column * s->depth->count + k * p->width : offset_at(s->columns, column, B)),
      .b_depth = packed ? s->panel_depth : s->b_depth,
      .left = block->depth,
  };
}

/* Points the block at `columns` columns of b, from depth `k` on. */
INLINE void find_panel(struct gemm *s, struct block *block, const f32 *b, isize k, isize column,
                       isize columns) {
  block->b_depth = s->panel_depth;
  if (s->p->source == PACKED) {
    block->b = b + column * s->depth->count + k * s->p->width;
    return;
  }
  isize b_columns[MAX_WIDTH];
  list_offsets(s->columns, column, columns, B, b_columns);
  if (s->p->source == IN_PLACE && columns % LANES == 0 && consecutive(b_columns, columns)) {
    block->b = b + b_columns[0];
    block->b_depth = s->b_depth;
  } else {
    stage(s->panel, s->p->width, b, s->b_depth, block->depth, b_columns, columns);
    block->b = s->panel;
  }
}

static void multiply_depth_block(struct gemm *s, struct block *block, const f32 *a, const f32 *b,
                                 isize batch, isize k) {
  const struct gemm_parameters *p = s->p;
  isize origin = offset_at(s->batch, batch, OUT), column_step = innermost(s->columns)->stride[OUT];
  block->a = a;
  if (!p->stages_a) list_offsets(s->depth, k, block->depth, A, s->a_depth);
  if (p->source != PACKED) list_offsets(s->depth, k, block->depth, B, s->b_depth);
  for (isize row = s->own_rows.first; row < s->own_rows.end; row += p->block_rows) {
    isize rows = block->rows = lesser(p->block_rows, s->own_rows.end - row);
    if (!SMALL_STACK && p->stages_a) {
      stage_a(s, block, a + row, k);
    } else {
      list_offsets(s->rows, row, rows, A, s->a_rows);
    }
    list_offsets(s->rows, row, rows, OUT, s->out_rows);
    for (isize i = rows; i < rows + MAX_TILE_ROWS; i++) {
      s->a_rows[i] = s->a_rows[rows - 1];
      s->out_rows[i] = s->out_rows[rows - 1];
    }
    for (isize column = s->own_columns.first; column < s->own_columns.end; column += p->width) {
      isize columns = lesser(p->width, s->own_columns.end - column);
      find_panel(s, block, b, k, column, columns);
      block->next->left = 0;
      if (p->prefetches && column + columns < s->own_columns.end) {
        plan_lookahead(s, block, b, k, column + columns);
      }
      block->origin = origin + column * column_step;
      block->channel = batch * p->bias_step + (p->transposed ? row : column);
      if (p->transposed || columns % LANES) {
        multiply_through_spill(block, columns, p->transposed ? column_step : 0);
      } else {
        multiply_block(block, columns);
      }
    }
  }
}

static void gemm_kernel(const struct call *call) {
  struct gemm s;
  const struct gemm_parameters *p = s.p = call->parameters;
  s.batch = (const void *)p->loops;
  s.rows = next_loop(s.batch);
  s.columns = next_loop(s.rows);
  s.depth = next_loop(s.columns);
  struct range batches =
      p->split == BY_BATCH ? share(call, s.batch->count, 1) : (struct range){0, s.batch->count};
  s.own_rows = p->split == BY_ROWS ? share(call, s.rows->count, 4) : (struct range){0, s.rows->count};
  s.own_columns =
      p->split == BY_COLUMNS ? share(call, s.columns->count, p->width) : (struct range){0, s.columns->count};
  for (isize k = 0; k < p->block_depth; k++) s.panel_depth[k] = k * p->width;
  const struct post_ops whole = post_ops_of(call);
  struct lookahead next = {0};
  struct block block = {.a_rows = s.a_rows, .out_rows = s.out_rows, .a_depth = s.a_depth, .next = &next};
  for (isize batch = batches.first; batch < batches.end; batch++) {
    const f32 *a = call->tensors[A] + offset_at(s.batch, batch, A);
    const f32 *b = call->tensors[B] + offset_at(s.batch, batch, B);
    /* A depth of zero still writes the output. */
    for (isize k = 0; k == 0 || k < s.depth->count; k += p->block_depth) {
      block.depth = lesser(p->block_depth, s.depth->count - k);
      block.post_ops = whole;
      if (k > 0) block.post_ops.bias = NULL, block.post_ops.addend = whole.out;
      if (k + block.depth < s.depth->count) block.post_ops.clips = false, block.post_ops.mask = NULL;
      multiply_depth_block(&s, &block, a, b, batch, k);
    }
  }
}

/* [groups, columns, depth] to [groups, panels, depth, width]. */
static void pack_kernel(const struct call *call) {
  const struct {
    int64_t groups, columns, depth, width;
  } *p = call->parameters;
  isize panels = divide_up(p->columns, p->width), b_depth[MAX_BLOCK_DEPTH], b_columns[MAX_WIDTH];
  for (isize k = 0; k < MAX_BLOCK_DEPTH; k++) b_depth[k] = k;
  for (isize j = 0; j < p->width; j++) b_columns[j] = j * p->depth;
  struct range own = share(call, p->groups * panels, 1);
  for (isize panel = own.first; panel < own.end; panel++) {
    isize column = panel % panels * p->width;
    const f32 *b = call->tensors[A] + (panel / panels * p->columns + column) * p->depth;
    for (isize k = 0; k < p->depth; k += MAX_BLOCK_DEPTH) {
      float *out = call->tensors[OUT] + (panel * p->depth + k) * p->width;
      stage(out, p->width, b + k, b_depth, lesser(MAX_BLOCK_DEPTH, p->depth - k), b_columns,
            lesser(p->width, p->columns - column));
    }
  }
}

/* Copies images into a border of zeros, so that every tap of a convolution can be read. */
static void pad_image_kernel(const struct call *call) {
  const struct {
    int64_t images, height, top, padded_height;
    int64_t length, left, padded_length; /* Along a row, in floats. */
  } *p = call->parameters;
  struct range own = share(call, p->images * p->padded_height, 1);
  for (isize row = own.first; row < own.end; row++) {
    float *out = call->tensors[OUT] + row * p->padded_length;
    isize y = row % p->padded_height - p->top, filled = 0;
    if (0 <= y && y < p->height) {
      const f32 *in = call->tensors[A] + (row / p->padded_height * p->height + y) * p->length;
      memset(out, 0, (size_t)p->left * sizeof(float));
      memcpy(out + p->left, in, (size_t)p->length * sizeof(float));
      filled = p->left + p->length;
    }
    memset(out + filled, 0, (size_t)(p->padded_length - filled) * sizeof(float));
  }
}
