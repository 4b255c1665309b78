/* out[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].
 *
 * Each of the four indices is a strided loop, so this is every matmul and all three passes of a
 * convolution. Elements of a are broadcast from where they lie; b is read a panel of columns at a time. */
#pragma once
#include "lookahead.h"
#include "post_ops.h"

/* The accumulators, one row of b and one broadcast must fit in the registers. */
#define TILE_ROWS(vectors) (REGISTERS == 32 ? ((vectors) < 4 ? 8 : 6) : (vectors) == 1 ? 8 : 12 / (vectors))

enum { MAX_TILE_ROWS = 8, MAX_WIDTH = TILE_VECTORS * LANES, MAX_BLOCK_ROWS = 384, MAX_BLOCK_DEPTH = 256 };
enum { SPILL_ROWS = 48 }; /* A multiple of every tile's rows, and of LANES. */
/* The deepest block of a GEMM, and the floats in its panel. */
enum { GEMM_DEPTH = SMALL_STACK ? MAX_BLOCK_DEPTH : 512, PANEL_SIZE = SMALL_STACK ? 6144 : 12288 };
enum fetches { NEXT_A = 1, NEXT_B = 2, NEXT_OUT = 4, NEXT_PANEL = 8 };
enum source { IN_PLACE, STAGED, PACKED };
enum split { BY_BATCH, BY_ROWS, BY_COLUMNS };

struct gemm_parameters {
  struct post_op_parameters post_ops;
  int64_t width, block_rows, block_depth, source;
  int64_t fetches; /* What is not expected in the cache. */
  int64_t split;
  int64_t transposed; /* The output, and the bias, are contiguous along the rows and not the columns. */
  int64_t bias_step;  /* From one batch index to the next. */
  int64_t loops[];    /* Batch, rows, columns, depth. */
};

/* A block of rows against one panel of b, over a block of the depth. */
struct block {
  const f32 *a, *b;
  const isize *a_rows, *out_rows, *a_depth, *b_depth;
  isize a_step,
      b_step; /* Along the depth. Unless `a_step` is zero, they replace its tables, and are faster. */
  isize rows, depth, origin, channel;
  struct post_ops post_ops;
  struct lookahead *next;
};

#define EACH_ACCUMULATOR UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++)

INLINE void multiply_add(vf32 sums[][TILE_VECTORS], const f32 *const *a, isize a_at, const f32 *b_row,
                         const int rows, const int vectors) {
  vf32 b[TILE_VECTORS];
  UNROLL for (int j = 0; j < vectors; j++) b[j] = load(b_row + j * LANES);
  EACH_ACCUMULATOR sums[i][j] += a[i][a_at] * b[j];
}

/* Adds the products over the block's depth. Unrolled, these loops spill sums. */
INLINE void multiply_depth(vf32 sums[][TILE_VECTORS], const struct block *block, isize row, const int rows,
                           const int vectors) {
  const f32 *a[MAX_TILE_ROWS], *b = block->b;
  isize a_step = block->a_step, b_step = block->b_step, length = block->depth * a_step;
  uintptr_t end = (uintptr_t)block->a + (uintptr_t)length * sizeof(float), ahead = (uintptr_t)b, pace = 0;
  UNROLL for (int i = 0; i < rows; i++) {
    a[i] = (const f32 *)(end + (uintptr_t)block->a_rows[row + i] * sizeof(float));
    /* Hides the common base, or the compiler adds it again for every broadcast. */
    __asm__("" : "+r"(a[i]));
  }
  if (length) {
    if (block->next->left) {
      ahead = block->next->at, pace = block->next->step;
      pass_to_next_tile(block->next);
    }
    for (isize at = -length; at != 0; at += a_step, b += b_step, ahead += pace) {
      __builtin_prefetch((const void *)ahead, 0, 2);
      multiply_add(sums, a, at, b, rows, vectors);
    }
  } else {
    const isize *a_depth = block->a_depth + block->depth, *b_depth = block->b_depth + block->depth;
    for (isize k = -block->depth; k != 0; k++)
      multiply_add(sums, a, a_depth[k], b + b_depth[k], rows, vectors);
  }
}

/* Runs the statement for each sum, with `at` its address in `tensor`. Hiding the table has it read again each
 * time, which costs less than the spills of offsets that are kept. */
#define EACH_ELEMENT(tensor, ...)                       \
  do {                                                  \
    const isize *table_ = block->out_rows + row;        \
    __auto_type origin_ = tensor + block->origin;       \
    __asm__ volatile("" : "+r"(table_), "+r"(origin_)); \
    UNROLL for (int i = 0; i < rows; i++) {             \
      __auto_type row_ = origin_ + table_[i];           \
      UNROLL for (int j = 0; j < vectors; j++) {        \
        __auto_type at = row_ + j * LANES;              \
        __VA_ARGS__;                                    \
      }                                                 \
    }                                                   \
  } while (0)

INLINE bool ends_line(int j, int vectors) { return j == vectors - 1 || (j + 1) * LANES % CACHE_LINE == 0; }

/* Rows beyond the block repeat its last row. They store the same values again, since all loads come first. */
INLINE void tile(const struct block *block, isize row, const int rows, const int vectors) {
  /* For the same reason, nothing of the block is kept from one tile to the next, or across the depth. */
  __asm__ volatile("" : "+r"(block));
  const struct post_ops *f = &block->post_ops;
  vf32 sums[MAX_TILE_ROWS][TILE_VECTORS];
  UNROLL for (int j = 0; j < vectors; j++) {
    vf32 bias = f->bias ? load(f->bias + block->channel + j * LANES) : splat(0);
    UNROLL for (int i = 0; i < rows; i++) sums[i][j] = bias;
  }
  /* These are seldom in the cache, and there is time to fetch them. */
  EACH_ELEMENT((f->addend ? f->addend : f->out), if (ends_line(j, vectors)) prefetch(at, LANES - 1));
  if (f->mask) EACH_ELEMENT(f->mask, if (ends_line(j, vectors)) prefetch(at, LANES - 1));
  multiply_depth(sums, block, row, rows, vectors);
  __asm__ volatile("" : "+r"(block));
  f = &block->post_ops;
  if (f->addend) EACH_ELEMENT(f->addend, sums[i][j] += load(at));
  if (f->clips) EACH_ACCUMULATOR sums[i][j] = clamp(sums[i][j], f->low, f->high);
  if (f->mask && f->mask_is_factor) {
    EACH_ELEMENT(f->mask, sums[i][j] *= load(at));
  } else if (f->mask) {
    EACH_ELEMENT(f->mask, sums[i][j] = only(between(load(at), f->mask_low, f->mask_high), sums[i][j]));
  }
  EACH_ELEMENT(f->out, store(at, sums[i][j]));
}

/* A low tile has too few sums to keep the multipliers busy, so several that lack one row take its place. */
INLINE void tiles(const struct block *block, const int vectors) {
  const int full = TILE_ROWS(vectors), lower = full == 8 ? 4 : full - 1;
  isize row = 0, in_lower = (full - block->rows % full) % full * lower;
  if (full == 8 || in_lower > block->rows) in_lower = lower;
  for (; block->rows - row > in_lower; row += full) tile(block, row, TILE_ROWS(vectors), vectors);
  for (; block->rows - row > 2; row += lower) tile(block, row, lower, vectors);
  if (block->rows > row) tile(block, row, 2, vectors);
}

NOINLINE void multiply_block(const struct block *block, isize columns) {
  if (columns <= LANES) {
    tiles(block, 1);
  } else if (columns <= 2 * LANES) {
    tiles(block, 2);
  } else if (TILE_VECTORS == 3 || columns <= 3 * LANES) {
    tiles(block, 3);
  } else {
    tiles(block, TILE_VECTORS);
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

/* One thread's view of a GEMM, at one index of the batch. */
struct gemm {
  const struct gemm_parameters *p;
  const struct loop *batch, *rows, *columns, *depth;
  struct range own_rows, own_columns;
  const f32 *a, *b;
  isize origin, channel;
  struct post_ops whole;
  struct lookahead next, queue[5];
  isize a_rows[MAX_BLOCK_ROWS + MAX_TILE_ROWS], out_rows[MAX_BLOCK_ROWS + MAX_TILE_ROWS];
  isize a_depth[GEMM_DEPTH], b_depth[GEMM_DEPTH], panel_depth[GEMM_DEPTH];
  _Alignas(64) float panel[PANEL_SIZE];
};

/* The bytes to fetch at each step, so that the tiles for so many columns fetch these floats in good time. */
INLINE isize pace_of(const struct block *block, isize columns, isize floats) {
  isize tiles = greater(block->rows * columns / (TILE_ROWS(TILE_VECTORS) * MAX_WIDTH) - 1, 1);
  return divide_up(floats * (isize)sizeof(float), tiles * block->depth);
}

/* Has the tiles of the block at `row` and `k` fetch what the next block reads. */
static void look_to_next_block(struct gemm *s, const struct block *block, isize row, isize k) {
  const struct gemm_parameters *p = s->p;
  isize count = 0, floats = 0, breadth = s->own_columns.end - s->own_columns.first;
  if ((k += block->depth) == s->depth->count) k = 0, row += block->rows;
  isize rows = lesser(p->block_rows, s->own_rows.end - row),
        depth = lesser(p->block_depth, s->depth->count - k);
  if (rows == 0 || depth == 0 || breadth == 0) return;
  struct runs runs[5];
  if (p->fetches & NEXT_A) {
    runs[count++] = rectangle(s->a, extent_of(s->rows, row, rows, A), extent_of(s->depth, k, depth, A));
  }
  if (p->fetches & NEXT_B) {
    struct extent columns = extent_of(s->columns, s->own_columns.first, breadth, B);
    runs[count++] = rectangle(s->b, columns, extent_of(s->depth, k, depth, B));
  }
  if (p->fetches & NEXT_OUT && k == 0) {
    struct extent x = extent_of(s->columns, s->own_columns.first, breadth, OUT);
    struct extent y = extent_of(s->rows, row, rows, OUT);
    x.first += s->origin;
    runs[count++] = rectangle(s->whole.mask, x, y);
    runs[count++] = rectangle(s->whole.addend == s->whole.out ? NULL : s->whole.addend, x, y);
    runs[count++] = rectangle(s->whole.out, x, y);
  }
  for (isize i = 0; i < count; i++) floats += runs[i].count * runs[i].length;
  isize pace = pace_of(block, breadth, floats);
  const struct lookahead *then = NULL;
  while (count--) {
    if (runs[count].count == 0) continue;
    s->queue[count] = fetching(runs[count], block->depth, pace);
    s->queue[count].then = then;
    then = &s->queue[count];
  }
  if (then) s->next = *then;
}

/* Has the tiles fetch the panel of b that follows, which starts at `column` unless the columns end there. */
INLINE void look_to_next_panel(struct gemm *s, const struct block *block, isize column, isize k) {
  isize width = s->p->width, length = s->depth->count;
  if (column == s->own_columns.end) column = s->own_columns.first, k += block->depth;
  if (k == length) k = 0;
  if (s->p->source == PACKED) {
    struct runs panel = {s->b + column * length + k * width, 1, lesser(s->p->block_depth, length - k) * width,
                         0};
    s->next = fetching(panel, block->depth, pace_of(block, width, panel.length));
  } else {
    /* Each tile goes down one line of the rows. The first line is mostly that of the panel before. */
    const f32 *first = s->b + offset_at(s->columns, column, B) + offset_at(s->depth, k, B);
    isize lines = divide_up(width, CACHE_LINE), line = CACHE_LINE * sizeof(float);
    s->next =
        (struct lookahead){(uintptr_t)first + (uintptr_t)((width - 1) % CACHE_LINE) * sizeof(float),
                           (uintptr_t)innermost(s->depth)->stride[B] * sizeof(float), line, lines, NULL};
  }
}

/* Points the block at `columns` columns of b, from depth `k` on. */
INLINE void find_panel(struct gemm *s, struct block *block, isize k, isize column, isize columns) {
  block->b_depth = s->panel_depth;
  block->b_step = s->p->width;
  if (s->p->source == PACKED) {
    block->b = s->b + column * s->depth->count + k * s->p->width;
    return;
  }
  isize b_columns[MAX_WIDTH];
  list_offsets(s->columns, column, columns, B, b_columns);
  if (s->p->source == IN_PLACE && columns % LANES == 0 && consecutive(b_columns, columns)) {
    block->b = s->b + b_columns[0] + (block->a_step ? s->b_depth[0] : 0);
    block->b_depth = s->b_depth;
    block->b_step = innermost(s->depth)->stride[B];
  } else {
    stage(s->panel, s->p->width, s->b, s->b_depth, block->depth, b_columns, columns);
    block->b = s->panel;
  }
}

static void multiply_panels_of_b(struct gemm *s, struct block *block, isize row, isize k) {
  const struct gemm_parameters *p = s->p;
  const struct level *run = innermost(s->depth);
  bool is_one_run = block->depth > 0 && k % run->size + block->depth <= run->size;
  block->a_step = is_one_run ? run->stride[A] : 0;
  block->a = s->a + (block->a_step ? offset_at(s->depth, k, A) : 0);
  if (!block->a_step) list_offsets(s->depth, k, block->depth, A, s->a_depth);
  if (p->source != PACKED) list_offsets(s->depth, k, block->depth, B, s->b_depth);
  s->next.left = 0;
  if (p->fetches & ~NEXT_PANEL) look_to_next_block(s, block, row, k);
  isize column_step = innermost(s->columns)->stride[OUT];
  for (isize column = s->own_columns.first, columns; column < s->own_columns.end; column += columns) {
    isize left = s->own_columns.end - column;
    columns = lesser(p->width, left);
    /* A tile of one vector is slow, so none is left over. */
    if (p->source != PACKED && p->width > 2 * LANES && left > p->width && left <= p->width + LANES)
      columns -= LANES;
    find_panel(s, block, k, column, columns);
    if (p->fetches & NEXT_PANEL) look_to_next_panel(s, block, column + columns, k);
    block->origin = s->origin + column * column_step;
    block->channel = s->channel + (p->transposed ? row : column);
    if (p->transposed || columns % LANES) {
      multiply_through_spill(block, columns, p->transposed ? column_step : 0);
    } else {
      multiply_block(block, columns);
    }
  }
}

/* The block's part of the output stays in the cache for all of the depth. */
static void multiply_rows(struct gemm *s, isize row) {
  isize rows = lesser(s->p->block_rows, s->own_rows.end - row), length = s->depth->count;
  list_offsets(s->rows, row, rows, A, s->a_rows);
  list_offsets(s->rows, row, rows, OUT, s->out_rows);
  for (isize i = rows; i < rows + MAX_TILE_ROWS; i++) {
    s->a_rows[i] = s->a_rows[rows - 1];
    s->out_rows[i] = s->out_rows[rows - 1];
  }
  struct block block = {
      .a_rows = s->a_rows, .out_rows = s->out_rows, .a_depth = s->a_depth, .rows = rows, .next = &s->next};
  /* A depth of zero still writes the output. */
  for (isize k = 0; k == 0 || k < length; k += s->p->block_depth) {
    block.depth = lesser(s->p->block_depth, length - k);
    block.post_ops = s->whole;
    if (k > 0) block.post_ops.bias = NULL, block.post_ops.addend = s->whole.out;
    if (k + block.depth < length) block.post_ops.clips = false, block.post_ops.mask = NULL;
    multiply_panels_of_b(s, &block, row, k);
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
  s.own_columns = p->split == BY_COLUMNS
                      ? share(call, s.columns->count, p->source == PACKED ? p->width : CACHE_LINE)
                      : (struct range){0, s.columns->count};
  for (isize k = 0; k < p->block_depth; k++) s.panel_depth[k] = k * p->width;
  s.whole = post_ops_of(call);
  for (isize batch = batches.first; batch < batches.end; batch++) {
    s.a = call->tensors[A] + offset_at(s.batch, batch, A);
    s.b = call->tensors[B] + offset_at(s.batch, batch, B);
    s.origin = offset_at(s.batch, batch, OUT);
    s.channel = batch * p->bias_step;
    for (isize row = s.own_rows.first; row < s.own_rows.end; row += p->block_rows) multiply_rows(&s, row);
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
