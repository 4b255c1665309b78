/* Functions of each element, over one strided loop. With `copy` and `fill`, this is all data movement too. */
#pragma once
#include "loop.h"
#include "maths.h"

enum { CHUNK = 512 };

struct map_parameters {
  double low, high;
  int64_t bits; /* Of the element that `fill` writes. */
  int64_t loop[];
};

typedef void dense_function(const struct map_parameters *p, float *out, const f32 *a, const f32 *b,
                            isize count);

/* `count` elements `stride` apart as a dense run, which is in `buffer` unless they are one already. */
INLINE const f32 *dense(const f32 *from, isize stride, isize count, float *buffer) {
  if (stride == 1) return from;
  if (stride == 0) {
    for (isize i = 0; i < count; i += LANES) store(buffer + i, splat(*from));
  } else {
    for (isize i = 0; i < count; i++) buffer[i] = from[i * stride];
  }
  return buffer;
}

NOINLINE void map(const struct call *call, dense_function *function) {
  const struct map_parameters *p = call->parameters;
  const struct loop *loop = (const void *)p->loop;
  const struct level *inner = innermost(loop);
  _Alignas(64) float buffers[OPERANDS][CHUNK];
  struct range own = share(call, loop->count, CACHE_LINE);
  for (isize at = own.first, count; at < own.end; at += count) {
    count = lesser(lesser(CHUNK, own.end - at), inner->size - at % inner->size);
    const f32 *in[OPERANDS] = {NULL};
    for (int i = A; i < OPERANDS && call->tensors[i]; i++) {
      in[i] = dense(call->tensors[i] + offset_at(loop, at, i), inner->stride[i], count, buffers[i]);
    }
    float *out = call->tensors[OUT] + offset_at(loop, at, OUT);
    isize stride = inner->stride[OUT];
    function(p, stride == 1 ? out : buffers[OUT], in[A], in[B], count);
    for (isize i = 0; stride != 1 && i < count; i++) out[i * stride] = buffers[OUT][i];
  }
}

/* Defines a kernel from an expression in the vectors `a` and `b`. */
#define ELEMENTWISE(name, arity, expression)                                                   \
  static void name##_dense(const struct map_parameters *parameters, float *out, const f32 *as, \
                           const f32 *bs, isize count) {                                       \
    __attribute__((unused)) const struct map_parameters p = *parameters;                       \
    FOR_VECTORS(i, n, 0, count, {                                                              \
      __attribute__((unused)) vf32 a = arity > 0 ? load_first(as + i, n) : splat(0);           \
      __attribute__((unused)) vf32 b = arity > 1 ? load_first(bs + i, n) : splat(0);           \
      store_first(out + i, expression, n);                                                     \
    });                                                                                        \
  }                                                                                            \
  static void name##_kernel(const struct call *call) { map(call, name##_dense); }

ELEMENTWISE(fill, 0, (vf32)((vi32){0} + (int32_t)p.bits))
ELEMENTWISE(copy, 1, a)
ELEMENTWISE(add, 2, a + b)
ELEMENTWISE(subtract, 2, a - b)
ELEMENTWISE(multiply, 2, (a * b))
ELEMENTWISE(divide, 2, a / b)
ELEMENTWISE(negate, 1, -a)
ELEMENTWISE(absolute, 1, magnitude(a))
ELEMENTWISE(sign, 1, where(a > 0, splat(1), where(a < 0, splat(-1), a)))
ELEMENTWISE(square_root, 1, VECTOR_SQRT(a))
ELEMENTWISE(exponential, 1, vector_exp(a))
ELEMENTWISE(logarithm, 1, vector_log(a))
ELEMENTWISE(sigmoid, 1, vector_sigmoid(a))
ELEMENTWISE(softplus, 1, vector_softplus(a))
ELEMENTWISE(clip, 1, clamp(a, (float)p.low, (float)p.high))
ELEMENTWISE(clip_gradient, 2, only(between(b, (float)p.low, (float)p.high), a))
ELEMENTWISE(tanh, 1, vector_tanh(a))
ELEMENTWISE(erf, 1, vector_erf(a))
ELEMENTWISE(sine, 1, each_lane(sinf, a))
ELEMENTWISE(cosine, 1, each_lane(cosf, a))
ELEMENTWISE(floor, 1, vector_floor(a))
ELEMENTWISE(round, 1, vector_round(a))
ELEMENTWISE(maximum, 2, vector_maximum(a, b))
ELEMENTWISE(minimum, 2, vector_minimum(a, b))
ELEMENTWISE(power, 2, vector_power(a, b))
ELEMENTWISE(prelu, 2, where(a > 0, a, (a * b)))
ELEMENTWISE(atan2, 2, each_pair(atan2f, a, b))
ELEMENTWISE(remainder, 2, each_pair(fmodf, a, b))
ELEMENTWISE(modulo, 2, vector_modulo(a, b))
ELEMENTWISE(swiglu, 2, (a * b * vector_sigmoid(a)))

/* (the gate's gradient, the other input's, dy, gate, the other input) */
static void swiglu_gradient_kernel(const struct call *call) {
  float *const *t = call->tensors;
  struct range own = share(call, *(const int64_t *)call->parameters, CACHE_LINE);
  FOR_VECTORS(i, n, own.first, own.end, {
    vf32 gate = load_first(t[3] + i, n), open = vector_sigmoid(gate);
    vf32 passed = load_first(t[2] + i, n) * open;
    store_first(t[0] + i, passed * load_first(t[4] + i, n) * (1 + gate * (1 - open)), n);
    store_first(t[1] + i, passed * gate, n);
  });
}
