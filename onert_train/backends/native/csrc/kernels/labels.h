/* Kernels on class labels. */
#pragma once
#include "reduction.h"

struct label_parameters {
  int64_t rows, classes;
};

INLINE int32_t label_at(const f32 *labels, isize row) {
  int32_t label;
  memcpy(&label, labels + row, sizeof label);
  return label;
}

static void one_hot_kernel(const struct call *call) {
  const struct label_parameters *p = call->parameters;
  struct range own = share(call, p->rows, 1);
  for (isize row = own.first; row < own.end; row++) {
    float *out = call->tensors[OUT] + row * p->classes;
    int32_t label = label_at(call->tensors[A], row);
    memset(out, 0, (size_t)p->classes * sizeof(float));
    if (0 <= label && label < p->classes) out[label] = 1;
  }
}

/* As in NumPy, NaN counts as the greatest. */
static isize argmax(const f32 *row, isize count, isize stride) {
  isize best = 0;
  for (isize i = 1; i < count && !isnan(row[best * stride]); i++) {
    if (!(row[i * stride] <= row[best * stride])) best = i;
  }
  return best;
}

static void same_argmax_kernel(const struct call *call) {
  const struct label_parameters *p = call->parameters;
  struct range own = share(call, p->rows, 1);
  for (isize row = own.first; row < own.end; row++) {
    const f32 *scores = call->tensors[A] + row * p->classes, *targets = call->tensors[B] + row * p->classes;
    call->tensors[OUT][row] = argmax(scores, p->classes, 1) == argmax(targets, p->classes, 1);
  }
}

static void is_argmax_kernel(const struct call *call) {
  const struct label_parameters *p = call->parameters;
  struct range own = share(call, p->rows, 1);
  for (isize row = own.first; row < own.end; row++) {
    isize best = argmax(call->tensors[A] + row * p->classes, p->classes, 1);
    call->tensors[OUT][row] = best == label_at(call->tensors[B], row);
  }
}

/* Minus the log-softmax of one element. */
static float surprise(const f32 *logits, isize classes, isize label) {
  vf32 top = splat(-INFINITY), sum = {0};
  FOR_VECTORS(i, n, 0, classes, top = at_least(top, where(first_lanes(n), load_first(logits + i, n), top)));
  float highest = top[0];
  for (int lane = 1; lane < LANES; lane++) highest = top[lane] > highest ? top[lane] : highest;
  FOR_VECTORS(i, n, 0, classes, sum += only(first_lanes(n), vector_exp(load_first(logits + i, n) - highest)));
  return logf(lane_sum(sum)) - (logits[label] - highest);
}

/* (out, logits, labels) */
static void cross_entropy_kernel(const struct call *call) {
  const struct label_parameters *p = call->parameters;
  struct range own = share(call, p->rows, 1);
  for (isize row = own.first; row < own.end; row++) {
    int32_t label = label_at(call->tensors[B], row);
    bool is_class = 0 <= label && label < p->classes;
    call->tensors[OUT][row] = is_class ? surprise(call->tensors[A] + row * p->classes, p->classes, label) : 0;
  }
}

/* (dx, logits, labels, dy) */
static void cross_entropy_gradient_kernel(const struct call *call) {
  const struct label_parameters *p = call->parameters;
  struct range own = share(call, p->rows, 1);
  for (isize row = own.first; row < own.end; row++) {
    float *dx = call->tensors[OUT] + row * p->classes, dy = call->tensors[B + 1][row];
    int32_t label = label_at(call->tensors[B], row);
    if (label < 0 || label >= p->classes) {
      memset(dx, 0, (size_t)p->classes * sizeof(float));
      continue;
    }
    softmax(dx, call->tensors[A] + row * p->classes, p->classes, LANES, LANES, false, true);
    dx[label] -= 1;
    FOR_VECTORS(i, n, 0, p->classes, store_first(dx + i, load_first(dx + i, n) * dy, n));
  }
}

static void argmax_kernel(const struct call *call) {
  const struct {
    int64_t outer, size, inner;
  } *p = call->parameters;
  int64_t *out = (void *)call->tensors[OUT];
  struct range own = share(call, p->outer * p->inner, 1);
  for (isize at = own.first; at < own.end; at++) {
    out[at] =
        argmax(call->tensors[A] + at / p->inner * p->size * p->inner + at % p->inner, p->size, p->inner);
  }
}
