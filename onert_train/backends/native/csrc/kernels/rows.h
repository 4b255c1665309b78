/* Kernels on each row of a matrix. A row stays in the cache, so its passes read memory once between them. */
#pragma once
#include "reduction.h"

enum { C = OPERANDS };
/* A row's passes wait for each other's sums, so each pass takes this many rows before the next starts. */
enum { ROW_GROUP = 4 };
enum { SUMMED_ROWS = 16 }; /* In each partial sum for a scale or an offset. */

struct row_parameters {
  int64_t rows, length;
  int64_t centers;
  double epsilon;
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

INLINE float mean_of(const f32 *x, const struct row_parameters *p) {
  float sum = 0;
  if (p->centers) ROW_SUM(sum, p->length, load_first(x + i, n));
  return sum / (float)p->length;
}

INLINE float reciprocal_deviation(float squares, const struct row_parameters *p) {
  return 1 / sqrtf(squares / (float)p->length + (float)p->epsilon);
}

INLINE vf32 standardized(const f32 *x, isize n, struct moments m) {
  return (load_first(x, n) - m.mean) * m.reciprocal_deviation;
}

/* (out, x, [scale, [offset]]) */
static void normalize_kernel(const struct call *call) {
  const struct row_parameters *p = call->parameters;
  const f32 *scale = call->tensors[B], *offset = call->tensors[C];
  const isize length = p->length;
  struct range own = share(call, p->rows, 1);
  for (isize first = own.first; first < own.end; first += ROW_GROUP) {
    const isize rows = lesser(ROW_GROUP, own.end - first);
    const f32 *group = call->tensors[A] + first * length;
    struct moments moments[ROW_GROUP];
    for (isize row = 0; row < rows; row++) moments[row].mean = mean_of(group + row * length, p);
    /* A pass of its own, since the mean square less the squared mean cancels. */
    for (isize row = 0; row < rows; row++) {
      const f32 *x = group + row * length;
      float squares, mean = moments[row].mean;
      ROW_SUM(squares, length, (load_first(x + i, n) - mean) * (load_first(x + i, n) - mean));
      moments[row].reciprocal_deviation = reciprocal_deviation(squares, p);
    }
    for (isize row = 0; row < rows; row++) {
      float *out = call->tensors[OUT] + (first + row) * length;
      const struct moments m = moments[row];
      FOR_VECTORS(i, n, 0, length, {
        vf32 y = standardized(group + row * length + i, n, m);
        if (scale) y = y * load_first(scale + i, n) + (offset ? load_first(offset + i, n) : splat(-0.f));
        store_first(out + i, y, n);
      });
    }
  }
}

INLINE vf32 scaled_by(const f32 *x, const f32 *scale, isize i, isize n) {
  return scale ? load_first(x + i, n) * load_first(scale + i, n) : load_first(x + i, n);
}

/* What the gradient of a row has in common with the normalised row and with a row of ones, as means. */
struct projections {
  float along_y, along_ones;
};

/* Completes the moments too. */
INLINE struct projections project_row(const f32 *dy, const f32 *x, const f32 *scale, struct moments *m,
                                      const struct row_parameters *p) {
  double all_squares = 0, all_products = 0, all_slopes = 0;
  for (isize first = 0; first < p->length; first += SUM_CHUNK * LANES) {
    vf32 squares = {0}, products = {0}, slopes = {0};
    FOR_VECTORS(i, n, first, lesser(first + SUM_CHUNK * LANES, p->length), {
      vf32 centred = load_first(x + i, n) - m->mean, slope = scaled_by(dy, scale, i, n);
      if (n < LANES) centred = only(first_lanes(n), centred);
      squares += centred * centred, products += centred * slope, slopes += slope;
    });
    all_squares += lane_sum(squares), all_products += lane_sum(products), all_slopes += lane_sum(slopes);
  }
  m->reciprocal_deviation = reciprocal_deviation((float)all_squares, p);
  return (struct projections){(float)all_products * m->reciprocal_deviation / (float)p->length,
                              p->centers ? (float)all_slopes / (float)p->length : 0};
}

/* (dx, [partial sums for the scale], [for the offset], dy, x, [a scale for dy, [an addend]]) */
static void normalize_gradient_kernel(const struct call *call) {
  const struct row_parameters *p = call->parameters;
  float *const *tensors = call->tensors;
  const f32 *scale = tensors[5], *addend = tensors[6];
  const isize length = p->length;
  struct range own = share(call, p->rows, tensors[1] ? SUMMED_ROWS : 1);
  for (isize first = own.first; first < own.end; first += ROW_GROUP) {
    const isize rows = lesser(ROW_GROUP, own.end - first), at = first * length;
    const f32 *dy = tensors[3] + at, *x = tensors[4] + at;
    float *dscale = tensors[1] ? tensors[1] + first / SUMMED_ROWS * length : NULL;
    float *doffset = tensors[2] ? tensors[2] + first / SUMMED_ROWS * length : NULL;
    if (dscale && first % SUMMED_ROWS == 0) memset(dscale, 0, (size_t)length * sizeof(float));
    if (doffset && first % SUMMED_ROWS == 0) memset(doffset, 0, (size_t)length * sizeof(float));
    struct moments moments[ROW_GROUP];
    struct projections projections[ROW_GROUP];
    for (isize row = 0; row < rows; row++) moments[row].mean = mean_of(x + row * length, p);
    for (isize row = 0; row < rows; row++) {
      projections[row] = project_row(dy + row * length, x + row * length, scale, &moments[row], p);
    }
    for (isize row = 0; row < rows; row++, dy += length, x += length) {
      const struct moments m = moments[row];
      const struct projections shared = projections[row];
      float *dx = tensors[OUT] + at + row * length;
      FOR_VECTORS(i, n, 0, length, {
        vf32 y = standardized(x + i, n, m), slope = load_first(dy + i, n);
        vf32 rest = scaled_by(dy, scale, i, n) - y * shared.along_y - shared.along_ones;
        rest *= m.reciprocal_deviation;
        store_first(dx + i, addend ? rest + load_first(addend + at + row * length + i, n) : rest, n);
        if (dscale) store_first(dscale + i, load_first(dscale + i, n) + slope * y, n);
        if (doffset) store_first(doffset + i, load_first(doffset + i, n) + slope, n);
      });
    }
  }
}

/* (dx, dy, y) */
static void softmax_gradient_kernel(const struct call *call) {
  const struct row_parameters *p = call->parameters;
  struct range own = share(call, p->rows, 1);
  for (isize row = own.first; row < own.end; row++) {
    float *dx = call->tensors[OUT] + row * p->length, mean, total;
    const f32 *dy = call->tensors[A] + row * p->length, *y = call->tensors[B] + row * p->length;
    ROW_SUM(mean, p->length, load_first(dy + i, n) * load_first(y + i, n));
    /* The sum is 1, unless y waited in 16 bits. Then what all of dy have in common would not cancel. */
    ROW_SUM(total, p->length, load_first(y + i, n));
    mean = total > 0 ? mean / total : mean;
    FOR_VECTORS(i, n, 0, p->length,
                store_first(dx + i, load_first(y + i, n) * (load_first(dy + i, n) - mean), n));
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
