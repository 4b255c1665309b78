/* The products between Winograd's transforms. They are too small for the tables and post-ops of tile.h. */
#pragma once
#include "lookahead.h"
#include "winograd_tiles.h"

enum { PRODUCT_ROWS = 6 };

/* out = a b, or out += a b, in each plane. The rows of b and of out are `pitch` apart. */
struct products {
  float *out;
  const f32 *a, *b;
  isize out_plane, a_plane, b_plane;
  isize rows, depth, a_row_step, a_depth_step, pitch;
  bool adds;
  struct lookahead *next;
};

INLINE void product_tile(const struct products *m, float *out, const f32 *a, const f32 *b, const int rows,
                         const int vectors) {
  const isize row_step = m->a_row_step, depth_step = m->a_depth_step, pitch = m->pitch;
  uintptr_t ahead = (uintptr_t)b, pace = 0;
  if (m->next->left) {
    ahead = m->next->at, pace = m->next->step;
    pass_to_next_tile(m->next);
  }
  vf32 sums[PRODUCT_ROWS][TILE_VECTORS];
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
  const f32 *end = b + m->depth * pitch;
  do {
    __builtin_prefetch((const void *)ahead, 0, 2);
    vf32 row[TILE_VECTORS];
    UNROLL for (int j = 0; j < vectors; j++) row[j] = load(b + j * LANES);
    ADD_PRODUCTS(sums, rows, vectors, a[i * row_step], row);
    a += depth_step, b += pitch, ahead += pace;
  } while (b != end);
  const bool adds = m->adds;
  UNROLL for (int i = 0; i < rows; i++) {
    UNROLL for (int j = 0; j < vectors; j++) {
      store(out + j * LANES, adds ? load(out + j * LANES) + sums[i][j] : sums[i][j]);
    }
    ADVANCE(out, pitch);
  }
}

/* Rows go in pairs, and the planes have room for the spare one. Eight are two fours, as a tile of two is
 * slow. */
INLINE void product_tiles(const struct products *m, const int vectors) {
  for (isize plane = 0; plane < PLANES; plane++) {
    float *out = m->out + plane * m->out_plane;
    const f32 *a = m->a + plane * m->a_plane, *b = m->b + plane * m->b_plane;
    isize left = m->rows + m->rows % 2;
    for (; (PRODUCT_ROWS + 1) * vectors < REGISTERS && left >= PRODUCT_ROWS && left != 8;
         left -= PRODUCT_ROWS) {
      product_tile(m, out, a, b, PRODUCT_ROWS, vectors);
      out += PRODUCT_ROWS * m->pitch, a += PRODUCT_ROWS * m->a_row_step;
    }
    for (; left >= 4; left -= 4) {
      product_tile(m, out, a, b, 4, vectors);
      out += 4 * m->pitch, a += 4 * m->a_row_step;
    }
    if (left) product_tile(m, out, a, b, 2, vectors);
  }
}

NOINLINE void multiply_planes(struct products m, isize columns) {
  switch (divide_up(columns, LANES)) {
    case 1: product_tiles(&m, 1); break;
    case 2: product_tiles(&m, 2); break;
    case 3: product_tiles(&m, 3); break;
    default: product_tiles(&m, TILE_VECTORS);
  }
}
