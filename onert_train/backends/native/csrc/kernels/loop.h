/* Strided loops, and each thread's share of one. */
#pragma once
#include "vector.h"

enum { OUT, A, B, OPERANDS };
enum { CACHE_LINE = 16 }; /* In floats. */

/* Nested loops as one index, with the outermost level first. Strides count floats; rank is at least 1. */
struct loop {
  int64_t count, rank;
  struct level {
    int64_t size, stride[OPERANDS];
  } levels[];
};

INLINE const struct level *innermost(const struct loop *loop) { return &loop->levels[loop->rank - 1]; }

/* The loops among a command's parameters lie one after another. */
INLINE const struct loop *next_loop(const struct loop *loop) {
  return (const void *)(loop->levels + loop->rank);
}

INLINE isize offset_at(const struct loop *loop, isize index, int operand) {
  isize offset = 0;
  for (isize i = loop->rank - 1; i > 0; i--) {
    offset += index % loop->levels[i].size * loop->levels[i].stride[operand];
    index /= loop->levels[i].size;
  }
  return offset + index * loop->levels[0].stride[operand];
}

static void list_offsets(const struct loop *loop, isize first, isize count, int operand, isize *offsets) {
  isize size = innermost(loop)->size, stride = innermost(loop)->stride[operand];
  for (isize done = 0; done < count;) {
    isize offset = offset_at(loop, first + done, operand);
    isize end = lesser(count, done + size - (done ? 0 : first % size));
    for (; done + 4 <= end; done += 4, offset += 4 * stride) {
      UNROLL for (int i = 0; i < 4; i++) offsets[done + i] = offset + i * stride;
    }
    for (; done < end; done++, offset += stride) offsets[done] = offset;
  }
}

struct range {
  isize first, end;
};

/* This thread's part of `count` items, cut at multiples of `grain`. */
INLINE struct range share(const struct call *call, isize count, isize grain) {
  if (call->threads == 1) return (struct range){0, count};
  int64_t grains = divide_up(count, grain);
  return (struct range){lesser(count, (isize)(grains * call->thread / call->threads) * grain),
                        lesser(count, (isize)(grains * (call->thread + 1) / call->threads) * grain)};
}

/* Runs the statements for each vector `at` in a range, with `n` floats in it. In all but the last, n is a
 * constant, which removes the tests in load_first and store_first. */
#define FOR_VECTORS(at, n, first, end, ...)   \
  do {                                        \
    isize at = (first), end_ = (end);         \
    for (; at + LANES <= end_; at += LANES) { \
      const isize n = LANES;                  \
      __VA_ARGS__;                            \
    }                                         \
    if (at < end_) {                          \
      const isize n = end_ - at;              \
      __VA_ARGS__;                            \
    }                                         \
  } while (0)
