/* Depthwise convolution with a multiplier of one, in vectors of channels. */
#pragma once
#include "window.h"

enum { MAX_RUN = 8, TAP_TILE = 3, BAND_FLOATS = 8192 };

/* Whether the window is three pixels wide and moves by one, so that each pixel serves three positions. */
INLINE bool rolls(const struct sweep *x) { return x->taps == TAP_TILE && x->step == 1 && x->tap_step == 1; }

/* One row of positions for such a window: the filter stays in registers, and each pixel is loaded once. */
INLINE void depthwise_roll(const struct window_parameters *p, const struct finish *f, const float *image,
                           const float *filter, isize position, isize c, isize n, const int rows) {
  vf32 w[TAP_TILE][TAP_TILE], sums[TAP_TILE] = {0}, bias = f->bias ? load_first(f->bias + c, n) : splat(0);
  UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < TAP_TILE; j++) {
    w[i][j] = load_first(filter + i * p->y.filter_stride + j * p->x.filter_stride + c, n);
  }
  struct finish rest = *f;
  rest.bias = NULL;
  isize row_step = tap_offset(p, 1, 0), first = p->x.origin + TAP_TILE - 1, size = p->x.size;
  isize stride = p->x.pixel_stride, position_stride = p->x.position_stride, at = position + c;
  for (isize x = p->x.origin, end = first + p->x.count; x < end; x++) {
    sums[2] = sums[1], sums[1] = sums[0], sums[0] = bias;
    if (__builtin_expect((size_t)x < (size_t)size, 1)) {
      UNROLL for (int i = 0; i < rows; i++) {
        vf32 pixel = load_first(image + x * stride + i * row_step + c, n);
        UNROLL for (int j = 0; j < TAP_TILE; j++) sums[j] += pixel * w[i][j];
      }
    }
    if (x < first) continue;
    /* The hardware does not foresee a walk that returns to the row's start for each vector of channels. */
    prefetch(image, x * stride + rows * row_step + c);
    prefetch(rest.out, at + p->y.position_stride);
    if (rest.mask) prefetch(rest.mask, at + p->y.position_stride);
    finish_vector(&rest, sums[2], at, 0, n);
    at += position_stride;
  }
}

NOINLINE void depthwise_rolling_row(const struct call *call, const struct window_parameters *p,
                                    const struct finish *f, isize image, isize y, struct range taps) {
  const float *in = call->tensors[A] + image * p->image_stride + pixel_offset(&p->y, y, taps.first);
  const float *filter = call->tensors[B] + p->first_weight + taps.first * p->y.filter_stride;
  isize position = patch_at(p, image, y, 0).position;
  if (taps.end - taps.first == 3) {
    FOR_VECTORS(c, n, 0, p->channels, depthwise_roll(p, f, in, filter, position, c, n, 3));
  } else {
    FOR_VECTORS(c, n, 0, p->channels, depthwise_roll(p, f, in, filter, position, c, n, 2));
  }
}

/* Neighbouring positions with the same taps share each load of the filter. */
INLINE void depthwise_positions(const struct window_parameters *p, const struct finish *f, const float *image,
                                const float *filter, struct patch patch, isize c, isize n, const int count) {
  isize step = p->x.step * p->x.pixel_stride, tap_step = tap_offset(p, 0, 1), row_step = tap_offset(p, 1, 0);
  vf32 sums[MAX_RUN], bias = f->bias ? load_first(f->bias + c, n) : splat(0);
  UNROLL for (int i = 0; i < count; i++) sums[i] = bias;
  for (isize ty = 0; ty < patch.rows; ty++) {
    const float *in = image + patch.pixel + c + ty * row_step;
    const float *w = filter + patch.filter + c + ty * p->y.filter_stride;
    for (isize tx = patch.columns; tx > 0; tx--, in += tap_step, w += p->x.filter_stride) {
      __asm__("" : "+r"(in)); /* Keeps one pointer, where the compiler would spill one for each position. */
      vf32 weight = load_first(w, n);
      UNROLL for (int i = 0; i < count; i++) sums[i] += load_first(in + i * step, n) * weight;
    }
  }
  isize at = patch.position + c, stride = p->x.position_stride;
#define EACH_POSITION UNROLL for (int i = 0; i < count; i++)
  if (f->addend) EACH_POSITION sums[i] += load_first(f->addend + at + i * stride, n);
  if (f->clips) EACH_POSITION sums[i] = clamp(sums[i], f->low, f->high);
  if (f->mask) EACH_POSITION sums[i] = masked(f, sums[i], at + i * stride, n);
  float *out = f->out + at;
  EACH_POSITION store_first(out + i * stride, sums[i], n);
}

INLINE void depthwise_run(const struct call *call, const struct window_parameters *p, const struct finish *f,
                          struct patch patch, const int count) {
  const float *image = call->tensors[A], *filter = call->tensors[B];
  FOR_VECTORS(c, n, 0, p->channels, depthwise_positions(p, f, image, filter, patch, c, n, count));
}

INLINE void depthwise_row(const struct call *call, const struct window_parameters *p, const struct finish *f,
                          isize image, isize y) {
  struct range taps = taps_inside(&p->y, y);
  if (rolls(&p->x) && (taps.end - taps.first == 2 || taps.end - taps.first == 3)) {
    depthwise_rolling_row(call, p, f, image, y, taps);
    return;
  }
  struct range whole = positions_inside(&p->x, (struct range){0, p->x.taps});
  for (isize x = 0; x < p->x.count;) {
    struct patch patch = patch_at(p, image, y, x);
    isize alike = x >= whole.first ? whole.end - x : 1;
    if (alike >= MAX_RUN) {
      depthwise_run(call, p, f, patch, MAX_RUN), x += MAX_RUN;
    } else if (alike >= 4) {
      depthwise_run(call, p, f, patch, 4), x += 4;
    } else if (alike == 3) {
      depthwise_run(call, p, f, patch, 3), x += 3;
    } else if (alike == 2) {
      depthwise_run(call, p, f, patch, 2), x += 2;
    } else {
      depthwise_run(call, p, f, patch, 1), x += 1;
    }
  }
}

/* The forward pass, and the input gradient, which has a set of parameters for each stride phase.
 * The phases take turns row by row, so that together they pass over memory once. The first has most rows. */
static void depthwise_kernel(const struct call *call) {
  const struct window_parameters *phases = call->parameters;
  const struct finish f = finish_of(call);
  struct range own = share(call, phases->images * phases->y.count, 1);
  for (isize row = own.first; row < own.end; row++) {
    isize image = row / phases->y.count, y = row % phases->y.count;
    for (const struct window_parameters *p = phases; p < phases + phases->phases; p++) {
      if (y < p->y.count) depthwise_row(call, p, &f, image, y);
    }
  }
}

#define EACH_TAP UNROLL for (int i = 0; i < TAP_TILE; i++) UNROLL for (int j = 0; j < TAP_TILE; j++)

/* One row's part of the gradient of a window that rolls. `pixels` is the offset of the first tap's row. */
INLINE void sum_rolling_row(const struct window_parameters *p, vf32 sums[TAP_TILE][TAP_TILE], const float *in,
                            isize pixels, const bool *row_inside, const float *dy, isize n) {
  vf32 gradients[TAP_TILE] = {0};
  isize row_step = tap_offset(p, 1, 0), stride = p->channels, count = p->x.count;
  for (isize x = p->x.origin, at = 0, end = p->x.size; x < end; x++, at++) {
    gradients[2] = gradients[1], gradients[1] = gradients[0];
    gradients[0] = at < count ? load_first(dy + at * stride, n) : splat(0);
    if (x < 0) continue;
    prefetch(in, pixels + x * stride + TAP_TILE * row_step);
    prefetch(dy, at * stride + p->y.position_stride);
    UNROLL for (int i = 0; i < TAP_TILE; i++) {
      if (!row_inside[i]) continue;
      vf32 pixel = load_first(in + (pixels + x * stride + i * row_step), n);
      UNROLL for (int j = 0; j < TAP_TILE; j++) sums[i][j] += pixel * gradients[j];
    }
  }
}

/* Adds some rows' part to the gradient of the 3x3 taps from (ty, tx) on, for one vector of channels. */
INLINE void sum_tap_tile(const struct call *call, isize image, struct range rows, isize ty, isize tx, isize c,
                         isize n, const bool rolling) {
  const struct window_parameters *p = call->parameters;
  const float *in = call->tensors[A] + image * p->image_stride + c;
  const float *dy = call->tensors[B] + image * p->positions_stride + c;
  struct range whole = positions_inside(&p->x, (struct range){tx, tx + TAP_TILE});
  isize step = p->x.step * p->x.pixel_stride, tap_step = tap_offset(p, 0, 1), row_step = tap_offset(p, 1, 0);
  vf32 sums[TAP_TILE][TAP_TILE];
  EACH_TAP sums[i][j] = splat(0);
  for (isize y = rows.first; y < rows.end; y++) {
    isize top = p->y.origin + y * p->y.step + ty * p->y.tap_step;
    bool row_inside[TAP_TILE];
    UNROLL for (int i = 0; i < TAP_TILE; i++) row_inside[i] =
        (size_t)(top + i * p->y.tap_step) < (size_t)p->y.size;
    isize pixel = pixel_offset(&p->y, y, ty) + pixel_offset(&p->x, 0, tx);
    const float *from = dy + y * p->y.position_stride;
    if (rolling) {
      sum_rolling_row(p, sums, in, pixel_offset(&p->y, y, ty), row_inside, from, n);
      continue;
    }
    for (isize x = 0; x < p->x.count; x++, pixel += step, from += p->x.position_stride) {
      if (x == whole.first && row_inside[0] && row_inside[TAP_TILE - 1]) {
        for (; x < whole.end; x++, pixel += step, from += p->x.position_stride) {
          vf32 gradient = load_first(from, n);
          prefetch(from, p->y.position_stride);
          UNROLL for (int i = 0; i < 4; i++)
              prefetch(in, pixel + (TAP_TILE + i / 2) * row_step + i % 2 * tap_step);
          UNROLL for (int i = 0; i < TAP_TILE; i++) {
            const float *taps = in + pixel + i * row_step;
            __asm__("" : "+r"(taps));
            UNROLL for (int j = 0; j < TAP_TILE; j++) sums[i][j] +=
                load_first(taps + j * tap_step, n) * gradient;
          }
        }
        if (x == p->x.count) break;
      }
      vf32 gradient = load_first(from, n);
      isize left = p->x.origin + x * p->x.step + tx * p->x.tap_step;
      UNROLL for (int j = 0; j < TAP_TILE; j++) {
        if ((size_t)(left + j * p->x.tap_step) >= (size_t)p->x.size) continue;
        UNROLL for (int i = 0; i < TAP_TILE; i++) {
          if (row_inside[i])
            sums[i][j] += load_first(in + (pixel + i * row_step + j * tap_step), n) * gradient;
        }
      }
    }
  }
  EACH_TAP {
    if (ty + i >= p->y.taps || tx + j >= p->x.taps) continue;
    float *out = call->tensors[OUT] + (ty + i) * p->y.filter_stride + (tx + j) * p->x.filter_stride + c;
    store_first(out, load_first(out, n) + sums[i][j], n);
  }
}

/* Accumulating is all that can be fused into it. */
static void depthwise_filter_gradient_kernel(const struct call *call) {
  const struct window_parameters *p = call->parameters;
  struct range own = share(call, p->channels, LANES);
  if (!finish_of(call).addend) {
    for (isize tap = 0; tap < p->y.taps * p->x.taps; tap++) {
      memset(call->tensors[OUT] + tap * p->channels + own.first, 0,
             (size_t)(own.end - own.first) * sizeof(float));
    }
  }
  /* A band of rows stays in the cache while each vector of channels passes over it. */
  isize band = greater(greater(1, 32 / p->x.count), BAND_FLOATS / (p->y.step * p->y.pixel_stride));
  for (isize image = 0; image < p->images; image++) {
    for (isize y = 0; y < p->y.count; y += band) {
      struct range rows = {y, lesser(y + band, p->y.count)};
      for (isize ty = 0; ty < p->y.taps; ty += TAP_TILE) {
        for (isize tx = 0; tx < p->x.taps; tx += TAP_TILE) {
          if (rolls(&p->x)) {
            FOR_VECTORS(c, n, own.first, own.end, sum_tap_tile(call, image, rows, ty, tx, c, n, true));
          } else {
            FOR_VECTORS(c, n, own.first, own.end, sum_tap_tile(call, image, rows, ty, tx, c, n, false));
          }
        }
      }
    }
  }
}
