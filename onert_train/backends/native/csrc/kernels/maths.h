/* Functions of vectors. Each is within a few units in the last place, unless it says otherwise. */
#pragma once
#include "vector.h"

INLINE vf32 with_sign_of(vf32 size, vf32 x) { return (vf32)((vi32)size | ((vi32)x & INT32_MIN)); }

/* NaN wins. */
INLINE vf32 vector_maximum(vf32 a, vf32 b) { return where(b != b, b, at_least(a, b)); }
INLINE vf32 vector_minimum(vf32 a, vf32 b) { return where(b != b, b, at_most(a, b)); }

/* From 2^23 on, a float has no bits left for a fraction. */
INLINE vf32 vector_round(vf32 x) {
  return where(magnitude(x) < 0x1p23f, with_sign_of(magnitude(x) + 0x1p23f - 0x1p23f, x), x);
}

INLINE vf32 vector_floor(vf32 x) { return vector_round(x) - only(vector_round(x) > x, splat(1)); }

/* x = 2^n m with m within a factor sqrt(2) of 1, and log(m) = 2 atanh((m - 1) / (m + 1)). */
INLINE vf32 vector_log(vf32 x) {
  const int32_t root_half = 0x3f3504f3;
  vi32 shifted = (vi32)magnitude(x) - root_half;
  vf32 n = __builtin_convertvector(shifted >> 23, vf32), m = (vf32)((shifted & 0x7fffff) + root_half);
  vf32 s = (m - 1) / (m + 1), q = s * s;
  vf32 result = n * 0.693147181f + (2 * s + s * q * (((q * (2.f / 9) + 2.f / 7) * q + 0.4f) * q + 2.f / 3));
  return where(x > 0, where(x < INFINITY, result, x), where(x == 0, splat(-INFINITY), splat(NAN)));
}

INLINE vf32 vector_softplus(vf32 x) {
  vf32 small = vector_exp(-magnitude(x)), sum = 1 + small;
  /* The last term restores what the sum rounded away. */
  return at_least(x, splat(0)) + (vector_log(sum) + (small - (sum - 1)) / sum);
}

/* Near zero, where the exponential form cancels, a Pade approximant. */
INLINE vf32 vector_tanh(vf32 x) {
  vf32 size = magnitude(x), q = x * x, e = vector_exp(-2 * size);
  vi32 near = size < 0.6f;
  vf32 above = where(near, size * ((q + 105) * q + 945), 1 - e);
  return with_sign_of(above / where(near, (15 * q + 420) * q + 945, 1 + e), x);
}

/* erfc(x) / exp(-x^2) for x >= 0, which gives erfc within 1.5e-7: Abramowitz and Stegun, 7.1.26. */
INLINE vf32 scaled_erfc(vf32 x) {
  vf32 t = 1 / (1 + 0.3275911f * x);
  return t * ((((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f);
}

INLINE vf32 vector_erf(vf32 x) {
  vf32 size = magnitude(x), q = x * x;
  vf32 series = ((((q * (-1.f / 1320) + 1.f / 216) * q - 1.f / 42) * q + 0.1f) * q - 1.f / 3) * q + 1;
  vf32 far = 1 - scaled_erfc(size) * vector_exp(-q);
  return with_sign_of(where(size < 0.5f, 1.12837917f * size * series, far), x);
}

/* GELU is x times a gate. */
struct gate {
  vf32 value, slope;
};

INLINE struct gate normal_gate(vf32 x) {
  vf32 bell = vector_exp(-0.5f * x * x), tail = 0.5f * scaled_erfc(0.707106781f * magnitude(x)) * bell;
  return (struct gate){where(x < 0, tail, 1 - tail), 0.398942280f * bell};
}

/* (1 + tanh(u)) / 2 is the sigmoid of 2u. */
INLINE struct gate tanh_gate(vf32 x) {
  const float linear = 1.59576912f, cubic = 0.044715f * linear;
  vf32 value = 1 / (1 + vector_exp(-x * (linear + cubic * x * x)));
  return (struct gate){value, value * (1 - value) * (linear + 3 * cubic * x * x)};
}

INLINE vf32 gated_slope(struct gate gate, vf32 x) { return gate.value + x * gate.slope; }

INLINE bool all_lanes(vi32 mask) {
  int32_t all = -1;
  UNROLL for (int i = 0; i < LANES; i++) all &= mask[i];
  return all;
}

/* Small whole powers are products. exp(b log a) serves where its error stays near 1e-6, and libm elsewhere. */
INLINE vf32 vector_power(vf32 a, vf32 b) {
  vi32 done = (b == 1) | (b == 2) | (b == 3);
  vf32 result = a * where(b > 1, a, splat(1)) * where(b > 2, a, splat(1));
  if (all_lanes(done)) return result;
  vf32 exponent = b * vector_log(a);
  result = where(done, result, vector_exp(exponent));
  done |= (magnitude(exponent) < 8) & (b != vector_round(b));
  if (all_lanes(done)) return result;
  for (int i = 0; i < LANES; i++) result[i] = done[i] ? result[i] : powf(a[i], b[i]);
  return result;
}

INLINE vf32 each_pair(float function(float, float), vf32 a, vf32 b) {
  for (int i = 0; i < LANES; i++) a[i] = function(a[i], b[i]);
  return a;
}

/* With the sign of the divisor. */
INLINE vf32 vector_modulo(vf32 a, vf32 b) {
  vf32 rest = each_pair(fmodf, a, b);
  return where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest);
}
