/* The vector type. An instruction set gives LANES and REGISTERS, and may override the portable forms. */
#pragma once

#define NOINLINE static __attribute__((noinline))
/* Inlining and unrolling make a copy of a kernel for each tile, which only a build for speed wants. */
#if defined(__OPTIMIZE_SIZE__) || !defined(__OPTIMIZE__)
#define INLINE static inline
#define UNROLL
#elif defined(__clang__)
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#endif

#ifndef SMALL_STACK /* As `Isa.has_small_stack`, for which the commands must have been made. */
#define SMALL_STACK 0
#endif
#ifndef TINY_STACK /* Likewise `Isa.has_tiny_stack`. */
#define TINY_STACK 0
#endif

#define TILE_VECTORS (REGISTERS == 32 ? 4 : 3) /* The widest tile of a GEMM. */

typedef ptrdiff_t isize;
typedef float vf32 __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t vi32 __attribute__((vector_size(LANES * sizeof(float))));
typedef float unaligned_vf32 __attribute__((vector_size(LANES * sizeof(float)), aligned(1)));
/* Four floats make a vector on every instruction set, and its shuffles are cheap on all of them. */
typedef float quad __attribute__((vector_size(4 * sizeof(float)), aligned(1)));

INLINE isize lesser(isize a, isize b) { return a < b ? a : b; }
INLINE isize greater(isize a, isize b) { return a > b ? a : b; }
INLINE isize divide_up(isize a, isize b) { return (a + b - 1) / b; }

INLINE vf32 splat(float x) { return x - (vf32){0}; }
INLINE vf32 load(const f32 *p) { return *(const unaligned_vf32 *)p; }
INLINE void store(float *p, vf32 v) { *(unaligned_vf32 *)p = v; }
INLINE vf32 where(vi32 mask, vf32 a, vf32 b) { return (vf32)((mask & (vi32)a) | (~mask & (vi32)b)); }
INLINE vf32 only(vi32 mask, vf32 a) { return (vf32)(mask & (vi32)a); }

INLINE int32_t word_at(const uint8_t *p) {
  int32_t word;
  memcpy(&word, p, sizeof word);
  return word;
}

/* The address need not be inside the tensor. */
INLINE void prefetch(const f32 *p, isize at) {
  __builtin_prefetch((void *)((uintptr_t)p + (uintptr_t)at * sizeof *p));
}

INLINE vi32 first_lanes(isize n) {
  vi32 lane = {0};
  UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
  return lane < (int32_t)n;
}

/* The first n floats, then zeros. Touches no memory beyond them. */
INLINE vf32 load_first(const f32 *p, isize n) {
  if (__builtin_expect(n >= LANES, 1)) return load(p);
#ifdef LOAD_FIRST
  return LOAD_FIRST((const void *)p, n);
#else
  vf32 v = {0};
  UNROLL for (int i = 0; i < LANES - 1; i++) v[i] = i < n ? p[i] : 0;
  return v;
#endif
}

INLINE void store_first(float *p, vf32 v, isize n) {
  if (__builtin_expect(n >= LANES, 1)) {
    store(p, v);
    return;
  }
#ifdef STORE_FIRST
  STORE_FIRST(p, v, n);
#else
  UNROLL for (int i = 0; i < LANES - 1; i++) {
    if (i < n) p[i] = v[i];
  }
#endif
}

#ifndef VECTOR_MAX
#define VECTOR_MAX(a, b) where((a) > (b), a, b)
#define VECTOR_MIN(a, b) where((a) < (b), a, b)
#endif

/* NaN in x stays NaN. */
INLINE vf32 at_least(vf32 x, vf32 low) { return VECTOR_MAX(low, x); }
INLINE vf32 at_most(vf32 x, vf32 high) { return VECTOR_MIN(high, x); }
INLINE vf32 clamp(vf32 x, float low, float high) { return at_most(at_least(x, splat(low)), splat(high)); }
INLINE vi32 between(vf32 x, float low, float high) { return (x > low) & (x < high); }
INLINE vf32 magnitude(vf32 x) { return (vf32)((vi32)x & INT32_MAX); }

INLINE float lane_sum(vf32 v) {
#ifdef LANE_SUM
  return LANE_SUM(v);
#else
  quad parts[LANES / 4];
  memcpy(parts, &v, sizeof v);
  UNROLL for (int i = 1; i < LANES / 4; i++) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
#endif
}

/* One step of a tile: sums[i][j] += element * b[j], where `element` is an expression in i. */
#ifdef ELEMENTS_AHEAD
/* Loads each element a few rows before its use. Left to itself, gcc loads all first, and spills sums. */
#define ADD_PRODUCTS(sums, rows, vectors, element, b)                        \
  do {                                                                       \
    float loaded_[ELEMENTS_AHEAD] = {0};                                     \
    UNROLL for (int i = 0; i < (rows) + ELEMENTS_AHEAD; i++) {               \
      float *slot_ = &loaded_[i % ELEMENTS_AHEAD];                           \
      if (i >= ELEMENTS_AHEAD) {                                             \
        vf32 *row_ = sums[i - ELEMENTS_AHEAD];                               \
        UNROLL for (int j = 0; j < (vectors); j++) row_[j] += *slot_ * b[j]; \
        if (i < (rows)) __asm__ volatile("");                                \
      }                                                                      \
      if (i < (rows)) *slot_ = (element);                                    \
    }                                                                        \
  } while (0)
#else
#define ADD_PRODUCTS(sums, rows, vectors, element, b)                                              \
  UNROLL for (int i = 0; i < (rows); i++) UNROLL for (int j = 0; j < (vectors); j++) sums[i][j] += \
      (element) * b[j]
#endif

INLINE vf32 each_lane(float function(float), vf32 v) {
  for (int i = 0; i < LANES; i++) v[i] = function(v[i]);
  return v;
}

#ifndef VECTOR_SQRT
#define VECTOR_SQRT(x) each_lane(sqrtf, x)
#endif

/* Added to a number from -127 to 128, this rounds it to a whole n, and leaves n + 127 in the last bits. */
#define ROUNDER (0x1.8p23f + 127)

/* 2^n from n + ROUNDER. It is zero for -127, and infinite for 128. */
INLINE vf32 power_of_two(vf32 rounded) {
  typedef uint32_t bits __attribute__((vector_size(sizeof(vf32))));
  return (vf32)((bits)rounded << 23);
}

/* exp(x) = 2^n exp(r) with r from 0 to ln(2), so that 2^n leaves the range of floats where the result does.
 * The relative error is below 2e-7. The polynomial is a minimax fit. */
INLINE vf32 vector_exp(vf32 x) {
  const float ln2_high = 0x1.63p-1f, ln2_low = -2.12194440e-4f;
  x = clamp(x, -88, 89);
  vf32 rounded = (x * 1.44269504f - 0.49999f) + ROUNDER, n = rounded - ROUNDER;
  vf32 r = x - n * ln2_high - n * ln2_low;
  vf32 tail = ((r * 1.91253356e-3f + 7.86834839e-3f) * r + 4.18550286e-2f) * r + 0.166631903f;
  return (((tail * r + 0.500002286f) * r + 1) * r + 1) * power_of_two(rounded);
}

INLINE quad interleave(quad a, quad b, const int half) {
#ifdef INTERLEAVE
  return INTERLEAVE(a, b, half);
#else
  return (quad){a[2 * half], b[2 * half], a[2 * half + 1], b[2 * half + 1]};
#endif
}

/* to[j * to_stride + i] = from[from_rows[i] + j], for i and j below four. */
INLINE void transpose_quads(float *to, isize to_stride, const f32 *from, const isize *from_rows) {
  quad rows[4];
  UNROLL for (int i = 0; i < 4; i++) rows[i] = *(const quad *)(from + from_rows[i]);
  UNROLL for (int j = 0; j < 4; j++) {
    quad even = interleave(rows[0], rows[2], j / 2), odd = interleave(rows[1], rows[3], j / 2);
    *(quad *)(to + j * to_stride) = interleave(even, odd, j % 2);
  }
}
