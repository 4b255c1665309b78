/* 16-bit activations and 8-bit moments. ops/low_precision.py defines the codes. */
#pragma once
#include <float.h>

#include "quantization.h"

typedef uint32_t vbits32 __attribute__((vector_size(LANES * sizeof(uint32_t))));
typedef uint16_t vbits16 __attribute__((vector_size(LANES * sizeof(uint16_t))));

INLINE vbits32 load_shorts(const uint16_t *from, isize n) {
  vbits16 bits = {0};
  memcpy(&bits, from, (size_t)n * sizeof *from);
  return __builtin_convertvector(bits, vbits32);
}

INLINE void store_shorts(uint16_t *to, vbits32 v, isize n) {
  vbits16 bits = __builtin_convertvector(v, vbits16);
  memcpy(to, &bits, (size_t)n * sizeof *to);
}

INLINE vbits32 either(vi32 mask, vbits32 a, vbits32 b) { return (vbits32)where(mask, (vf32)a, (vf32)b); }

INLINE vbits32 bfloat_bits(vf32 x) {
  vbits32 bits = (vbits32)x;
  return either(x == x, (bits + 0x7fff + (bits >> 16 & 1)) >> 16, (vbits32){0} + 0x7fc0);
}

INLINE vbits32 half_bits(vf32 x) {
  vf32 size = magnitude(x);
  vbits32 bits = (vbits32)size, normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  /* The last place of a number from 0.5 to 1 is float16's smallest step. */
  vbits32 subnormal = (vbits32)(size + 0.5f) - (vbits32)splat(0.5f);
  vbits32 special = either(x == x, (vbits32){0} + 0x7c00, (vbits32){0} + 0x7e00);
  vbits32 sign = (vbits32)x >> 16 & 0x8000;
  return sign | either(size < 65520, either(size < 0x1p-14f, subnormal, normal), special);
}

static void to_16_bits_kernel(const struct call *call) {
  const struct {
    int64_t count, is_half;
    double low, high, least, greatest;
  } *p = call->parameters;
  struct range own = share(call, p->count, 2 * CACHE_LINE);
  uint16_t *out = (uint16_t *)call->tensors[OUT];
  const f32 *in = call->tensors[A];
  float low = (float)p->low, high = (float)p->high, least = (float)p->least, greatest = (float)p->greatest;
  bool is_half = p->is_half;
  FOR_VECTORS(i, n, own.first, own.end, {
    vf32 x = load_first(in + i, n);
    x = where(between(x, low, high), clamp(x, least, greatest), x);
    store_shorts(out + i, is_half ? half_bits(x) : bfloat_bits(x), n);
  });
}

static void from_16_bits_kernel(const struct call *call) {
  const struct {
    int64_t count, is_half;
  } *p = call->parameters;
  struct range own = share(call, p->count, 2 * CACHE_LINE);
  float *out = call->tensors[OUT];
  const uint16_t *in = (const uint16_t *)call->tensors[A];
  bool is_half = p->is_half;
  FOR_VECTORS(i, n, own.first, own.end, {
    vbits32 bits = load_shorts(in + i, n);
    store_first(out + i, is_half ? widen_half((vi32)bits) : (vf32)(bits << 16), n);
  });
}

enum { MOMENT_BLOCK = 256, LEAST_CODE = 5 };

/* Loops of a fixed length, which compilers turn into each instruction set's widening and packing moves. */
INLINE void unpack_codes(int32_t *restrict m, int32_t *restrict v, const int8_t *m_codes,
                         const uint8_t *v_codes, isize count) {
  for (isize i = 0; i < count; i++) m[i] = m_codes[i];
  for (isize i = 0; i < count; i++) v[i] = v_codes[i];
}

INLINE void pack_codes(uint8_t *restrict codes, const int32_t *restrict from, isize count) {
  for (isize i = 0; i < count; i++) codes[i] = (uint8_t)from[i];
}

INLINE float largest_lane(vf32 v) {
  float largest = v[0];
  UNROLL for (int i = 1; i < LANES; i++) largest = v[i] > largest ? v[i] : largest;
  return largest;
}

/* top sqrt(share), rounded down after adding `noise` / 2^16. */
INLINE vi32 dithered_code(vf32 share, float top, vbits32 noise) {
  vf32 code = top * VECTOR_SQRT(share) + __builtin_convertvector((vi32)noise, vf32) * 0x1p-16f;
  return __builtin_convertvector(at_most(code, splat(top)), vi32);
}

struct adam_rates {
  float step, gain1, gain2, epsilon, shrink;
};

/* The new moments wait in the nearest cache until the block's scales are known. */
INLINE void adam_8_bit_block(const struct call *call, struct adam_rates r, vbits32 keys, isize first,
                              isize count) {
  float *w = call->tensors[0] + first, *scales = call->tensors[3] + first / MOMENT_BLOCK * 2;
  uint8_t *m = (uint8_t *)call->tensors[1] + first, *v = (uint8_t *)call->tensors[2] + first;
  const f32 *g = call->tensors[4] + first;
  union {
    int32_t each[MOMENT_BLOCK];
    vi32 codes[MOMENT_BLOCK / LANES];
    vf32 values[MOMENT_BLOCK / LANES];
  } means, roots;
  isize vectors = divide_up(count, LANES);
  means.codes[vectors - 1] = roots.codes[vectors - 1] = (vi32){0};
  unpack_codes(means.each, roots.each, (const int8_t *)m, v, count);

  float mean_unit = scales[0] / (127 * 127), root_unit = scales[1] / (255 * 255);
  vf32 largest_mean = {0}, largest_root = {0};
  FOR_VECTORS(i, n, 0, count, {
    vf32 gradient = load_first(g + i, n), weight = load_first(w + i, n);
    vf32 mean = __builtin_convertvector(means.codes[i / LANES], vf32);
    vf32 root = __builtin_convertvector(roots.codes[i / LANES], vf32);
    mean *= magnitude(mean) * mean_unit;
    root *= root * root_unit;
    mean += r.gain1 * (gradient - mean);
    root = VECTOR_SQRT(root * root + r.gain2 * (gradient * gradient - root * root));
    store_first(w + i, weight - r.shrink * weight - r.step * mean / (root + r.epsilon), n);
    means.values[i / LANES] = mean;
    roots.values[i / LANES] = root;
    largest_mean = VECTOR_MAX(largest_mean, magnitude(mean));
    largest_root = VECTOR_MAX(largest_root, root);
  });

  scales[0] = largest_lane(largest_mean);
  scales[1] = largest_lane(largest_root);
  float per_mean = 1 / (scales[0] > FLT_MIN ? scales[0] : FLT_MIN);
  float per_root = 1 / (scales[1] > FLT_MIN ? scales[1] : FLT_MIN);
  for (isize i = 0; i < vectors; i++) {
    vbits32 noise = (keys + (uint32_t)(first + i * LANES)) * 0x85ebca6bu;
    noise = (noise ^ noise >> 15) * 0xc2b2ae35u;
    noise ^= noise >> 15;
    vf32 mean = means.values[i], root = roots.values[i];
    vi32 size = dithered_code(magnitude(mean) * per_mean, 127, noise >> 16), is_negative = mean < 0;
    vi32 code = dithered_code(root * per_root, 255, noise & 0xffff);
    means.codes[i] = (vi32)(((vbits32)size ^ (vbits32)is_negative) - (vbits32)is_negative);
    roots.codes[i] = (code & (code >= LEAST_CODE)) | ((code < LEAST_CODE) & (root > 0) & LEAST_CODE);
  }
  pack_codes(m, means.each, count);
  pack_codes(v, roots.each, count);
}

static void adam_8_bit_kernel(const struct call *call) {
  const struct {
    int64_t count, position; /* Of the first element in its whole weight. */
    double beta1, beta2, epsilon, decay;
  } *p = call->parameters;
  struct range own = share(call, p->count, MOMENT_BLOCK);
  double rate = *call->tensors[5], t = *call->tensors[6];
  struct adam_rates rates = {(float)(rate * sqrt(1 - pow(p->beta2, t)) / (1 - pow(p->beta1, t))),
                             (float)(1 - p->beta1), (float)(1 - p->beta2), (float)p->epsilon,
                             (float)(rate * p->decay)};
  vbits32 keys = {0};
  uint32_t key = (uint32_t)p->position + (uint32_t)fmin(t, UINT32_MAX) * 0x9e3779b9u;
  UNROLL for (int i = 0; i < LANES; i++) keys[i] = key + (uint32_t)i;
  isize first = own.first;
  for (; first + MOMENT_BLOCK <= own.end; first += MOMENT_BLOCK) {
    adam_8_bit_block(call, rates, keys, first, MOMENT_BLOCK);
  }
  if (first < own.end) adam_8_bit_block(call, rates, keys, first, own.end - first);
}
