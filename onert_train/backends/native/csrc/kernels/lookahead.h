/* Memory that a GEMM will soon read, which its tiles fetch a few bytes at each step of the depth. A burst of
 * fetches would stall the core. */
#pragma once
#include "loop.h"

/* A tile fetches from `at` on, `step` bytes at a time, and the next one starts `stride` bytes later. After
 * `left` tiles, `then` takes over. All zeros fetch nothing. */
struct lookahead {
  uintptr_t at, step, stride;
  isize left;
  const struct lookahead *then;
};

INLINE void pass_to_next_tile(struct lookahead *next) {
  next->at += next->stride;
  if (--next->left == 0 && next->then) *next = *next->then;
}

/* `count` runs of `length` floats, `stride` apart. */
struct runs {
  const f32 *first;
  isize count, length, stride;
};

/* Has tiles of this depth fetch the runs, at about `pace` bytes a step. */
INLINE struct lookahead fetching(struct runs runs, isize depth, isize pace) {
  isize bytes = runs.length * (isize)sizeof(float), most = CACHE_LINE * sizeof(float);
  bool is_one = runs.count == 1; /* Otherwise each tile takes a run. */
  isize step = lesser(is_one ? pace : divide_up(bytes, depth), most);
  isize stride = is_one ? step * depth : runs.stride * (isize)sizeof(float);
  return (struct lookahead){(uintptr_t)runs.first, (uintptr_t)step, (uintptr_t)stride,
                            is_one ? divide_up(bytes, stride) : runs.count, NULL};
}

/* Some consecutive indices of a loop, as they lie in one operand. */
struct extent {
  isize first, count, span, step;
};

INLINE struct extent extent_of(const struct loop *loop, isize first, isize count, int operand) {
  isize at = offset_at(loop, first, operand), span = offset_at(loop, first + count - 1, operand) - at;
  return (struct extent){at, count, span, innermost(loop)->stride[operand]};
}

/* The elements at x + y. None, unless they are nearly one run, or runs at even distances. */
static struct runs rectangle(const f32 *base, struct extent x, struct extent y) {
  struct extent along = x.span < y.span ? x : y, across = x.span < y.span ? y : x;
  if (!base || along.span < 0) return (struct runs){0};
  base += x.first + y.first;
  if (2 * (x.span + y.span) < 3 * x.count * y.count) return (struct runs){base, 1, x.span + y.span + 1, 0};
  bool is_even = along.span < along.count && across.span == (across.count - 1) * across.step;
  return (struct runs){base, is_even ? across.count : 0, along.span + 1, across.step};
}
