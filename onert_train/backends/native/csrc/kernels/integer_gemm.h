/* Integer convolutions and dense layers as a GEMM: a block of pixels' windows, times a packed filter.
 *
 * A panel of the filter is for LANES outputs. It holds a vector with the sum of each one's weights, and then
 * vectors with four weights in each lane. A CPU with a dot product of bytes takes those at once. Any other
 * takes the even bytes as 16-bit pairs, and then the odd ones. Nothing saturates, so all give the same bits.
 */
#pragma once
#include "integer_layer.h"

enum {
  WORD_BYTES = 4,
  VECTOR_BYTES = WORD_BYTES * LANES,
  INTEGER_ROWS = 6,
  INTEGER_VECTORS = REGISTERS == 32 ? 4 : 2
};
enum { COPIED_BYTES = 16 };

typedef int16_t pairs __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t any_words __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

/* Adds to each lane of `sums` the products of what that lane holds in x and in w. */
typedef vi32 products_adder(vi32 sums, vi32 x, vi32 w);

static inline vi32 add_pairs(vi32 sums, vi32 x, vi32 w) {
#ifdef ADD_PAIRS
  return (vi32)ADD_PAIRS(sums, x, w);
#else
  /* Exact in floats, which more CPUs can multiply in vectors than 32-bit integers. */
  vf32 low = as_floats(x & 0xffff) * as_floats(((w & 0xffff) ^ 0x8000) - 0x8000);
  return sums + __builtin_convertvector(low + as_floats(x >> 16) * as_floats(w >> 16), vi32);
#endif
}

struct integer_pack_parameters {
  int64_t groups, outputs, depth; /* The outputs are those of one group. */
  int64_t lanes;                  /* An export packs for another instruction set. */
  int64_t flip, weight_zero;
};

static void integer_pack_kernel(const struct call *call) {
  const struct integer_pack_parameters p = *(const struct integer_pack_parameters *)call->parameters;
  const isize panels = divide_up(p.outputs, p.lanes), quads = divide_up(p.depth, WORD_BYTES), depth = p.depth;
  const isize vector_bytes = WORD_BYTES * p.lanes;
  struct range own = share(call, p.groups * panels, 1);
  for (isize panel = own.first; panel < own.end; panel++) {
    int8_t *out = (int8_t *)call->tensors[OUT] + panel * (1 + quads) * vector_bytes;
    memset(out, (int)p.weight_zero, (size_t)((1 + quads) * vector_bytes));
    for (isize lane = 0, output = panel % panels * p.lanes; lane < p.lanes; lane++, output++) {
      int32_t sum = 0;
      if (output < p.outputs) {
        const uint8_t *row =
            (const uint8_t *)call->tensors[A] + (panel / panels * p.outputs + output) * depth;
        for (size_t k = 0; k < (size_t)depth; k++) {
          int8_t weight = (int8_t)(row[k] ^ p.flip);
          out[(1 + k / WORD_BYTES) * vector_bytes + lane * WORD_BYTES + k % WORD_BYTES] = weight;
          sum += weight - (int32_t)p.weight_zero;
        }
      }
      ((any_word *)out)[lane] = sum;
    }
  }
}

/* May read and write up to COPIED_BYTES more. */
INLINE void copy_over(uint8_t *to, const uint8_t *from, isize n) {
  isize k = 0;
  do memcpy(to + k, from + k, COPIED_BYTES);
  while ((k += COPIED_BYTES) < n);
}

/* Copies the windows of some pixels into rows of `row_bytes`. May write COPIED_BYTES past the last. */
NOINLINE void gather_windows(const struct integer_layer *p, const uint8_t *images, isize group, isize first,
                             isize rows, uint8_t *to, isize row_bytes) {
  const struct integer_window w = p->window;
  const isize inputs = w.channels / p->groups, last = first_channel(&w, w.images, 0, 0) - COPIED_BYTES;
  const isize run = w.x.taps * inputs, row_step = w.y.dilation * w.x.size * w.channels;
  const bool taps_adjoin = p->groups == 1 && w.x.dilation == 1;
  struct spot spot = spot_at(&w, first);
  for (isize row = 0; row < rows; row++) {
    uint8_t *next = to + row * row_bytes;
    isize top = pixel_under(&w.y, spot.y, 0), left = pixel_under(&w.x, spot.x, 0);
    isize at = first_channel(&w, spot.image, top, left) + group * inputs;
    bool is_one_run = taps_adjoin && left >= 0 && left + w.x.taps <= w.x.size;
    if (is_one_run && top >= 0 && pixel_under(&w.y, spot.y, w.y.taps - 1) < w.y.size &&
        at + (w.y.taps - 1) * row_step + run <= last) {
      for (isize i = 0; i < w.y.taps; i++) copy_over(next + i * run, images + at + i * row_step, run);
    } else {
      for (isize i = 0; i < w.y.taps; i++) {
        for (isize j = 0; j < w.x.taps; j++, next += inputs) {
          isize pixel = at + i * row_step + j * w.x.dilation * w.channels;
          if (!is_inside(&w.y, top + i * w.y.dilation) || !is_inside(&w.x, left + j * w.x.dilation)) {
            memset(next, (int)w.input_zero, (size_t)inputs);
          } else if (pixel + inputs <= last) {
            copy_over(next, images + pixel, inputs);
          } else {
            memcpy(next, images + pixel, (size_t)inputs);
          }
        }
      }
    }
    if (++spot.x < w.x.positions) continue;
    spot.x = 0;
    if (++spot.y == w.y.positions) spot.y = 0, spot.image++;
  }
}

/* A block's rows, and the part of the filter that they meet. */
struct integer_block {
  const any_word
      *x; /* Rows of `quads` words. For pairs, those of the odd bytes follow `plane` words later. */
  const int8_t *panels;
  uint8_t *out;
  isize rows, quads, plane, out_stride;
  isize first_output, outputs;
  int32_t input_zero, weight_zero;
  struct requantizer requantizer;
};

INLINE void sum_products(vi32 sums[INTEGER_ROWS][INTEGER_VECTORS], const any_word *x, const int8_t *w,
                         isize quads, int16_t weight_zero, products_adder add, const bool in_pairs,
                         const int rows, const int vectors) {
  const isize panel_bytes = (1 + quads) * VECTOR_BYTES;
  const any_word *end = x + quads;
  do {
    vi32 weights[INTEGER_VECTORS];
    UNROLL for (int j = 0; j < vectors; j++) {
      weights[j] = *(const any_words *)(w + j * panel_bytes);
      if (in_pairs) weights[j] = (vi32)(((pairs)weights[j] >> 8) - weight_zero);
    }
    UNROLL for (int i = 0; i < rows; i++) {
#ifdef ELEMENTS_AHEAD /* As in ADD_PRODUCTS. */
      if (i == INTEGER_ROWS / 2) __asm__ volatile("");
#endif
      vi32 word = x[i * quads] - (vi32){0};
      UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = add(sums[i][j], word, weights[j]);
    }
    w += VECTOR_BYTES;
  } while (++x < end);
}

/* Computes `rows` rows from `row` on, of which the block may lack some, for `vectors` panels. */
INLINE void integer_tile(const struct integer_block *b, isize row, isize column, const vi32 *starts,
                         const vf32 *scales, products_adder add, const bool in_pairs, const int rows,
                         const int vectors) {
  const isize quads = b->quads;
  const int8_t *w = b->panels + (column / LANES * (1 + quads) + 1) * VECTOR_BYTES;
  vi32 sums[INTEGER_ROWS][INTEGER_VECTORS];
  UNROLL for (int i = 0; i < rows; i++) { UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = starts[j]; }
  /* Loading one byte early puts the even bytes where the shift finds them. */
  for (int odd = 0; odd <= in_pairs; odd++) {
    const any_word *x = b->x + odd * b->plane + row * quads;
    if (in_pairs && b->weight_zero) {
      sum_products(sums, x, w - 1 + odd, quads, (int16_t)b->weight_zero, add, true, rows, vectors);
    } else {
      sum_products(sums, x, w - in_pairs + odd, quads, 0, add, in_pairs, rows, vectors);
    }
  }
  const isize left = b->outputs - column, present = b->rows - row, stride = b->out_stride;
  const struct requantizer r = b->requantizer;
  uint8_t *out = b->out + row * stride + column;
  pair_bytes levels[INTEGER_ROWS][INTEGER_VECTORS / 2];
  const int width = vectors > 1 ? 2 * LANES : LANES;
  UNROLL for (int i = 0; i < rows; i++) {
    UNROLL for (int j = 0; j < vectors; j += 2) {
      const int k = j + (vectors > 1);
      levels[i][j / 2] = to_levels(as_floats(sums[i][j]) * scales[j], as_floats(sums[i][k]) * scales[k], &r);
    }
  }
  if (present >= rows && left >= vectors * LANES) {
    UNROLL for (int i = 0; i < rows; i++) {
      UNROLL for (int j = 0; j < vectors; j += 2) {
        store_levels(out + i * stride + j * LANES, levels[i][j / 2], 0, width, width);
      }
    }
    return;
  }
  pair_bytes staged[INTEGER_ROWS][INTEGER_VECTORS / 2];
  UNROLL for (int i = 0; i < rows; i++) {
    UNROLL for (int j = 0; j < vectors; j += 2) staged[i][j / 2] = levels[i][j / 2];
  }
  for (isize i = 0; i < lesser(present, rows); i++) {
    memcpy(out + i * stride, staged[i], (size_t)lesser(left, vectors * LANES));
  }
}

INLINE void integer_panels(const struct call *call, const struct integer_block *b, isize column,
                           products_adder add, const bool in_pairs, const int vectors) {
  vi32 starts[INTEGER_VECTORS];
  vf32 scales[INTEGER_VECTORS];
  UNROLL for (int j = 0; j < vectors; j++) {
    isize at = column + j * LANES, n = b->outputs - at;
    vi32 weight_sums = *(const any_words *)(b->panels + at / LANES * (1 + b->quads) * VECTOR_BYTES);
    starts[j] = load_biases(call, b->first_output + at, n) - weight_sums * b->input_zero;
    scales[j] = load_first(call->tensors[LAYER_SCALES] + b->first_output + at, n);
  }
  isize row = 0;
  for (; row + 2 < b->rows; row += INTEGER_ROWS) {
    integer_tile(b, row, column, starts, scales, add, in_pairs, INTEGER_ROWS, vectors);
  }
  for (; row < b->rows; row++) integer_tile(b, row, column, starts, scales, add, in_pairs, 1, vectors);
}

INLINE void multiply_integers(const struct call *call, const struct integer_block *b, struct range columns,
                              products_adder add, const bool in_pairs) {
  isize column = columns.first;
  for (; columns.end - column > (INTEGER_VECTORS - 1) * LANES; column += INTEGER_VECTORS * LANES) {
    integer_panels(call, b, column, add, in_pairs, INTEGER_VECTORS);
  }
  if (INTEGER_VECTORS > 2 && columns.end - column > LANES) {
    integer_panels(call, b, column, add, in_pairs, 2);
    column += 2 * LANES;
  }
  if (column < columns.end) integer_panels(call, b, column, add, in_pairs, 1);
}

NOINLINE void multiply_pairs(const struct call *call, const struct integer_block *b, struct range columns) {
  multiply_integers(call, b, columns, add_pairs, true);
}

/* An instruction set with a dot product of bytes says how to tell whether this CPU has it, what to compile it
 * with, and by how much it wants the activations lowered: by 128 if it takes them signed. */
#ifdef ADD_QUADS
QUADS_TARGET static inline vi32 add_quads(vi32 sums, vi32 x, vi32 w) { return (vi32)ADD_QUADS(sums, x, w); }

QUADS_TARGET NOINLINE void multiply_quads(const struct call *call, const struct integer_block *b,
                                          struct range columns) {
  multiply_integers(call, b, columns, add_quads, false);
}
#else
#define HAS_QUADS() false
#define QUADS_OFFSET 0
#define multiply_quads multiply_pairs
#endif

/* Puts rows of bytes, which may lie there already, into scratch in the form that the tiles take. */
INLINE void spread_bytes(any_word *to, isize plane, const uint8_t *from, isize words, bool in_pairs) {
  const int32_t offsets = (int32_t)(QUADS_OFFSET * 0x01010101u);
  FOR_VECTORS(at, n, 0, words, {
    vi32 bytes = (vi32)load_first((const f32 *)from + at, n);
    *(any_words *)(to + at) = in_pairs ? bytes & 0x00ff00ff : bytes ^ offsets;
    if (in_pairs) *(any_words *)(to + plane + at) = (bytes >> 8) & 0x00ff00ff;
  });
}

static void integer_gemm_kernel(const struct call *call) {
  const struct integer_layer *p = call->parameters;
  const struct integer_window *w = &p->window;
  const uint8_t *images = (const uint8_t *)call->tensors[LAYER_IMAGES];
  const isize pixels = w->images * w->y.positions * w->x.positions, outputs = w->outputs / p->groups;
  const isize quads = divide_up(p->filter_stride, WORD_BYTES);
  const bool in_pairs = p->weight_zero || !HAS_QUADS();
  const bool rows_lie_ready = quads * WORD_BYTES == w->channels && p->groups == 1 &&
                              w->y.taps * w->x.taps == 1 && w->y.stride * w->x.stride == 1 &&
                              pixels == w->images * w->y.size * w->x.size;
  /* Threads divide the larger of the two factors, and each reads all of the other. */
  struct range rows = {0, pixels}, columns = {0, outputs};
  if (4 * pixels > outputs && pixels >= INTEGER_ROWS * call->threads) {
    rows = share(call, pixels, INTEGER_ROWS);
  } else {
    columns = share(call, outputs, INTEGER_VECTORS * LANES);
  }
  any_word *scratch = own_scratch(call, p);
  struct integer_block b = {
      .x = scratch,
      .quads = quads,
      .plane = p->scratch_bytes / 2 / WORD_BYTES,
      .out_stride = w->outputs,
      .outputs = outputs,
      .input_zero = (int32_t)w->input_zero - (in_pairs ? 0 : QUADS_OFFSET),
      .weight_zero = (int32_t)p->weight_zero,
      .requantizer = requantizer_for(w->output),
  };
  for (isize group = 0; group < p->groups && columns.first < columns.end; group++) {
    b.first_output = group * outputs;
    b.panels = (const int8_t *)call->tensors[LAYER_FILTER] +
               group * divide_up(outputs, LANES) * (1 + quads) * VECTOR_BYTES;
    for (isize row = rows.first; row < rows.end; row += p->block_rows) {
      b.rows = lesser(p->block_rows, rows.end - row);
      b.out = (uint8_t *)call->tensors[OUT] + row * w->outputs + b.first_output;
      if (!rows_lie_ready)
        gather_windows(p, images, group, row, b.rows, (uint8_t *)scratch, quads * WORD_BYTES);
      const uint8_t *bytes = rows_lie_ready ? images + row * w->channels : (const uint8_t *)scratch;
      spread_bytes(scratch, b.plane, bytes, b.rows * quads, in_pairs);
      /* The last tile computes rows that it does not store. */
      size_t spare = (size_t)((INTEGER_ROWS - 1 - (b.rows - 1) % INTEGER_ROWS) * quads * WORD_BYTES);
      for (int odd = 0; odd <= in_pairs && spare; odd++)
        memset(scratch + odd * b.plane + b.rows * quads, 0, spare);
      in_pairs ? multiply_pairs(call, &b, columns) : multiply_quads(call, &b, columns);
    }
  }
}
