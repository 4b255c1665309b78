/* Quantization, real and simulated. The tensors are dense, and the loop's B strides are the scale's. */
#pragma once
#include "elementwise.h"
#include "integer.h"

enum { SCALED_SCALE = 1, SCALED_ZERO_POINT, SCALED_FIRST, SCALED_SECOND };
enum { STORED_INT8, STORED_UINT8, STORED_INT16, STORED_INT32, STORED_FLOAT16 };

struct scaled_parameters {
  int64_t low, high, stored_type;
  int64_t loop[];
};

/* To the nearest whole number, ties to even, for magnitudes below 2^22. Larger ones stay large. */
INLINE vf32 nearest_level(vf32 x) { return (x + 0x1.8p23f) - 0x1.8p23f; }

INLINE vf32 widen_half(vi32 bits) {
  vi32 size = (bits & 0x7fff) << 13, is_special = (bits & 0x7c00) == 0x7c00;
  vf32 subnormal = __builtin_convertvector(bits & 0x3ff, vf32) * 0x1p-24f;
  vf32 normal = (vf32)((size + (112 << 23)) | (is_special & 0x7f800000));
  vf32 value = where((bits & 0x7c00) == 0, subnormal, normal);
  return (vf32)((vi32)value | (((bits & 0x8000) != 0) & INT32_MIN));
}

#define LOAD_STORED(type)                                                 \
  do {                                                                    \
    type __attribute__((vector_size(LANES * sizeof(type)))) bits = {0}; \
    memcpy(&bits, bytes + at * sizeof(type), (size_t)n * sizeof(type)); \
    whole = __builtin_convertvector(bits, vi32);                        \
  } while (0)

INLINE vf32 load_stored(const void *from, int64_t type, isize at, isize n) {
  const char *bytes = from;
  vi32 whole;
  switch (type) {
    case STORED_INT8: LOAD_STORED(int8_t); break;
    case STORED_UINT8: whole = load_levels((const uint8_t *)bytes + at, n); break;
    case STORED_INT32: LOAD_STORED(int32_t); break;
    default: LOAD_STORED(int16_t);
  }
  return type == STORED_FLOAT16 ? widen_half(whole) : __builtin_convertvector(whole, vf32);
}

/* Defines a kernel from statements that set `result` for the `n` elements from `i` on. */
#define SCALED(name, ...)                                                                    \
  static void name##_kernel(const struct call *call) {                                       \
    const struct scaled_parameters *parameters = call->parameters, p = *parameters;          \
    const struct loop *loop = (const void *)parameters->loop;                                \
    const struct level inner = *innermost(loop);                                             \
    float *out = call->tensors[OUT];                                                         \
    const f32 *first = call->tensors[SCALED_FIRST];                                          \
    struct range own = share(call, loop->count, CACHE_LINE);                                 \
    for (isize start = own.first, end; start < own.end; start = end) {                       \
      end = lesser(own.end, start + inner.size - start % inner.size);                        \
      const f32 *scales = call->tensors[SCALED_SCALE] + offset_at(loop, start, B);           \
      const f32 *zero_points = call->tensors[SCALED_ZERO_POINT] + offset_at(loop, start, B); \
      vf32 scale = splat(*scales), zero_point = splat(*zero_points), result;                 \
      FOR_VECTORS(i, n, start, end, {                                                        \
        if (inner.stride[B]) {                                                               \
          scale = load_first(scales + (i - start), n);                                       \
          zero_point = load_first(zero_points + (i - start), n);                             \
        }                                                                                    \
        __VA_ARGS__;                                                                         \
        store_first(out + i, result, n);                                                     \
      });                                                                                    \
    }                                                                                        \
  }

SCALED(dequantize, result = (load_stored(first, p.stored_type, i, n) - zero_point) * scale)

SCALED(fake_quantize, {
  vf32 level = nearest_level(load_first(first + i, n) / scale);
  result = at_most(at_least(level, (float)p.low - zero_point), (float)p.high - zero_point) * scale;
})

SCALED(fake_quantize_gradient, {
  vf32 level = nearest_level(load_first(call->tensors[SCALED_SECOND] + i, n) / scale) + zero_point;
  result = only((level >= (float)p.low) & (level <= (float)p.high), load_first(first + i, n));
})

/* Adding a number 2^13 times as large drops the 13 bits that float16 lacks. */
INLINE vf32 nearest_half(vf32 x) {
  x = clamp(x, -65504, 65504);
  vf32 rounder = at_least((vf32)((vi32)x & 0x7f800000), splat(0x1p-14f)) * 0x1.8p13f;
  return (x + rounder) - rounder;
}

ELEMENTWISE(fake_half, 1, nearest_half(a))
