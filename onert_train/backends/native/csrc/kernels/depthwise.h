/* Depthwise convolution with a multiplier of one, in vectors of channels.
 *
 * All three passes work on runs of neighbouring positions in a row. A run's sums, or gradients, stay in
 * registers beside a row of the filter, so each pixel is loaded once for all the taps that lie on it. */
#pragma once
#include "depthwise_3x3.h"

enum { RUN = 8, MAX_TAPS = 7, PART_FLOATS = SMALL_STACK ? 1600 : 12800 };

#define EACH_POSITION UNROLL for (int i = 0; i < RUN; i++)
#define EACH_TAP UNROLL for (int j = 0; j < taps; j++)

/* Runs the statement with constants for the `taps` of a row that are taken at once, and for the `step` from
 * one position to the next, counted in columns. Other wide rows go in pieces of 7, filled with zeros.
 * Uncommon windows go a tap at a time. */
#define WITH_TAPS(x, ...)                           \
  do {                                              \
    isize all = (x)->tap_step == 1 ? (x)->taps : 1; \
    WITH_THESE(all == 2, x, 2, 1, __VA_ARGS__)      \
    WITH_THESE(all == 3, x, 3, 1, __VA_ARGS__)      \
    WITH_THESE(all == 5, x, 5, 1, __VA_ARGS__)      \
    WITH_THESE(all > 3, x, 7, 1, __VA_ARGS__)       \
    WITH_THESE(all == 5, x, 5, 2, __VA_ARGS__)      \
    const int taps = 1, step = 1;                   \
    __VA_ARGS__;                                    \
  } while (0)
#define WITH_THESE(fits, x, TAPS, STEP, ...) \
  if ((fits) && (x)->step == STEP) {         \
    const int taps = TAPS, step = STEP;      \
    __VA_ARGS__;                             \
    break;                                   \
  }

/* The columns of pixels that a run reads: a bit for each that is inside the image, and where they lie. */
struct columns {
  uint32_t inside;
  isize first, stride;
};

INLINE struct columns columns_of(const struct sweep *s, isize x, isize count, isize tap, const int taps,
                                 const int step) {
  isize spacing = taps == 1 ? s->step : 1, left = s->origin + x * s->step + tap * s->tap_step;
  struct range own = inside(left, spacing, (count - 1) * step + taps, s->size);
  return (struct columns){(1u << own.end) - (1u << own.first), left * s->pixel_stride,
                          spacing * s->pixel_stride};
}

/* Runs the statement for each `pixel` of a row, and each position i whose tap j lies on it. The empty
 * assembly keeps the compiler from working out every bit and address beforehand, and spilling them. */
#define EACH_PRODUCT(row, columns, n, ...)                                             \
  do {                                                                                 \
    uintptr_t address = (uintptr_t)(row) + (uintptr_t)(columns).first * sizeof(float); \
    uint32_t present = (columns).inside;                                               \
    __asm__ volatile("" : "+r"(present));                                              \
    UNROLL for (int k = 0; k < (RUN - 1) * step + taps; k++) {                         \
      __asm__("" : "+r"(address));                                                     \
      if (__builtin_expect(present >> k & 1, 1)) {                                     \
        vf32 pixel = load_first((const f32 *)address, n);                              \
        EACH_TAP {                                                                     \
          const int i = (k - j) / step;                                                \
          if (k >= j && (k - j) % step == 0 && i < RUN) __VA_ARGS__;                   \
        }                                                                              \
      }                                                                                \
      address += (uintptr_t)(columns).stride * sizeof(float);                          \
    }                                                                                  \
  } while (0)

/* `count` positions from `x` on. The offsets are of the first row of taps that is inside the image. */
struct run {
  isize x, count, rows, pixel, filter, position;
  isize half; /* Two stride phases share the output's rows, and each fetches half: from here on. */
};

/* The hardware does not foresee a walk across a run's pixels for each vector of channels. So each vector
 * fetches its share of `spread` times RUN pixels from `at` on, which the next row of positions will use. */
INLINE void prefetch_run(const f32 *p, isize at, isize c, const int spread) {
  UNROLL for (int i = 0; i < spread * RUN * LANES / CACHE_LINE; i++)
      prefetch(p, at + c * spread * RUN + i * CACHE_LINE);
}

INLINE void prefetch_pixels(const struct window_parameters *p, const f32 *image, struct run run,
                            struct columns columns, isize c, const int step) {
  UNROLL for (int i = 0; i < step; i++)
      prefetch_run(image, run.pixel + tap_offset(p, run.rows + i, 0) + columns.first, c, step);
}

/* Partial vectors take much code to store, so all windows share this. */
NOINLINE void store_ragged_run(const struct post_ops *f, const vf32 *sums, isize count, isize at,
                               isize stride, isize n) {
  struct post_ops rest = *f;
  rest.bias = NULL;
  for (isize i = 0; i < count; i++) store_with_post_ops(&rest, sums[i], at + i * stride, 0, n);
}

INLINE void convolve_run(const struct call *call, const struct window_parameters *p, const struct post_ops *f,
                         struct run run, struct columns columns, isize c, isize n, const int taps,
                         const int step, const bool pieces) {
  const f32 *image = call->tensors[A], *filter = call->tensors[B];
  isize row_step = tap_offset(p, 1, 0), stride = p->x.position_stride;
  isize next = run.position + p->y.position_stride + run.half;
  prefetch_pixels(p, image, run, columns, c, step);
  prefetch_run(f->out, next, c, 1);
  if (f->mask) prefetch_run(f->mask, next, c, 1);
  vf32 sums[RUN], bias = f->bias ? load_first(f->bias + c, n) : splat(0);
  EACH_POSITION sums[i] = bias;
  for (isize tx = 0; tx < (pieces || taps == 1 ? p->x.taps : 1); tx += taps) {
    if (tx) columns = columns_of(&p->x, run.x, run.count, tx, taps, step);
    for (isize ty = 0; ty < run.rows; ty++) {
      const f32 *weights = filter + run.filter + ty * p->y.filter_stride + tx * p->x.filter_stride + c;
      vf32 w[MAX_TAPS];
      EACH_TAP w[j] =
          !pieces || tx + j < p->x.taps ? load_first(weights + j * p->x.filter_stride, n) : splat(0);
      EACH_PRODUCT(image + run.pixel + ty * row_step + c, columns, n, sums[i] += pixel * w[j]);
    }
  }
  if (n < LANES) {
    vf32 results[RUN];
    EACH_POSITION results[i] = sums[i];
    store_ragged_run(f, results, run.count, run.position + c, stride, n);
    return;
  }
#define EACH_RESULT(...)                              \
  do {                                                \
    isize at = run.position + c;                      \
    EACH_POSITION {                                   \
      __asm__("" : "+r"(at));                         \
      if (__builtin_expect(i >= run.count, 0)) break; \
      __VA_ARGS__;                                    \
      at += stride;                                   \
    }                                                 \
  } while (0)
  const struct post_ops own = *f;
  if (own.addend) EACH_RESULT(sums[i] += load_first(own.addend + at, n));
  if (own.clips) EACH_POSITION sums[i] = clamp(sums[i], own.low, own.high);
  if (own.mask) {
    EACH_RESULT(store_first(own.out + at, masked(&own, sums[i], at, n), n));
  } else {
    EACH_RESULT(store_first(own.out + at, sums[i], n));
  }
}

/* The first run of a row, for some rows of taps that are inside the image. */
INLINE struct run first_run(const struct window_parameters *p, isize image, isize y, struct range rows) {
  return (struct run){
      .rows = rows.end - rows.first,
      .pixel = image * p->image_stride + pixel_offset(&p->y, y, rows.first),
      .filter = p->first_weight + rows.first * p->y.filter_stride,
      .position = p->first_position + image * p->positions_stride + y * p->y.position_stride,
  };
}

#define EACH_RUN(run, p)                                      \
  for (; (run.count = lesser(RUN, (p)->x.count - run.x)) > 0; \
       run.x += RUN, run.position += RUN * (p)->x.position_stride)

INLINE void convolve_row(const struct call *call, const struct window_parameters *p, const struct post_ops *f,
                         struct run run, const int taps, const int step) {
  EACH_RUN(run, p) {
    struct columns columns = columns_of(&p->x, run.x, run.count, 0, taps, step);
    isize whole = taps == MAX_TAPS && p->x.taps == taps ? p->channels - p->channels % LANES : 0;
    for (isize c = 0; c < whole; c += LANES)
      convolve_run(call, p, f, run, columns, c, LANES, taps, step, false);
    FOR_VECTORS(c, n, whole, p->channels,
                convolve_run(call, p, f, run, columns, c, n, taps, step, taps == MAX_TAPS));
  }
}

/* The forward pass, and the input gradient, which has a set of parameters for each stride phase.
 * The phases take turns row by row, so that together they pass over memory once. The first has most rows. */
static void depthwise_kernel(const struct call *call) {
  const struct window_parameters *phases = call->parameters;
  const struct post_ops f = post_ops_of(call);
  const bool slides = can_slide(phases, &f);
  struct range own = share(call, phases->images * phases->y.count, 1);
  for (isize row = own.first; row < own.end; row++) {
    isize image = row / phases->y.count, y = row % phases->y.count;
    for (const struct window_parameters *p = phases; p < phases + phases->phases; p++) {
      if (y >= p->y.count) continue;
      struct run run = first_run(p, image, y, taps_inside(&p->y, y));
      run.half = (p - phases) % 2 * (RUN - 1) * p->channels;
      if (slides && run.rows >= 2) {
        slide_row(call, &f, row, (struct patch){run.rows, 3, run.pixel, run.filter, run.position});
        continue;
      }
      WITH_TAPS(&p->x, convolve_row(call, p, &f, run, taps, step));
    }
  }
}

/* A part of the filter's gradient, which is summed on the stack, away from other threads' cache lines. */
struct filter_part {
  struct range rows, channels;
  isize column;
  vf32 sums[PART_FLOATS / LANES];
};

INLINE void correlate_run(const struct call *call, struct run run, struct columns columns, vf32 *totals,
                          isize c, isize n, const int taps, const int step) {
  const struct window_parameters *p = call->parameters;
  const f32 *image = call->tensors[A], *dy = call->tensors[B];
  isize row_step = tap_offset(p, 1, 0), stride = p->x.position_stride;
  prefetch_pixels(p, image, run, columns, c, step);
  prefetch_run(dy, run.position + p->y.position_stride, c, 1);
  vf32 gradients[RUN];
  EACH_POSITION gradients[i] = splat(0);
  EACH_RESULT(gradients[i] = load_first(dy + at, n));
  for (isize ty = 0; ty < run.rows; ty++, totals += taps) {
    vf32 sums[MAX_TAPS];
    EACH_TAP sums[j] = splat(0);
    EACH_PRODUCT(image + run.pixel + ty * row_step + c, columns, n, sums[j] += pixel * gradients[i]);
    EACH_TAP totals[j] += sums[j];
  }
}

/* Adds to the output what some rows of positions, counted across images, give to one part. */
INLINE void correlate_rows(const struct call *call, struct filter_part *part, struct range band,
                           const int taps, const int step) {
  const struct window_parameters *p = call->parameters;
  struct range own = part->channels;
  isize size = (part->rows.end - part->rows.first) * taps;
  memset(part->sums, 0, (size_t)(divide_up(own.end - own.first, LANES) * size) * sizeof(vf32));
  for (isize row = band.first; row < band.end; row++) {
    isize image = row / p->y.count, y = row % p->y.count;
    struct range rows = taps_inside(&p->y, y);
    rows = (struct range){greater(rows.first, part->rows.first), lesser(rows.end, part->rows.end)};
    if (rows.first >= rows.end) continue;
    struct run run = first_run(p, image, y, rows);
    EACH_RUN(run, p) {
      struct columns columns = columns_of(&p->x, run.x, run.count, part->column, taps, step);
      isize at = (rows.first - part->rows.first) * taps;
      FOR_VECTORS(c, n, own.first, own.end, {
        correlate_run(call, run, columns, part->sums + at, c, n, taps, step);
        at += size;
      });
    }
  }
  for (isize tap = 0; tap < size; tap++) {
    if (part->column + tap % taps >= p->x.taps) continue;
    float *out = call->tensors[OUT] + (part->rows.first + tap / taps) * p->y.filter_stride +
                 (part->column + tap % taps) * p->x.filter_stride;
    FOR_VECTORS(
        c, n, own.first, own.end,
        store_first(out + c, load_first(out + c, n) + part->sums[(c - own.first) / LANES * size + tap], n));
  }
}

/* Accumulating is all that can be fused into it. */
static void depthwise_filter_gradient_kernel(const struct call *call) {
  const struct window_parameters *p = call->parameters;
  struct range own = share(call, p->channels, p->channels >= call->threads * CACHE_LINE ? CACHE_LINE : LANES);
  if (!post_ops_of(call).addend) {
    for (isize tap = 0; tap < p->y.taps * p->x.taps; tap++) {
      memset(call->tensors[OUT] + tap * p->channels + own.first, 0,
             (size_t)(own.end - own.first) * sizeof(float));
    }
  }
  /* Summing in bands keeps rounding errors small. */
  isize rows = p->images * p->y.count, height = divide_up(64 * RUN, p->x.count);
  struct filter_part part;
  isize block = PART_FLOATS / (lesser(p->y.taps, MAX_TAPS) * (p->x.taps > 3 ? MAX_TAPS : 3)) / LANES * LANES;
  for (isize y = 0; y < rows; y += height) {
    struct range band = {y, lesser(y + height, rows)};
    for (isize c = own.first; c < own.end; c += block) {
      part.channels = (struct range){c, lesser(c + block, own.end)};
      for (isize ty = 0; ty < p->y.taps; ty += MAX_TAPS) {
        part.rows = (struct range){ty, lesser(ty + MAX_TAPS, p->y.taps)};
        WITH_TAPS(&p->x, for (part.column = 0; part.column < p->x.taps; part.column += taps)
                             correlate_rows(call, &part, band, taps, step));
      }
    }
  }
}
