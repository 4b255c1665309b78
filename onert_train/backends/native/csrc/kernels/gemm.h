/* out[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].
 *
 * Each of the four indices is a strided loop, so this is every matmul and all three passes of a
 * convolution. Elements of a are broadcast from where they lie; b is read a panel of columns at a time. */
#pragma once
#include "tile.h"

enum { MAX_BLOCK_ROWS = TINY_STACK ? 48 : 384, MAX_BLOCK_DEPTH = TINY_STACK ? 64 : SMALL_STACK ? 256 : 512 };
/* In floats, for both factors. */
enum { STAGING_SIZE = TINY_STACK ? MAX_BLOCK_DEPTH * MAX_WIDTH : SMALL_STACK ? 6144 : 21504 };
enum fetches { NEXT_A = 1, NEXT_B = 2, NEXT_OUT = 4, NEXT_PANEL = 8 };
enum source { IN_PLACE, STAGED, PACKED };
enum { BATCH, ROWS, COLUMNS, DEPTH, LOOPS };
enum { PARTIAL_SUMS = KEEP + 1 }; /* An output for each part of the depth but the first. */

struct gemm_parameters {
  struct post_op_parameters post_ops;
  int64_t width, block_rows, block_depth, source;
  int64_t fetches;      /* What is not expected in the cache. */
  int64_t a_pitch;      /* Unless zero, a is consecutive along the rows, and is staged with this step. */
  int64_t parts[LOOPS]; /* Into which each loop is cut, for the threads. */
  int64_t transposed;   /* The output, and the bias, are contiguous along the rows and not the columns. */
  int64_t bias_step;    /* From one batch index to the next. */
  int64_t loops[];      /* Batch, rows, columns, depth. */
};

INLINE bool are_apart(const isize *offsets, isize count, isize step) {
  isize differences = 0;
  for (isize i = 1; i < count; i++) differences |= offsets[i] - offsets[i - 1] - step;
  return differences == 0;
}

INLINE bool consecutive(const isize *offsets, isize count) { return are_apart(offsets, count, 1); }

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
  struct range own_rows, own_columns, own_depth;
  const f32 *a, *b;
  isize origin, channel;
  struct post_ops whole;
  struct lookahead next, queue[5];
  isize a_rows[MAX_BLOCK_ROWS + MAX_TILE_ROWS], out_rows[MAX_BLOCK_ROWS + MAX_TILE_ROWS];
  isize a_depth[MAX_BLOCK_DEPTH], b_depth[MAX_BLOCK_DEPTH], panel_depth[MAX_BLOCK_DEPTH];
  _Alignas(64) float panel[STAGING_SIZE]; /* Then the staged block of a. */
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
  if ((k += block->depth) == s->own_depth.end) k = s->own_depth.first, row += block->rows;
  isize rows = lesser(p->block_rows, s->own_rows.end - row);
  isize depth = lesser(p->block_depth, s->own_depth.end - k);
  if (rows == 0 || depth == 0 || breadth == 0) return;
  struct runs runs[5];
  if (p->fetches & NEXT_A) {
    runs[count++] = rectangle(s->a, extent_of(s->rows, row, rows, A), extent_of(s->depth, k, depth, A));
  }
  if (p->fetches & NEXT_B) {
    struct extent columns = extent_of(s->columns, s->own_columns.first, breadth, B);
    runs[count++] = rectangle(s->b, columns, extent_of(s->depth, k, depth, B));
  }
  if (p->fetches & NEXT_OUT && k == s->own_depth.first) {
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
  if (k == s->own_depth.end) k = s->own_depth.first;
  if (s->p->source == PACKED) {
    isize depth = lesser(s->p->block_depth, length - k);
    struct runs panel = {s->b + column * length + k * width, 1, depth * width, 0};
    s->next = fetching(panel, block->depth, pace_of(block, width, panel.length));
  } else {
    /* Each tile goes down one line of the rows. The first line is mostly that of the panel before. */
    isize first = offset_at(s->columns, column, B) + offset_at(s->depth, k, B) + (width - 1) % CACHE_LINE;
    s->next = (struct lookahead){.at = (uintptr_t)s->b + (uintptr_t)first * sizeof(float),
                                 .step = (uintptr_t)innermost(s->depth)->stride[B] * sizeof(float),
                                 .stride = CACHE_LINE * sizeof(float),
                                 .left = divide_up(width, CACHE_LINE)};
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

/* Points the block at a, from depth `k` on: with a step if both factors have one, or else with a table. */
INLINE void find_depth_of_a(struct gemm *s, struct block *block, isize k) {
  const struct level *run = innermost(s->depth);
  isize step = block->depth > 0 ? run->stride[A] : 0;
  if (!step || k % run->size + block->depth > run->size) {
    list_offsets(s->depth, k, block->depth, A, s->a_depth);
    if (s->p->source == IN_PLACE || !are_apart(s->a_depth, block->depth, step)) step = 0;
  }
  block->a_step = step;
  block->a = s->a + (step ? offset_at(s->depth, k, A) : 0);
}

/* Copies a block of a whose steps are so long that its lines would evict each other from the caches. */
NOINLINE void stage_a(struct gemm *s, struct block *block, isize row, isize k) {
  float *to = s->panel + s->p->block_depth * s->p->width;
  block->a = to;
  block->a_step = s->p->a_pitch;
  list_offsets(s->depth, k, block->depth, A, s->a_depth);
  for (isize i = 0; i < block->depth; i++, to += block->a_step) {
    const f32 *from = s->a + row + s->a_depth[i];
    isize ahead = row + s->a_depth[lesser(i + 4, block->depth - 1)];
    for (isize j = 0; j < block->rows; j += CACHE_LINE) prefetch(s->a, ahead + j);
    FOR_VECTORS(j, n, 0, block->rows, store(to + j, load_first(from + j, n)));
  }
}

static void multiply_panels_of_b(struct gemm *s, struct block *block, isize row, isize k) {
  const struct gemm_parameters *p = s->p;
  if (p->a_pitch) {
    stage_a(s, block, row, k);
  } else {
    find_depth_of_a(s, block, k);
  }
  if (p->source != PACKED) list_offsets(s->depth, k, block->depth, B, s->b_depth);
  s->next.left = 0;
  if (block->a_step && p->fetches & ~NEXT_PANEL) look_to_next_block(s, block, row, k);
  isize column_step = innermost(s->columns)->stride[OUT];
  for (isize column = s->own_columns.first, columns; column < s->own_columns.end; column += columns) {
    isize left = s->own_columns.end - column;
    columns = lesser(p->width, left);
    /* A tile of one vector is slow, so none is left over. */
    if (p->source != PACKED && p->width > 2 * LANES && left > p->width && left <= p->width + LANES)
      columns -= LANES;
    find_panel(s, block, k, column, columns);
    if (block->a_step && p->fetches & NEXT_PANEL) look_to_next_panel(s, block, column + columns, k);
    block->origin = s->origin + column * column_step;
    block->channel = s->channel + (p->transposed ? row : column);
    if (p->transposed || columns % LANES) {
      multiply_through_spill(block, columns, p->transposed ? column_step : 0);
    } else {
      multiply_block(block, columns);
    }
  }
}

typedef void block_multiplier(struct gemm *s, struct block *block, isize row, isize k);

/* The block's part of the output stays in the cache for all of the depth. */
static void multiply_rows(struct gemm *s, isize row, block_multiplier multiply) {
  isize rows = lesser(s->p->block_rows, s->own_rows.end - row);
  list_offsets(s->rows, s->p->a_pitch ? 0 : row, rows, A, s->a_rows);
  list_offsets(s->rows, row, rows, OUT, s->out_rows);
  for (isize i = rows; i < rows + MAX_TILE_ROWS; i++) {
    s->a_rows[i] = s->a_rows[rows - 1];
    s->out_rows[i] = s->out_rows[rows - 1];
  }
  struct block block = {
      .a_rows = s->a_rows, .out_rows = s->out_rows, .a_depth = s->a_depth, .rows = rows, .next = &s->next};
  /* A depth of zero still writes the output. */
  for (isize k = s->own_depth.first; k == s->own_depth.first || k < s->own_depth.end;
       k += s->p->block_depth) {
    block.depth = lesser(s->p->block_depth, s->own_depth.end - k);
    block.post_ops = s->whole;
    if (k > s->own_depth.first) block.post_ops.bias = NULL, block.post_ops.addend = s->whole.out;
    if (k + block.depth < s->own_depth.end) block.post_ops.clips = false, block.post_ops.mask = NULL;
    multiply(s, &block, row, k);
  }
}

/* Takes one loop's digit off the number of a part, and returns that range of the loop. */
static struct range cut(isize *part, isize parts, const struct loop *loop, isize grain) {
  struct call among = {.thread = *part % parts, .threads = parts};
  *part /= parts;
  return share(&among, loop->count, grain);
}

static void run_gemm(const struct call *call, block_multiplier multiply) {
  struct gemm s;
  const struct gemm_parameters *p = s.p = call->parameters;
  s.batch = (const void *)p->loops;
  s.rows = next_loop(s.batch);
  s.columns = next_loop(s.rows);
  s.depth = next_loop(s.columns);
  if (!s.rows->count || !s.columns->count) return;
  for (isize k = 0; k < p->block_depth; k++) s.panel_depth[k] = k * p->width;
  struct range own = share(call, p->parts[BATCH] * p->parts[ROWS] * p->parts[COLUMNS] * p->parts[DEPTH], 1);
  for (; own.first < own.end; own.first++) {
    isize part = own.first, size = s.batch->count * s.rows->count * s.columns->count;
    s.own_columns = cut(&part, p->parts[COLUMNS], s.columns, p->source == PACKED ? p->width : CACHE_LINE);
    s.own_rows = cut(&part, p->parts[ROWS], s.rows, 4);
    struct range batches = cut(&part, p->parts[BATCH], s.batch, 1);
    s.whole =
        part ? (struct post_ops){.out = call->tensors[PARTIAL_SUMS] + (part - 1) * size} : post_ops_of(call);
    s.own_depth = cut(&part, p->parts[DEPTH], s.depth, 1);
    for (isize batch = batches.first; batch < batches.end; batch++) {
      s.a = call->tensors[A] + offset_at(s.batch, batch, A);
      s.b = call->tensors[B] + offset_at(s.batch, batch, B);
      s.origin = offset_at(s.batch, batch, OUT);
      s.channel = batch * p->bias_step;
      for (isize row = s.own_rows.first; row < s.own_rows.end; row += p->block_rows)
        multiply_rows(&s, row, multiply);
    }
  }
}

static void gemm_kernel(const struct call *call) { run_gemm(call, multiply_panels_of_b); }

/* Adds to a result the sums over the other parts of its depth, in order. */
static void add_partial_sums_kernel(const struct call *call) {
  const struct {
    int64_t size, count;
  } *p = call->parameters;
  struct range own = share(call, p->size, CACHE_LINE);
  float *out = call->tensors[OUT];
  FOR_VECTORS(i, n, own.first, own.end, {
    vf32 sum = load_first(out + i, n);
    for (isize part = 0; part < p->count; part++) sum += load_first(call->tensors[A] + part * p->size + i, n);
    store_first(out + i, sum, n);
  });
}

/* [groups, columns, depth] to [groups, panels, depth, width]. */
static void pack_kernel(const struct call *call) {
  enum { PACKED_DEPTH = 256 }; /* At a time. */
  const struct {
    int64_t groups, columns, depth, width;
  } *p = call->parameters;
  isize panels = divide_up(p->columns, p->width), b_depth[PACKED_DEPTH], b_columns[MAX_WIDTH];
  for (isize k = 0; k < PACKED_DEPTH; k++) b_depth[k] = k;
  for (isize j = 0; j < MAX_WIDTH; j++) b_columns[j] = j * p->depth;
  struct range own = share(call, p->groups * panels, 1);
  for (isize panel = own.first; panel < own.end; panel++) {
    isize column = panel % panels * p->width;
    const f32 *b = call->tensors[A] + (panel / panels * p->columns + column) * p->depth;
    isize columns = lesser(p->width, p->columns - column);
    float *out = call->tensors[OUT] + panel * p->depth * p->width;
    if (p->width > MAX_WIDTH || p->width % LANES) { /* An export packs for another instruction set. */
      for (isize at = 0; at < p->depth * p->width; at++) {
        out[at] = at % p->width < columns ? b[at % p->width * p->depth + at / p->width] : 0;
      }
      continue;
    }
    for (isize k = 0; k < p->depth; k += PACKED_DEPTH) {
      stage(out + k * p->width, p->width, b + k, b_depth, lesser(PACKED_DEPTH, p->depth - k), b_columns,
            columns);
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
