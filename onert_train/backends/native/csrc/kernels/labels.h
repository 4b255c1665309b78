/* Kernels on class labels. */
#pragma once
#include "loop.h"

struct label_parameters {
  int64_t rows, classes;
};

static void one_hot_kernel(const struct call *call) {
  const struct label_parameters *p = call->parameters;
  struct range own = share(call, p->rows, 1);
  for (isize row = own.first; row < own.end; row++) {
    float *out = call->tensors[OUT] + row * p->classes;
    int32_t label;
    memcpy(&label, call->tensors[A] + row, sizeof label);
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
