/* The geometry that depthwise convolution and pooling share. */
#pragma once
#include "post_ops.h"

/* Along one axis, tap t of position i lies on pixel origin + i * step + t * tap_step of an image of `size`.
 */
struct sweep {
  int64_t count, size, origin, step, taps, tap_step;
  int64_t pixel_stride, position_stride, filter_stride; /* In floats. */
};

struct window_parameters {
  struct post_op_parameters post_ops;
  int64_t phases, images, channels;
  int64_t image_stride, positions_stride; /* From one image to the next. */
  int64_t first_position, first_weight;
  struct sweep y, x;
};

/* The i < count for which 0 <= origin + i * step < size. */
INLINE struct range inside(isize origin, isize step, isize count, isize size) {
  isize first = origin >= 0 ? 0 : step == 1 ? -origin : divide_up(-origin, step);
  isize room = size - origin;
  isize end = (count - 1) * step < room ? count : room <= 0 ? 0 : step == 1 ? room : divide_up(room, step);
  return (struct range){lesser(first, end), end};
}

INLINE struct range taps_inside(const struct sweep *s, isize position) {
  return inside(s->origin + position * s->step, s->tap_step, s->taps, s->size);
}

INLINE isize pixel_offset(const struct sweep *s, isize position, isize tap) {
  return (s->origin + position * s->step + tap * s->tap_step) * s->pixel_stride;
}

/* The taps of one position that are inside the image, and the offsets of the first of them. */
struct patch {
  isize rows, columns, pixel, filter, position;
};

INLINE struct patch patch_at(const struct window_parameters *p, isize image, isize y, isize x) {
  struct range ys = taps_inside(&p->y, y), xs = taps_inside(&p->x, x);
  return (struct patch){
      .rows = ys.end - ys.first,
      .columns = xs.end - xs.first,
      .pixel = image * p->image_stride + pixel_offset(&p->y, y, ys.first) + pixel_offset(&p->x, x, xs.first),
      .filter = p->first_weight + ys.first * p->y.filter_stride + xs.first * p->x.filter_stride,
      .position = p->first_position + image * p->positions_stride + y * p->y.position_stride +
                  x * p->x.position_stride,
  };
}

/* From a patch's first pixel to that of tap (i, j). */
INLINE isize tap_offset(const struct window_parameters *p, isize i, isize j) {
  return i * p->y.tap_step * p->y.pixel_stride + j * p->x.tap_step * p->x.pixel_stride;
}
