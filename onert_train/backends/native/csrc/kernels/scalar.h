/* Functions of integers and booleans, comparisons and casts: any element types, one element at a time. */
#pragma once
#include "loop.h"

enum element { BOOLEAN, INT8, UINT8, INT16, INT32, INT64, FLOAT32 };
enum function { FILL, COPY, COPY_WHERE, LESS, LESS_EQUAL, EQUAL, NOT, ADD, SUBTRACT, MULTIPLY, LEAST, MOST };

/* Comparing both fields in turn orders any one type, since the field that it does not use is zero. */
struct number {
  int64_t whole;
  float real;
};

/* Packed, because a constant may lie at any address. */
#define ELEMENT(type, tensor, at) (((struct __attribute__((packed, may_alias)) { type x; } *)(tensor))[at].x)

INLINE struct number read_number(const void *tensor, isize at, int64_t element) {
  switch (element) {
    case BOOLEAN: return (struct number){ELEMENT(const uint8_t, tensor, at) != 0, 0};
    case INT8: return (struct number){ELEMENT(const int8_t, tensor, at), 0};
    case UINT8: return (struct number){ELEMENT(const uint8_t, tensor, at), 0};
    case INT16: return (struct number){ELEMENT(const int16_t, tensor, at), 0};
    case INT32: return (struct number){ELEMENT(const int32_t, tensor, at), 0};
    case INT64: return (struct number){ELEMENT(const int64_t, tensor, at), 0};
    default: return (struct number){0, ELEMENT(const float, tensor, at)};
  }
}

/* C leaves the conversion of NaN and of huge floats undefined. */
INLINE int64_t truncated(struct number x) {
  return x.whole | (fabsf(x.real) < 0x1p63f ? (int64_t)x.real : INT64_MIN);
}

INLINE void write_number(void *tensor, isize at, int64_t element, struct number x) {
  switch (element) {
    case BOOLEAN: ELEMENT(uint8_t, tensor, at) = x.whole || x.real != 0; break;
    case INT8:
    case UINT8: ELEMENT(uint8_t, tensor, at) = (uint8_t)truncated(x); break;
    case INT16: ELEMENT(uint16_t, tensor, at) = (uint16_t)truncated(x); break;
    case INT32: ELEMENT(uint32_t, tensor, at) = (uint32_t)truncated(x); break;
    case INT64: ELEMENT(int64_t, tensor, at) = truncated(x); break;
    default: ELEMENT(float, tensor, at) = x.whole ? (float)x.whole : x.real;
  }
}

/* Arithmetic is on integers only, and wraps. */
INLINE int64_t combine(int64_t function, struct number a, struct number b) {
  switch (function) {
    case LESS: return a.whole < b.whole || a.real < b.real;
    case LESS_EQUAL: return a.whole <= b.whole && a.real <= b.real;
    case EQUAL: return a.whole == b.whole && a.real == b.real;
    case NOT: return !a.whole;
    case ADD: return (int64_t)((uint64_t)a.whole + (uint64_t)b.whole);
    case SUBTRACT: return (int64_t)((uint64_t)a.whole - (uint64_t)b.whole);
    case MULTIPLY: return (int64_t)((uint64_t)a.whole * (uint64_t)b.whole);
    case LEAST: return a.whole < b.whole ? a.whole : b.whole;
    default: return a.whole > b.whole ? a.whole : b.whole;
  }
}

struct scalar_parameters {
  int64_t function, fill;
  int64_t elements[OPERANDS], starts[OPERANDS]; /* Starts and strides count each tensor's own elements. */
  int64_t loop[];
};

static void scalar_kernel(const struct call *call) {
  const struct scalar_parameters *parameters = call->parameters, p = *parameters;
  const struct loop *loop = (const void *)parameters->loop;
  const struct level inner = *innermost(loop);
  void *out = call->tensors[OUT];
  const void *as = call->tensors[A], *bs = call->tensors[B];
  struct range own = share(call, loop->count, CACHE_LINE * sizeof(float));
  for (isize first = own.first, count, at[OPERANDS]; first < own.end; first += count) {
    count = lesser(own.end - first, inner.size - first % inner.size);
    for (int i = OUT; i < OPERANDS; i++) at[i] = p.starts[i] + offset_at(loop, first, i);
    for (isize i = 0; i < count; i++) {
      struct number a = {p.fill, 0}, b = {0, 0};
      if (as) a = read_number(as, at[A] + i * inner.stride[A], p.elements[A]);
      if (bs) b = read_number(bs, at[B] + i * inner.stride[B], p.elements[B]);
      if (p.function == COPY_WHERE && !b.whole) continue;
      if (p.function > COPY_WHERE) a = (struct number){combine(p.function, a, b), 0};
      write_number(out, at[OUT] + i * inner.stride[OUT], p.elements[OUT], a);
    }
  }
}
