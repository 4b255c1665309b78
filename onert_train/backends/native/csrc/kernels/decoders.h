/* Decodes the rows of a stored weight, as ops/storage_types.py does, a unit of 32 numbers at a time. */
#pragma once
#include "quantization.h"

#define UNIT 32
typedef uint32_t unsigned_vi32 __attribute__((vector_size(sizeof(vi32))));

/* clang-format off */
enum storage { AS_F32, AS_F16, AS_BF16, AS_I8, AS_U8, AS_NF4, AS_FP4,
               AS_I4, AS_U4, AS_Q8_0, AS_Q4_0, AS_Q4_1, AS_Q5_0, AS_Q5_1,
               AS_IQ4_NL, AS_Q2_K, AS_Q3_K, AS_Q4_K, AS_Q5_K, AS_Q6_K, AS_IQ4_XS };
/* clang-format on */

struct matrix_layout {
  int64_t storage, rows, columns, row_bytes;
  /* Of an affine type. The scales and zero points have storage types too. */
  int64_t group_rows, group_columns, groups_in_row, scale_storage, zero_point_storage, zero_point;
};

struct matrix {
  struct matrix_layout layout;
  const uint8_t *data, *scales, *zero_points;
};

INLINE vf32 to_floats(vi32 v) { return __builtin_convertvector(v, vf32); }

INLINE vi32 lane_numbers(void) {
  vi32 lane = {0};
  UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
  return lane;
}

INLINE vi32 widen_bytes(const uint8_t *p) {
#ifdef WIDEN_BYTES
  return (vi32)WIDEN_BYTES((const void *)p);
#else
  uint8_t __attribute__((vector_size(LANES))) v;
  memcpy(&v, p, sizeof v);
  return __builtin_convertvector(v, vi32);
#endif
}

INLINE vi32 widen_shorts(const uint8_t *p) {
#ifdef WIDEN_SHORTS
  return (vi32)WIDEN_SHORTS((const void *)p);
#else
  uint16_t __attribute__((vector_size(2 * LANES))) v;
  memcpy(&v, p, sizeof v);
  return __builtin_convertvector(v, vi32);
#endif
}

INLINE vf32 load_halves(const uint8_t *p) {
#ifdef LOAD_HALVES
  return LOAD_HALVES((const void *)p);
#else
  return widen_half(widen_shorts(p));
#endif
}

INLINE vf32 splat_half(const uint8_t *p) {
  int16_t bits;
  memcpy(&bits, p, sizeof bits);
#ifdef SPLAT_HALF
  return SPLAT_HALF(bits);
#else
  return widen_half(bits + (vi32){0});
#endif
}

INLINE vi32 signed_bytes(vi32 v) { return (v ^ 128) - 128; }

INLINE vf32 nonlinear_levels(vi32 index) {
  static const int8_t levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
#ifdef LOOK_UP /* Only the low byte of each lane counts. */
  return to_floats(signed_bytes((vi32)LOOK_UP((const void *)levels, index) & 255));
#else
  UNROLL for (int i = 0; i < LANES; i++) index[i] = levels[index[i]];
  return to_floats(index);
#endif
}

/* These give numbers i to i + LANES of a unit. Here, 16 bytes hold the first half in their low nibbles. */
INLINE vi32 split_nibbles(const uint8_t *p, const int i) {
  return i < 16 ? widen_bytes(p + i) & 15 : widen_bytes(p + i - 16) >> 4;
}

INLINE vi32 consecutive_nibbles(const uint8_t *p, const int i) {
  vi32 words = word_at(p + i / 8 * 4) + (vi32){0};
  if (LANES > 8) words ^= (lane_numbers() >= 8) & (words ^ word_at(p + i / 8 * 4 + 4));
  return (words >> ((lane_numbers() + i) % 8 * 4)) & 15;
}

/* Of NF4 and FP4, whose bytes start with the high nibble. */
INLINE vf32 float_levels(const bool is_normal, const uint8_t *p, const int i) {
  static const float normal[16] = {-1.f, -.6961928f, -.52507305f, -.39491749f, -.28444138f, -.18477343f, -.09105004f, 0.f,
                                   .0795803f, .1609302f, .2461123f, .33791524f, .44070983f, .562617f, .72295684f, 1.f};
  static const float floats[16] = {0.f, 1.f / 192, 2.f / 3, 1.f, 1.f / 3, .5f, 1.f / 6, .25f,
                                   0.f, -1.f / 192, -2.f / 3, -1.f, -1.f / 3, -.5f, -1.f / 6, -.25f};
  vf32 v = {0};
  UNROLL for (int lane = 0; lane < LANES; lane++) {
    v[lane] = (is_normal ? normal : floats)[p[(i + lane) / 2] >> (lane % 2 ? 0 : 4) & 15];
  }
  return v;
}

/* True for the numbers whose bit in a word is zero. */
INLINE vi32 is_clear(const uint8_t *p, const int i) {
  vi32 bit = {0};
  UNROLL for (int lane = 0; lane < LANES; lane++) bit[lane] = (int32_t)(1u << (i + lane));
  return (word_at(p) & bit) == 0;
}

INLINE vi32 bit_field(const uint8_t *p, int shift, const int bits) {
  return (widen_bytes(p) >> shift) & ((1 << bits) - 1);
}

/* One of the eight scales of Q4_K and Q5_K or, four bytes on and in the high nibbles, one of their minima. */
INLINE float six_bits(const uint8_t *block, int unit, const int is_minimum) {
  int own = block[4 + 4 * is_minimum + unit % 4];
  return (float)(unit < 4 ? own & 63 : (block[8 + unit] >> 4 * is_minimum & 15) | (own >> 6) << 4);
}

INLINE float q3_k_scale(const uint8_t *block, int group) {
  int low = block[96 + group % 8] >> group / 8 * 4 & 15, high = block[104 + group % 4] >> group / 4 * 2 & 3;
  return (float)(low + 16 * high - 32);
}

#define DECODED(value) UNROLL for (int i = 0; i < UNIT; i += LANES) v[i / LANES] = (value)

/* Decodes the unit at `p` or, for a type with blocks of 256, unit `u` of the block there. */
INLINE void decode_unit(const enum storage storage, float *to, const uint8_t *p, int u) {
  vf32 v[UNIT / LANES]; /* Stored last, since a store might change the bytes for all the compiler knows. */
  switch (storage) {
    case AS_F32: DECODED(load((const f32 *)p + i)); break;
    case AS_F16: DECODED(load_halves(p + 2 * i)); break;
    case AS_BF16: DECODED((vf32)((unsigned_vi32)widen_shorts(p + 2 * i) << 16)); break;
    case AS_I8: DECODED(to_floats(signed_bytes(widen_bytes(p + i)))); break;
    case AS_U8: DECODED(to_floats(widen_bytes(p + i))); break;
    case AS_NF4:
    case AS_FP4: DECODED(float_levels(storage == AS_NF4, p, i)); break;
    case AS_I4: DECODED(to_floats((consecutive_nibbles(p, i) ^ 8) - 8)); break;
    case AS_U4: DECODED(to_floats(consecutive_nibbles(p, i))); break;
    case AS_Q8_0: DECODED(splat_half(p) * to_floats(signed_bytes(widen_bytes(p + 2 + i)))); break;
    case AS_Q4_0: DECODED(splat_half(p) * to_floats(split_nibbles(p + 2, i) - 8)); break;
    case AS_Q4_1: DECODED(splat_half(p) * to_floats(split_nibbles(p + 4, i)) + splat_half(p + 2)); break;
    case AS_Q5_0:
      DECODED(splat_half(p) * to_floats(split_nibbles(p + 6, i) | (is_clear(p + 2, i) & -16)));
      break;
    case AS_Q5_1:
      DECODED(splat_half(p) * to_floats(split_nibbles(p + 8, i) | (~is_clear(p + 4, i) & 16)) +
              splat_half(p + 2));
      break;
    case AS_IQ4_NL: DECODED(splat_half(p) * nonlinear_levels(split_nibbles(p + 2, i))); break;
    case AS_Q2_K:
      DECODED(splat_half(p + 80) * (float)(p[2 * u + i / 16] & 15) *
                  to_floats(bit_field(p + 16 + u / 4 * 32 + i, u % 4 * 2, 2)) -
              splat_half(p + 82) * (float)(p[2 * u + i / 16] >> 4));
      break;
    case AS_Q3_K:
      DECODED(splat_half(p + 108) * q3_k_scale(p, 2 * u + i / 16) *
              to_floats(bit_field(p + 32 + u / 4 * 32 + i, u % 4 * 2, 2) + 4 * bit_field(p + i, u, 1) - 4));
      break;
    case AS_Q4_K:
    case AS_Q5_K: {
      vf32 scale = splat_half(p) * six_bits(p, u, 0), minimum = splat_half(p + 2) * six_bits(p, u, 1);
      const uint8_t *low = p + (storage == AS_Q5_K ? 48 : 16) + u / 2 * 32;
      DECODED(scale * to_floats(bit_field(low + i, u % 2 * 4, 4) +
                                (storage == AS_Q5_K ? 16 : 0) * bit_field(p + 16 + i, u, 1)) -
              minimum);
      break;
    }
    case AS_Q6_K:
      DECODED(splat_half(p + 208) * (float)(int8_t)p[192 + 2 * u + i / 16] *
              to_floats(bit_field(p + u / 4 * 64 + u % 2 * 32 + i, u / 2 % 2 * 4, 4) +
                        16 * bit_field(p + 128 + u / 4 * 32 + i, u % 4 * 2, 2) - 32));
      break;
    default: {
      int scale = (p[4 + u / 2] >> u % 2 * 4 & 15) + 16 * (p[2 + u / 4] >> u % 4 * 2 & 3) - 32;
      DECODED(splat_half(p) * (float)scale * nonlinear_levels(split_nibbles(p + 8 + 16 * u, i)));
    }
  }
  UNROLL for (int i = 0; i < UNIT; i += LANES) store(to + i, v[i / LANES]);
}

/* Some rows and columns of a matrix, and where their floats go. Each row there ends in a whole unit. */
struct piece {
  float *to;
  isize to_stride, row, rows, column, columns; /* `column` is a multiple of UNIT. */
};

INLINE void decode_as(const enum storage storage, const size_t block_units, const size_t block_bytes,
                      const uint8_t *row, isize row_bytes, struct piece piece) {
  const bool has_short_blocks = storage <= AS_U4;
  size_t first = (size_t)piece.column / UNIT, rest = has_short_blocks ? (size_t)piece.columns % UNIT : 0;
  size_t end = first + ((size_t)piece.columns - rest + UNIT - 1) / UNIT;
  for (isize i = 0; i < piece.rows; i++, row += row_bytes) {
    float *to = piece.to + i * piece.to_stride;
    for (size_t unit = first; unit < end; unit++, to += UNIT) {
      decode_unit(storage, to, row + unit / block_units * block_bytes, (int)(unit % block_units));
    }
    if (rest) {
      uint8_t padded[UNIT * sizeof(float)] = {0};
      memcpy(padded, row + end * block_bytes, (rest * block_bytes + UNIT - 1) / UNIT);
      decode_unit(storage, to, padded, 0);
    }
  }
}

/* Decodes a piece whose first row starts at `row`, leaving an affine type's integers unscaled. */
NOINLINE void decode_blocks(int64_t storage, const uint8_t *row, isize row_bytes, const struct piece *piece) {
#define STORAGE(name, units, bytes) \
  case name: decode_as(name, units, bytes, row, row_bytes, *piece); break
  switch (storage) {
    STORAGE(AS_F32, 1, 128);
    STORAGE(AS_F16, 1, 64);
    STORAGE(AS_BF16, 1, 64);
    STORAGE(AS_I8, 1, 32);
    STORAGE(AS_U8, 1, 32);
    STORAGE(AS_NF4, 1, 16);
    STORAGE(AS_FP4, 1, 16);
    STORAGE(AS_I4, 1, 16);
    STORAGE(AS_U4, 1, 16);
    STORAGE(AS_Q8_0, 1, 34);
    STORAGE(AS_Q4_0, 1, 18);
    STORAGE(AS_Q4_1, 1, 20);
    STORAGE(AS_Q5_0, 1, 22);
    STORAGE(AS_Q5_1, 1, 24);
    STORAGE(AS_IQ4_NL, 1, 18);
    STORAGE(AS_Q2_K, 8, 84);
    STORAGE(AS_Q3_K, 8, 110);
    STORAGE(AS_Q4_K, 8, 144);
    STORAGE(AS_Q5_K, 8, 176);
    STORAGE(AS_Q6_K, 8, 210);
    STORAGE(AS_IQ4_XS, 8, 136);
  }
#undef STORAGE
}

INLINE vf32 splat_parameter(int64_t storage, const uint8_t *p, isize at) {
  if (storage == AS_F32) return splat(((const f32 *)p)[at]);
  if (storage == AS_F16) return splat_half(p + 2 * at);
  return splat(storage == AS_I8 ? (int8_t)p[at] : p[at]);
}

INLINE vf32 load_parameters(int64_t storage, const uint8_t *p, isize at, isize n) {
  if (storage == AS_F32) return load_first((const f32 *)p + at, n);
  return load_stored(p,
                     storage == AS_F16  ? STORED_FLOAT16
                     : storage == AS_I8 ? STORED_INT8
                                        : STORED_UINT8,
                     at, n);
}

NOINLINE void apply_scales(const struct matrix *matrix, const struct piece *piece) {
  const struct matrix m = *matrix;
  const struct matrix_layout l = m.layout;
  isize columns = piece->columns, first_group = piece->column / l.group_columns;
  isize first_end = (first_group + 1) * l.group_columns - piece->column;
  vf32 zero = splat((float)l.zero_point);
  for (isize row = 0; row < piece->rows; row++) {
    float *to = piece->to + row * piece->to_stride;
    isize group =
        (l.group_rows == 1 ? piece->row + row : (piece->row + row) / l.group_rows) * l.groups_in_row;
    group += first_group;
    if (l.group_columns == 1) {
      FOR_VECTORS(i, n, 0, columns, {
        if (m.zero_points) zero = load_parameters(l.zero_point_storage, m.zero_points, group + i, n);
        store(to + i, (load(to + i) - zero) * load_parameters(l.scale_storage, m.scales, group + i, n));
      });
      continue;
    }
    for (isize first = 0, end = first_end; first < columns; first = end, end += l.group_columns, group++) {
      vf32 scale = splat_parameter(l.scale_storage, m.scales, group);
      if (m.zero_points) zero = splat_parameter(l.zero_point_storage, m.zero_points, group);
      FOR_VECTORS(i, n, first, lesser(end, columns),
                  store_first(to + i, (load_first(to + i, n) - zero) * scale, n));
    }
  }
}

INLINE void decode_piece(const struct matrix *m, struct piece piece) {
  decode_blocks(m->layout.storage, m->data + piece.row * m->layout.row_bytes, m->layout.row_bytes, &piece);
  if (m->scales) apply_scales(m, &piece);
}
