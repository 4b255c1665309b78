/* Activations in uint8: how they are loaded and stored, and the layers on them that have no weights. */
#pragma once
#include "loop.h"

typedef uint8_t lane_bytes __attribute__((vector_size(LANES)));
typedef uint8_t pair_bytes __attribute__((vector_size(2 * LANES)));

/* As `Levels`. */
struct levels {
  int64_t zero, low, high;
};

/* The same as kernels use it. The float bounds are without the zero point. */
struct requantizer {
  vf32 low, high;
  int32_t zero, lowest;
};

INLINE struct requantizer requantizer_for(struct levels p) {
  return (struct requantizer){splat((float)(int)(p.low - p.zero)), splat((float)(int)(p.high - p.zero)),
                              (int32_t)p.zero, (int32_t)p.low};
}

INLINE vf32 as_floats(vi32 x) { return __builtin_convertvector(x, vf32); }

/* The first n bytes, one in each lane. Touches no memory beyond them. */
INLINE vi32 load_levels(const uint8_t *p, isize n) {
  uint8_t few[LANES];
  if (__builtin_expect(n < LANES, 0)) {
    memset(few, 0, LANES);
    p = memcpy(few, p, (size_t)n);
  }
#ifdef WIDEN_BYTES
  return (vi32)WIDEN_BYTES((const void *)p);
#else
  lane_bytes bytes;
  memcpy(&bytes, p, LANES);
  return __builtin_convertvector(bytes, vi32);
#endif
}

/* Rounds two vectors of steps with ties to even, adds the zero point and clamps. NaN becomes some level. */
INLINE pair_bytes to_levels(vf32 a, vf32 b, const struct requantizer *r) {
#ifdef ROUND_TO_BYTES
  return (pair_bytes)ROUND_TO_BYTES(at_most(a, r->high), at_most(b, r->high), r->zero, r->lowest);
#else
  /* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
  union {
    lane_bytes halves[2];
    pair_bytes both;
  } bytes = {
      {__builtin_convertvector((vi32)(at_least(at_most(a, r->high), r->low) + 0x1.8p23f), lane_bytes),
       __builtin_convertvector((vi32)(at_least(at_most(b, r->high), r->low) + 0x1.8p23f), lane_bytes)}};
  return bytes.both + (uint8_t)r->zero;
#endif
}

/* Stores up to n bytes of the `count` that start at `first`. */
INLINE void store_levels(uint8_t *p, pair_bytes levels, const int first, const int count, isize n) {
  if (__builtin_expect(n >= count, 1)) {
    memcpy(p, (uint8_t *)&levels + first, (size_t)count);
  } else if (n > 0) {
    pair_bytes copy = levels; /* So that only this branch needs them in memory. */
    memcpy(p, (uint8_t *)&copy + first, (size_t)n);
  }
}

struct quantize_parameters {
  int64_t count, offset; /* What makes the stored type unsigned: 128 for int8. */
  int64_t refuses_nan;
};

/* Tensors: out, x, and one scale and zero point. */
static void quantize_kernel(const struct call *call) {
  const struct quantize_parameters p = *(const struct quantize_parameters *)call->parameters;
  uint8_t *out = (uint8_t *)call->tensors[OUT];
  const f32 *x = call->tensors[A];
  const float scale = *call->tensors[2];
  const struct requantizer r = requantizer_for((struct levels){(int)*call->tensors[3] + p.offset, 0, 255});
  struct range own = share(call, p.count, CACHE_LINE * sizeof(float));
  vi32 is_nan = {0};
  for (isize i = own.first; i < own.end; i += 2 * LANES) {
    isize n = own.end - i;
    vf32 a = load_first(x + i, n), b = n > LANES ? load_first(x + i + LANES, n - LANES) : a;
    store_levels(out + i, to_levels(a / scale, b / scale, &r) ^ (uint8_t)p.offset, 0, 2 * LANES, n);
    is_nan |= (a != a) | (b != b);
  }
  if (p.refuses_nan && lane_sum(as_floats(is_nan)) != 0) atomic_store(call->not_finite, true);
}

struct integer_add_parameters {
  int64_t count, zeros[2], multipliers[2], shift, ties_up;
  struct levels output;
};

static void integer_add_kernel(const struct call *call) {
  const struct integer_add_parameters p = *(const struct integer_add_parameters *)call->parameters;
  uint8_t *out = (uint8_t *)call->tensors[OUT];
  const uint8_t *a = (const uint8_t *)call->tensors[A], *b = (const uint8_t *)call->tensors[B];
  const struct requantizer r = requantizer_for(p.output);
  const int32_t shift = (int32_t)p.shift, to_even = !p.ties_up, half = (1 << (shift - 1)) - to_even;
  const int32_t offset = (int32_t)(p.zeros[0] * p.multipliers[0] + p.zeros[1] * p.multipliers[1]);
  struct range own = share(call, p.count, CACHE_LINE * sizeof(float));
  for (isize i = own.first; i < own.end; i += 2 * LANES) {
    vf32 steps[2] = {{0}};
    UNROLL for (int j = 0; j < 2; j++) {
      isize at = i + j * LANES, n = own.end - at;
      if (n <= 0) break;
      vi32 sum = load_levels(a + at, n) * (int32_t)p.multipliers[0] +
                 load_levels(b + at, n) * (int32_t)p.multipliers[1] - offset;
      steps[j] = as_floats((sum + half + ((sum >> shift) & to_even)) >> shift);
    }
    store_levels(out + i, to_levels(steps[0], steps[1], &r), 0, 2 * LANES, own.end - i);
  }
}

/* Along one axis, tap t of position i lies on pixel i * stride + t * dilation - before. */
struct integer_axis {
  int64_t size, positions, taps, stride, dilation, before;
};

struct integer_window {
  int64_t images, channels, outputs;
  struct integer_axis y, x;
  int64_t input_zero;
  struct levels output;
};

INLINE isize pixel_under(const struct integer_axis *axis, isize position, isize tap) {
  return position * (isize)axis->stride + tap * (isize)axis->dilation - (isize)axis->before;
}

INLINE bool is_inside(const struct integer_axis *axis, isize pixel) {
  return (size_t)pixel < (size_t)axis->size;
}

/* An output pixel. */
struct spot {
  isize image, y, x;
};

INLINE struct spot spot_at(const struct integer_window *p, isize index) {
  isize width = p->x.positions, height = p->y.positions;
  return (struct spot){index / width / height, index / width % height, index % width};
}

INLINE isize first_channel(const struct integer_window *p, isize image, isize y, isize x) {
  return ((image * (isize)p->y.size + y) * (isize)p->x.size + x) * (isize)p->channels;
}

struct integer_pool_parameters {
  struct integer_window window;
  int64_t is_max, ties_away;
  double scale;
};

static void integer_pool_kernel(const struct call *call) {
  const struct integer_pool_parameters p = *(const struct integer_pool_parameters *)call->parameters;
  const struct integer_window *w = &p.window;
  const struct requantizer r = requantizer_for(w->output);
  const isize channels = w->channels;
  struct range own = share(call, w->images * w->y.positions * w->x.positions, 1);
  for (isize index = own.first; index < own.end; index++) {
    struct spot spot = spot_at(w, index);
    for (isize c = 0; c < channels; c += 2 * LANES) {
      vi32 totals[2] = {{0}};
      int32_t count = 0;
      for (isize i = 0; i < w->y.taps; i++) {
        for (isize j = 0, y = pixel_under(&w->y, spot.y, i); j < w->x.taps && is_inside(&w->y, y); j++) {
          isize x = pixel_under(&w->x, spot.x, j);
          if (!is_inside(&w->x, x)) continue;
          const uint8_t *pixel = (const uint8_t *)call->tensors[A] + first_channel(w, spot.image, y, x) + c;
          count++;
          UNROLL for (int k = 0; k < 2; k++) {
            if (c + k * LANES >= channels) break;
            vi32 more = load_levels(pixel + k * LANES, channels - c - k * LANES);
            totals[k] += p.is_max ? (more - totals[k]) & (more > totals[k]) : more;
          }
        }
      }
      vf32 steps[2];
      UNROLL for (int k = 0; k < 2; k++) {
        vi32 sum = totals[k] - (int32_t)w->input_zero * (p.is_max ? 1 : count);
        /* A quarter moves a tie off its place, and nothing else across one. */
        steps[k] = as_floats(sum) + as_floats((sum < 0) - (sum > 0)) * (p.ties_away ? 0.25f : 0);
        if (!p.is_max) steps[k] *= (float)p.scale / (float)count;
      }
      uint8_t *out = (uint8_t *)call->tensors[OUT] + index * channels + c;
      store_levels(out, to_levels(steps[0], steps[1], &r), 0, 2 * LANES, channels - c);
    }
  }
}
