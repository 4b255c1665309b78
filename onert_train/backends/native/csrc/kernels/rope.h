/* Rotary position embeddings. */
#pragma once
#include "loop.h"

struct rope_parameters {
  int64_t size, width, interleaved, transposed;
  int64_t per_feature; /* The tables hold an angle for each feature, and not for each pair. */
  int64_t loop[];      /* Over the rows: where the cosines (A) and the sines (B) of each begin. */
};

/* Every `step`th of n floats. */
INLINE vf32 load_every(const f32 *p, isize n, const int step) {
  if (step == 1) return load_first(p, n);
  vf32 v = {0};
  UNROLL for (int i = 0; i < LANES; i++) v[i] = i < n ? p[i * step] : 0;
  return v;
}

INLINE void store_every(float *p, vf32 v, isize n, const int step) {
  if (step == 1) store_first(p, v, n);
  UNROLL for (int i = 0; i < LANES; i++) {
    if (step != 1 && i < n) p[i * step] = v[i];
  }
}

/* Pairs begin `step` apart in x, and `table_step` apart in the tables. */
INLINE void rotate_row(const struct rope_parameters *p, float *out, const f32 *x, const f32 *cosines,
                       const f32 *sines, const int step, const int table_step) {
  const isize other = step == 2 ? 1 : p->width / 2, other_angle = p->per_feature ? other : 0;
  FOR_VECTORS(i, n, 0, p->width / 2, {
    const f32 *c = cosines + i * table_step, *s = sines + i * table_step;
    vf32 a = load_every(x + i * step, n, step), b = load_every(x + i * step + other, n, step);
    vf32 sin_a = load_every(s, n, table_step), sin_b = load_every(s + other_angle, n, table_step);
    vf32 into_a = p->transposed ? sin_b : -sin_a, into_b = p->transposed ? -sin_a : sin_b;
    store_every(out + i * step, load_every(c, n, table_step) * a + into_a * b, n, step);
    store_every(out + i * step + other, load_every(c + other_angle, n, table_step) * b + into_b * a, n, step);
  });
}

/* (out, x, cosines, sines). `out` may be x. */
static void rope_kernel(const struct call *call) {
  const struct rope_parameters *p = call->parameters;
  const struct loop *rows = (const void *)p->loop;
  struct range own = share(call, rows->count, 1);
  for (isize row = own.first; row < own.end; row++) {
    float *out = call->tensors[OUT] + row * p->size;
    const f32 *x = call->tensors[A] + row * p->size;
    const f32 *cosines = call->tensors[B] + offset_at(rows, row, A);
    const f32 *sines = call->tensors[B + 1] + offset_at(rows, row, B);
    if (!p->interleaved) {
      rotate_row(p, out, x, cosines, sines, 1, 1);
    } else if (p->per_feature) {
      rotate_row(p, out, x, cosines, sines, 2, 2);
    } else {
      rotate_row(p, out, x, cosines, sines, 2, 1);
    }
    for (isize i = p->width; i < p->size; i++) out[i] = x[i];
  }
}
