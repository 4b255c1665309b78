#include "kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define ISA avx2
/* Every CPU with AVX2 and FMA has F16C, and either has PREFETCHW or ignores it. */
#define TARGET "avx2,fma,f16c,prfchw"
#define LANES 8
#define REGISTERS 16
#define VECTOR_MAX _mm256_max_ps
#define VECTOR_MIN _mm256_min_ps
#define VECTOR_SQRT _mm256_sqrt_ps
/* Masked stores are left out: on AMD cores they are slower than a loop. */
#define LOAD_FIRST(p, n) _mm256_maskload_ps(p, (__m256i)first_lanes(n))
#define WIDEN_BYTES(p) _mm256_cvtepu8_epi32(_mm_loadl_epi64(p))
#define WIDEN_SHORTS(p) _mm256_cvtepu16_epi32(_mm_loadu_si128(p))
#define LOAD_HALVES(p) _mm256_cvtph_ps(_mm_loadu_si128(p))
#define SPLAT_HALF(bits) _mm256_cvtph_ps(_mm_set1_epi16(bits))
#define LOOK_UP(table, v) _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)(v))
#define ADD_PAIRS(sums, x, w) _mm256_add_epi32((__m256i)(sums), _mm256_madd_epi16((__m256i)(x), (__m256i)(w)))
#define ROUND_TO_BYTES(a, b, zero, lowest)                                                                      \
  __extension__({                                                                                               \
    __m256i shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));                          \
    shorts = _mm256_adds_epi16(shorts, _mm256_set1_epi16((short)(zero)));                                       \
    __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));      \
    _mm_max_epu8(_mm_shuffle_epi32(bytes, 0xd8), _mm_set1_epi8((char)(lowest)));                                \
  })
#if __has_include(<avxvnniintrin.h>)
#define ADD_QUADS(sums, x, w) _mm256_dpbusd_avx_epi32((__m256i)(sums), (__m256i)(x), (__m256i)(w))
#define QUADS_TARGET __attribute__((target("avxvnni," TARGET)))
#define QUADS_OFFSET 0
#define HAS_QUADS() has_avx_vnni()
#include <cpuid.h>

/* Asks once, since a hypervisor answers slowly. Not every compiler's __builtin_cpu_supports knows this one. */
static int has_avx_vnni(void) {
  static atomic_int known;
  unsigned a, b, c, d;
  if (!known) known = 1 + (__get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 &&
                           __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI));
  return known - 1;
}
#endif
#include "kernels/all.h"
#endif
