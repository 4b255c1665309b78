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

/* Reads the filter as it lies, for LANES outputs at a time, in scalar arithmetic. */
static void integer_layer_kernel(const struct call *call) {
  const struct integer_layer *p = call->parameters;
  const struct integer_window *w = &p->window;
  const struct requantizer r = requantizer_for(w->output);
  const isize outputs = w->outputs, inputs = (isize)w->channels / (isize)p->groups;
  const isize in_group = outputs / (isize)p->groups, filter_stride = p->filter_stride;
  /* The same weights, counted from the lowest. */
  const int32_t input_zero = (int32_t)w->input_zero, weight_zero = (int32_t)p->weight_zero + 128;
  const uint8_t flip = (uint8_t)p->flip ^ 128;
  struct range own = share(call, w->images * w->y.positions * w->x.positions, 1);
  for (isize index = own.first; index < own.end; index++) {
    struct spot spot = spot_at(w, index);
    for (isize first = 0; first < outputs; first += LANES) {
      isize n = lesser(outputs - first, LANES), channels[LANES], filters[LANES];
      int32_t sums[LANES] = {0};
      for (int k = 0; k < LANES; k++) {
        isize output = first + lesser(k, n - 1);
        channels[k] = output / in_group * inputs, filters[k] = output * filter_stride;
      }
      for (isize i = 0; i < w->y.taps; i++) {
        for (isize j = 0, y = pixel_under(&w->y, spot.y, i); j < w->x.taps && is_inside(&w->y, y); j++) {
          isize x = pixel_under(&w->x, spot.x, j);
          if (!is_inside(&w->x, x)) continue;
          const uint8_t *pixel =
              (const uint8_t *)call->tensors[LAYER_IMAGES] + first_channel(w, spot.image, y, x);
          const uint8_t *tap =
              (const uint8_t *)call->tensors[LAYER_FILTER] + (i * w->x.taps + j) * p->tap_stride;
          for (isize c = 0; c < inputs; c++) {
            UNROLL for (int k = 0; k < LANES; k++) {
              sums[k] += (pixel[channels[k] + c] - input_zero) * ((tap[filters[k] + c] ^ flip) - weight_zero);
            }
          }
        }
      }
      vi32 total;
      memcpy(&total, sums, sizeof total);
      vf32 steps =
          as_floats(total + load_biases(call, first, n)) * load_first(call->tensors[LAYER_SCALES] + first, n);
      store_levels((uint8_t *)call->tensors[OUT] + index * outputs + first, to_levels(steps, steps, &r), 0,
                   LANES, n);
    }
  }
}
