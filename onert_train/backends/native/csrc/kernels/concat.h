/* Joins rows side by side, or cuts a part out of each. It passes over the output once, in order. */
#pragma once
#include "loop.h"

struct concat_parameters {
  int64_t rows, out_stride, parts;
  struct {
    int64_t length, stride;
  } each[];
};

/* Copies the bits. A ragged end overlaps the vector before it, which is faster than a partial store. */
INLINE void copy_row(float *out, const f32 *in, isize length) {
  if (length < LANES) {
    store_first(out, load_first(in, length), length);
    return;
  }
  for (isize i = 0; i < length - LANES; i += LANES) store(out + i, load(in + i));
  store(out + length - LANES, load(in + length - LANES));
}

static void concat_kernel(const struct call *call) {
  const struct concat_parameters *p = call->parameters;
  struct range own = share(call, p->rows, 1);
  /* A block of the output stays in the L1 cache while the parts take turns. */
  isize block = divide_up(512, greater(p->out_stride, 1));
  for (isize first = own.first; first < own.end; first += block) {
    isize end = lesser(first + block, own.end), out_stride = p->out_stride;
    float *out = call->tensors[OUT];
    for (isize part = 0; part < p->parts; out += p->each[part++].length) {
      const f32 *in = call->tensors[A + part];
      isize length = p->each[part].length, stride = p->each[part].stride;
      for (isize row = first; row < end; row++) copy_row(out + row * out_stride, in + row * stride, length);
    }
  }
}
