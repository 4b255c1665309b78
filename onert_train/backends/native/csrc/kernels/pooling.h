/* Pooling and its gradients, in vectors of channels. */
#pragma once
#include "window.h"

#define PAIRED _Pragma("GCC unroll 2")
#define EACH_TAP_OF(patch) \
  PAIRED for (isize i = 0; i < (patch).rows; i++) PAIRED for (isize j = 0; j < (patch).columns; j++)

INLINE vf32 patch_maximum(const struct window_parameters *p, const f32 *in, struct patch patch, isize n) {
  vf32 best = splat(-INFINITY);
  EACH_TAP_OF(patch) {
    vf32 v = load_first(in + tap_offset(p, i, j), n);
    prefetch(in, tap_offset(p, i + patch.rows, j));    /* For the next row of patches. */
    best = (vf32)((vi32)at_least(best, v) | (v != v)); /* All ones is a NaN. */
  }
  return best;
}

INLINE vf32 patch_average(const struct window_parameters *p, const f32 *in, struct patch patch, isize n) {
  vf32 sum = {0};
  EACH_TAP_OF(patch) sum += load_first(in + tap_offset(p, i, j), n);
  return sum / (float)(patch.rows * patch.columns);
}

/* Runs the statements with the commonest patch's size as a constant, which unrolls the loops over taps. */
#define WITH_PATCH(patch, ...)                     \
  if ((patch).rows == 2 && (patch).columns == 2) { \
    (patch).rows = (patch).columns = 2;            \
    __VA_ARGS__;                                   \
  } else {                                         \
    __VA_ARGS__;                                   \
  }

/* Between two patches that are both wholly inside a row, only the offsets change. */
INLINE struct patch next_patch(const struct window_parameters *p, struct patch patch, isize image, isize y,
                               isize x) {
  isize last = p->x.origin + x * p->x.step + (p->x.taps - 1) * p->x.tap_step;
  if (patch.columns < p->x.taps || last >= p->x.size) return patch_at(p, image, y, x);
  patch.pixel += p->x.step * p->x.pixel_stride;
  patch.position += p->x.position_stride;
  return patch;
}

#define EACH_PATCH(patch, p, image, y)           \
  struct patch patch = patch_at(p, image, y, 0); \
  for (isize column = 0; column < (p)->x.count; patch = next_patch(p, patch, image, y, ++column))

INLINE void pool(const struct call *call, const bool maximum) {
  const struct window_parameters *p = call->parameters;
  struct range own = share(call, p->images * p->y.count, 1);
  for (isize row = own.first; row < own.end; row++) {
    isize image = row / p->y.count, y = row % p->y.count;
    EACH_PATCH(patch, p, image, y) {
      const f32 *in = call->tensors[A] + patch.pixel;
      float *out = call->tensors[OUT] + patch.position;
      WITH_PATCH(patch, FOR_VECTORS(c, n, 0, p->channels, {
                   store_first(
                       out + c,
                       maximum ? patch_maximum(p, in + c, patch, n) : patch_average(p, in + c, patch, n), n);
                 }))
    }
  }
}

static void max_pool_kernel(const struct call *call) { pool(call, true); }
static void average_pool_kernel(const struct call *call) { pool(call, false); }

/* Gives one position's gradient to its patch: all to the first maximum of `x`, or evenly without `x`. */
INLINE void spread(const struct window_parameters *p, const struct post_ops *f, const f32 *dy, const f32 *x,
                   struct patch patch, isize c, isize n, const bool adds) {
  vf32 gradient = load_first(dy + patch.position + c, n);
  vf32 best = x ? patch_maximum(p, x + patch.pixel + c, patch, n) : splat(0);
  if (!x) gradient /= (float)(patch.rows * patch.columns);
  /* Where x is the mask and the addend is masked already, only the maximum's mask matters. */
  const bool masks_once = adds && x && f->mask == x && !f->mask_is_factor;
  if (masks_once) gradient = only(between(best, f->mask_low, f->mask_high), gradient);
  EACH_TAP_OF(patch) {
    isize at = patch.pixel + c + tap_offset(p, i, j);
    vf32 part = gradient;
    prefetch(f->out, at + tap_offset(p, patch.rows, 0));
    if (x) {
      vf32 v = load_first(x + at, n);
      vi32 wins = (v == best) | (v != v);
      part = only(wins, gradient);
      gradient = only(~wins, gradient);
    }
    if (!adds && f->addend) part += load_first(f->addend + at, n);
    if (f->mask && !masks_once) part = masked(f, part, at, n);
    store_first(f->out + at, adds ? load_first(f->out + at, n) + part : part, n);
  }
}

/* Finds each channel's maximum and adds to that alone, for two vectors. In a large patch this is faster. */
INLINE void add_to_maxima(const struct window_parameters *p, const struct post_ops *f, const f32 *dy,
                          const f32 *x, struct patch patch, isize c) {
  vf32 best[2] = {splat(-INFINITY), splat(-INFINITY)}, places[2] = {0};
  for (isize i = 0; i < patch.rows; i++) {
    for (isize j = 0; j < patch.columns; j++) {
      isize offset = tap_offset(p, i, j);
      UNROLL for (int k = 0; k < 2; k++) {
        vf32 v = load(x + patch.pixel + offset + c + k * LANES);
        vi32 stays = (v <= best[k]) | (best[k] != best[k]);
        places[k] = where(stays, places[k], (vf32)((vi32){0} + (int32_t)offset));
        best[k] = (vf32)((vi32)at_least(best[k], v) | (v != v));
      }
    }
  }
  int32_t offsets[2 * LANES];
  memcpy(offsets, places, sizeof offsets);
  for (isize lane = 0; lane < 2 * LANES; lane++) {
    isize at = patch.pixel + c + lane + offsets[lane];
    float gradient = dy[patch.position + c + lane];
    f->out[at] += f->mask ? masked(f, splat(gradient), at, 1)[0] : gradient;
  }
}

/* Gives `count` floats the result that they have if no patch adds to them. */
NOINLINE void start_pixels(const struct post_ops *f, isize first, isize count) {
  if (f->addend) {
    FOR_VECTORS(at, n, first, first + count, store_with_post_ops(f, splat(0), at, 0, n));
  } else {
    memset(f->out + first, 0, (size_t)count * sizeof(float));
  }
}

INLINE bool abuts(const struct sweep *s) { return s->step == s->taps && s->tap_step == 1 && s->origin <= 0; }

/* Where patches abut, each pixel is written once, and only those beyond the last patch need starting. */
INLINE void abutting_gradient(const struct call *call, const struct post_ops *f, const f32 *x) {
  const struct window_parameters *p = call->parameters;
  const f32 *dy = call->tensors[A];
  struct range own = share(call, p->images * p->y.count, 1);
  isize covered = greater(0, pixel_offset(&p->x, p->x.count, 0)), width = p->y.pixel_stride;
  for (isize row = own.first; row < own.end; row++) {
    isize image = row / p->y.count, y = row % p->y.count, top = p->y.origin + y * p->y.step;
    EACH_PATCH(patch, p, image, y) {
      WITH_PATCH(patch, FOR_VECTORS(c, n, 0, p->channels, spread(p, f, dy, x, patch, c, n, false)));
    }
    isize end = y == p->y.count - 1 ? p->y.size : lesser(top + p->y.step, p->y.size);
    for (isize i = greater(top, 0); i < end; i++) {
      isize first = i < top + p->y.step ? covered : 0;
      if (first < width) start_pixels(f, image * p->image_stride + i * width + first, width - first);
    }
  }
}

/* Patches may overlap, so threads take whole images, or else channels. An addend and a mask can be fused. */
INLINE void pool_gradient(const struct call *call, const f32 *x, const bool maximum) {
  const struct window_parameters *p = call->parameters;
  const struct post_ops f = post_ops_of(call);
  const f32 *dy = call->tensors[A];
  if (maximum != (x != NULL)) __builtin_unreachable();
  if (abuts(&p->y) && abuts(&p->x)) {
    abutting_gradient(call, &f, x);
    return;
  }
  bool by_image = p->images >= call->threads;
  bool is_large = maximum && p->y.taps * p->x.taps > 9 && p->image_stride <= INT32_MAX;
  struct range images = by_image ? share(call, p->images, 1) : (struct range){0, p->images};
  struct range own = by_image ? (struct range){0, p->channels} : share(call, p->channels, CACHE_LINE);
  for (isize image = images.first; image < images.end; image++) {
    isize started = 0;
    for (isize y = 0; y < p->y.count; y++) {
      /* Rows are started just before their first use, while they can stay in the cache. */
      isize reach = p->y.origin + y * p->y.step + (p->y.taps - 1) * p->y.tap_step + 1;
      for (reach = y == p->y.count - 1 ? p->y.size : lesser(reach, p->y.size); started < reach; started++) {
        isize at = image * p->image_stride + started * p->y.pixel_stride;
        if (by_image) start_pixels(&f, at, p->y.pixel_stride);
        for (isize i = 0; !by_image && i < p->x.size; i++)
          start_pixels(&f, at + i * p->channels + own.first, own.end - own.first);
      }
      EACH_PATCH(patch, p, image, y) {
        isize first = own.first;
        for (; is_large && first + 2 * LANES <= own.end; first += 2 * LANES)
          add_to_maxima(p, &f, dy, x, patch, first);
        if (maximum && patch.rows == 3 && patch.columns == 3) {
          struct patch common = {3, 3, patch.pixel, patch.filter, patch.position};
          for (; first + LANES <= own.end; first += LANES) spread(p, &f, dy, x, common, first, LANES, true);
        }
        FOR_VECTORS(c, n, first, own.end, spread(p, &f, dy, x, patch, c, n, true));
      }
    }
  }
}

static void max_pool_gradient_kernel(const struct call *call) { pool_gradient(call, call->tensors[B], true); }
static void average_pool_gradient_kernel(const struct call *call) { pool_gradient(call, NULL, false); }
