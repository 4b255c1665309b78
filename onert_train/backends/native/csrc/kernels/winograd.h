/* The transforms of Winograd's F(2x2, 3x3). A patch of 4x4 pixels and a filter each become 16 planes, the
 * product kernel multiplies plane by plane, and the 16 results become 2x2 pixels of the output. */
#pragma once
#include "gemm.h"

struct patch_parameters {
  struct post_op_parameters post_ops;
  int64_t height, width, channels; /* Of the image that is read or written. */
  int64_t top, left;               /* Where its first patch starts. */
  int64_t down, across;            /* Patches in an image. */
  int64_t first, count;            /* The band of patches that the planes hold. */
  int64_t plane;                   /* In floats. */
};

/* The offsets of a patch's `side` x `side` pixels, and -1 for those outside the image. */
INLINE void find_pixels(const struct patch_parameters *p, isize patch, const int side, isize at[4][4]) {
  isize row = (p->first + patch) / p->across, image = row / p->down;
  isize y = p->top + row % p->down * 2, x = p->left + (p->first + patch) % p->across * 2;
  UNROLL for (int i = 0; i < side; i++) UNROLL for (int j = 0; j < side; j++) {
    bool inside = (size_t)(y + i) < (size_t)p->height && (size_t)(x + j) < (size_t)p->width;
    at[i][j] = inside ? ((image * p->height + y + i) * p->width + x + j) * p->channels : -1;
  }
}

INLINE vf32 spread_pixels(vf32 a, vf32 b, vf32 c, vf32 d, const int i) {
  return i == 0 ? a - c : i == 1 ? b + c : i == 2 ? c - b : b - d;
}

INLINE vf32 spread_taps(vf32 a, vf32 b, vf32 c, const int i) {
  return i == 0 ? a : i == 1 ? (a + c + b) * 0.5f : i == 2 ? (a + c - b) * 0.5f : c;
}

INLINE vf32 collect(const vf32 m[4], const int i) { return i == 0 ? m[0] + m[1] + m[2] : m[1] - m[2] - m[3]; }

static void winograd_input_kernel(const struct call *call) {
  const struct patch_parameters *p = call->parameters;
  const f32 *image = call->tensors[A];
  const isize plane = p->plane;
  struct range own = share(call, p->count, 4);
  for (isize patch = own.first; patch < own.end; patch++) {
    isize at[4][4];
    find_pixels(p, patch, 4, at);
    float *out = call->tensors[OUT] + patch * p->channels;
    FOR_VECTORS(c, n, 0, p->channels, {
      vf32 t[4][4];
      UNROLL for (int i = 0; i < 4; i++) {
        vf32 d[4];
        UNROLL for (int j = 0; j < 4; j++) {
          d[j] = at[i][j] < 0 ? splat(0) : load_first(image + at[i][j] + c, n);
        }
        UNROLL for (int j = 0; j < 4; j++) t[i][j] = spread_pixels(d[0], d[1], d[2], d[3], j);
      }
      UNROLL for (int j = 0; j < 4; j++) UNROLL for (int i = 0; i < 4; i++) {
        store_first(out + (4 * i + j) * plane + c, spread_pixels(t[0][j], t[1][j], t[2][j], t[3][j], i), n);
      }
    });
  }
}

static void winograd_output_kernel(const struct call *call) {
  const struct patch_parameters *p = call->parameters;
  const struct post_ops f = post_ops_of(call);
  const isize plane = p->plane;
  struct range own = share(call, p->count, 4);
  for (isize patch = own.first; patch < own.end; patch++) {
    isize at[4][4];
    find_pixels(p, patch, 2, at);
    const f32 *in = call->tensors[A] + patch * p->channels;
    FOR_VECTORS(c, n, 0, p->channels, {
      vf32 t[2][4];
      UNROLL for (int i = 0; i < 4; i++) {
        vf32 m[4];
        UNROLL for (int j = 0; j < 4; j++) m[j] = load_first(in + (4 * i + j) * plane + c, n);
        UNROLL for (int j = 0; j < 2; j++) t[j][i] = collect(m, j);
      }
      UNROLL for (int i = 0; i < 2; i++) UNROLL for (int j = 0; j < 2; j++) {
        if (at[i][j] >= 0) store_with_post_ops(&f, collect(t[j], i), at[i][j] + c, c, n);
      }
    });
  }
}

/* Nine taps of [columns, depth], at any strides, to [16, panels, depth, width]. */
static void winograd_filter_kernel(const struct call *call) {
  enum { DEPTH = 16 };
  const struct {
    int64_t columns, depth, width, column_step, depth_step, tap_step;
  } *p = call->parameters;
  isize panels = divide_up(p->columns, p->width), plane = panels * p->depth * p->width;
  isize b_depth[DEPTH], b_columns[MAX_WIDTH];
  for (isize k = 0; k < DEPTH; k++) b_depth[k] = k * p->depth_step;
  for (isize j = 0; j < p->width; j++) b_columns[j] = j * p->column_step;
  _Alignas(64) float taps[9][DEPTH * MAX_WIDTH] = {{0}};
  struct range own = share(call, panels, 1);
  for (isize panel = own.first; panel < own.end; panel++) {
    for (isize k = 0; k < p->depth; k += DEPTH) {
      isize column = panel * p->width, depth = lesser(DEPTH, p->depth - k);
      const f32 *w = call->tensors[A] + column * p->column_step + k * p->depth_step;
      for (int tap = 0; tap < 9; tap++) {
        stage(taps[tap], p->width, w + tap * p->tap_step, b_depth, depth, b_columns,
              lesser(p->width, p->columns - column));
      }
      float *out = call->tensors[OUT] + (panel * p->depth + k) * p->width;
      for (int j = 0; j < 4; j++) {
        for (isize at = 0; at < depth * p->width; at += LANES) {
          vf32 t[3];
          UNROLL for (int i = 0; i < 3; i++) {
            vf32 left = load(taps[3 * i] + at), middle = load(taps[3 * i + 1] + at);
            t[i] = spread_taps(left, middle, load(taps[3 * i + 2] + at), j);
          }
          UNROLL for (int i = 0; i < 4; i++) {
            store(out + (4 * i + j) * plane + at, spread_taps(t[0], t[1], t[2], i));
          }
        }
      }
    }
  }
}
