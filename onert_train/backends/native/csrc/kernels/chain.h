/* A run of arithmetic on each element, in one pass: a block of the result stays in registers while each link
 * combines it with one more operand. The result is stored, or summed over rows, or both.
 *
 * The result is [outer, rows, columns]. Short rows run together as one stream, against which an operand that
 * is the same for every row repeats: a copy of it that goes on past its end serves a block at any phase. */
#pragma once
#include "loop.h"

enum { CHAIN_OUT, CHAIN_SUMS, CHAIN_OPERANDS, MAX_LINKS = 6 };
enum { CHAIN_VECTORS = 8, CHAIN_BLOCK = CHAIN_VECTORS * LANES };
enum { CHAIN_STRIP = TINY_STACK ? 64 : SMALL_STACK ? 256 : 1024 };
enum link_function { TAKE, PLUS, MINUS, MINUS_FROM, TIMES, OVER, UNDER, NEGATED, CLIPPED, MASKED };
enum spread { NO_OPERAND, EVERY_ELEMENT, EVERY_COLUMN, ONE_NUMBER };

struct chain_parameters {
  int64_t outer, rows, columns;
  int64_t bands; /* Of rows. The sums are [outer, bands, columns], which keeps their rounding errors small. */
  int64_t count;
  struct link {
    int64_t function, spread, outer_stride;
    double low, high;
  } links[];
};

/* Where each link finds its operand: at the block's offset or its phase, as far as the masks let them
 * through. */
struct stream {
  struct link_source {
    const f32 *start;
    isize at_mask, phase_mask;
    float low, high;
  } sources[MAX_LINKS];
  float *out, *sums;
  isize period;
};

INLINE void run_links(const struct chain_parameters *p, const struct stream *s, isize at, isize phase,
                      const int vectors, isize n) {
#define EACH_VECTOR_OF_BLOCK UNROLL for (int j = 0; j < vectors; j++)
#define LINK(name, expression)                                                    \
  case name:                                                                      \
    EACH_VECTOR_OF_BLOCK {                                                        \
      __attribute__((unused)) vf32 a = v[j], b = load_first(from + j * LANES, n); \
      v[j] = expression;                                                          \
    }                                                                             \
    break
  vf32 v[CHAIN_VECTORS];
  const struct link_source *source = s->sources;
  const f32 *from = source->start + (at & source->at_mask) + (phase & source->phase_mask);
  EACH_VECTOR_OF_BLOCK v[j] = load_first(from + j * LANES, n);
  for (isize i = 1; i < p->count; i++) {
    source++;
    from = source->start + (at & source->at_mask) + (phase & source->phase_mask);
    switch (p->links[i].function) {
      LINK(PLUS, a + b);
      LINK(MINUS, a - b);
      LINK(MINUS_FROM, b - a);
      LINK(TIMES, a * b);
      LINK(OVER, a / b);
      LINK(UNDER, b / a);
      LINK(NEGATED, -a);
      LINK(CLIPPED, clamp(a, source->low, source->high));
      LINK(MASKED, only(between(b, source->low, source->high), a));
    }
  }
  float *out = s->out, *sums = s->sums;
  if (out) EACH_VECTOR_OF_BLOCK store_first(out + at + j * LANES, v[j], n);
  if (sums) {
    EACH_VECTOR_OF_BLOCK {
      float *to = sums + phase + j * LANES;
      store(to, load(to) + (n < LANES ? only(first_lanes(n), v[j]) : v[j]));
    }
  }
}

NOINLINE void run_stream(const struct chain_parameters *p, const struct stream *s, isize at, isize end) {
  isize phase = 0;
  for (; at + CHAIN_BLOCK <= end; at += CHAIN_BLOCK) {
    run_links(p, s, at, phase, CHAIN_VECTORS, LANES);
    phase += CHAIN_BLOCK;
    if (phase >= s->period) phase -= s->period;
  }
  for (; at < end; at += LANES, phase += LANES) run_links(p, s, at, phase, 1, lesser(LANES, end - at));
}

/* These two may write up to a vector beyond `length`. */
NOINLINE void repeat_row(float *to, isize length, const f32 *row, isize width) {
  for (isize at = 0; at < length; at += width) {
    FOR_VECTORS(c, n, 0, lesser(width, length - at), store(to + at + c, load_first(row + c, n)));
  }
}

NOINLINE void repeat_number(float *to, isize length, float number) {
  for (isize at = 0; at < length; at += LANES) store(to + at, splat(number));
}

NOINLINE void fold_sums(float *to, const float *sums, isize length, isize width) {
  FOR_VECTORS(c, n, 0, width, {
    vf32 total = splat(0);
    for (isize at = c; at < length; at += width) total += load(sums + at);
    store_first(to + c, total, n);
  });
}

static void chain_kernel(const struct call *call) {
  const struct chain_parameters *p = call->parameters;
  _Alignas(64) float copies[MAX_LINKS + 1][CHAIN_STRIP + CHAIN_BLOCK + 2 * CACHE_LINE];
  float *sums = call->tensors[CHAIN_SUMS];
  struct stream s = {.out = call->tensors[CHAIN_OUT], .sums = sums ? copies[MAX_LINKS] : NULL};
  isize strips = divide_up(p->columns, CHAIN_STRIP);
  struct range own = share(call, p->outer * p->bands * strips, 1);
  for (isize part = own.first; part < own.end; part++) {
    isize band = part / strips % p->bands, outer = part / strips / p->bands;
    isize first = part % strips * CHAIN_STRIP, width = lesser(CHAIN_STRIP, p->columns - first);
    isize top = p->rows * band / p->bands, rows = p->rows * (band + 1) / p->bands - top;
    isize together = strips == 1 ? rows : 1, origin = (outer * p->rows + top) * p->columns + first;
    s.period = width * divide_up(CHAIN_BLOCK, width);
    isize length = lesser(s.period + CHAIN_BLOCK, together * width);
    for (isize i = 0; i < p->count; i++) {
      const struct link *link = &p->links[i];
      const f32 *operand = call->tensors[CHAIN_OPERANDS + i];
      struct link_source *source = &s.sources[i];
      *source = (struct link_source){copies[i], 0, 0, (float)link->low, (float)link->high};
      if (link->spread == EVERY_ELEMENT) {
        source->start = operand, source->at_mask = -1;
      } else if (link->spread == EVERY_COLUMN) {
        repeat_row(copies[i], length, operand + outer * link->outer_stride + first, width);
        source->phase_mask = -1;
      } else if (link->spread == ONE_NUMBER) {
        repeat_number(copies[i], CHAIN_BLOCK, operand[outer * link->outer_stride]);
      }
    }
    if (sums) repeat_number(s.sums, length + LANES, 0);
    for (isize row = 0; row < rows; row += together) {
      run_stream(p, &s, origin + row * p->columns, origin + row * p->columns + together * width);
    }
    if (sums) fold_sums(sums + (outer * p->bands + band) * p->columns + first, s.sums, length, width);
  }
}
