/* Depthwise windows of 3x3, whose weights, or their gradients, all fit in registers.
 *
 * For each vector of channels the window slides along a row, so a row of any length has no waste and no tests but
 * at its ends. The hardware does not foresee such a walk, so each step fetches a share of the next row, in order. */
#pragma once
#include "window.h"

/* A long row goes in stretches, whose cache lines stay in L1 from one vector of channels to the next. */
enum { STRETCH = 40 };

INLINE isize stretch_end(isize first, isize end) { return end - first < STRETCH * 3 / 2 ? end : first + STRETCH; }

#define EACH_ROW UNROLL for (int r = 0; r < 3; r++) if (r < rows)

/* open[j] is the sum that has had taps 0 to j. Takes in a column, and returns the sum that it completes. */
INLINE vf32 take_column(vf32 *open, vf32 w[][3], vf32 bias, const f32 *pixels, isize row_step, const int rows) {
  vf32 sums[3] = {bias, open[0], open[1]};
  EACH_ROW {
    vf32 pixel = load(pixels + r * row_step);
    UNROLL for (int j = 0; j < 3; j++) sums[j] += pixel * w[r][j];
  }
  open[0] = sums[0], open[1] = sums[1];
  return sums[2];
}

INLINE vf32 add_middle(vf32 sum, vf32 w[][3], const f32 *pixels, isize row_step, const int rows) {
  EACH_ROW sum += load(pixels + r * row_step) * w[r][1];
  return sum;
}

/* One row of the forward pass. The pointers are at the first row of taps that is inside the image. */
INLINE void slide(const struct window_parameters *p, const struct post_ops *f, const f32 *image,
                  const f32 *filter, float *out, const int rows, const int step) {
  const isize channels = p->channels, row_step = p->y.pixel_stride, width = p->y.position_stride;
  const isize inside = (p->x.size - p->x.origin - 3 + step) / step;
  const float low = f->low, high = f->high;
  for (isize first = 0, end; first < p->x.count; first = end) {
    end = stretch_end(first, p->x.count);
    const isize left = p->x.origin + first * step, whole = lesser(end, inside);
    isize fetched = first * channels;
    for (isize next = 0; next < channels; next += LANES) {
      isize c = lesser(next, channels - LANES); /* A ragged end overlaps the vector before it. */
      vf32 w[3][3], bias = f->bias ? load(f->bias + c) : splat(0), open[2] = {bias, bias};
      EACH_ROW UNROLL for (int j = 0; j < 3; j++) w[r][j] = load(filter + (3 * r + j) * channels + c);
      isize from = greater(left, 0) * channels + c, at = first * channels + c;
      for (isize k = greater(left, 0); k < left + 3 - step; k++, from += channels)
        take_column(open, w, bias, image + from, row_step, rows);
      for (isize i = first; i < whole; i++, at += channels, from += step * channels) {
        UNROLL for (int r = 0; r < step; r++) prefetch(image, (rows + r) * row_step + step * fetched);
        prefetch(out, width + fetched);
        fetched += LANES;
        if (step == 2) open[1] = add_middle(open[0], w, image + from, row_step, rows);
        vf32 sum = take_column(open, w, bias, image + from + (step - 1) * channels, row_step, rows);
        store(out + at, clamp(sum, low, high));
      }
      if (whole == end) continue;
      fetched += LANES;
      vf32 last = step == 2 ? add_middle(open[0], w, image + from, row_step, rows) : open[1];
      store(out + at, clamp(last, low, high));
    }
  }
}

/* Whether it is a forward pass with a bias and a clip at most, which hangs over each end by at most a tap. */
INLINE bool can_slide(const struct window_parameters *p, const struct post_ops *f) {
  const struct sweep *x = &p->x;
  bool is_dense = x->tap_step == 1 && p->y.tap_step == 1 && x->filter_stride == p->channels &&
                  p->y.filter_stride == 3 * p->channels && x->position_stride == p->channels;
  return is_dense && x->taps == 3 && p->y.taps <= 3 && x->step <= 2 && p->channels >= LANES && !f->addend &&
         !f->mask && x->size >= 2 && x->origin >= -1 && x->origin <= 0 &&
         x->origin + (x->count - 1) * x->step + 2 <= x->size;
}

NOINLINE void slide_row(const struct window_parameters *p, const struct post_ops *f, const f32 *image,
                        const f32 *filter, float *out, isize rows) {
  if (p->x.step == 1 && rows == 3) slide(p, f, image, filter, out, 3, 1);
  if (p->x.step == 1 && rows == 2) slide(p, f, image, filter, out, 2, 1);
  if (p->x.step == 2 && rows == 3) slide(p, f, image, filter, out, 3, 2);
  if (p->x.step == 2 && rows == 2) slide(p, f, image, filter, out, 2, 2);
}

/* Both gradients in one pass: a pixel of x meets the same elements of dy in each. x has waited since the forward
 * pass and comes from far away, so this gives twice the arithmetic to overlap with that. */
struct depthwise_gradient_parameters {
  struct post_op_parameters post_ops;
  int64_t parts, images, channels, step;
  int64_t height, width, top, left; /* Of x, and the padding before it, which is 0 or 1. */
  int64_t dy_height, dy_width;
};

/* A row of x and of dx. Row r of its taps has the weights from `r * step * 3` on, and the row of dy r above the
 * first. Column k of dy meets the columns from k * step - left on. */
struct gradient_row {
  struct post_ops f;
  const f32 *x, *dy, *filter;
  float *totals, *dx_sum;
  isize at; /* Of the row, in x and dx. */
  isize channels, width, left, dy_width;
};

INLINE void slide_image_gradient(const struct gradient_row *g, isize c, isize n, int rows, const int step) {
  const isize channels = g->channels, dy_row = g->dy_width * channels, start = g->at + c;
  const isize ahead = g->at + g->width * channels + c * g->width, end = start + g->width * channels;
  vf32 w[3][3] = {0}, open[2] = {0}, total = {0};
  EACH_ROW UNROLL for (int j = 0; j < 3; j++) w[r][j] = load_first(g->filter + (3 * step * r + j) * channels + c, n);
  isize at = start - g->left * channels, fetched = 0;
  for (isize from = c; from < dy_row; from += channels, at += step * channels, fetched += step * LANES) {
    prefetch(g->x, ahead + fetched / 2), prefetch(g->f.out, ahead + fetched);
    vf32 sums[3] = {open[0], open[1]};
    EACH_ROW {
      vf32 dy = load_first(g->dy + from - r * dy_row, n);
      UNROLL for (int j = 0; j < 3; j++) sums[j] += dy * w[r][j];
    }
    if (at >= start) total += store_with_post_ops(&g->f, sums[0], at, 0, n);
    if (step == 2) total += store_with_post_ops(&g->f, sums[1], at + channels, 0, n);
    open[0] = sums[step], open[1] = step == 1 ? sums[2] : splat(0);
  }
  for (; at < end; at += channels, open[0] = open[1]) total += store_with_post_ops(&g->f, open[0], at, 0, n);
  store_first(g->dx_sum + c, load_first(g->dx_sum + c, n) + total, n);
}

INLINE void correlate_column(vf32 sums[][3], const vf32 *pixels, const f32 *dy, isize dy_row, isize n, int rows) {
  EACH_ROW {
    vf32 gradient = load_first(dy - r * dy_row, n);
    UNROLL for (int j = 0; j < 3; j++) sums[r][j] += gradient * pixels[j];
  }
}

INLINE void slide_filter_gradient(const struct gradient_row *g, isize c, isize n, int rows, const int step) {
  const isize channels = g->channels, dy_row = g->dy_width * channels;
  const isize ahead = g->at + g->width * channels + c * g->width, dy_ahead = dy_row + c * g->dy_width;
  const isize whole = lesser(g->dy_width, (g->width + g->left - 3 + step) / step) * channels;
  const f32 *x = g->x + g->at + c, *other = g->f.mask ? g->f.mask : g->f.out;
  vf32 sums[3][3] = {0}, pixels[3] = {g->left ? splat(0) : load_first(x, n)};
  isize at = (1 - g->left) * channels, from = c, fetched = 0;
  if (step == 1) pixels[1] = load_first(x + at, n), at += channels;
  for (; from < whole; from += channels, at += step * channels, fetched += step * LANES) {
    prefetch(g->x, ahead + g->width * (LANES / 2) + fetched / 2), prefetch(other, ahead + fetched);
    prefetch(g->dy, dy_ahead + fetched / step);
    UNROLL for (int j = 0; j < step; j++) pixels[3 - step + j] = load_first(x + at + j * channels, n);
    correlate_column(sums, pixels, g->dy + from, dy_row, n, rows);
    pixels[0] = pixels[step], pixels[1] = pixels[2];
  }
  if (from < dy_row) {
    if (step == 2) pixels[1] = load_first(x + at, n);
    pixels[2] = splat(0);
    correlate_column(sums, pixels, g->dy + from, dy_row, n, rows);
  }
  EACH_ROW UNROLL for (int j = 0; j < 3; j++) {
    float *total = g->totals + (3 * step * r + j) * channels + c;
    store_first(total, load_first(total, n) + sums[r][j], n);
  }
}

/* For the whole vectors before `end`, with no addend. One loop for both gradients would run out of registers. */
#define COMMON_SLIDE(rows, step)                                                             \
  NOINLINE void slide_gradients_##rows##_##step(const struct gradient_row *row, isize end) { \
    struct gradient_row g = *row;                                                            \
    g.f.bias = g.f.addend = NULL, g.f.clips = false;                                         \
    for (isize c = 0; c < end; c += LANES) {                                                 \
      slide_filter_gradient(&g, c, LANES, rows, step);                                       \
      slide_image_gradient(&g, c, LANES, rows, step);                                        \
    }                                                                                        \
  }
COMMON_SLIDE(3, 1)
COMMON_SLIDE(2, 1)
COMMON_SLIDE(2, 2)
COMMON_SLIDE(1, 2)

NOINLINE void slide_any_gradients(const struct gradient_row *row, isize c, int rows, isize step) {
  struct gradient_row g = *row;
  g.f.bias = NULL, g.f.clips = false;
  isize n = g.channels - c;
  if (step == 1) slide_filter_gradient(&g, c, n, rows, 1), slide_image_gradient(&g, c, n, rows, 1);
  if (step == 2) slide_filter_gradient(&g, c, n, rows, 2), slide_image_gradient(&g, c, n, rows, 2);
}

/* (dx, parts of dw, of the sum of dx, [and of the sum of dy], dy, w, x, [addend], [mask]). A part has some rows. */
static void depthwise_gradients_kernel(const struct call *call) {
  const struct depthwise_gradient_parameters *p = call->parameters;
  float *const *t = call->tensors;
  const struct call as_layer = {.tensors = {[OUT] = t[0], [ADDEND] = t[7], [MASK] = t[8]}, .parameters = p};
  const isize channels = p->channels, step = p->step, dy_row = p->dy_width * channels;
  struct gradient_row g = {.f = post_ops_of(&as_layer), .x = t[6], .channels = channels, .width = p->width, .left = p->left, .dy_width = p->dy_width};
  struct range own = share(call, p->parts, 1);
  for (isize part = own.first; part < own.end; part++) {
    float *dw = t[1] + part * 9 * channels, *sum = t[3] ? t[3] + part * channels : NULL;
    memset(dw, 0, (size_t)(9 * channels) * sizeof(float));
    memset(g.dx_sum = t[2] + part * channels, 0, (size_t)channels * sizeof(float));
    if (sum) memset(sum, 0, (size_t)channels * sizeof(float));
    isize end = p->images * p->height * (part + 1) / p->parts;
    for (isize row = p->images * p->height * part / p->parts; row < end; row++) {
      isize y = row % p->height, lowest = lesser((y + p->top) / step, p->dy_height - 1);
      isize tap = y + p->top - lowest * step;
      int rows = tap > 2 ? 0 : (int)lesser((2 - tap) / step, lowest) + 1;
      const f32 *dy = t[4] + row / p->height * p->dy_height * dy_row;
      g.at = row * p->width * channels, g.dy = dy + lowest * dy_row;
      g.filter = t[5] + lesser(tap, 2) * 3 * channels, g.totals = dw + lesser(tap, 2) * 3 * channels;
      isize c = rows + step >= 3 && !g.f.addend ? channels - channels % LANES : 0;
      if (c && step == 1) (rows == 3 ? slide_gradients_3_1 : slide_gradients_2_1)(&g, c);
      if (c && step == 2) (rows == 2 ? slide_gradients_2_2 : slide_gradients_1_2)(&g, c);
      for (; c < channels; c += LANES) slide_any_gradients(&g, c, rows, step);
      /* The rows of dy that are level with this one. */
      const f32 *level = dy + y * p->dy_height / p->height * dy_row;
      isize pixels = ((y + 1) * p->dy_height / p->height - y * p->dy_height / p->height) * p->dy_width;
      FOR_VECTORS(i, n, 0, sum && pixels ? channels : 0, {
        vf32 even = {0}, odd = pixels % 2 ? load_first(level + i, n) : even;
        for (isize k = pixels % 2; k < pixels; k += 2)
          even += load_first(level + k * channels + i, n), odd += load_first(level + (k + 1) * channels + i, n);
        store_first(sum + i, load_first(sum + i, n) + (even + odd), n);
      });
    }
  }
}
