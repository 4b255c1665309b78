/* Kernels on each row of a matrix. A row stays in the cache, so its passes read memory once between them. */
#pragma once
#include "reduction.h"

enum { C = OPERANDS };

struct row_parameters {
  int64_t rows, length;
  int64_t option; /* Normalisations: whether to centre. Softmaxes: whether to divide by the scale. */
  double epsilon;
  int64_t loop[]; /* Softmax: where each row's mask begins. */
};

/* Sets `total` to the sum of an expression in `i` and `n` over a row. */
#define ROW_SUM(total, length, expression)                                                 \
  do {                                                                                     \
    double all_ = 0;                                                                       \
    for (isize first_ = 0; first_ < (length); first_ += SUM_CHUNK * LANES) {               \
      vf32 sum_ = {0};                                                                     \
      FOR_VECTORS(i, n, first_, lesser(first_ + SUM_CHUNK * LANES, length),                \
                  sum_ += n == LANES ? (expression) : only(first_lanes(n), (expression))); \
      all_ += lane_sum(sum_);                                                              \
    }                                                                                      \
    total = (float)all_;                                                                   \
  } while (0)

struct moments {
  float mean, reciprocal_deviation;
};

/* Two passes, since the mean square less the squared mean cancels. */
INLINE struct moments moments_of(const f32 *x, const struct row_parameters *p) {
  float sum = 0, squares;
  if (p->option) ROW_SUM(sum, p->length, load_first(x + i, n));
  float mean = sum / (float)p->length;
  ROW_SUM(squares, p->length, (load_first(x + i, n) - mean) * (load_first(x + i, n) - mean));
  return (struct moments){mean, 1 / sqrtf(squares / (float)p->length + (float)p->epsilon)};
}

INLINE vf32 standardized(const f32 *x, isize n, struct moments m) {
  return (load_first(x, n) - m.mean) * m.reciprocal_deviation;
}

/* (out, x, [scale, [offset]]) */
INLINE void scale_rows(const struct call *call, const bool normalizes) {
  const struct row_parameters *p = call->parameters;
  const f32 *scale = call->tensors[B], *offset = call->tensors[C];
  struct range own = share(call, p->rows, 1);
  for (isize row = own.first; row < own.end; row++) {
    float *out = call->tensors[OUT] + row * p->length;
    const f32 *x = call->tensors[A] + row * p->length;
    struct moments m = normalizes ? moments_of(x, p) : (struct moments){0, 1};
    FOR_VECTORS(i, n, 0, p->length, {
      vf32 y = standardized(x + i, n, m);
      if (scale) y = y * load_first(scale + i, n) + (offset ? load_first(offset + i, n) : splat(-0.f));
      store_first(out + i, y, n);
    });
  }
}

static void normalize_kernel(const struct call *call) { scale_rows(call, true); }
static void affine_kernel(const struct call *call) { scale_rows(call, false); }

INLINE vf32 scaled_by(const f32 *x, const f32 *scale, isize i, isize n) {
  return scale ? load_first(x + i, n) * load_first(scale + i, n) : load_first(x + i, n);
}

/* (dx, dy, x, [a scale for dy, [an addend]]) */
static void normalize_gradient_kernel(const struct call *call) {
  const struct row_parameters *p = call->parameters;
  const f32 *scale = call->tensors[C], *addend = call->tensors[C + 1];
  struct range own = share(call, p->rows, 1);
  for (isize row = own.first; row < own.end; row++) {
    float *dx = call->tensors[OUT] + row * p->length, along_y, along_ones = 0;
    const f32 *dy = call->tensors[A] + row * p->length, *x = call->tensors[B] + row * p->length;
    struct moments m = moments_of(x, p);
    ROW_SUM(along_y, p->length, scaled_by(dy, scale, i, n) * standardized(x + i, n, m));
    if (p->option) ROW_SUM(along_ones, p->length, scaled_by(dy, scale, i, n));
    along_y /= (float)p->length, along_ones /= (float)p->length;
    FOR_VECTORS(i, n, 0, p->length, {
      vf32 rest = scaled_by(dy, scale, i, n) - standardized(x + i, n, m) * along_y - along_ones;
      rest *= m.reciprocal_deviation;
      store_first(dx + i, addend ? rest + load_first(addend + row * p->length + i, n) : rest, n);
    });
  }
}

INLINE float factor_of(const struct call *call) {
  const struct row_parameters *p = call->parameters;
  return !call->tensors[C] ? 1 : p->option ? 1 / *call->tensors[C] : *call->tensors[C];
}

/* (out, x, [mask], [scale]) */
static void masked_softmax_kernel(const struct call *call) {
  const struct row_parameters *p = call->parameters;
  float factor = factor_of(call);
  struct range own = share(call, p->rows, 1);
  for (isize row = own.first; row < own.end; row++) {
    float *out = call->tensors[OUT] + row * p->length;
    const f32 *x = call->tensors[A] + row * p->length, *mask = call->tensors[B];
    if (mask) mask += offset_at((const void *)p->loop, row, B);
    FOR_VECTORS(i, n, 0, p->length, {
      store_first(out + i, load_first(x + i, n) * factor + (mask ? load_first(mask + i, n) : splat(0)), n);
    });
    softmax(out, out, p->length, LANES, LANES, false, true);
  }
}

/* (dx, dy, y, [scale]) */
static void softmax_gradient_kernel(const struct call *call) {
  const struct row_parameters *p = call->parameters;
  float factor = factor_of(call);
  struct range own = share(call, p->rows, 1);
  for (isize row = own.first; row < own.end; row++) {
    float *dx = call->tensors[OUT] + row * p->length, mean, total;
    const f32 *dy = call->tensors[A] + row * p->length, *y = call->tensors[B] + row * p->length;
    ROW_SUM(mean, p->length, load_first(dy + i, n) * load_first(y + i, n));
    /* The sum is 1, unless y waited in 16 bits. Then what all of dy have in common would not cancel. */
    ROW_SUM(total, p->length, load_first(y + i, n));
    mean = total > 0 ? mean / total : mean;
    FOR_VECTORS(i, n, 0, p->length,
                store_first(dx + i, load_first(y + i, n) * (load_first(dy + i, n) - mean) * factor, n));
  }
}

typedef uint32_t vu32 __attribute__((vector_size(sizeof(vf32))));

/* MurmurHash3's finalizer. */
INLINE vu32 mix(vu32 h) {
  h = (h ^ h >> 16) * 0x85EBCA6Bu;
  h = (h ^ h >> 13) * 0xC2B2AE35u;
  return h ^ h >> 16;
}

static void dropout_mask_kernel(const struct call *call) {
  const struct {
    int64_t rows, length, salt, threshold;
    double kept;
  } *p = call->parameters;
  vu32 lanes = {0};
  UNROLL for (int i = 0; i < LANES; i++) lanes[i] = (uint32_t)i;
  struct range own = share(call, p->length, CACHE_LINE);
  for (isize row = 0; row < p->rows; row++) {
    uint32_t key;
    memcpy(&key, call->tensors[A] + row, sizeof key);
    vu32 stream = mix((vu32){0} + key + (uint32_t)p->salt);
    float *out = call->tensors[OUT] + row * p->length;
    FOR_VECTORS(i, n, own.first, own.end, {
      vi32 draws = (vi32)(mix(stream ^ (lanes + (uint32_t)i)) >> 8);
      store_first(out + i, only(draws >= (int32_t)p->threshold, splat((float)p->kept)), n);
    });
  }
}
