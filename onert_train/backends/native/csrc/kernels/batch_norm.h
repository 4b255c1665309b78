/* Batch normalisation of [rows, channels]. Threads take rows, as in the layers on either side, so that each
 * finds its samples in its own cache. Sums over the rows thus come in parts, which a second command joins. */
#pragma once
#include "post_ops.h"

/* Channels are taken a strip at a time, and rows a few at a time, which reads memory nearly in order. */
enum { NORM_STRIP = SMALL_STACK ? 64 : 512, NORM_ROWS = 8, NORM_CHUNK = 256 };

struct batch_norm_parameters {
  struct post_op_parameters post_ops;
  double epsilon;
  int64_t rows, channels, parts;
};

/* The sums of x - centre and of its square, or else of dy and of dy (x - centre). */
struct deviations {
  vf32 centre, first, second;
};

/* The same sums of `count` values about another centre. Near the mean, the variance has no cancellation. */
INLINE struct deviations recentred(struct deviations d, vf32 centre, float count) {
  vf32 shift = d.centre - centre, first = d.first + count * shift;
  return (struct deviations){centre, first, d.second + shift * (d.first + first)};
}

INLINE struct range rows_of_part(const struct batch_norm_parameters *p, isize part) {
  return (struct range){(isize)(p->rows * part / p->parts), (isize)(p->rows * (part + 1) / p->parts)};
}

INLINE void add_deviations(struct deviations *sums, const f32 *x, const f32 *dy, isize stride, isize width,
                           const bool weighted, const int rows) {
  FOR_VECTORS(c, n, 0, width, {
    vf32 first = {0}, second = {0};
    UNROLL for (int i = 0; i < rows; i++) {
      vf32 deviation = load_first(x + i * stride + c, n) - sums->centre;
      vf32 weight = weighted ? load_first(dy + i * stride + c, n) : deviation;
      first += weight, second += weight * deviation;
    }
    UNROLL for (int i = 0; i < rows * LANES / CACHE_LINE; i++) {
      prefetch(x, 2 * rows * stride + c * rows + i * CACHE_LINE);
      if (weighted) prefetch(dy, 2 * rows * stride + c * rows + i * CACHE_LINE);
    }
    sums->first += first, sums->second += second, sums++;
  });
}

/* (parts of [3, channels], x, [dy, moments]) */
INLINE void sum_deviations(const struct call *call, const bool weighted) {
  const struct batch_norm_parameters *p = call->parameters;
  isize channels = p->channels;
  struct range own = share(call, p->parts, 1);
  for (isize part = own.first; part < own.end; part++) {
    struct range rows = rows_of_part(p, part);
    for (isize strip = 0; strip < channels; strip += NORM_STRIP) {
      isize width = lesser(NORM_STRIP, channels - strip), start = rows.first * channels + strip;
      const f32 *x = call->tensors[A] + start, *dy = weighted ? call->tensors[B] + start : x;
      const f32 *centres = weighted ? call->tensors[B + 1] + strip : x;
      struct deviations totals[NORM_STRIP / LANES], sums[NORM_STRIP / LANES];
      for (isize c = 0; c < width; c += LANES)
        totals[c / LANES] = (struct deviations){.centre = load_first(centres + c, width - c)};
      /* The first centre is one row, so the chunks start small. */
      for (isize row = 0, count = rows.end - rows.first; row < count;) {
        isize end = lesser(count, row + lesser(NORM_CHUNK, greater(row, NORM_ROWS)));
        for (isize j = 0; j * LANES < width; j++) sums[j] = (struct deviations){.centre = totals[j].centre};
        for (; row + NORM_ROWS <= end; row += NORM_ROWS)
          add_deviations(sums, x + row * channels, dy + row * channels, channels, width, weighted, NORM_ROWS);
        for (; row < end; row++)
          add_deviations(sums, x + row * channels, dy + row * channels, channels, width, weighted, 1);
        for (isize j = 0; j * LANES < width; j++) {
          struct deviations d = {sums[j].centre, totals[j].first + sums[j].first,
                                 totals[j].second + sums[j].second};
          totals[j] = weighted ? d : recentred(d, d.centre + d.first / (float)row, (float)row);
        }
      }
      float *out = call->tensors[OUT] + 3 * part * channels + strip;
      for (isize c = 0; c < width; c += LANES) {
        store_first(out + c, totals[c / LANES].centre, width - c);
        store_first(out + channels + c, totals[c / LANES].first, width - c);
        store_first(out + 2 * channels + c, totals[c / LANES].second, width - c);
      }
    }
  }
}

static void moment_parts_kernel(const struct call *call) { sum_deviations(call, false); }
static void gradient_parts_kernel(const struct call *call) { sum_deviations(call, true); }

INLINE vf32 channel_reciprocals(const struct batch_norm_parameters *p, const f32 *moments, isize c) {
  return 1 / VECTOR_SQRT(load_first(moments + p->channels + c, p->channels - c) + (float)p->epsilon);
}

/* (moments, parts), or (the gradients of the offset and the scale, parts, moments) */
static void join_parts_kernel(const struct call *call) {
  const struct batch_norm_parameters *p = call->parameters;
  float *out = call->tensors[OUT];
  const f32 *parts = call->tensors[A], *moments = call->tensors[B];
  struct range own = share(call, p->channels, CACHE_LINE);
  for (isize c = own.first; c < own.end; c += LANES) {
    isize n = own.end - c;
    vf32 centre = load_first(parts + c, n), first = {0}, second = {0};
    for (isize part = 0; part < p->parts; part++) {
      const f32 *in = parts + 3 * part * p->channels + c;
      struct deviations d = {load_first(in, n), load_first(in + p->channels, n),
                             load_first(in + 2 * p->channels, n)};
      struct range rows = rows_of_part(p, part);
      if (!moments) d = recentred(d, centre, (float)(rows.end - rows.first));
      first += d.first, second += d.second;
    }
    if (moments) {
      second *= channel_reciprocals(p, moments, c);
    } else {
      vf32 shift = first / (float)p->rows;
      first = centre + shift, second = at_least(second / (float)p->rows - shift * shift, splat(0));
    }
    store_first(out + c, first, n);
    store_first(out + p->channels + c, second, n);
  }
}

/* (y, x, moments, the post-ops' tensors, scale, offset) */
static void batch_norm_kernel(const struct call *call) {
  const struct batch_norm_parameters *p = call->parameters;
  const f32 *x = call->tensors[A], *moments = call->tensors[B];
  const f32 *scale = call->tensors[POST_OP_TENSORS], *offset = call->tensors[POST_OP_TENSORS + 1];
  struct post_ops f = post_ops_of(call);
  f.bias = f.mask = NULL; /* Neither is fused into it, which spares the loop their tests. */
  isize channels = p->channels;
  struct range own = share(call, p->rows, 1);
  for (isize strip = 0; strip < channels; strip += NORM_STRIP) {
    isize width = lesser(NORM_STRIP, channels - strip);
    struct {
      vf32 mean, factor, offset;
    } terms[NORM_STRIP / LANES], *t = terms;
    for (isize c = strip; c < strip + width; c += LANES, t++) {
      t->mean = load_first(moments + c, channels - c);
      t->factor = load_first(scale + c, channels - c) * channel_reciprocals(p, moments, c);
      t->offset = load_first(offset + c, channels - c);
    }
    for (isize row = own.first; row < own.end; row++) {
      t = terms;
      FOR_VECTORS(at, n, row * channels + strip, row * channels + strip + width, {
        store_with_post_ops(&f, (load_first(x + at, n) - t->mean) * t->factor + t->offset, at, 0, n);
        t++;
      });
    }
  }
}

/* (dx, dy, x, moments, scale, the gradients of the offset and the scale) */
static void batch_norm_gradient_kernel(const struct call *call) {
  const struct batch_norm_parameters *p = call->parameters;
  float *dx = call->tensors[OUT];
  const f32 *dy = call->tensors[A], *x = call->tensors[B], *moments = call->tensors[B + 1];
  const f32 *scale = call->tensors[B + 2], *sums = call->tensors[B + 3];
  isize channels = p->channels;
  struct range own = share(call, p->rows, 1);
  for (isize strip = 0; strip < channels; strip += NORM_STRIP) {
    isize width = lesser(NORM_STRIP, channels - strip);
    struct {
      vf32 mean, factor, along_ones, along_x;
    } terms[NORM_STRIP / LANES], *t = terms;
    for (isize c = strip; c < strip + width; c += LANES, t++) {
      vf32 reciprocal = channel_reciprocals(p, moments, c);
      t->mean = load_first(moments + c, channels - c);
      t->factor = load_first(scale + c, channels - c) * reciprocal;
      t->along_ones = load_first(sums + c, channels - c) / (float)p->rows;
      t->along_x = load_first(sums + channels + c, channels - c) * reciprocal / (float)p->rows;
    }
    for (isize row = own.first; row < own.end; row++) {
      t = terms;
      FOR_VECTORS(at, n, row * channels + strip, row * channels + strip + width, {
        vf32 rest = load_first(dy + at, n) - t->along_ones - (load_first(x + at, n) - t->mean) * t->along_x;
        store_first(dx + at, rest * t->factor, n);
        t++;
      });
    }
  }
}
