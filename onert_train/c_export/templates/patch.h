/* Writes the trained weights into the bytes of the model's file, as formats/exporting/weights.py would store them. */

/* A trained constant, or an activation's range. Element i has the scale of channel i / inner % channels. */
struct patched {
  struct scheme scheme;
  uint32_t values, count, channels, inner;
  /* A layer's kernel and bias name each other: the bias has the input's scale times the kernel's. */
  const struct patched *kernel, *bias;
  uint32_t input; /* Of a bias: the offset of its input's scale, or 0 if that stays `input_scale`. */
  float input_scale;
  double limit; /* Of a bias: its highest integer. */
};

enum content { FLOATS, INTEGERS, SCALES, ZERO_POINTS, LOWEST, HIGHEST };

/* A run of numbers in the file. The fields are in the file's order. */
struct field {
  uint32_t start, count, width;
  enum content content;
  const struct patched *tensor;
};

static float input_scale_of(const char *state, const struct patched *bias) {
  return bias->input ? float_at(state, bias->input, 0) : bias->input_scale;
}

static struct grid stored_grid(const char *state, const struct patched *t, size_t channel) {
  if (t->kernel) return (struct grid){input_scale_of(state, t) * stored_grid(state, t->kernel, channel).scale, 0};
  struct grid grid = grid_in(state, &t->scheme, channel);
  if (!t->bias) return grid;
  /* A scale must not be so small that the bias overflows. Half of the integers are left for the products. */
  float largest = 0;
  for (size_t i = channel; i < t->bias->count; i += t->channels) {
    largest = most(largest, fabsf(float_at(state, t->bias->values, i)));
  }
  float needed = largest / input_scale_of(state, t->bias) / (float)t->bias->limit;
  if (needed > 0.75f * grid.scale) grid.scale = 2 * needed;
  return grid;
}

static uint64_t bits_of(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

static uint64_t number_in(const char *state, const struct field *f, size_t i, struct grid grid) {
  const struct patched *t = f->tensor;
  switch (f->content) {
    case FLOATS: return bits_of(float_at(state, t->values, i));
    case SCALES: return bits_of(grid.scale);
    case ZERO_POINTS: return (uint64_t)(int32_t)grid.zero;
    case LOWEST: return bits_of((t->scheme.first - grid.zero) * grid.scale);
    case HIGHEST: return bits_of((t->scheme.last - grid.zero) * grid.scale);
    default: break;
  }
  if (!t->kernel) return (uint64_t)(int32_t)level_of(float_at(state, t->values, i), grid, &t->scheme);
  double level = rint((double)float_at(state, t->values, i) / (double)most(grid.scale, SMALLEST_SCALE));
  return (uint64_t)(int64_t)(level < -t->limit ? -t->limit : level < t->limit ? level : t->limit);
}

static bool is_our_model(const struct field *fields, size_t count, const unsigned char *model, size_t bytes) {
  if (bytes < FILE_BYTES) return false;
  uint32_t crc = 0, at = 0;
  for (const struct field *f = fields; f < fields + count; at = f->start + f->count * f->width, f++) {
    crc = crc_after(crc, model + at, f->start - at);
  }
  return crc_after(crc, model + at, FILE_BYTES - at) == FILE_CHECKSUM;
}

static enum result patch(const struct field *fields, size_t count, const char *state, unsigned char *page,
                         size_t offset, size_t bytes, int *changed) {
  if (!is_ready(state)) return BAD_ARENA;
  if (!page || offset >= FILE_BYTES) return BAD_ARGUMENT;
  const size_t end = bytes < FILE_BYTES - offset ? offset + bytes : FILE_BYTES;
  if (end - offset == FILE_BYTES && !is_our_model(fields, count, page, bytes)) return FOREIGN_MODEL;
  if (!has_finite_weights((const unsigned char *)state)) return NOT_FINITE;
  bool differs = false;
  for (const struct field *f = fields; f < fields + count; f++) {
    struct grid grid = {0, 0};
    size_t known = SIZE_MAX, i = offset > f->start ? (offset - f->start) / f->width : 0;
    for (; i < f->count && f->start + i * f->width < end; i++) {
      size_t channel = f->content == INTEGERS ? i / f->tensor->inner % f->tensor->channels : i;
      if (f->content != FLOATS && channel != known) grid = stored_grid(state, f->tensor, known = channel);
      uint64_t number = number_in(state, f, i, grid);
      /* A number may lie across the page's edge. */
      for (size_t at = f->start + i * f->width, left = f->width; left--; at++, number >>= 8) {
        if (at < offset || at >= end) continue;
        differs |= page[at - offset] != (unsigned char)number;
        page[at - offset] = (unsigned char)number;
      }
    }
  }
  if (changed) *changed = differs;
  return DONE;
}
