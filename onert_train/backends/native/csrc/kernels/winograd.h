/* The three passes of a convolution by Winograd's method. Each thread takes a band of tiles at a time through
 * the transforms and the products, in planes of its own:
 *
 *   deep [tile, depth]     the first image, in blocks of the depth
 *   panel [tile, column]   the second image, a span of panels of columns at a time
 *   taps [depth, column]   the filter, a block of a panel at a time, or all of it if it is kept between bands
 *
 * A convolution is panel = deep taps, and the gradient of its filter is taps = transposed(deep) panel. */
#pragma once
#include "post_ops.h"
#include "winograd_products.h"
#include "winograd_tiles.h"

enum { ROWS_AHEAD = 4, PANELS_AHEAD = 2 }; /* Of the filter, when it is fetched. */

struct tiled_image {
  int64_t height, width, image_step, row_step, pixel_step;
  int64_t top, left; /* Where its first tile starts. */
};

struct winograd_parameters {
  struct post_op_parameters post_ops;
  struct tiled_image first, second;
  int64_t size, down, across, tiles; /* The filter's side; the tiles in an image, and in all. */
  int64_t depth, columns;
  int64_t depth_step, tap_step, panel_step;                                /* In the filter. */
  int64_t band, block_depth, width, span, keeps, tile_parts, column_parts; /* As in winograd.py. */
  int64_t deep_plane, panel_plane, taps_plane, part_size;                  /* In floats. */
};

/* One part's view of the pass, at a band and a panel. */
struct winograd {
  const struct winograd_parameters *p;
  float *deep, *panel, *taps;
  struct range own_tiles, own_columns;
  isize tile, tiles, column, columns;
  struct lookahead ahead[4];
};

struct tile_cursor {
  isize image, y, x;
};

INLINE struct tile_cursor first_tile(const struct winograd *s) {
  isize row = s->tile / s->p->across;
  return (struct tile_cursor){row / s->p->down, row % s->p->down, s->tile % s->p->across};
}

/* Where a tile starts, which may be outside the image. */
struct corner {
  isize image_at, y, x;
};

INLINE struct corner next_tile(const struct winograd_parameters *p, const struct tiled_image *image,
                               struct tile_cursor *cursor) {
  isize side = POINTS + 1 - p->size;
  struct corner corner = {cursor->image * image->image_step, image->top + cursor->y * side,
                          image->left + cursor->x * side};
  if (++cursor->x == p->across) {
    cursor->x = 0;
    if (++cursor->y == p->down) cursor->y = 0, cursor->image++;
  }
  return corner;
}

/* Copies the last, partial vector of each pixel, which spares a second form of each transform. */
NOINLINE void gather_tile(float *to, const f32 *row, isize row_step, isize rows, const isize *columns,
                          isize size, isize n) {
  for (isize i = 0; i < rows; i++) {
    for (isize j = 0; j < size; j++)
      store(to + (i * POINTS + j) * LANES, load_first(row + i * row_step + columns[j], n));
  }
}

INLINE void channels_to_planes(float *to, isize plane, const f32 *row, struct tile_pixels tile,
                               isize channels, const int size) {
  _Alignas(64) float gathered[PLANES * LANES];
  for (isize c = 0; c < channels; c += LANES, row += LANES) {
    if (__builtin_expect(channels - c < LANES, 0)) {
      isize columns[POINTS];
      UNROLL for (int j = 0; j < size; j++) columns[j] = tile.columns[j], tile.columns[j] = j * LANES;
      gather_tile(gathered, row, tile.row_step, lesser(tile.end_row, size) - tile.first_row, columns, size,
                  channels - c);
      row = gathered, tile.row_step = POINTS * LANES;
    }
    to_planes(to + c, plane, row, &tile, size);
  }
}

INLINE void tiles_to_planes(const struct winograd *s, float *to, isize plane, isize pitch, const f32 *image,
                            const struct tiled_image *layout, isize channels, const int size) {
  struct tile_cursor cursor = first_tile(s);
  for (isize i = 0; i < s->tiles; i++) {
    const struct corner corner = next_tile(s->p, layout, &cursor);
    struct tile_pixels tile;
    tile.first_row = greater(-corner.y, 0), tile.end_row = layout->height - corner.y,
    tile.row_step = layout->row_step;
    UNROLL for (int j = 0; j < size; j++) {
      bool inside = (size_t)(corner.x + j) < (size_t)layout->width;
      tile.columns[j] = inside ? (corner.x + j) * layout->pixel_step : 0;
      tile.masks[j] = (vi32){0} - (int)inside;
    }
    const f32 *row =
        image + corner.image_at + lesser(greater(corner.y, 0), layout->height - 1) * layout->row_step;
    channels_to_planes(to + i * pitch, plane, row, tile, channels, size);
  }
}

NOINLINE void transform_band(const struct winograd *s, float *to, isize plane, isize pitch, const f32 *image,
                             const struct tiled_image *layout, isize channels, isize size) {
  switch (size) {
    case 2: tiles_to_planes(s, to, plane, pitch, image, layout, channels, 2); break;
    case 4: tiles_to_planes(s, to, plane, pitch, image, layout, channels, 4); break;
    default: tiles_to_planes(s, to, plane, pitch, image, layout, channels, POINTS);
  }
}

INLINE float *deep_block(const struct winograd *s, isize k) {
  return s->deep + k / s->p->block_depth * PLANES * s->p->deep_plane;
}

INLINE float *panel_of(const struct winograd *s) {
  return s->panel +
         (s->column - s->own_columns.first) / s->p->width % s->p->span * PLANES * s->p->panel_plane;
}

INLINE float *taps_block(const struct winograd *s, isize k) {
  const struct winograd_parameters *p = s->p;
  isize panel = (s->column - s->own_columns.first) / p->width;
  isize block = panel * divide_up(p->depth, p->block_depth) + k / p->block_depth;
  return s->taps + (p->keeps ? block * PLANES * p->taps_plane : 0);
}

static void transform_deep(const struct winograd *s, const f32 *image, isize size) {
  const struct winograd_parameters *p = s->p;
  for (isize k = 0; k < p->depth; k += p->block_depth) {
    transform_band(s, deep_block(s, k), p->deep_plane, p->block_depth, image + k, &p->first,
                   lesser(p->block_depth, p->depth - k), size);
  }
}

/* A large filter comes from memory, in pieces too small for the hardware to foresee. */
INLINE void prefetch_taps(const struct winograd *s, const f32 *w, const int size) {
  for (isize c = 0; c < s->columns; c += CACHE_LINE) {
    uintptr_t tap =
        (uintptr_t)w +
        (uintptr_t)((s->p->span > 1 ? PANELS_AHEAD * s->p->width : ROWS_AHEAD * s->p->depth_step) + c) *
            sizeof *w;
    UNROLL for (int i = 0; i < size * size; i++) {
      __builtin_prefetch((void *)tap);
      ADVANCE(tap, (uintptr_t)s->p->tap_step * sizeof *w);
    }
  }
}

INLINE void filter_to_planes(const struct winograd *s, const f32 *w, isize k, isize depth, const int size) {
  const struct winograd_parameters *p = s->p;
  struct tile_pixels tile = {.end_row = size, .row_step = size * p->tap_step};
  UNROLL for (int j = 0; j < size; j++) tile.columns[j] = j * p->tap_step, tile.masks[j] = ~(vi32){0};
  float *to = taps_block(s, k);
  w += s->column / p->width * p->panel_step + k * p->depth_step;
  for (isize i = 0; i < depth; i++) {
    prefetch_taps(s, w + i * p->depth_step, size);
    channels_to_planes(to + i * p->width, p->taps_plane, w + i * p->depth_step, tile, s->columns, size);
  }
}

NOINLINE void transform_filter(const struct winograd *s, const f32 *w, isize k, isize depth) {
  if (s->p->size == 3) {
    filter_to_planes(s, w, k, depth, 3);
  } else {
    filter_to_planes(s, w, k, depth, 5);
  }
}

/* Zeroes the pixels whose channels are all within rounding of zero, as where a window holds only zeros: a
 * ReLU would pass a gradient there. Returns whether there were any. */
INLINE bool silence(vf32 *pixels, vf32 noise, const int count) {
  vi32 bits = {0};
  UNROLL for (int i = 0; i < count; i++) bits |= (magnitude(pixels[i]) <= noise) & 1 << i;
  int quiet = -1;
  UNROLL for (int lane = 0; lane < LANES; lane++) quiet &= bits[lane];
  for (int i = 0; quiet >> i; i++) {
    if (quiet >> i & 1) pixels[i] = splat(0);
  }
  return quiet;
}

INLINE void planes_to_image(const struct winograd *s, const struct post_ops *given, const int side) {
  const struct winograd_parameters *p = s->p;
  const struct post_ops f = *given;
  const isize row_step = p->second.row_step, pixel_step = p->second.pixel_step;
  struct tile_cursor cursor = first_tile(s);
  for (isize t = 0; t < s->tiles; t++) {
    const struct corner corner = next_tile(p, &p->second, &cursor);
    const isize rows = lesser(side, p->second.height - corner.y),
                columns = lesser(side, p->second.width - corner.x);
    bool may_be_quiet = true;
    for (isize c = 0; c < s->columns; c += LANES) {
      const f32 *from = panel_of(s) + t * p->width + c;
      vf32 pixels[4 * 4];
      from_planes(pixels, from, p->panel_plane, side);
      if (may_be_quiet) may_be_quiet = silence(pixels, rounding_noise(from, p->panel_plane), side * side);
      isize channel = s->column + c, n = s->columns - c;
      isize at = corner.image_at + corner.y * row_step + corner.x * pixel_step + channel;
      if (columns == side && n >= LANES) {
        UNROLL for (int i = 0; i < side; i++, at += row_step) {
          if (i < rows) store_pixels_with_post_ops(&f, pixels + i * side, at, pixel_step, channel, side);
        }
        continue;
      }
      for (isize i = 0; i < rows; i++, at += row_step) {
        for (isize j = 0; j < columns; j++) {
          store_with_post_ops(&f, pixels[i * side + j], at + j * pixel_step, channel, n);
        }
      }
    }
  }
}

NOINLINE void write_band(const struct winograd *s, const struct post_ops *f) {
  if (s->p->size == 3) {
    planes_to_image(s, f, 4);
  } else {
    planes_to_image(s, f, 2);
  }
}

/* A tap within rounding of zero becomes zero, since Adam would turn the noise into a whole step. */
INLINE void planes_to_filter(const struct winograd *s, float *dw, isize k, isize depth, bool adds,
                             const int size) {
  const struct winograd_parameters *p = s->p;
  const isize tap_step = p->tap_step;
  const f32 *from = taps_block(s, k);
  for (isize i = 0; i < depth; i++) {
    isize at = (k + i) * p->depth_step + s->column;
    prefetch_taps(s, dw + at, size);
    for (isize c = 0; c < s->columns; c += LANES) {
      vf32 taps[5 * 5], noise = rounding_noise(from + i * p->width + c, p->taps_plane);
      from_planes(taps, from + i * p->width + c, p->taps_plane, size);
      UNROLL for (int tap = 0; tap < size * size; tap++) {
        taps[tap] = only(~(magnitude(taps[tap]) < noise), taps[tap]);
      }
      float *to = dw + at + c;
      isize n = s->columns - c;
      if (n >= LANES) {
        UNROLL for (int tap = 0; tap < size * size; tap++) {
          store(to, adds ? load(to) + taps[tap] : taps[tap]);
          ADVANCE(to, tap_step);
        }
      } else {
        vf32 last[5 * 5];
        UNROLL for (int tap = 0; tap < size * size; tap++) last[tap] = taps[tap];
        for (int tap = 0; tap < size * size; tap++, to += tap_step) {
          store_first(to, adds ? load_first(to, n) + last[tap] : last[tap], n);
        }
      }
    }
  }
}

NOINLINE void write_filter(const struct winograd *s, float *dw, isize k, isize depth, bool adds) {
  if (s->p->size == 3) {
    planes_to_filter(s, dw, k, depth, adds, 3);
  } else {
    planes_to_filter(s, dw, k, depth, adds, 5);
  }
}

static struct winograd start_part(const struct call *call, isize part) {
  const struct winograd_parameters *p = call->parameters;
  struct winograd s = {.p = p, .deep = call->tensors[0] + part * p->part_size};
  s.panel = deep_block(&s, p->depth + p->block_depth - 1);
  s.taps = s.panel + p->span * PLANES * p->panel_plane;
  s.own_tiles =
      share(&(struct call){.thread = part / p->column_parts, .threads = p->tile_parts}, p->tiles, 1);
  s.own_columns = share(&(struct call){.thread = part % p->column_parts, .threads = p->column_parts},
                        p->columns, p->width);
  return s;
}

/* The scratch comes first, since it is written, and then the usual tensors. */
static struct call without_scratch(const struct call *call) {
  struct call rest = *call;
  memcpy(rest.tensors, call->tensors + 1, sizeof rest.tensors - sizeof *rest.tensors);
  return rest;
}

#define EACH_BAND(s)                                                                            \
  for (s.tile = s.own_tiles.first; (s.tiles = lesser(s.p->band, s.own_tiles.end - s.tile)) > 0; \
       s.tile += s.tiles)
/* Has the band's products, in tiles of this depth, fetch the next band of the first image and of up to three
 * like the second. Tiles overlap, so their share of an image is taken a row of them further on. */
static void plan_fetches(struct winograd *s, const f32 *const images[4], isize depth) {
  const struct winograd_parameters *p = s->p;
  isize first = s->tile + s->tiles + p->across, end = lesser(first + p->band, s->own_tiles.end);
  isize count = 0, floats = 0, per_image = p->down * p->across;
  struct runs runs[4];
  for (int i = 0; i < 4 && first < end; i++) {
    int64_t step = i ? p->second.image_step : p->first.image_step;
    if (!images[i]) continue;
    runs[count] = (struct runs){images[i] + first * step / per_image, 1,
                                (isize)((end - first) * step / per_image) + 1, 0};
    floats += runs[count++].length;
  }
  isize steps = PLANES * s->tiles / PRODUCT_ROWS * p->depth *
                divide_up(s->own_columns.end - s->own_columns.first, p->width);
  s->ahead[0].left = 0;
  for (isize i = 0; i < count; i++) {
    s->ahead[i] = fetching(runs[i], depth, divide_up(floats * (isize)sizeof(float), steps));
    if (i) s->ahead[i - 1].then = &s->ahead[i];
  }
}

#define EACH_SPAN(s)                           \
  for (isize first = s.own_columns.first, end; \
       (end = lesser(first + s.p->span * s.p->width, s.own_columns.end)) > first; first = end)
#define EACH_PANEL(s) \
  for (s.column = first; (s.columns = lesser(s.p->width, end - s.column)) > 0; s.column += s.columns)
#define EACH_BLOCK(p) for (isize k = 0, depth; (depth = lesser(p->block_depth, p->depth - k)) > 0; k += depth)

static void winograd_kernel(const struct call *call) {
  const struct winograd_parameters *p = call->parameters;
  const struct call rest = without_scratch(call);
  const struct post_ops f = post_ops_of(&rest);
  for (isize part = call->thread; part < p->tile_parts * p->column_parts; part += call->threads) {
    struct winograd s = start_part(call, part);
    EACH_BAND(s) {
      transform_deep(&s, rest.tensors[A], POINTS);
      plan_fetches(&s, (const f32 *[]){rest.tensors[A], f.out, f.mask, f.addend}, p->block_depth);
      EACH_SPAN(s) {
        EACH_BLOCK(p)
          EACH_PANEL(s) {
            if (!p->keeps || s.tile == s.own_tiles.first) transform_filter(&s, rest.tensors[B], k, depth);
            const struct products m = {panel_of(&s),      deep_block(&s, k), taps_block(&s, k),
                                       p->panel_plane,    p->deep_plane,     p->taps_plane,
                                       .rows = s.tiles,   .depth = depth,    .a_row_step = p->block_depth,
                                       .a_depth_step = 1, .pitch = p->width, .adds = k > 0,
                                       .next = s.ahead};
            multiply_planes(m, s.columns);
          }
        EACH_PANEL(s) write_band(&s, &f);
      }
    }
  }
}

/* The parts with later tiles write filters of their own behind the planes, which another command adds up. */
static void winograd_filter_gradient_kernel(const struct call *call) {
  const struct winograd_parameters *p = call->parameters;
  const struct call rest = without_scratch(call);
  const f32 *dy = rest.tensors[A], *x = rest.tensors[B];
  const isize parts = p->tile_parts * p->column_parts;
  for (isize part = call->thread; part < parts; part += call->threads) {
    struct winograd s = start_part(call, part);
    isize copy = part / p->column_parts;
    float *dw = copy ? call->tensors[0] + parts * p->part_size + (copy - 1) * p->depth * p->depth_step
                     : rest.tensors[OUT];
    bool accumulates = !copy && post_ops_of(&rest).addend;
    EACH_BAND(s) {
      bool is_later = s.tile > s.own_tiles.first, is_last = s.tile + s.tiles == s.own_tiles.end;
      transform_deep(&s, dy, POINTS + 1 - p->size);
      plan_fetches(&s, (const f32 *[]){dy, x, NULL, NULL}, s.tiles);
      EACH_SPAN(s) {
        EACH_PANEL(s) {
          transform_band(&s, panel_of(&s), p->panel_plane, p->width, x + s.column, &p->second, s.columns,
                         POINTS);
        }
        EACH_BLOCK(p)
          EACH_PANEL(s) {
            const struct products m = {taps_block(&s, k), deep_block(&s, k),
                                       panel_of(&s),      p->taps_plane,
                                       p->deep_plane,     p->panel_plane,
                                       .rows = depth,     .depth = s.tiles,
                                       .a_row_step = 1,   .a_depth_step = p->block_depth,
                                       .pitch = p->width, .adds = p->keeps && is_later,
                                       .next = s.ahead};
            multiply_planes(m, s.columns);
            if (!p->keeps || is_last) write_filter(&s, dw, k, depth, accumulates || (is_later && !p->keeps));
          }
      }
    }
  }
}

#undef EACH_BAND
#undef EACH_SPAN
#undef EACH_PANEL
#undef EACH_BLOCK
