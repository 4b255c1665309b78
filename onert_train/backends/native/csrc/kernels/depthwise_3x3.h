/* Depthwise windows of 3x3, whose weights, or their gradients, all fit in registers.
 *
 * For each vector of channels the window slides along a row, so a row of any length has no waste and no tests
 * but at its ends. The hardware does not foresee such a walk, so each step fetches a share of the next row,
 * in order. A small, narrow image comes with its axes swapped, so that its rows are long. It fetches the next
 * image. */
#pragma once
#include "window.h"

/* A long row goes in stretches, whose cache lines stay in L1 from one vector of channels to the next. */
enum { STRETCH = 40 };

INLINE isize stretch_end(isize first, isize end) {
  return end - first < STRETCH * 3 / 2 ? end : first + STRETCH;
}

#define EACH_ROW UNROLL for (int r = 0; r < 3; r++) if (r < rows)

/* open[j] is the sum that has had taps 0 to j. Takes in a column, and returns the sum that it completes. */
INLINE vf32 take_column(vf32 *open, vf32 w[][3], vf32 bias, const f32 *pixels, isize row_step,
                        const int rows) {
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

/* One row of the forward pass, counted across images. The patch is at column 0. */
INLINE void slide(const struct call *call, const struct post_ops *f, isize row, struct patch patch,
                  const int rows, const int step) {
  const struct window_parameters *p = call->parameters;
  const f32 *image = call->tensors[A] + patch.pixel, *filter = call->tensors[B] + patch.filter;
  float *out = f->out + patch.position;
  const isize channels = p->channels, pitch = p->x.pixel_stride, row_step = p->y.pixel_stride;
  const isize inside = (p->x.size - p->x.origin - 3 + step) / step;
  const bool is_swapped = pitch > row_step;
  const isize out_ahead = (row + (is_swapped ? p->y.count : 1)) * p->x.count * channels - patch.position;
  const isize ahead = is_swapped ? out_ahead + patch.position - patch.pixel : rows * row_step;
  const float low = f->low, high = f->high;
  for (isize first = 0, end; first < p->x.count; first = end) {
    end = stretch_end(first, p->x.count);
    const isize left = p->x.origin + first * step, whole = lesser(end, inside);
    isize fetched = first * channels;
    for (isize next = 0; next < channels; next += LANES) {
      isize c = lesser(next, channels - LANES); /* A ragged end overlaps the vector before it. */
      vf32 w[3][3], bias = f->bias ? load(f->bias + c) : splat(0), open[2] = {bias, bias};
      EACH_ROW UNROLL for (int j = 0; j < 3; j++) w[r][j] =
          load(filter + r * p->y.filter_stride + j * p->x.filter_stride + c);
      isize from = greater(left, 0) * pitch + c, at = first * pitch + c;
      for (isize k = greater(left, 0); k < left + 3 - step; k++, from += pitch)
        take_column(open, w, bias, image + from, row_step, rows);
      for (isize i = first; i < whole; i++, at += pitch, from += step * pitch) {
        UNROLL for (int r = 0; r < step; r++) prefetch(image, ahead + r * row_step + step * fetched);
        prefetch(out, out_ahead + fetched);
        fetched += LANES;
        if (step == 2) open[1] = add_middle(open[0], w, image + from, row_step, rows);
        vf32 sum = take_column(open, w, bias, image + from + (step - 1) * pitch, row_step, rows);
        store(out + at, clamp(sum, low, high));
      }
      if (whole == end) continue;
      fetched += LANES;
      vf32 last = step == 2 ? add_middle(open[0], w, image + from, row_step, rows) : open[1];
      store(out + at, clamp(last, low, high));
    }
  }
}

/* Whether at most a bias and a clip are fused, and the window hangs over each end by at most a tap. */
INLINE bool can_slide(const struct window_parameters *p, const struct post_ops *f) {
  const struct sweep *x = &p->x;
  bool is_dense =
      p->phases == 1 && x->tap_step == 1 && p->y.tap_step == 1 && x->position_stride == x->pixel_stride;
  return is_dense && x->taps == 3 && p->y.taps <= 3 && x->step <= 2 && p->channels >= LANES && !f->addend &&
         !f->mask && x->size >= 2 && x->origin >= -1 && x->origin <= 0 &&
         x->origin + (x->count - 1) * x->step + 2 <= x->size;
}

NOINLINE void slide_row(const struct call *call, const struct post_ops *f, isize row, struct patch patch) {
  const struct window_parameters *p = call->parameters;
  if (p->x.step == 1 && patch.rows == 3) slide(call, f, row, patch, 3, 1);
  if (p->x.step == 1 && patch.rows == 2) slide(call, f, row, patch, 2, 1);
  if (p->x.step == 2 && patch.rows == 3) slide(call, f, row, patch, 3, 2);
  if (p->x.step == 2 && patch.rows == 2) slide(call, f, row, patch, 2, 2);
}

/* Both gradients in one pass: a pixel of x meets the same elements of dy in each. x has waited since the
 * forward pass and comes from far away, so this gives twice the arithmetic to overlap with that. */
struct depthwise_gradient_parameters {
  struct post_op_parameters post_ops;
  int64_t parts, images, channels, step;
  int64_t height, width, top, left; /* Of x, and the padding before it, which is 0 or 1. */
  int64_t dy_height, dy_width;
  int64_t is_swapped; /* Then dy has the shape of x. */
};

/* A row of x and of dx. Row r of its taps is `r * step` rows down the filter, and has the row of dy r above
 * the first. Column k of dy meets the columns from k * step - left on. */
struct gradient_row {
  struct post_ops f;
  const f32 *x, *dy, *filter;
  float *totals, *dx_sum;
  isize at; /* Of the row, in x and dx. */
  isize width, left, dy_width;
  isize pitch, dy_step;         /* From one column to the next, and from one row of dy to the next. */
  isize tap_step, tap_row_step; /* In the filter and the totals. */
  isize ahead, dy_ahead;        /* Of what to fetch. */
};

INLINE void slide_image_gradient(const struct gradient_row *g, isize c, isize n, int rows, const int step) {
  const isize pitch = g->pitch, dy_end = g->dy_width * pitch, start = g->at + c;
  const isize ahead = g->ahead + c * g->width, end = start + g->width * pitch;
  vf32 w[3][3] = {0}, open[2] = {0}, total = {0};
  EACH_ROW UNROLL for (int j = 0; j < 3; j++) w[r][j] =
      load_first(g->filter + r * g->tap_row_step + j * g->tap_step + c, n);
  isize at = start - g->left * pitch, fetched = 0;
  for (isize from = c; from < dy_end; from += pitch, at += step * pitch, fetched += step * LANES) {
    prefetch(g->x, ahead + fetched / 2), prefetch(g->f.out, ahead + fetched);
    vf32 sums[3] = {open[0], open[1]};
    EACH_ROW {
      vf32 dy = load_first(g->dy + from - r * g->dy_step, n);
      UNROLL for (int j = 0; j < 3; j++) sums[j] += dy * w[r][j];
    }
    if (at >= start) total += store_with_post_ops(&g->f, sums[0], at, 0, n);
    if (step == 2) total += store_with_post_ops(&g->f, sums[1], at + pitch, 0, n);
    open[0] = sums[step], open[1] = step == 1 ? sums[2] : splat(0);
  }
  for (; at < end; at += pitch, open[0] = open[1]) total += store_with_post_ops(&g->f, open[0], at, 0, n);
  store_first(g->dx_sum + c, load_first(g->dx_sum + c, n) + total, n);
}

INLINE void correlate_column(vf32 sums[][3], const vf32 *pixels, const f32 *dy, isize dy_step, isize n,
                             int rows) {
  EACH_ROW {
    vf32 gradient = load_first(dy - r * dy_step, n);
    UNROLL for (int j = 0; j < 3; j++) sums[r][j] += gradient * pixels[j];
  }
}

INLINE void slide_filter_gradient(const struct gradient_row *g, isize c, isize n, int rows, const int step) {
  const isize pitch = g->pitch, dy_end = g->dy_width * pitch;
  const isize ahead = g->ahead + c * g->width, dy_ahead = g->dy_ahead + c * g->dy_width;
  const isize whole = lesser(g->dy_width, (g->width + g->left - 3 + step) / step) * pitch;
  const f32 *x = g->x + g->at + c, *other = g->f.mask ? g->f.mask : g->f.out;
  vf32 sums[3][3] = {0}, pixels[3] = {g->left ? splat(0) : load_first(x, n)};
  isize at = (1 - g->left) * pitch, from = c, fetched = 0;
  if (step == 1) pixels[1] = load_first(x + at, n), at += pitch;
  for (; from < whole; from += pitch, at += step * pitch, fetched += step * LANES) {
    prefetch(g->x, ahead + g->width * (LANES / 2) + fetched / 2), prefetch(other, ahead + fetched);
    prefetch(g->dy, dy_ahead + fetched / step);
    UNROLL for (int j = 0; j < step; j++) pixels[3 - step + j] = load_first(x + at + j * pitch, n);
    correlate_column(sums, pixels, g->dy + from, g->dy_step, n, rows);
    pixels[0] = pixels[step], pixels[1] = pixels[2];
  }
  if (from < dy_end) {
    if (step == 2) pixels[1] = load_first(x + at, n);
    pixels[2] = splat(0);
    correlate_column(sums, pixels, g->dy + from, g->dy_step, n, rows);
  }
  EACH_ROW UNROLL for (int j = 0; j < 3; j++) {
    float *total = g->totals + r * g->tap_row_step + j * g->tap_step + c;
    store_first(total, load_first(total, n) + sums[r][j], n);
  }
}

/* For the whole vectors before `end`, with no addend. One loop for both gradients would spill registers. */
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

NOINLINE void slide_any_gradients(const struct gradient_row *row, isize c, isize n, int rows, isize step) {
  struct gradient_row g = *row;
  g.f.bias = NULL, g.f.clips = false;
  if (step == 1) slide_filter_gradient(&g, c, n, rows, 1), slide_image_gradient(&g, c, n, rows, 1);
  if (step == 2) slide_filter_gradient(&g, c, n, rows, 2), slide_image_gradient(&g, c, n, rows, 2);
}

/* (dx, parts of dw, of the sum of dx, [and of the sum of dy], dy, w, x, [addend], [mask]). A part has some
 * rows. dx may lie on x, the addend or the mask: each of their elements is read before it is written. */
static void depthwise_gradients_kernel(const struct call *call) {
  const struct depthwise_gradient_parameters *p = call->parameters;
  float *const *t = call->tensors;
  const struct call as_layer = {.tensors = {[OUT] = t[0], [ADDEND] = t[7], [MASK] = t[8]}, .parameters = p};
  const isize channels = p->channels, step = p->step, dy_row = p->dy_width * channels;
  const isize x_row = p->width * channels, filter_row = p->is_swapped ? channels : 3 * channels;
  struct gradient_row g = {
      .f = post_ops_of(&as_layer),
      .x = t[6],
      .width = p->width,
      .left = p->left,
      .dy_width = p->dy_width,
      .pitch = p->is_swapped ? p->height * channels : channels,
      .dy_step = p->is_swapped ? channels : dy_row,
      .tap_step = p->is_swapped ? 3 * channels : channels,
      .tap_row_step = step * filter_row,
  };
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
      g.at = (row - y) * x_row + y * (p->is_swapped ? channels : x_row), g.dy = dy + lowest * g.dy_step;
      g.ahead = (row + (p->is_swapped ? p->height : 1)) * x_row;
      g.dy_ahead = p->is_swapped ? g.ahead - (g.dy - t[4]) : dy_row;
      g.filter = t[5] + lesser(tap, 2) * filter_row, g.totals = dw + lesser(tap, 2) * filter_row;
      isize c = rows + step >= 3 && !g.f.addend ? channels - channels % LANES : 0;
      if (c && step == 1) (rows == 3 ? slide_gradients_3_1 : slide_gradients_2_1)(&g, c);
      if (c && step == 2) (rows == 2 ? slide_gradients_2_2 : slide_gradients_1_2)(&g, c);
      for (; c < channels; c += LANES) slide_any_gradients(&g, c, channels - c, rows, step);
      /* Each row of x takes a share of dy. */
      const f32 *level = dy + y * p->dy_height / p->height * dy_row;
      isize pixels = ((y + 1) * p->dy_height / p->height - y * p->dy_height / p->height) * p->dy_width;
      FOR_VECTORS(i, n, 0, sum && pixels ? channels : 0, {
        vf32 even = {0}, odd = pixels % 2 ? load_first(level + i, n) : even;
        for (isize k = pixels % 2; k < pixels; k += 2)
          even += load_first(level + k * channels + i, n),
              odd += load_first(level + (k + 1) * channels + i, n);
        store_first(sum + i, load_first(sum + i, n) + (even + odd), n);
      });
    }
  }
}
