/* The steps between the GEMMs of an output layer that is fused with its cross-entropy. The scored rows are
 * moved to the front, and meet the classes a chunk at a time, with a running softmax (Milakov and Gimelshein,
 * 2018). */
#pragma once
#include "labels.h"

/* Offsets count floats in the workspace, which begins with the int32 number of scored rows. */
struct output_layer_parameters {
  int64_t rows, width, classes;
  int64_t states, hidden, mixed, logits; /* `mixed` is 0 if no gradient is wanted. */
  int64_t first, count;                  /* The chunk's classes. */
};

/* What the chunks so far have shown of a scored row. */
struct running_softmax {
  int32_t label, best;
  float top, sum, at_label;
};

/* Returns the label of a row if that is a class, and otherwise -1. */
INLINE int32_t class_at(const struct output_layer_parameters *p, const f32 *labels, isize row) {
  int32_t label = label_at(labels, row);
  return 0 <= label && label < p->classes ? label : -1;
}

INLINE isize scored_before(const struct output_layer_parameters *p, const f32 *labels, isize end) {
  isize count = 0;
  for (isize row = 0; row < end; row++) count += class_at(p, labels, row) >= 0;
  return count;
}

/* (workspace, hidden states, labels) */
static void take_scored_rows_kernel(const struct call *call) {
  const struct output_layer_parameters *p = call->parameters;
  float *work = call->tensors[OUT];
  struct running_softmax *states = (void *)(work + p->states);
  struct range own = share(call, p->rows, 1);
  int32_t at = (int32_t)scored_before(p, call->tensors[B], own.first);
  for (isize row = own.first; row < own.end; row++) {
    int32_t label = class_at(p, call->tensors[B], row);
    if (label < 0) continue;
    states[at] = (struct running_softmax){.label = label, .top = -INFINITY};
    memcpy(work + p->hidden + at * p->width, call->tensors[A] + row * p->width,
           (size_t)p->width * sizeof(float));
    if (p->mixed) memset(work + p->mixed + at * p->width, 0, (size_t)p->width * sizeof(float));
    at++;
  }
  if (call->thread == call->threads - 1) memcpy(work, &at, sizeof at);
}

/* (workspace): replaces a chunk's logits by their exponentials, relative to the greatest logit so far. */
static void softmax_chunk_kernel(const struct call *call) {
  const struct output_layer_parameters *p = call->parameters;
  float *work = call->tensors[OUT];
  struct range own = share(call, label_at(work, 0), 1);
  for (isize row = own.first; row < own.end; row++) {
    struct running_softmax *s = (struct running_softmax *)(work + p->states) + row;
    float *logits = work + p->logits + row * p->count, top = s->top;
    if (p->first <= s->label && s->label < p->first + p->count) s->at_label = logits[s->label - p->first];
    vf32 tops = splat(top), sum = {0};
    FOR_VECTORS(i, n, 0, p->count,
                tops = at_least(tops, where(first_lanes(n), load_first(logits + i, n), tops)));
    for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
    if (top > s->top) {
      isize best = 0;
      while (logits[best] != top) best++;
      float shrink = expf(s->top - top), *mixed = work + p->mixed + row * p->width;
      s->best = (int32_t)(p->first + best), s->top = top, s->sum *= shrink;
      if (p->mixed)
        FOR_VECTORS(i, n, 0, p->width, store_first(mixed + i, load_first(mixed + i, n) * shrink, n));
    }
    FOR_VECTORS(i, n, 0, p->count, {
      vf32 power = only(first_lanes(n), vector_exp(load_first(logits + i, n) - top));
      store_first(logits + i, power, n);
      sum += power;
    });
    s->sum += lane_sum(sum);
  }
}

/* (losses, right answers, [the weight's rows averaged by the softmax], workspace, labels) */
static void put_scored_rows_kernel(const struct call *call) {
  const struct output_layer_parameters *p = call->parameters;
  float *const *t = call->tensors;
  const struct running_softmax *states = (const void *)(t[3] + p->states);
  struct range own = share(call, p->rows, 1);
  isize at = scored_before(p, t[4], own.first);
  for (isize row = own.first; row < own.end; row++) {
    bool is_scored = class_at(p, t[4], row) >= 0;
    const struct running_softmax *s = states + at;
    t[0][row] = is_scored ? logf(s->sum) - (s->at_label - s->top) : 0;
    t[1][row] = is_scored && s->best == s->label;
    if (p->mixed) {
      const float *mixed = t[3] + p->mixed + at * p->width;
      float *out = t[2] + row * p->width;
      FOR_VECTORS(i, n, 0, p->width,
                  store_first(out + i, is_scored ? load_first(mixed + i, n) / s->sum : splat(0), n));
    }
    at += is_scored;
  }
}
