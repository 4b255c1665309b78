/* What integer convolutions share, and the kernel for all of them that needs no scratch and no packed filter.
 */
#pragma once
#include "integer.h"

enum { LAYER_SCRATCH = 1, LAYER_IMAGES, LAYER_FILTER, LAYER_BIAS, LAYER_SCALES };

struct integer_layer {
  struct integer_window window;
  int64_t groups;
  int64_t filter_stride, tap_stride; /* From one output's weights to the next's, and from one tap's. */
  int64_t flip, weight_zero;         /* A weight is (int8_t)(byte ^ flip) - weight_zero. */
  int64_t block_rows, block_columns; /* What a thread's scratch holds. */
  int64_t scratch_bytes;             /* For each thread. */
};

INLINE vi32 load_biases(const struct call *call, isize first, isize n) {
  return (vi32)load_first(call->tensors[LAYER_BIAS] + first, n);
}

INLINE void *own_scratch(const struct call *call, const struct integer_layer *p) {
  return (char *)call->tensors[LAYER_SCRATCH] + call->thread * p->scratch_bytes;
}

/* Loops of a fixed length over 16-bit factors, which compilers vectorize where the CPU has the means. */
enum { LAYER_CHUNK = 16 };

struct zeros {
  int16_t input, weight; /* The weight's is counted from its lowest value, */
  uint8_t flip;          /* as this makes the bytes. */
};

INLINE int32_t centred_product(uint8_t x, uint8_t w, struct zeros zeros) {
  return (int16_t)(x - zeros.input) * (int16_t)((uint8_t)(w ^ zeros.flip) - zeros.weight);
}

INLINE int32_t centred_dot(const uint8_t *x, const uint8_t *w, isize count, struct zeros zeros) {
  int32_t sum = 0;
  const isize whole = count & -LAYER_CHUNK;
  for (isize i = 0; i < whole; i++) sum += centred_product(x[i], w[i], zeros);
  for (isize i = whole; i < count; i++) sum += centred_product(x[i], w[i], zeros);
  return sum;
}

/* Adds the products under one position to the sums of `n` outputs from `first` on. */
INLINE void sum_window(const struct call *call, struct spot spot, isize first, isize n,
                       int32_t *restrict sums) {
  const struct integer_layer *p = call->parameters;
  const struct integer_window *w = &p->window;
  const struct zeros zeros = {(int16_t)w->input_zero, (int16_t)(p->weight_zero + 128),
                              (uint8_t)(p->flip ^ 128)};
  const isize groups = p->groups, inputs = (isize)w->channels / groups, in_group = (isize)w->outputs / groups;
  const isize filter_stride = p->filter_stride, tap_stride = p->tap_stride, taps = w->x.taps;
  const bool taps_adjoin = groups == 1 && w->x.dilation == 1 && tap_stride == inputs;
  const bool is_depthwise = filter_stride == 1 && in_group == 1 && n == LAYER_CHUNK;
  for (isize i = 0; i < w->y.taps; i++) {
    for (isize j = 0, y = pixel_under(&w->y, spot.y, i); j < taps && is_inside(&w->y, y); j++) {
      isize x = pixel_under(&w->x, spot.x, j);
      if (!is_inside(&w->x, x)) continue;
      const uint8_t *pixel =
          (const uint8_t *)call->tensors[LAYER_IMAGES] + first_channel(w, spot.image, y, x);
      const uint8_t *tap =
          (const uint8_t *)call->tensors[LAYER_FILTER] + (i * taps + j) * tap_stride + first * filter_stride;
      if (is_depthwise) {
        for (int k = 0; k < LAYER_CHUNK; k++) sums[k] += centred_product(pixel[first + k], tap[k], zeros);
        continue;
      }
      isize run = taps_adjoin ? lesser(taps - j, (isize)w->x.size - x) : 1;
      for (isize k = 0; k < n; k++) {
        isize channel = groups == 1 ? 0 : (first + k) / in_group * inputs;
        sums[k] += centred_dot(pixel + channel, tap + k * filter_stride, run * inputs, zeros);
      }
      j += run - 1;
    }
  }
}

/* Reads the filter as it lies. */
static void integer_layer_kernel(const struct call *call) {
  const struct integer_window *w = call->parameters;
  const struct requantizer r = requantizer_for(w->output);
  const isize outputs = w->outputs;
  struct range own = share(call, w->images * w->y.positions * w->x.positions, 1);
  for (isize index = own.first; index < own.end; index++) {
    struct spot spot = spot_at(w, index);
    uint8_t *out = (uint8_t *)call->tensors[OUT] + index * outputs;
    for (isize first = 0; first < outputs; first += LAYER_CHUNK) {
      int32_t sums[LAYER_CHUNK] = {0};
      isize end = lesser(outputs, first + LAYER_CHUNK);
      sum_window(call, spot, first, end - first, sums);
      for (isize at = first; at < end; at += LANES) {
        vi32 total;
        memcpy(&total, sums + (at - first), sizeof total);
        vf32 steps = as_floats(total + load_biases(call, at, end - at));
        steps *= load_first(call->tensors[LAYER_SCALES] + at, end - at);
        store_levels(out + at, to_levels(steps, steps, &r), 0, LANES, end - at);
      }
    }
  }
}
