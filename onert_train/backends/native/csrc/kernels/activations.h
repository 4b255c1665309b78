/* Activations that are x times a gate. One pass gives the result and the slope, which share most of their work.
 * That work takes longer than moving the data, so the write-back of a product would do it no faster. */
#pragma once
#include "loop.h"
#include "maths.h"

struct activation_parameters {
  int64_t count;
  double beta; /* SiLU's. */
};

/* The activation is x times the `gate`, whose derivative is `rate`. */
struct gate {
  vf32 gate, rate;
};

INLINE struct gate sigmoid_gate(vf32 u, vf32 rate_of_u) {
  vf32 gate = vector_sigmoid(u);
  return (struct gate){gate, gate * (1 - gate) * rate_of_u};
}

INLINE struct gate normal_gate(vf32 x) {
  struct normal normal = standard_normal(x);
  return (struct gate){where(x < 0, normal.tail, 1 - normal.tail), normal.density};
}

/* (1 + tanh(u)) / 2 is the sigmoid of 2u. The square is capped where the gate has long been flat. */
INLINE struct gate tanh_gate(vf32 x) {
  const float linear = 1.59576912f, cubic = 0.044715f * linear;
  vf32 square = at_most(x * x, splat(400));
  return sigmoid_gate(x * (linear + cubic * square), linear + 3 * cubic * square);
}

INLINE struct gate hard_gate(vf32 x) {
  return (struct gate){clamp(x + 3, 0, 6) * (1.f / 6), only(magnitude(x) < 3, splat(1.f / 6))};
}

/* (y, slope, x). Either output may be absent. */
#define ACTIVATION(name, expression)                                       \
  static void name##_kernel(const struct call *call) {                     \
    const struct activation_parameters *p = call->parameters;              \
    __attribute__((unused)) const float beta = (float)p->beta;             \
    f32 *ys = call->tensors[0], *slopes = call->tensors[1];                \
    const f32 *xs = call->tensors[2];                                      \
    struct range own = share(call, p->count, CACHE_LINE);                  \
    FOR_VECTORS(i, n, own.first, own.end, {                                \
      vf32 x = load_first(xs + i, n);                                      \
      struct gate gate = expression;                                       \
      if (ys) store_first(ys + i, x * gate.gate, n);                       \
      if (slopes) store_first(slopes + i, gate.gate + x * gate.rate, n);   \
    });                                                                    \
  }

ACTIVATION(silu, sigmoid_gate(beta * x, splat(beta)))
ACTIVATION(gelu, normal_gate(x))
ACTIVATION(tanh_gelu, tanh_gate(x))
ACTIVATION(hard_swish, hard_gate(x))
