/* The GEMM with its factors rounded to bfloat16, for a CPU with a dot product of those. Sums stay float32.
 *
 * Both factors are staged as in gemm.h, and two steps of the depth are then rounded into each lane. */
#pragma once
#include "gemm.h"
#include "low_precision.h"

#ifdef ADD_BFLOATS
enum { BFLOAT_ROWS = 96, BFLOAT_DEPTH = 128, BFLOAT_STRIP = 16, BFLOAT_TILE = 8 };
/* In floats, where the rounded factors follow the staged one. */
enum { ROUNDED_B = BFLOAT_DEPTH * MAX_WIDTH, ROUNDED_A = ROUNDED_B + ROUNDED_B / 2 };
_Static_assert((int)BFLOAT_STRIP <= MAX_WIDTH && ROUNDED_A + BFLOAT_ROWS * BFLOAT_DEPTH / 2 <= STAGING_SIZE,
               "they must fit");

/* From [depth][from_step] floats to [depth / 2][width] pairs, for the vectors that hold `columns`. */
NOINLINE void round_in_pairs(float *to, isize width, const f32 *from, isize from_step, isize depth,
                             isize columns) {
  for (isize k = 0; k < depth; k += 2, to += width, from += 2 * from_step) {
    for (isize j = 0; j < columns; j += LANES) {
      vf32 second = k + 1 < depth ? load(from + from_step + j) : splat(0);
      store(to + j, (vf32)(bfloat_bits(load(from + j)) | bfloat_bits(second) << 16));
    }
  }
}

BFLOATS_TARGET INLINE void bfloat_tile(const struct block *block, isize row, isize column, isize columns,
                                       const int vectors) {
  const float *a = block->a + row / BFLOAT_STRIP * BFLOAT_STRIP * BFLOAT_DEPTH / 2 + row % BFLOAT_STRIP;
  const float *b = block->b + column;
  const int rows = BFLOAT_TILE;
  vf32 sums[BFLOAT_TILE][3], staged[BFLOAT_TILE][3];
  EACH_ACCUMULATOR sums[i][j] = splat(0);
  for (isize k = 0; k < block->depth; k += 2, a += BFLOAT_STRIP, b += MAX_WIDTH) {
    /* As integers, since a pair may look like a NaN or a denormal. */
    EACH_ACCUMULATOR {
      vi32 x = word_at((const uint8_t *)(a + i)) - (vi32){0}, w = (vi32)load(b + j * LANES);
      vf32 sum = sums[i][j];
      sums[i][j] = (vf32)ADD_BFLOATS(sum, x, w);
    }
  }
  EACH_ACCUMULATOR staged[i][j] = sums[i][j];
  for (isize i = 0; i < lesser(rows, block->rows - row); i++) {
    for (isize j = 0, at = column; j < vectors; j++, at += LANES) {
      isize out = block->origin + block->out_rows[row + i] + at;
      store_with_post_ops(&block->post_ops, staged[i][j], out, block->channel + at, columns - at);
    }
  }
}

BFLOATS_TARGET NOINLINE void multiply_bfloat_block(const struct block *block, isize columns) {
  for (isize row = 0; row < block->rows; row += BFLOAT_TILE) {
    if (divide_up(columns, LANES) == 3) {
      bfloat_tile(block, row, 0, columns, 3);
    } else if (columns <= LANES) {
      bfloat_tile(block, row, 0, columns, 1);
    } else {
      for (isize column = 0; column < columns; column += 2 * LANES)
        bfloat_tile(block, row, column, columns, 2);
    }
  }
}

/* Takes blocks of at most BFLOAT_ROWS by BFLOAT_DEPTH, and an output that is not transposed. */
static void multiply_bfloat_panels(struct gemm *s, struct block *block, isize row, isize k) {
  (void)row;
  float *a = s->panel + ROUNDED_A, *b = s->panel + ROUNDED_B;
  list_offsets(s->depth, k, block->depth, A, s->a_depth);
  list_offsets(s->depth, k, block->depth, B, s->b_depth);
  for (isize i = 0; i < block->rows; i += BFLOAT_STRIP) {
    isize rows = lesser(BFLOAT_STRIP, block->rows - i);
    float *strip = a + i * BFLOAT_DEPTH / 2;
    if (rows < BFLOAT_STRIP) memset(strip, 0, BFLOAT_STRIP * BFLOAT_DEPTH / 2 * sizeof(float));
    stage(s->panel, BFLOAT_STRIP, s->a, s->a_depth, block->depth, s->a_rows + i, rows);
    round_in_pairs(strip, BFLOAT_STRIP, s->panel, BFLOAT_STRIP, block->depth, rows);
  }
  block->a = a, block->a_step = 0;
  for (isize column = s->own_columns.first; column < s->own_columns.end; column += s->p->width) {
    isize columns = lesser(s->p->width, s->own_columns.end - column);
    find_panel(s, block, k, column, columns);
    round_in_pairs(b, MAX_WIDTH, block->b, s->p->width, block->depth, columns);
    block->b = b;
    block->origin = s->origin + column;
    block->channel = s->channel + column;
    multiply_bfloat_block(block, columns);
  }
}

#else
#define multiply_bfloat_panels multiply_panels_of_b
#endif

static void bfloat_gemm_kernel(const struct call *call) { run_gemm(call, multiply_bfloat_panels); }
