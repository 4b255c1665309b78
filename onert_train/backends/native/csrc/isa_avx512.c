#include "kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define ISA avx512
#define TARGET "avx512f,avx512bw,avx2,fma,prfchw"
#define LANES 16
#define REGISTERS 32
#define VECTOR_MAX _mm512_max_ps
#define VECTOR_MIN _mm512_min_ps
#define VECTOR_SQRT _mm512_sqrt_ps
#define LOAD_FIRST(p, n) _mm512_maskz_loadu_ps((__mmask16)((1u << (n)) - 1), p)
#define STORE_FIRST(p, v, n) _mm512_mask_storeu_ps(p, (__mmask16)((1u << (n)) - 1), v)
#define WIDEN_BYTES(p) _mm512_cvtepu8_epi32(_mm_loadu_si128(p))
#define WIDEN_SHORTS(p) _mm512_cvtepu16_epi32(_mm256_loadu_si256(p))
#define LOAD_HALVES(p) _mm512_cvtph_ps(_mm256_loadu_si256(p))
#define SPLAT_HALF(bits) _mm512_cvtph_ps(_mm256_set1_epi16(bits))
#define LOOK_UP(table, v) _mm512_permutexvar_epi32((__m512i)(v), WIDEN_BYTES(table))
#define ADD_PAIRS(sums, x, w) _mm512_add_epi32((__m512i)(sums), _mm512_madd_epi16((__m512i)(x), (__m512i)(w)))
#define ADD_QUADS(sums, x, w) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(x), (__m512i)(w))
#define QUADS_TARGET __attribute__((target("avx512vnni," TARGET)))
#define QUADS_OFFSET 0
#define HAS_QUADS() __builtin_cpu_supports("avx512vnni")
#define ADD_BFLOATS(sums, x, w) _mm512_dpbf16_ps((__m512)(sums), (__m512bh)(x), (__m512bh)(w))
#define BFLOATS_TARGET __attribute__((target("avx512bf16," TARGET)))
#define HAS_BFLOATS() __builtin_cpu_supports("avx512bf16")
#include "kernels/all.h"
#endif
