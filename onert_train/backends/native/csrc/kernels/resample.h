/* Resizing and its gradient: each pixel of the output is a weighted sum of pixels of the input. */
#pragma once
#include "post_ops.h"

/* For each axis, a table has where each output's taps start, and where the last end. The taps follow it. */
struct resample_parameters {
  struct post_op_parameters post_ops;
  int64_t images, height, width, channels;
  int64_t image_stride, row_stride, pixel_stride; /* Of the input. */
  int64_t tables[];
};

struct resample_tap {
  int32_t index;
  float weight;
};

struct resample_taps {
  const struct resample_tap *first, *end;
};

INLINE struct resample_taps taps_of(const int64_t *table, isize outputs, isize at) {
  const struct resample_tap *taps = (const void *)(table + outputs + 1);
  return (struct resample_taps){taps + table[at], taps + table[at + 1]};
}

INLINE void resample_vectors(const struct resample_parameters *p, const struct post_ops *f, const f32 *image,
                             struct resample_taps ys, struct resample_taps xs, isize at, isize n,
                             const int vectors) {
  vf32 sums[4] = {0};
  for (const struct resample_tap *y = ys.first; y < ys.end; y++) {
    for (const struct resample_tap *x = xs.first; x < xs.end; x++) {
      const f32 *pixel = image + y->index * p->row_stride + x->index * p->pixel_stride;
      float weight = y->weight * x->weight;
      UNROLL for (int j = 0; j < vectors; j++) sums[j] += load_first(pixel + j * LANES, n) * weight;
    }
  }
  UNROLL for (int j = 0; j < vectors; j++) store_with_post_ops(f, sums[j], at + j * LANES, 0, n);
}

static void resample_kernel(const struct call *call) {
  const struct resample_parameters *p = call->parameters;
  struct post_ops f = post_ops_of(call);
  f.bias = NULL, f.clips = false; /* Neither is fused into it, which spares the loop their tests. */
  const int64_t *rows = p->tables, *columns = rows + p->height + 1 + rows[p->height];
  struct range own = share(call, p->images * p->height, 1);
  for (isize row = own.first; row < own.end; row++) {
    const f32 *image = call->tensors[A] + row / p->height * p->image_stride;
    struct resample_taps ys = taps_of(rows, p->height, row % p->height);
    for (isize x = 0; x < p->width; x++) {
      struct resample_taps xs = taps_of(columns, p->width, x);
      isize at = (row * p->width + x) * p->channels, whole = p->channels - p->channels % (4 * LANES);
      for (isize c = 0; c < whole; c += 4 * LANES)
        resample_vectors(p, &f, image + c, ys, xs, at + c, LANES, 4);
      FOR_VECTORS(c, n, whole, p->channels, resample_vectors(p, &f, image + c, ys, xs, at + c, n, 1));
    }
  }
}
