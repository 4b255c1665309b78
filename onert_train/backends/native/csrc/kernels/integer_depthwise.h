/* Integer depthwise convolution. It widens a block of pixels once, for a vector or two of channels, and sums
 * in floats. Those hold the sums of up to 256 taps exactly, and take one instruction for each product. */
#pragma once
#include "integer_layer.h"

enum { DEPTHWISE_SUMS = 8 };

/* Widens the pixels under a block of positions, and gives padding zeros. */
INLINE void widen_pixels(const struct integer_window *w, const uint8_t *images, struct spot spot, isize rows,
                         isize columns, isize pitch, isize output, float *to, const int vectors) {
  const isize left = pixel_under(&w->x, spot.x, 0), top = pixel_under(&w->y, spot.y, 0),
              channels = w->channels;
  const isize first = lesser(greater(-left, 0), columns),
              end = greater(lesser(w->x.size - left, columns), first);
  const bool is_plain = w->outputs == channels && output + vectors * LANES <= channels;
  const vf32 zero = splat((float)w->input_zero);
  for (isize i = 0; i < rows; i++, to += pitch) {
    isize x = 0;
    if (is_inside(&w->y, top + i) && first < end) {
      const uint8_t *pixel = images + first_channel(w, spot.image, top + i, left + first);
      for (; x < first; x++) {
        UNROLL for (int j = 0; j < vectors; j++) store(to + (x * vectors + j) * LANES, (vf32){0});
      }
      for (; is_plain && x < end; x++, pixel += channels) {
        UNROLL for (int j = 0; j < vectors; j++) {
          store(to + (x * vectors + j) * LANES,
                as_floats(load_levels(pixel + output + j * LANES, LANES)) - zero);
        }
      }
      if (x < end) {
        isize sources[2 * LANES], multiplier = w->outputs / channels;
        for (int k = 0; k < vectors * LANES; k++)
          sources[k] = lesser((output + k) / multiplier, channels - 1);
        for (; x < end; x++, pixel += channels) {
          for (int k = 0; k < vectors * LANES; k++) to[x * vectors * LANES + k] = pixel[sources[k]] - zero[0];
        }
      }
    }
    for (; x < columns; x++) {
      UNROLL for (int j = 0; j < vectors; j++) store(to + (x * vectors + j) * LANES, (vf32){0});
    }
  }
}

/* Computes a block of positions from `spot` on, for the channels from `output` on. */
INLINE void integer_depthwise_block(const struct call *call, const struct integer_layer *p, struct spot spot,
                                    isize output, const int vectors) {
  const struct integer_window w = p->window;
  const int width = vectors * LANES, together = DEPTHWISE_SUMS / vectors;
  const isize rows = lesser(p->block_rows, w.y.positions - spot.y), taps = w.y.taps * w.x.taps;
  const isize columns = lesser(p->block_columns, w.x.positions - spot.x), n = w.outputs - output;
  const isize in_rows = (rows - 1) * w.y.stride + (w.y.taps - 1) * w.y.dilation + 1;
  const isize in_columns =
      (divide_up(columns, together) * together - 1) * w.x.stride + (w.x.taps - 1) * w.x.dilation + 1;
  const isize pitch = in_columns * width, step = w.x.stride * width;
  float *weights = own_scratch(call, p), *pixels = weights + taps * width;
  vf32 scales[2], small[2], large[2];
  UNROLL for (int j = 0; j < vectors; j++) {
    const uint8_t *filter = (const uint8_t *)call->tensors[LAYER_FILTER] + output + j * LANES;
    for (isize tap = 0; tap < taps; tap++) {
      vi32 counted = load_levels(filter + tap * w.outputs, n - j * LANES) ^ ((int32_t)p->flip ^ 128);
      store(weights + tap * width + j * LANES, as_floats(counted - ((int32_t)p->weight_zero + 128)));
    }
    /* Both parts are exact as floats, so that adding the large one last is the only rounding. */
    vi32 bias = load_biases(call, output + j * LANES, n - j * LANES);
    small[j] = as_floats(bias & 255), large[j] = as_floats(bias & ~255);
    scales[j] = load_first(call->tensors[LAYER_SCALES] + output + j * LANES, n - j * LANES);
  }
  widen_pixels(&w, (const uint8_t *)call->tensors[LAYER_IMAGES], spot, in_rows, in_columns, pitch, output,
               pixels, vectors);
  isize offsets[256];
  for (isize i = 0, tap = 0; i < w.y.taps; i++) {
    for (isize j = 0; j < w.x.taps; j++) offsets[tap++] = i * w.y.dilation * pitch + j * w.x.dilation * width;
  }
  const struct requantizer r = requantizer_for(w.output);
  for (isize y = 0; y < rows; y++) {
    uint8_t *out = (uint8_t *)call->tensors[OUT] + output +
                   ((spot.image * w.y.positions + spot.y + y) * w.x.positions + spot.x) * w.outputs;
    for (isize x = 0; x < columns; x += together) {
      const float *corner = pixels + y * w.y.stride * pitch + x * step;
      vf32 sums[DEPTHWISE_SUMS];
      UNROLL for (int k = 0; k < DEPTHWISE_SUMS; k++) sums[k] = small[k % vectors];
      isize tap = 0;
      do {
        const float *under = corner + offsets[tap];
        UNROLL for (int k = 0; k < DEPTHWISE_SUMS; k++) {
          const int lane = k % vectors * LANES;
          sums[k] += load(under + k / vectors * step + lane) * load(weights + tap * width + lane);
        }
      } while (++tap < taps);
      UNROLL for (int k = 0; k < DEPTHWISE_SUMS; k += 2) {
        const isize at = x + k / vectors;
        if (at >= columns) break;
        pair_bytes levels = to_levels((sums[k] + large[0]) * scales[0],
                                      (sums[k + 1] + large[vectors - 1]) * scales[vectors - 1], &r);
        store_levels(out + at * w.outputs, levels, 0, width, n);
        if (vectors == 1 && at + 1 < columns)
          store_levels(out + (at + 1) * w.outputs, levels, LANES, LANES, n);
      }
    }
  }
}

static void integer_depthwise_kernel(const struct call *call) {
  const struct integer_layer *p = call->parameters;
  const struct integer_window *w = &p->window;
  const isize bands = divide_up(w->y.positions, p->block_rows),
              strips = divide_up(w->x.positions, p->block_columns);
  const isize slices = divide_up(w->outputs, 2 * LANES);
  struct range own = share(call, w->images * bands * strips * slices, 1);
  for (isize index = own.first; index < own.end; index++) {
    isize block = index / slices, output = index % slices * 2 * LANES;
    struct spot spot = {block / strips / bands, block / strips % bands * p->block_rows,
                        block % strips * p->block_columns};
    if (w->outputs - output > LANES) {
      integer_depthwise_block(call, p, spot, output, 2);
    } else {
      integer_depthwise_block(call, p, spot, output, 1);
    }
  }
}
