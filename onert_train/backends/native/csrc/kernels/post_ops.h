/* What is fused after a kernel's own work, in this order: add a bias, add a tensor, clip, and apply a mask.
 * The mask is an activation's slope: a factor, or a clip's result, which gives zero wherever it was clipped.
 * Accumulating is adding the output itself, unless `keep` is zero. */
#pragma once
#include "loop.h"

enum { BIAS = OPERANDS, ADDEND, MASK, KEEP, POST_OP_TENSORS };

struct post_op_parameters {
  double low, high;
  double mask_low, mask_high; /* In the wrong order if the mask is a factor. */
};

/* The addend and the mask are laid out as the output is. */
struct post_ops {
  float *out;
  const f32 *bias, *addend, *mask;
  bool clips, mask_is_factor;
  float low, high, mask_low, mask_high;
};

INLINE struct post_ops post_ops_of(const struct call *call) {
  const struct post_op_parameters *p = call->parameters;
  float *const *tensors = call->tensors;
  const f32 *addend = tensors[KEEP] && *tensors[KEEP] != 0 ? tensors[OUT] : tensors[ADDEND];
  bool clips = p->low > -INFINITY || p->high < INFINITY;
  return (struct post_ops){
      tensors[OUT],  tensors[BIAS],  addend, tensors[MASK], clips, p->mask_low > p->mask_high,
      (float)p->low, (float)p->high, (float)p->mask_low,    (float)p->mask_high};
}

INLINE vf32 masked(const struct post_ops *f, vf32 v, isize at, isize n) {
  vf32 mask = load_first(f->mask + at, n);
  return f->mask_is_factor ? v * mask : only(between(mask, f->mask_low, f->mask_high), v);
}

/* Applies the post-ops to, and stores, n floats at offset `at`, the first of which is in `channel`. */
INLINE vf32 store_with_post_ops(const struct post_ops *f, vf32 v, isize at, isize channel, isize n) {
  if (f->bias) v += load_first(f->bias + channel, n);
  if (f->addend) v += load_first(f->addend + at, n);
  if (f->clips) v = clamp(v, f->low, f->high);
  if (f->mask) v = masked(f, v, at, n);
  store_first(f->out + at, v, n);
  return v;
}

/* The same for a whole vector of each of up to four pixels, which share the tests. */
INLINE void store_pixels_with_post_ops(const struct post_ops *f, const vf32 *pixels, isize at, isize step,
                                       isize channel, const int count) {
  vf32 v[4], bias = f->bias ? load(f->bias + channel) : splat(0);
  UNROLL for (int i = 0; i < count; i++) v[i] = pixels[i] + bias;
  if (f->addend) UNROLL for (int i = 0; i < count; i++) v[i] += load(f->addend + at + i * step);
  if (f->clips) UNROLL for (int i = 0; i < count; i++) v[i] = clamp(v[i], f->low, f->high);
  if (f->mask) UNROLL for (int i = 0; i < count; i++) v[i] = masked(f, v[i], at + i * step, LANES);
  UNROLL for (int i = 0; i < count; i++) store(f->out + at + i * step, v[i]);
}
