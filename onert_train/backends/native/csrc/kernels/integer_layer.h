/* What integer convolutions share, and the kernel for all of them that needs no scratch and no packed filter.
 */
#pragma once
#include "integer.h"

typedef int32_t any_word __attribute__((aligned(1), may_alias));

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

/* Four outputs at one position. They are named, since a build for size would keep an array in memory. */
struct four_sums {
  int32_t a, b, c, d;
};

/* What is taken off the bytes. Weights are counted from the lowest, after their bits are flipped. */
struct byte_zeros {
  int16_t input, weight;
  uint8_t flip;
};

#define FOUR_TIMES(STEP) STEP(a, 0) STEP(b, 1) STEP(c, 2) STEP(d, 3)
#define PRODUCT(x, w) ((int16_t)((x) - zeros.input) * (int16_t)((uint8_t)((w) ^ zeros.flip) - zeros.weight))

#if defined(__ARM_FEATURE_SIMD32) && defined(__ARM_FEATURE_UNALIGNED) && !defined(__ARM_NEON)
/* Cortex-M4's widening of two bytes of a word, onto two 16-bit numbers. No intrinsic takes the rotation. */
#define ADD_TWO_BYTES(pair, word, rotation)                                            \
  __extension__({                                                                      \
    int32_t wide;                                                                      \
    __asm__("uxtab16 %0, %1, %2, ror " #rotation : "=r"(wide) : "r"(pair), "r"(word)); \
    wide;                                                                              \
  })
#include <arm_acle.h>
#endif

/* Adds the dot products of `length` bytes with four rows of the filter. */
NOINLINE void add_four_dots(struct four_sums *sums, const uint8_t *x, const uint8_t *w, const isize *rows,
                            isize length, const struct byte_zeros *given) {
  const struct byte_zeros zeros = *given;
  struct four_sums s = *sums;
  const uint8_t *end = x + length;
#ifdef ADD_TWO_BYTES
  const uint32_t inputs = (uint16_t)-zeros.input * 0x10001u, weights = (uint16_t)-zeros.weight * 0x10001u;
  const uint32_t flips = (uint32_t)zeros.flip * 0x01010101u;
  for (; end - x >= 4; x += 4, w += 4) {
    int32_t word = *(const any_word *)x;
    int32_t even = ADD_TWO_BYTES(inputs, word, 0), odd = ADD_TWO_BYTES(inputs, word, 8);
#define STEP(sum, k)                                             \
  word = *(const any_word *)(w + rows[k]) ^ (int32_t)flips;      \
  s.sum = __smlad(even, ADD_TWO_BYTES(weights, word, 0), s.sum); \
  s.sum = __smlad(odd, ADD_TWO_BYTES(weights, word, 8), s.sum);
    FOUR_TIMES(STEP)
#undef STEP
  }
#else
  /* Whole chunks of 16-bit factors, which compilers vectorize where the CPU has the means. */
  const isize whole = length & -16;
  for (isize i = 0; i < whole; i++) {
#define STEP(sum, k) s.sum += PRODUCT(x[i], w[rows[k] + i]);
    FOUR_TIMES(STEP)
#undef STEP
  }
  x += whole, w += whole;
#endif
  for (; x < end; x++, w++) {
#define STEP(sum, k) s.sum += PRODUCT(*x, w[rows[k]]);
    FOUR_TIMES(STEP)
#undef STEP
  }
  *sums = s;
}

/* The taps of a window that lie inside the image, from `first` to `end`. */
INLINE struct range clipped_taps(const struct integer_axis *axis, isize position) {
  struct range taps = {0, (isize)axis->taps};
  while (taps.first < taps.end && !is_inside(axis, pixel_under(axis, position, taps.first))) taps.first++;
  while (taps.first < taps.end && !is_inside(axis, pixel_under(axis, position, taps.end - 1))) taps.end--;
  return taps;
}

/* A window without its padding: where it starts in the image and in a row of the filter, and its steps there.
 */
struct clipped_window {
  const uint8_t *x, *w;
  isize rows, columns, x_row, x_column, w_row, w_column;
};

/* For outputs of different groups, as a depthwise convolution's are. Each reads its own channels. */
NOINLINE void add_four_groups(struct four_sums *sums, const struct clipped_window *v, const isize *channels,
                              const isize *rows, isize inputs, const struct byte_zeros *given) {
  const struct byte_zeros zeros = *given;
  struct four_sums s = *sums;
  for (isize c = 0; c < inputs; c++) {
    for (isize i = 0; i < v->rows; i++) {
      for (isize j = 0; j < v->columns; j++) {
        const uint8_t *x = v->x + i * v->x_row + j * v->x_column + c;
        const uint8_t *w = v->w + i * v->w_row + j * v->w_column + c;
#define STEP(sum, k) s.sum += PRODUCT(x[channels[k]], w[rows[k]]);
        FOUR_TIMES(STEP)
#undef STEP
      }
    }
  }
  *sums = s;
}

/* As `to_levels`, for one number. */
INLINE uint8_t to_level(float steps, float low, float high, int32_t zero) {
  union {
    float real;
    uint32_t bits;
  } rounded = {(steps < low ? low : steps > high ? high : steps) + 0x1.8p23f};
  return (uint8_t)(rounded.bits + (uint32_t)zero);
}

/* Reads the filter as it lies, for four outputs at a time, in scalar arithmetic. */
static void integer_layer_kernel(const struct call *call) {
  const struct integer_layer *p = call->parameters;
  const struct integer_window *w = &p->window;
  const isize outputs = w->outputs, inputs = (isize)w->channels / (isize)p->groups;
  const isize in_group = outputs / (isize)p->groups, filter_stride = p->filter_stride;
  const struct byte_zeros zeros = {(int16_t)w->input_zero, (int16_t)(p->weight_zero + 128),
                                   (uint8_t)(p->flip ^ 128)};
  const int32_t zero = (int32_t)w->output.zero;
  const float low = (float)((int32_t)w->output.low - zero), high = (float)((int32_t)w->output.high - zero);
  const any_word *biases = (const any_word *)call->tensors[LAYER_BIAS];
  const f32 *scales = call->tensors[LAYER_SCALES];
  struct clipped_window v = {
      .x_row = w->y.dilation * w->x.size * w->channels,
      .x_column = w->x.dilation * w->channels,
      .w_row = w->x.taps * p->tap_stride,
      .w_column = p->tap_stride,
  };
  const bool taps_adjoin = v.x_column == inputs && v.w_column == inputs;
  struct range own = share(call, w->images * w->y.positions * w->x.positions, 1);
  for (isize index = own.first; index < own.end; index++) {
    struct spot spot = spot_at(w, index);
    struct range ys = clipped_taps(&w->y, spot.y), xs = clipped_taps(&w->x, spot.x);
    v.columns = xs.end - xs.first, v.rows = v.columns ? ys.end - ys.first : 0;
    if (v.rows) {
      isize top = pixel_under(&w->y, spot.y, ys.first), left = pixel_under(&w->x, spot.x, xs.first);
      v.x = (const uint8_t *)call->tensors[LAYER_IMAGES] + first_channel(w, spot.image, top, left);
      v.w = (const uint8_t *)call->tensors[LAYER_FILTER] + ys.first * v.w_row + xs.first * v.w_column;
    }
    uint8_t *out = (uint8_t *)call->tensors[OUT] + index * outputs;
    for (isize first = 0; first < outputs; first += 4) {
      /* The last output stands in for those that are missing. */
      const isize last = outputs - 1;
      isize at[4], channels[4], rows[4];
      struct four_sums s;
#define STEP(sum, k)                           \
  at[k] = first + k < last ? first + k : last; \
  channels[k] = at[k] / in_group * inputs, rows[k] = at[k] * filter_stride, s.sum = biases[at[k]];
      FOUR_TIMES(STEP)
#undef STEP
      if (channels[0] != channels[3]) {
        add_four_groups(&s, &v, channels, rows, inputs, &zeros);
      } else {
        const isize together = taps_adjoin ? v.columns : 1;
        for (isize i = 0; i < v.rows; i++) {
          for (isize j = 0; j < v.columns; j += together) {
            add_four_dots(&s, v.x + i * v.x_row + j * v.x_column + channels[0],
                          v.w + i * v.w_row + j * v.w_column, rows, together * inputs, &zeros);
          }
        }
      }
#define STEP(sum, k) out[at[k]] = to_level((float)s.sum * scales[at[k]], low, high, zero);
      FOUR_TIMES(STEP)
#undef STEP
    }
  }
}

#undef PRODUCT
#undef FOUR_TIMES
