/* The transforms of Winograd's F(m x m, r x r), for every m + r = 7.
 *
 * A tile of m x m outputs and a filter of r x r taps are polynomials in two variables, and the 6 x 6 pixels
 * between them are coefficients of their product. All three meet at 36 points, the planes. */
#pragma once
#include "loop.h"

enum { POINTS = 6, PLANES = POINTS * POINTS };

/* The points are 0, +-NEAR, +-FAR and infinity, which round half as badly as 1 and 2 (Alam et al., 2022). */
#define FAR 1.5
#define NEAR (1 / FAR)
#define POWER(x, n) (float)((n) == 2 ? (x) * (x) : (n) == 3 ? (x) * (x) * (x) : (x) * (x) * (x) * (x))

/* Without this, the compiler works out all the addresses of an unrolled loop ahead, and keeps them on the
 * stack. */
#define ADVANCE(pointer, step) __asm__("" : "=r"(pointer) : "0"((pointer) + (step)))

/* The pixels of a tile. Those of its columns that are outside the image repeat one inside, and are masked. */
struct tile_pixels {
  isize first_row, end_row, row_step; /* Those in the image. */
  isize columns[POINTS];
  vi32 masks[POINTS];
};

INLINE void evaluate_pair(vf32 *out, const vf32 *c, const int size, const double x) {
  vf32 even = c[0], odd = c[1];
  if (size > 2) even += c[2] * POWER(x, 2);
  if (size > 3) odd += c[3] * POWER(x, 2);
  if (size > 4) even += c[4] * POWER(x, 4);
  out[0] = even + odd * (float)x;
  out[1] = even - odd * (float)x;
}

INLINE void weigh_pair(vf32 *out, const vf32 *d, const double x, const double other) {
  const double scale = 1 / (2 * x * x * (x * x - other * other));
  vf32 even = (d[4] - d[2] * POWER(other, 2)) * (float)scale, odd = d[3] - d[1] * POWER(other, 2);
  out[0] = even + odd * (float)(scale * x);
  out[1] = even - odd * (float)(scale * x);
}

/* Evaluates fewer than six coefficients at the points. Six pixels are weighed by Lagrange's polynomials
 * instead. */
INLINE void to_points(vf32 out[POINTS], const vf32 *in, const int size) {
  if (size == POINTS) {
    const float squares = (float)(NEAR * NEAR + FAR * FAR);
    out[0] = in[0] + in[4] - in[2] * squares;
    weigh_pair(out + 1, in, NEAR, FAR);
    weigh_pair(out + 3, in, FAR, NEAR);
    out[5] = in[1] + in[5] - in[3] * squares;
  } else {
    out[0] = in[0];
    evaluate_pair(out + 1, in, size, NEAR);
    evaluate_pair(out + 3, in, size, FAR);
    out[5] = in[size - 1];
  }
}

/* The transpose of evaluating. */
INLINE void from_points(vf32 *out, const vf32 in[POINTS], const int size) {
  vf32 near_sum = in[1] + in[2], near_gap = in[1] - in[2], far_sum = in[3] + in[4], far_gap = in[3] - in[4];
  UNROLL for (int i = 0; i < size; i++) {
    vf32 near = i % 2 ? near_gap : near_sum, far = i % 2 ? far_gap : far_sum;
    float near_power = i == 1 ? (float)NEAR : POWER(NEAR, i), far_power = i == 1 ? (float)FAR : POWER(FAR, i);
    if (i == 0) {
      out[i] = in[0] + near + far;
    } else {
      out[i] = (i == size - 1 ? in[5] + near * near_power : near * near_power) + far * far_power;
    }
  }
}

/* Transforms a vector of each of `size` x `size` pixels into one in each plane. `row` is the first in the
 * image. */
INLINE void to_planes(float *to, isize plane, const f32 *row, const struct tile_pixels *tile,
                      const int size) {
  vf32 half[POINTS][POINTS];
  UNROLL for (int i = 0; i < size; i++) {
    if (__builtin_expect(i < tile->first_row || i >= tile->end_row, 0)) {
      UNROLL for (int j = 0; j < POINTS; j++) half[i][j] = splat(0);
      continue;
    }
    if (i > tile->first_row) ADVANCE(row, tile->row_step);
    vf32 pixels[POINTS];
    UNROLL for (int j = 0; j < size; j++) pixels[j] = only(tile->masks[j], load(row + tile->columns[j]));
    to_points(half[i], pixels, size);
  }
  /* An image's tile is too large for the registers, and then the compiler spills it worse than it lies. */
  if (size % 2 == 0) __asm__("" : "+m"(half));
  UNROLL for (int j = 0; j < POINTS; j++) {
    vf32 column[POINTS], points[POINTS];
    UNROLL for (int i = 0; i < size; i++) column[i] = half[i][j];
    to_points(points, column, size);
    UNROLL for (int i = 0; i < POINTS; i++) {
      store(to, points[i]);
      ADVANCE(to, plane);
    }
  }
}

/* Transforms a vector in each plane into `size` x `size` results. */
INLINE void from_planes(vf32 *results, const f32 *from, isize plane, const int size) {
  vf32 half[POINTS][POINTS];
  UNROLL for (int j = 0; j < POINTS; j++) {
    vf32 points[POINTS];
    UNROLL for (int i = 0; i < POINTS; i++) {
      points[i] = load(from);
      ADVANCE(from, plane);
    }
    from_points(half[j], points, size);
  }
  UNROLL for (int i = 0; i < size; i++) {
    vf32 points[POINTS];
    UNROLL for (int j = 0; j < POINTS; j++) points[j] = half[j][i];
    from_points(results + i * size, points, size);
  }
}

/* The size below which a result of these planes may be only the rounding errors of terms that cancel. */
INLINE vf32 rounding_noise(const f32 *from, isize plane) {
  vf32 sums[POINTS] = {0};
  UNROLL for (int j = 0; j < POINTS; j++) UNROLL for (int i = 0; i < POINTS; i++) {
    sums[i] += load(from) * load(from);
    ADVANCE(from, plane);
  }
  vf32 total = (sums[0] + sums[1]) + (sums[2] + sums[3]) + (sums[4] + sums[5]);
  return VECTOR_SQRT(only(total < INFINITY, total)) * 0x1p-20f;
}

#undef FAR
#undef NEAR
#undef POWER
