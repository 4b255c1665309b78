/* Sums, maxima and softmax. */
#pragma once
#include "post_ops.h"
#include "maths.h"

/* Sums are formed in chunks, whose totals are then added: rounding errors grow far more slowly so. */
enum { SUM_CHUNK = 256, SUM_ROWS = 8, SUM_STRIP = 1024 };

struct sum_parameters {
  struct post_op_parameters post_ops;
  double divisor;
  int64_t length;  /* Of the innermost axis, which is in neither loop. */
  int64_t loops[]; /* The kept axes, then the summed ones. */
};

/* sums += `rows` rows of `width` floats. Taking a few rows at a time reads memory nearly in order. */
INLINE void add_rows(vf32 *sums, const f32 *in, isize stride, isize width, const int rows) {
  FOR_VECTORS(c, n, 0, width, {
    vf32 sum = load_first(in + c, n);
    UNROLL for (int i = 1; i < rows; i++) sum += load_first(in + i * stride + c, n);
    UNROLL for (int i = 0; i < rows * LANES / CACHE_LINE; i++)
        prefetch(in, 2 * rows * stride + c * rows + i * CACHE_LINE);
    *sums++ += sum;
  });
}

/* The innermost axis is kept. */
static void sum_columns_kernel(const struct call *call) {
  const struct sum_parameters *p = call->parameters;
  const struct loop *kept = (const void *)p->loops, *summed = next_loop(kept);
  const struct post_ops f = post_ops_of(call);
  isize size = innermost(summed)->size, stride = innermost(summed)->stride[A];
  isize lines = divide_up(p->length, CACHE_LINE);
  struct range own = share(call, kept->count * lines, 1);
  for (isize line = own.first, width; line < own.end; line += divide_up(width, CACHE_LINE)) {
    isize at = line / lines, first = line % lines * CACHE_LINE;
    width = lesser(lesser(SUM_STRIP, p->length - first), (own.end - line) * CACHE_LINE);
    const f32 *in = call->tensors[A] + offset_at(kept, at, A) + first;
    vf32 totals[SUM_STRIP / LANES], sums[SUM_STRIP / LANES];
    isize vectors = divide_up(width, LANES);
    for (isize j = 0; j < vectors; j++) totals[j] = sums[j] = splat(0);
    for (isize row = 0, count; row < summed->count; row += count) {
      count = lesser(SUM_CHUNK, size - row % size);
      const f32 *from = in + offset_at(summed, row, A);
      isize i = 0;
      for (; i + SUM_ROWS <= count; i += SUM_ROWS) add_rows(sums, from + i * stride, stride, width, SUM_ROWS);
      for (; i < count; i++) add_rows(sums, from + i * stride, stride, width, 1);
      for (isize j = 0; j < vectors; j++) totals[j] += sums[j], sums[j] = splat(0);
    }
    FOR_VECTORS(c, n, 0, width,
                store_with_post_ops(&f, totals[c / LANES] / (float)p->divisor, at * p->length + first + c, 0, n));
  }
}

/* The innermost axis is summed. */
static void sum_rows_kernel(const struct call *call) {
  const struct sum_parameters *p = call->parameters;
  const struct loop *kept = (const void *)p->loops, *summed = next_loop(kept);
  const struct post_ops f = post_ops_of(call);
  struct range own = share(call, kept->count, 1);
  for (isize at = own.first; at < own.end; at++) {
    double total = 0;
    for (isize row = 0; row < summed->count; row++) {
      const f32 *in = call->tensors[A] + offset_at(kept, at, A) + offset_at(summed, row, A);
      for (isize first = 0; first < p->length; first += SUM_CHUNK * LANES) {
        vf32 sum = {0};
        FOR_VECTORS(i, n, first, lesser(first + SUM_CHUNK * LANES, p->length), sum += load_first(in + i, n));
        total += lane_sum(sum);
      }
    }
    store_with_post_ops(&f, splat((float)(total / p->divisor)), at, 0, 1);
  }
}

/* The maxima take the sums' parameters. */
static void max_columns_kernel(const struct call *call) {
  const struct sum_parameters *p = call->parameters;
  const struct loop *kept = (const void *)p->loops, *reduced = next_loop(kept);
  isize strips = divide_up(p->length, SUM_CHUNK);
  struct range own = share(call, kept->count * strips, 1);
  for (isize strip = own.first; strip < own.end; strip++) {
    isize at = strip / strips, first = strip % strips * SUM_CHUNK;
    float *out = call->tensors[OUT] + at * p->length;
    for (isize row = 0; row < reduced->count; row++) {
      const f32 *in = call->tensors[A] + offset_at(kept, at, A) + offset_at(reduced, row, A);
      FOR_VECTORS(i, n, first, lesser(first + SUM_CHUNK, p->length), {
        vf32 x = load_first(in + i, n);
        store_first(out + i, row ? vector_maximum(load_first(out + i, n), x) : x, n);
      });
    }
  }
}

static void max_rows_kernel(const struct call *call) {
  const struct sum_parameters *p = call->parameters;
  const struct loop *kept = (const void *)p->loops, *reduced = next_loop(kept);
  struct range own = share(call, kept->count, 1);
  for (isize at = own.first; at < own.end; at++) {
    vf32 top = splat(-INFINITY);
    for (isize row = 0; row < reduced->count; row++) {
      const f32 *in = call->tensors[A] + offset_at(kept, at, A) + offset_at(reduced, row, A);
      FOR_VECTORS(i, n, 0, p->length,
                  top = vector_maximum(top, where(first_lanes(n), load_first(in + i, n), top)));
    }
    float highest = top[0];
    for (int i = 1; i < LANES; i++) highest = top[i] > highest || isnan(top[i]) ? top[i] : highest;
    call->tensors[OUT][at] = highest;
  }
}

/* Softmax over vectors `step` apart, as far as `end`. With `across`, their lanes belong to one distribution;
 * without, each of the first `lanes` lanes is a distribution. */
INLINE void softmax(float *out, const f32 *in, isize end, isize step, isize lanes, bool log,
                    const bool across) {
#define EACH_VECTOR for (isize i = 0, n; n = across ? lesser(LANES, end - i) : lanes, i < end; i += step)
  vf32 top = splat(-INFINITY), sum = {0};
  EACH_VECTOR top = at_least(top, where(first_lanes(n), load_first(in + i, n), top));
  if (across) {
    float highest = top[0];
    for (int lane = 1; lane < LANES; lane++) highest = top[lane] > highest ? top[lane] : highest;
    top = splat(highest);
  }
  EACH_VECTOR {
    vf32 shifted = load_first(in + i, n) - top, power = vector_exp(shifted);
    sum += only(first_lanes(n), power);
    store_first(out + i, log ? shifted : power, n);
  }
  if (across) sum = splat(lane_sum(sum));
  if (log) sum = across ? splat(logf(sum[0])) : vector_log(sum);
  EACH_VECTOR store_first(out + i, log ? load_first(out + i, n) - sum : load_first(out + i, n) / sum, n);
}

static void softmax_kernel(const struct call *call) {
  const struct {
    int64_t outer, size, inner, log;
  } *p = call->parameters;
  isize strips = divide_up(p->inner, LANES), length = p->size * p->inner;
  struct range own = share(call, p->outer * strips, 1);
  for (isize strip = own.first; strip < own.end; strip++) {
    isize first = strip % strips * LANES, at = strip / strips * length + first;
    float *out = call->tensors[OUT] + at;
    const f32 *in = call->tensors[A] + at;
    if (p->inner == 1) {
      softmax(out, in, length, LANES, LANES, p->log, true);
    } else {
      softmax(out, in, length, p->inner, lesser(LANES, p->inner - first), p->log, false);
    }
  }
}
