/* Sums, maxima and softmax. */
#pragma once
#include "finish.h"
#include "maths.h"

/* Sums are formed in chunks, whose totals are then added: rounding errors grow far more slowly so. */
enum { SUM_CHUNK = 256, SUM_VECTORS = 4 };

struct sum_parameters {
  struct finish_parameters finish;
  double divisor;
  int64_t length;  /* Of the innermost axis, which is in neither loop. */
  int64_t loops[]; /* The kept axes, then the summed ones. */
};

INLINE void sum_vectors(const struct call *call, const struct finish *f, const float *in, isize at, isize n,
                        const int vectors) {
  const struct sum_parameters *p = call->parameters;
  const struct loop *summed = next_loop((const void *)p->loops);
  isize size = innermost(summed)->size, stride = innermost(summed)->stride[A];
  vf32 totals[SUM_VECTORS] = {0};
  for (isize row = 0, count; row < summed->count; row += count) {
    count = lesser(SUM_CHUNK, size - row % size);
    const float *from = in + offset_at(summed, row, A);
    vf32 sums[SUM_VECTORS] = {0};
    for (isize i = 0; i < count; i++) {
      UNROLL for (int j = 0; j < vectors; j++) sums[j] += load_first(from + i * stride + j * LANES, n);
    }
    UNROLL for (int j = 0; j < vectors; j++) totals[j] += sums[j];
  }
  UNROLL for (int j = 0; j < vectors; j++)
      finish_vector(f, totals[j] / (float)p->divisor, at + j * LANES, 0, n);
}

/* The innermost axis is kept. */
static void sum_columns_kernel(const struct call *call) {
  const struct sum_parameters *p = call->parameters;
  const struct loop *kept = (const void *)p->loops;
  const struct finish f = finish_of(call);
  isize width = SUM_VECTORS * LANES, strips = divide_up(p->length, width);
  struct range own = share(call, kept->count * strips, 1);
  for (isize strip = own.first; strip < own.end; strip++) {
    isize row = strip / strips, first = strip % strips * width, at = row * p->length;
    const float *in = call->tensors[A] + offset_at(kept, row, A);
    if (first + width <= p->length) {
      sum_vectors(call, &f, in + first, at + first, LANES, SUM_VECTORS);
      continue;
    }
    if (first + 2 * LANES <= p->length) {
      sum_vectors(call, &f, in + first, at + first, LANES, 2);
      first += 2 * LANES;
    }
    FOR_VECTORS(c, n, first, p->length, sum_vectors(call, &f, in + c, at + c, n, 1));
  }
}

/* The innermost axis is summed. */
static void sum_rows_kernel(const struct call *call) {
  const struct sum_parameters *p = call->parameters;
  const struct loop *kept = (const void *)p->loops, *summed = next_loop(kept);
  const struct finish f = finish_of(call);
  struct range own = share(call, kept->count, 1);
  for (isize at = own.first; at < own.end; at++) {
    double total = 0;
    for (isize row = 0; row < summed->count; row++) {
      const float *in = call->tensors[A] + offset_at(kept, at, A) + offset_at(summed, row, A);
      for (isize first = 0; first < p->length; first += SUM_CHUNK * LANES) {
        vf32 sum = {0};
        FOR_VECTORS(i, n, first, lesser(first + SUM_CHUNK * LANES, p->length), sum += load_first(in + i, n));
        total += lane_sum(sum);
      }
    }
    finish_vector(&f, splat((float)(total / p->divisor)), at, 0, 1);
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
      const float *in = call->tensors[A] + offset_at(kept, at, A) + offset_at(reduced, row, A);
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
      const float *in = call->tensors[A] + offset_at(kept, at, A) + offset_at(reduced, row, A);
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
INLINE void softmax(float *out, const float *in, isize end, isize step, isize lanes, bool log,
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
    const float *in = call->tensors[A] + at;
    if (p->inner == 1) {
      softmax(out, in, length, LANES, LANES, p->log, true);
    } else {
      softmax(out, in, length, p->inner, lesser(LANES, p->inner - first), p->log, false);
    }
  }
}
