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

#define LOG2_E 1.44269504f

/* 2^z = scale (even + odd) / (even - odd), for z from -127 to 128: a whole power times a Pade approximant.
 * A function that divides anyway gets it for half the work of a polynomial. */
struct power_fraction {
  vf32 scale, even, odd;
};

INLINE struct power_fraction power_as_fraction(vf32 z) {
  vf32 rounded = z + ROUNDER, r = z - (rounded - ROUNDER), q = r * r;
  return (struct power_fraction){power_of_two(rounded), 17.3123405f * q + 360.333685f, r * (q + 124.882139f)};
}

/* 1 / (1 + 2^z) */
INLINE vf32 logistic(vf32 z) {
  struct power_fraction e = power_as_fraction(clamp(z, -127, 128));
  vf32 above = e.even - e.odd;
  return above / (above + e.scale * (e.even + e.odd));
}

/* Within 2e-7, and relatively within 3e-7 + 1e-7 |x|. Below 1e-35 it may be zero. */
INLINE vf32 vector_sigmoid(vf32 x) { return logistic(x * -LOG2_E); }

/* Relatively within 4e-7, also near zero, where the scale is one and nothing cancels. */
INLINE vf32 vector_tanh(vf32 x) {
  struct power_fraction e = power_as_fraction(at_most(magnitude(x) * (2 * LOG2_E), splat(30)));
  vf32 less = e.scale - 1, more = e.scale + 1;
  return with_sign_of(at_most((less * e.even + more * e.odd) / (more * e.even + less * e.odd), splat(1)), x);
}

/* The standard normal density, and the area beyond |x| within 2e-7: Abramowitz and Stegun, 26.2.17. */
struct normal {
  vf32 density, tail;
};

INLINE struct normal standard_normal(vf32 x) {
  vf32 power = at_least(x * x * -0.721347520f, splat(-127));
  vf32 rounded = power + ROUNDER, r = power - (rounded - ROUNDER), t = 1 / (1 + 0.2316419f * magnitude(x));
  /* A minimax fit to 2^r / sqrt(2 pi). */
  vf32 high = ((r * 5.296546e-4f + 3.85998269e-3f) * r + 2.21441421e-2f) * r + 9.58343922e-2f;
  vf32 density = ((high * r + 0.276525632f) * r + 0.398942309f) * power_of_two(rounded);
  vf32 ratio = (((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.319381530f;
  return (struct normal){density, ratio * t * density};
}

/* Relatively within 7e-7. */
INLINE vf32 vector_erf(vf32 x) {
  vf32 size = magnitude(x), q = x * x;
  vf32 series = ((((q * (-1.f / 1320) + 1.f / 216) * q - 1.f / 42) * q + 0.1f) * q - 1.f / 3) * q + 1;
  vf32 far = 1 - 2 * standard_normal(1.41421356f * x).tail;
  return with_sign_of(where(size < 0.5f, 1.12837917f * size * series, far), x);
}

INLINE bool all_lanes(vi32 mask) {
  int32_t all = -1;
  UNROLL for (int i = 0; i < LANES; i++) all &= mask[i];
  return all;
}

/* Small whole powers are products. exp(b log a) serves where its error is near 1e-6, and libm elsewhere. */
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
