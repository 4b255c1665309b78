/* Multiplies a block of rows by a panel of columns, one tile of sums in registers at a time. */
#pragma once
#include "lookahead.h"
#include "post_ops.h"

/* The accumulators, one row of b and one broadcast must fit in the registers. */
#define TILE_ROWS(vectors) (REGISTERS == 32 ? ((vectors) < 4 ? 8 : 6) : (vectors) == 1 ? 8 : 12 / (vectors))

enum { MAX_TILE_ROWS = 8, MAX_WIDTH = TILE_VECTORS * LANES };
enum { SPILL_ROWS = 48 }; /* A multiple of every tile's rows, and of LANES. */

/* A block of rows against one panel of b, over a block of the depth. */
struct block {
  const f32 *a, *b;
  const isize *a_rows, *out_rows, *a_depth, *b_depth;
  isize a_step, b_step; /* Along the depth. Unless `a_step` is zero, they replace the depth's tables. */
  isize rows, depth, origin, channel;
  struct post_ops post_ops;
  struct lookahead *next;
};

#define EACH_ACCUMULATOR UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++)

INLINE void multiply_add(vf32 sums[][TILE_VECTORS], const f32 *const *a, isize a_at, const f32 *b_row,
                         const int rows, const int vectors) {
  vf32 b[TILE_VECTORS];
  UNROLL for (int j = 0; j < vectors; j++) b[j] = load(b_row + j * LANES);
  ADD_PRODUCTS(sums, rows, vectors, a[i][a_at], b);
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
#define EACH_ELEMENT(tensor, ...)                            \
  do {                                                       \
    const isize *table_ = block->out_rows + row;             \
    __typeof__(tensor + 0) origin_ = tensor + block->origin; \
    __asm__ volatile("" : "+r"(table_), "+r"(origin_));      \
    UNROLL for (int i = 0; i < rows; i++) {                  \
      __typeof__(origin_) row_ = origin_ + table_[i];        \
      UNROLL for (int j = 0; j < vectors; j++) {             \
        __typeof__(origin_) at = row_ + j * LANES;           \
        __VA_ARGS__;                                         \
      }                                                      \
    }                                                        \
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
  /* These are seldom in the cache, or are in another core's, and a deep tile has time to fetch them. */
  if (block->depth >= CACHE_LINE) {
    EACH_ELEMENT(f->out, if (ends_line(j, vectors)) __builtin_prefetch(at + LANES - 1, 1));
    if (f->addend && f->addend != f->out) {
      EACH_ELEMENT(f->addend, if (ends_line(j, vectors)) prefetch(at, LANES - 1));
    }
    if (f->mask) EACH_ELEMENT(f->mask, if (ends_line(j, vectors)) prefetch(at, LANES - 1));
  }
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
