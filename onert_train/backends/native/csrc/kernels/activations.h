/* Activations that are x times a gate. One pass gives the result and the slope, which share most of their
 * work. That work takes longer than moving the data, so the write-back of a product would do it no faster. */
#pragma once
#include "loop.h"
#include "maths.h"

struct activation_parameters {
  int64_t count;
  double factor; /* SiLU's beta, or a leaky ReLU's alpha. */
};

struct activated {
  vf32 y, slope;
};

/* x sigmoid(u), given -u log2(e) and the derivative of u. */
INLINE struct activated times_sigmoid(vf32 x, vf32 z, vf32 rate) {
  vf32 gate = logistic(z), y = x * gate;
  return (struct activated){y, gate + y * (rate - rate * gate)};
}

INLINE struct activated times_normal(vf32 x) {
  struct normal normal = standard_normal(x);
  vf32 gate = where(x < 0, normal.tail, 1 - normal.tail);
  return (struct activated){x * gate, gate + x * normal.density};
}

/* (1 + tanh(u)) / 2 is the sigmoid of 2u, which is flat long before the square is capped. */
INLINE struct activated times_tanh(vf32 x) {
  const float linear = 1.59576912f, cubic = 0.044715f * linear;
  vf32 square = at_most(x * x, splat(400));
  return times_sigmoid(x, x * (-LOG2_E * linear - LOG2_E * cubic * square), linear + 3 * cubic * square);
}

INLINE struct activated times_ramp(vf32 x) {
  vf32 gate = clamp(x + 3, 0, 6) * (1.f / 6);
  return (struct activated){x * gate, gate + only(magnitude(x) < 3, x * (1.f / 6))};
}

INLINE struct activated times_constant(vf32 x, vf32 gate) { return (struct activated){x * gate, gate}; }

/* (y, slope, x). Either output may be absent. */
#define ACTIVATION(name, expression)                          \
  static void name##_kernel(const struct call *call) {        \
    const struct activation_parameters *p = call->parameters; \
    __attribute__((unused)) float factor = (float)p->factor;  \
    float *ys = call->tensors[0], *slopes = call->tensors[1]; \
    const f32 *xs = call->tensors[2];                         \
    struct range own = share(call, p->count, CACHE_LINE);     \
    FOR_VECTORS(i, n, own.first, own.end, {                   \
      vf32 x = load_first(xs + i, n);                         \
      struct activated result = expression;                   \
      if (ys) store_first(ys + i, result.y, n);               \
      if (slopes) store_first(slopes + i, result.slope, n);   \
    });                                                       \
  }

ACTIVATION(silu, times_sigmoid(x, x * (-LOG2_E * factor), splat(factor)))
ACTIVATION(gelu, times_normal(x))
ACTIVATION(tanh_gelu, times_tanh(x))
ACTIVATION(hard_swish, times_ramp(x))
ACTIVATION(leaky_relu, times_constant(x, where(x > 0, splat(1), splat(factor))))
